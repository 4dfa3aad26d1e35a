"""`plot`: a profile or a comparison as a plotly figure."""

from __future__ import annotations

from typing import Any

from plotly.graph_objects import Figure

from nbprof.errors import ProfileError
from nbprof.ui.charts import of_rows, over_time
from nbprof.ui.charts.base import Spec, blank
from nbprof.ui.view_model import Result, ViewModel

KINDS = ("icicle", "top", "timeline", "memory")


def plot(
    result: Result,
    kind: str,
    view: str | None = None,
    *,
    path: str | None = None,
    limit: int | None = None,
    **unknown: Any,
) -> Figure:
    """A chart of one of `KINDS`. If its figures were not measured, it says why instead.

    `path` narrows the icicle and the top rows to one row's subtree, and highlights that subtree in
    the other two. `limit` is the most rows, spans or points to draw; the title says when it bites.
    """
    if kind not in KINDS:
        raise ProfileError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
    if unknown:
        raise ProfileError(f"plot takes view, path and limit, not {', '.join(unknown)}.")
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise ProfileError(f"limit must be a whole number of 1 or more, not {limit!r}.")
    model = ViewModel(result)
    if view is None and kind == "memory":
        view = "memory"
    focus = 0 if path is None else model.outline.find(path)
    spec = _spec(model, kind, model.resolve(view), focus, [] if limit is None else [limit])
    return Figure(spec).update_layout(template="plotly_white")


def _spec(model: ViewModel, kind: str, view: str, focus: int, limit: list[int]) -> Spec:
    metrics = model.metrics(view)
    if kind in ("icicle", "top"):
        draw = of_rows.icicle if kind == "icicle" else of_rows.top
        return draw(model, metrics[0], focus, *limit) if metrics else blank(model.why_empty(view))
    if kind == "timeline":
        spec = over_time.timeline(model, view, *limit)
    else:
        device = metrics[0].device if metrics else "cuda" if view == "cuda" else "cpu"
        spec = over_time.memory(model, device, *limit)
    if not focus:
        return spec
    paths = model.texts("path")
    return over_time.highlight(spec, {paths[row] for row in model.outline.subtree(focus)})
