"""`plot`: a profile or a comparison as a plotly figure."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from plotly.graph_objects import Figure

from nbprof.errors import ProfileError
from nbprof.ui.charts import of_rows, over_time, roofline, steps
from nbprof.ui.charts.base import Spec, blank, highlight
from nbprof.ui.charts.unattended import Chart
from nbprof.ui.view_model import Result, ViewModel


def _of_rows(draw: Callable[..., Spec], model: ViewModel, view: str, *options: int) -> Spec:
    metrics = model.metrics(view)
    return draw(model, metrics[0], *options) if metrics else blank(model.why_empty(view))


def _timeline(model: ViewModel, view: str, focus: int, *limit: int) -> Spec:
    return highlight(over_time.timeline(model, view, *limit), model, focus)


def _memory(model: ViewModel, view: str, focus: int, *limit: int) -> Spec:
    metrics = model.metrics(view)
    device = metrics[0].device if metrics else "cuda" if view == "cuda" else "cpu"
    return highlight(over_time.memory(model, device, *limit), model, focus)


#: Each is called with the model, the view, the row of `path` or 0, and `limit` if one was given.
KINDS: dict[str, Callable[..., Spec]] = {
    "icicle": partial(_of_rows, of_rows.icicle),
    "top": partial(_of_rows, of_rows.top),
    "timeline": _timeline,
    "memory": _memory,
    "steps": steps.chart,
    "roofline": roofline.chart,
}


def plot(
    result: Result,
    kind: str,
    view: str | None = None,
    *,
    path: str | None = None,
    limit: int | None = None,
    **options: Any,
) -> Figure:
    """A chart of one of `KINDS`. If its figures were not measured, it says why instead.

    `path` narrows the icicle and the top rows to one row's subtree, and highlights that subtree in
    the others. `limit` is the most rows, spans or points to draw; the title says when it bites.
    The roofline also takes `peak_flops` and `bandwidth`.
    """
    if not isinstance(kind, str) or kind not in KINDS:
        raise ProfileError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
    own = ("peak_flops", "bandwidth") if kind == "roofline" else ()
    if unknown := [name for name in options if name not in own]:
        raise ProfileError(f"plot takes view, path and limit, not {', '.join(unknown)}.")
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise ProfileError(f"limit must be a whole number of 1 or more, not {limit!r}.")
    model = ViewModel(result)
    if view is None and kind == "memory":
        view = "memory"
    focus = 0 if path is None else model.outline.find(path)
    limits = [] if limit is None else [limit]
    spec = KINDS[kind](model, model.resolve(view), focus, *limits, **options)
    return Chart(spec).update_layout(template="plotly_white")
