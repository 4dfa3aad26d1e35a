"""The code in the manual's guide."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def guide_cells():
    text = (DOCS / "guide.md").read_text("utf-8")
    return re.findall(r"^```python\n(.*?)\n```$", text, re.MULTILINE | re.DOTALL)
