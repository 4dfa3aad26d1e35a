"""The Steps chart: each step's phases stacked over its memory level."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from nbprof.analysis.by_step import peak_phase, training_ms
from nbprof.model import schema
from nbprof.model.summary import BY_GRAPHS
from nbprof.ui import colours
from nbprof.ui.charts.base import BEYOND_TENSORS, Spec, axis, blank, figure, plain, starting_level
from nbprof.ui.view_model import ViewModel
from nbprof.units import format_bytes, format_ms

STEPS_DRAWN = 300
_COLOURS = {
    "data": colours.NAMED["better"],
    "forward": colours.NAMED["forward"],
    "backward": colours.NAMED["backward"],
    "optimizer": "#d77fb4",
    "other": colours.NAMED["neutral"],
    "evaluation": "#c9a227",
    "only timed": "rgba(154,163,173,0.4)",
}
# Beside the chart. Above or below it, up to ten entries would take most of a low panel.
_LEGEND = {"orientation": "v", "x": 1, "xanchor": "left", "y": 1, "yanchor": "top"}
_GRID = "rgba(128,128,128,0.2)"


def chart(model: ViewModel, view: str, focus: int = 0, limit: int = STEPS_DRAWN) -> Spec:
    """The host's time or, in the CUDA view, the kernels'."""
    steps = model.profile.steps
    if steps.empty:
        return blank("This profile has no steps.")
    if view == "cuda" and not (model.metrics(view) or steps["cuda_ms"].notna().any()):
        return blank(model.why_empty(view))
    device = "cuda" if view == "cuda" else "cpu"
    title = f"{model.device_name(device)} time by step{' after the change' * model.is_comparison}"
    each = steps[f"{device}_ms"] / steps["steps"]
    stride = -(-len(steps) // limit)
    if stride > 1:
        title += f", the slowest of each {stride:,}"
    shown = steps.loc[each.fillna(0).groupby(np.arange(len(steps)) // stride).idxmax()]
    size, yaxis = axis("ms", float(np.nan_to_num(each.max())))

    times = dict(
        zip(schema.STEP_PHASES, (shown[c] for c in schema.step_phases(device)), strict=True)
    )
    times["only timed"] = training_ms(shown, device).where(times["other"].isna())
    times["evaluation"] = times.pop(schema.EVAL)
    times = {name: time / shown["steps"] for name, time in times.items() if (time > 0).any()}
    traces = [
        _bars(name, shown["step"], time / size, 0.85 * stride) for name, time in times.items()
    ]
    if device == "cpu" and model.profile.summary.device_timing == BY_GRAPHS:
        # The device has no view of its own, as rows have no time on it.
        name = f"on {model.device_name()}"
        times[name] = shown["cuda_ms"] / shown["steps"]
        points = {"x": shown["step"].tolist(), "y": (times[name] / size).tolist()}
        line = {"color": colours.INK, "width": 1.5}
        traces.append(
            {"type": "scatter", "name": name, "line": line, "hoverinfo": "skip", **points}
        )
    texts = [_summary(shown.loc[at], each[at], times, at) for at in shown.index]
    # One unseen point on each bar takes the pointer, so that a low bar is as easy to hit as any.
    tops = {"x": shown["step"].tolist(), "y": (each[shown.index].fillna(0) / size).tolist()}
    unseen = {
        "mode": "markers",
        "marker": {"opacity": 0, "color": colours.INK},
        "showlegend": False,
    }
    traces.append({"type": "scatter", "hovertext": texts, "hoverinfo": "text", **tops, **unseen})
    if (skipped := shown["skipped_updates"] > 0).any():
        points = {edge: np.compress(skipped, at).tolist() for edge, at in tops.items()}
        cross = {"symbol": "x", "size": 7, "color": colours.NAMED["worse"]}
        traces.append(_points("update skipped", cross) | points)
    xaxis = {"tickformat": "d", "automargin": True, "zeroline": False, "showgrid": False}
    xaxis |= {"dtick": 1} if len(steps) < 10 else {}
    layout = {
        "xaxis": xaxis,
        "yaxis": yaxis | {"rangemode": "tozero"},
        "barmode": "stack",
        "showlegend": True,
    }
    spec = figure(title, traces, hovermode="x", hoverdistance=-1, **layout)
    spec["layout"]["legend"] |= _LEGEND
    spec["layout"]["legend"] |= {"traceorder": "normal", "itemwidth": 30, "font": {"size": 10}}
    if metrics := model.metrics("memory"):
        start = starting_level(model.profile.summary, metrics[0].device)
        _add_memory(spec, steps, stride, metrics[0].device, start)
        if phase := peak_phase(model.profile, metrics[0].device):
            spec["layout"]["title"]["text"] += f"; {schema.LOOP_PHASE_NAMES[phase]} set the peak"
    return spec


def _points(name: str, marker: Spec) -> Spec:
    style = {"mode": "markers", "marker": marker, "hoverinfo": "skip", "cliponaxis": False}
    return {"type": "scatter", "name": name, **style}


def _bars(name: str, steps: pd.Series[int], heights: pd.Series[float], width: float) -> Spec:
    return {
        "type": "bar",
        "name": name,
        "x": steps.tolist(),
        "y": heights.tolist(),
        "width": width,
        "marker": {"color": _COLOURS[name], "line": {"width": 0}},
        "hoverinfo": "skip",
    }


def _summary(step: pd.Series[Any], ms: float, times: dict[str, pd.Series[float]], at: Any) -> str:
    lines = [f"<b>Step {step['step']}: {format_ms(ms)}</b>"]
    lines += [plain(step["input_shapes"])] if isinstance(step["input_shapes"], str) else []
    lines += [f"{name} {format_ms(time[at])}" for name, time in times.items() if time[at] > 0]
    lines += ["the gradient scaler skipped the update"] if step["skipped_updates"] > 0 else []
    return "<br>".join(lines)


def _add_memory(
    spec: Spec, steps: pd.DataFrame, stride: int, device: str, start: float | None
) -> None:
    """`start` is that of the process's or the reserved memory, which is drawn over the tensors'."""
    # Evaluation comes seldom, so each point drawn has the highest of the steps that it stands for.
    groups = np.arange(len(steps)) // stride
    evaluation = steps[f"{device}_eval_peak_bytes"].groupby(groups).max().fillna(0).to_numpy()
    steps = steps.iloc[::stride]
    peak, live = (steps[f"{device}_{level}_bytes"] for level in ("peak", "live"))
    if not (highest := max(peak.max(), evaluation.max())) > 0:
        return
    whole = steps["rss_bytes" if device == "cpu" else "cuda_reserved_bytes"]
    beyond = whole - (np.nan if start is None else start)
    size, yaxis = axis("bytes", float(np.fmax(highest, beyond.max())))
    texts = [
        f"<b>Step {step}</b><br>peak {format_bytes(high)}<br>live at its end {format_bytes(end)}"
        + f"<br>evaluation's peak {format_bytes(aside)}" * bool(aside)
        for step, high, end, aside in zip(steps["step"], peak, live, evaluation, strict=True)
    ]
    lines: list[tuple[str, pd.Series[float], Spec]] = [("peak", peak, {"dash": "dot"})]
    lines.append(("live", live, {}))
    if beyond.notna().any():
        lines.append((name := BEYOND_TENSORS[device], beyond, {"color": colours.NAMED["neutral"]}))
        texts = [
            f"{a}<br>{name} {format_bytes(b)} in all" for a, b in zip(texts, whole, strict=True)
        ]
    for name, level, style in lines:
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
                "hoverinfo": "text" if name == "live" else "skip",
            }
        )
    if (wanted := evaluation > 0).any():
        diamond = {"symbol": "diamond", "size": 7, "color": _COLOURS["evaluation"]}
        points = {"x": steps["step"][wanted].tolist(), "y": (evaluation[wanted] / size).tolist()}
        spec["data"].append(_points("evaluation's peak", diamond) | points | {"yaxis": "y2"})
        # It has the colour of evaluation's bars, whose entry serves both.
        spec["data"][-1]["showlegend"] = False
    layout = spec["layout"]
    layout["xaxis"]["anchor"] = "y2"
    layout["yaxis"]["domain"] = [0.4, 1]
    layout["yaxis2"] = yaxis | {"domain": [0, 0.3], "rangemode": "tozero", "gridcolor": _GRID}
    layout["yaxis2"] |= {"nticks": 3, "ticklabelstandoff": 6}
