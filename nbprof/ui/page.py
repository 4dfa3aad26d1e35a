"""The explorer as one HTML file."""

from __future__ import annotations

import os

from nbprof.formats.atomic import replacing
from nbprof.ui import assets, payload
from nbprof.ui.static import render_html
from nbprof.ui.view_model import Result, ViewModel

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>nbprof {subject}</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<main data-view="{view}">{static}</main>
{resources}
<script type="module">{script}</script>
</body>
</html>
"""


def write_page(result: Result, path: str | os.PathLike[str]) -> None:
    """Write the tree, the charts and plotly.js. Where scripts are off, a static tree shows."""
    model = ViewModel(result)
    view = model.resolve(None)
    with replacing(path) as file:
        packed = {name: make() for name, make in payload.resources(model).items()}
        packed["main"] = payload.main(model, None)
        page = _PAGE.format(
            subject="comparison" if model.is_comparison else "profile",
            style=assets.style("page"),
            view=view,
            static=render_html(model, view, None),
            resources="\n".join(assets.embedded(name, data) for name, data in packed.items()),
            script=assets.script("page.js"),
        )
        file.write(page.encode(errors="backslashreplace"))
