"""Showing a result in whichever IPython front end is there."""

from __future__ import annotations

from IPython.display import display

from nbprof.formats.redaction import redacted
from nbprof.status_line import in_kernel
from nbprof.ui import cells
from nbprof.ui.fallback import show_static
from nbprof.ui.view_model import Result, ViewModel


def show(
    result: Result,
    view: str | None = None,
    depth: int | None = None,
    static: bool = False,
    verbatim: bool = False,
) -> None:
    """Display the explorer in a notebook, or only its static tree; in a terminal, the text tree."""
    if in_kernel() and not static:
        try:
            from nbprof.ui.explorer import Explorer
        except ImportError as error:
            print(f"nbprof: showing a static tree, because the explorer cannot load: {error}")
        else:
            display(Explorer(result, view=view, depth=depth, verbatim=verbatim))
            return
    cells.begin_run()
    # A notebook saves what it shows, and a terminal does not.
    show_static(ViewModel(redacted(result, verbatim or not in_kernel())), view, depth)
