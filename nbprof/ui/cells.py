"""Closing the widgets of a cell's earlier run, so that re-running it piles nothing up.

A widget lives, in the kernel and in the notebook's saved state, until it is closed, even after
its output was cleared.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

from IPython.core.getipython import get_ipython


class Closable(Protocol):
    def close(self) -> None: ...


@dataclass
class _Run:
    request_id: str
    widgets: list[Closable] = field(default_factory=list)


_latest_runs: dict[str, _Run] = {}


def adopt(widget: Closable) -> None:
    """Tie `widget` to the running cell, to be closed when a later run of it makes another."""
    if run := begin_run():
        run.widgets.append(widget)


def begin_run() -> _Run | None:
    """Close what earlier runs of this cell, and cells since deleted, left behind."""
    request: dict[str, Any] = getattr(get_ipython(), "parent_header", None) or {}
    metadata = request.get("metadata") or {}
    cell = (
        metadata.get("cellId")
        or metadata.get("colab", {}).get("cell_id")
        # A front end that sends no cell id leaves the source as the best name for the cell.
        or request.get("content", {}).get("code")
    )
    if not cell:
        return None
    request_id = request["header"]["msg_id"]
    for key in (cell, *metadata.get("deletedCells", ())):
        if key in _latest_runs and _latest_runs[key].request_id != request_id:
            for widget in _latest_runs.pop(key).widgets:
                widget.close()
    return _latest_runs.setdefault(cell, _Run(request_id))
