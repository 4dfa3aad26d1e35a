"""Showing a result in whichever IPython front end is there."""

from __future__ import annotations

from IPython.display import display

from nbprof.status_line import in_kernel
from nbprof.ui import cells
from nbprof.ui.outline import check_depth
from nbprof.ui.sheet import Result, Sheet
from nbprof.ui.static import render_html
from nbprof.ui.text import render_sheet


def show(
    result: Result, view: str | None = None, depth: int | None = None, static: bool = False
) -> None:
    """Display the explorer in a notebook, or only its static tree; in a terminal, the text tree."""
    if in_kernel() and not static:
        try:
            from nbprof.ui.explorer import Explorer
        except ImportError as error:
            print(f"nbprof: showing a static tree, because the explorer cannot load: {error}")
        else:
            display(Explorer(result, view=view, depth=depth))
            return
    cells.begin_run()
    show_static(Sheet(result), view, depth)


def show_static(sheet: Sheet, view: str | None, depth: int | None, *, paired: bool = False) -> None:
    """Display the forms that need no widget. With `paired`, a widget must be the next output."""
    view = sheet.resolve(view)
    check_depth(depth)
    if not in_kernel():
        print(render_sheet(sheet, view, depth))
        return
    bundle = {
        "text/plain": render_sheet(sheet, view, depth, capped=True),
        "text/html": render_html(sheet, view, depth, paired=paired),
    }
    display(bundle, raw=True)
