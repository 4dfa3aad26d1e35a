"""The Steps chart: each step's phases stacked over its memory level."""

from __future__ import annotations

import numpy as np
import pandas as pd

from nbprof import schema
from nbprof.ui import colours
from nbprof.ui.charts.base import Spec, axis, blank, figure, plain
from nbprof.ui.metrics import DEVICE_NAMES
from nbprof.ui.view_model import ViewModel
from nbprof.units import format_bytes, format_ms

STEPS_DRAWN = 300
_COLOURS = {
    "data": colours.NAMED["better"],
    "forward": colours.NAMED["forward"],
    "backward": colours.NAMED["backward"],
    "optimizer": "#d77fb4",
    "other": colours.NAMED["neutral"],
    "only timed": "rgba(154,163,173,0.4)",
}
_GRID = "rgba(128,128,128,0.2)"


def chart(model: ViewModel, view: str, focus: int = 0, limit: int = STEPS_DRAWN) -> Spec:
    """The host's time or, in the CUDA view, the kernels'."""
    steps = model.profile.steps
    if steps.empty:
        return blank("This profile has no steps.")
    if view == "cuda" and not model.metrics(view):
        return blank(model.why_empty(view))
    device = "cuda" if view == "cuda" else "cpu"
    title = f"{DEVICE_NAMES[device]} time by step{' after the change' * model.is_comparison}"
    each = steps[f"{device}_ms"] / steps["steps"]
    stride = -(-len(steps) // limit)
    if stride > 1:
        title += f", the slowest of each {stride:,}"
    shown = steps.loc[each.fillna(0).groupby(np.arange(len(steps)) // stride).idxmax()]
    size, yaxis = axis("ms", float(np.nan_to_num(each.max())))

    times = dict(
        zip(schema.STEP_PHASES, (shown[c] for c in schema.step_phases(device)), strict=True)
    )
    times["only timed"] = shown[f"{device}_ms"].where(shown["other_ms"].isna())
    headings = [
        f"<b>Step {step}: {format_ms(ms)}</b>"
        + (f"<br>{plain(text)}" if isinstance(text, str) else "")
        for step, ms, text in zip(
            shown["step"], each[shown.index], shown["input_shapes"], strict=True
        )
    ]
    traces = [
        _bars(name, shown["step"], time / shown["steps"], size, headings, 0.85 * stride)
        for name, time in times.items()
        if (time > 0).any()
    ]
    xaxis = {"tickformat": "d", "automargin": True, "zeroline": False, "showgrid": False}
    xaxis |= {"dtick": 1} if len(steps) < 10 else {}
    layout = {"xaxis": xaxis, "yaxis": yaxis, "barmode": "stack", "showlegend": True}
    spec = figure(title, traces, **layout)
    spec["layout"]["legend"] |= {"traceorder": "normal", "itemwidth": 30, "font": {"size": 10}}
    if metrics := model.metrics("memory"):
        _add_memory(spec, steps.iloc[::stride], metrics[0].device)
    return spec


def _bars(
    name: str,
    steps: pd.Series[int],
    times: pd.Series[float],
    size: float,
    headings: list[str],
    width: float,
) -> Spec:
    return {
        "type": "bar",
        "name": name,
        "x": steps.tolist(),
        "y": (times / size).tolist(),
        "width": width,
        "marker": {"color": _COLOURS[name], "line": {"width": 0}},
        "hovertext": [
            f"{h}<br>{name} {format_ms(ms)}" for h, ms in zip(headings, times, strict=True)
        ],
        "hoverinfo": "text",
    }


def _add_memory(spec: Spec, steps: pd.DataFrame, device: str) -> None:
    peak, live = (steps[f"{device}_{level}_bytes"] for level in ("peak", "live"))
    if not (peak > 0).any():
        return
    size, yaxis = axis("bytes", float(peak.max()))
    texts = [
        f"<b>Step {step}</b><br>peak {format_bytes(high)}<br>live at its end {format_bytes(end)}"
        for step, high, end in zip(steps["step"], peak, live, strict=True)
    ]
    for name, level, style in (("peak", peak, {"dash": "dot"}), ("live", live, {})):
        spec["data"].append(
            {
                "type": "scatter",
                "name": name,
                "yaxis": "y2",
                "x": steps["step"].tolist(),
                "y": (level / size).tolist(),
                "mode": "lines+markers" if level.hasnans else "lines",
                "line": {"color": colours.NAMED["memory"], "width": 1.5, **style},
                "marker": {"size": 3},
                "hovertext": texts,
                "hoverinfo": "text",
            }
        )
    layout = spec["layout"]
    layout["xaxis"]["anchor"] = "y2"
    layout["yaxis"]["domain"] = [0.4, 1]
    layout["yaxis2"] = yaxis | {"domain": [0, 0.3], "rangemode": "tozero", "gridcolor": _GRID}
    layout["yaxis2"] |= {"nticks": 3, "ticklabelstandoff": 6}
