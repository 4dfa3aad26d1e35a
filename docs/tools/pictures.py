"""Takes the manual's pictures, by running the guide in JupyterLab.

Run it from the repository's root, on an idle machine: `python -m docs.tools.pictures`.
"""

import io
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Locator

from tests.support.guide import DOCS, guide_cells
from tests.ui import lab

#: Each picture, by a part of the cell that it shows.
PICTURES = {
    "-o before": "screenshot.png",
    "--lines": "pictures/lines.png",
    "--tune": "pictures/tune.png",
    "--baseline": "pictures/compare.png",
}


def save(element: Locator, name: str) -> None:
    element.page.mouse.move(0, 0)
    element.page.wait_for_timeout(1000)
    picture = Image.open(io.BytesIO(element.screenshot())).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE).save(DOCS / name, optimize=True)


def main() -> None:
    cells = guide_cells()
    with (
        tempfile.TemporaryDirectory() as folder,
        lab.jupyter_lab(Path(folder)) as server,
        lab.chromium() as browser,
    ):
        server.create("guide.ipynb", cells)
        page, _ = lab.new_page(browser, server.origin, 1150, 1400, device_scale_factor=1.25)
        notebook = server.open(page, "guide.ipynb")
        cell_of = {}
        for index, source in enumerate(cells):
            notebook.run(index)
            cell_of |= {name: index for part, name in PICTURES.items() if part in source}
        for name, index in cell_of.items():
            page.evaluate("i => jupyterapp.shell.currentWidget.content.scrollToItem(i)", index)
            cell = notebook.cell(index)
            if "--lines" in cells[index]:
                cell.get_by_text("attn", exact=True).last.click()
            save(cell, name)


if __name__ == "__main__":
    main()
