"""Charts in a notebook that runs with no front end, as under nbconvert or papermill.

plotly's own output needs JupyterLab's extension to draw it, so an export to HTML would drop it.
"""

from __future__ import annotations

import gzip
import json
from itertools import count
from typing import Any
from uuid import uuid4

import plotly.io
from plotly.graph_objects import Figure

from nbprof.ui import assets

_MIME_TYPE = "application/vnd.plotly.v1+json"
_shown = count()


class Chart(Figure):
    """A plotly figure that also brings HTML when nothing is there to draw it."""

    def show(self, *args: Any, **options: Any) -> None:
        is_plain = not args and not options and plotly.io.renderers.default == "plotly_mimetype"
        if not (is_plain and _is_unattended()):
            super().show(*args, **options)
            return
        from IPython.display import display

        text = self.to_json()
        display({_MIME_TYPE: json.loads(text), "text/html": _html(text)}, raw=True)

    def _ipython_display_(self) -> None:
        if _is_unattended() and plotly.io.renderers.render_on_display:
            self.show()
        else:
            super()._ipython_display_()


def _is_unattended() -> bool:
    """Whether the running cell came from a program, which says that it cannot answer `input()`."""
    from IPython.core.getipython import get_ipython

    request = getattr(get_ipython(), "parent_header", None) or {}
    return request.get("content", {}).get("allow_stdin") is False


def _html(figure: str) -> str:
    """The kernel's first chart carries plotly.js for them all, so that no network is needed."""
    library = "" if next(_shown) else assets.embedded("plotly", assets.plotly_gzipped())
    name = uuid4().hex
    data = assets.embedded(f"{name}-figure", gzip.compress(figure.encode()))
    return (
        f'<div id="{name}"></div>{library}{data}'
        f'<script type="module">{assets.script("figure.js")}drawEmbedded("{name}");</script>'
    )
