"""Displaying the forms of the tree that need no widget."""

from __future__ import annotations

from IPython.display import display

from nbprof.status_line import in_kernel
from nbprof.ui.outline import check_depth
from nbprof.ui.static import render_html
from nbprof.ui.text import render_model
from nbprof.ui.view_model import ViewModel


def show_static(model: ViewModel, view: str | None, depth: int | None, *, pair: str = "") -> None:
    """Display the forms that need no widget. With `pair`, its explorer must be the next output."""
    view = model.resolve(view)
    check_depth(depth)
    if not in_kernel():
        print(render_model(model, view, depth))
        return
    bundle = {
        "text/plain": render_model(model, view, depth, capped=True),
        "text/html": render_html(model, view, depth, pair=pair),
    }
    # A kernel cannot send a lone surrogate, which a name can hold.
    sendable = {
        kind: text.encode(errors="backslashreplace").decode() for kind, text in bundle.items()
    }
    display(sendable, raw=True)
