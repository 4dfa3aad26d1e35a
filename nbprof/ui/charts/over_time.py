"""Charts along the cell's clock: the timeline, and memory.

Each point carries its row's path as `customdata`, which is how a selection is highlighted.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from nbprof.ui import colours
from nbprof.ui.charts.base import (
    BEYOND_TENSORS,
    Spec,
    axis,
    blank,
    figure,
    plain,
    starting_level,
    tail,
    wrapped,
)
from nbprof.ui.charts.spans import nest_backward, stack
from nbprof.ui.view_model import ViewModel
from nbprof.units import format_bytes, format_ms

TIMELINE_SPANS = 1500
MEMORY_POINTS = 2000
_OWNERS_SHOWN = 4
_EDGED_SHARE = 0.004
_EDGE = "rgba(28,33,40,0.5)"


def timeline(model: ViewModel, view: str, limit: int = TIMELINE_SPANS) -> Spec:
    """Spans by thread and, in the CUDA view, by stream as well."""
    profile = model.profile
    spans = profile.timeline
    if view == "cuda" and not model.metrics(view):
        return blank(model.why_empty(view))
    if view != "cuda":
        spans = spans[spans["device"] == "cpu"]
    if spans.empty:
        return blank(profile.summary.timeline_note or "This profile has no timeline.")

    spans = nest_backward(spans, model)
    # Threads and streams share the limit, or short kernels would lose to every host span.
    each = max(1, limit // spans["device"].nunique()) if len(spans) > limit else limit
    drawn = spans.sort_values("duration_ms", ascending=False, kind="stable").groupby("device")
    shown = drawn.head(each).sort_values(["device", "start_ms"], kind="stable")
    levels, lanes = stack(shown)
    end = float((shown["start_ms"] + shown["duration_ms"]).max())
    size, xaxis = axis("ms", end)
    xaxis["range"] = [0, end / size]
    names = dict(zip(model.texts("path"), model.texts("name"), strict=True))
    traces = [
        _span_trace(str(phase), group, names, size, end)
        for phase, group in shown.assign(level=levels).groupby("phase", sort=False)
    ]

    title = "Timeline after the change" if model.is_comparison else "Timeline"
    if len(shown) < len(spans):
        title += f": the longest {len(shown):,} of {len(spans):,} spans"
    if note := profile.summary.timeline_note:
        xaxis["title"] = {"text": wrapped(note, 80), "font": {"size": 10}}
    yaxis = {
        "tickvals": list(lanes.values()),
        "ticktext": [plain(lane) for lane in lanes],
        "range": [max(levels) + 0.7, -0.7],
        "automargin": True,
        "fixedrange": True,
        "showgrid": False,
        "zeroline": False,
    }
    return figure(
        title,
        traces,
        xaxis=xaxis,
        yaxis=yaxis,
        barmode="overlay",
        showlegend=len(traces) > 1,
        uniformtext={"minsize": 8, "mode": "hide"},
        meta={"leastHeight": min(700, 80 + round(16 * max(levels)))},
        height=min(700, 110 + round(20 * max(levels))),
    )


def _span_trace(
    phase: str, spans: pd.DataFrame, names: dict[str, str], size: float, end: float
) -> Spec:
    pairs = list(zip(spans["path"].tolist(), spans["duration_ms"].tolist(), strict=True))
    is_backward = phase == "backward"
    fill = colours.CLASSES[is_backward]
    return {
        "type": "bar",
        "name": plain(phase),
        "orientation": "h",
        "base": (spans["start_ms"] / size).tolist(),
        "x": (spans["duration_ms"] / size).tolist(),
        "y": spans["level"].tolist(),
        "width": 0.9,
        "customdata": [path for path, _ in pairs],
        # The layout's `uniformtext` hides a name until a zoom makes room for it.
        "text": [plain(names.get(path, path)) for path, _ in pairs],
        "textposition": "inside",
        "insidetextanchor": "start",
        "textangle": 0,
        "textfont": {"color": colours.INK},
        "hovertext": [f"<b>{plain(path)}</b><br>{format_ms(ms)}" for path, ms in pairs],
        "hoverinfo": "text+name",
        "meta": {"edge": _EDGE},
        "marker": {
            "color": fill,
            # An edge parts wide spans. On a narrow one it takes the fill, and keeps it visible.
            "line": {
                "width": 0.6,
                "color": [_EDGE if ms >= _EDGED_SHARE * end else fill for _, ms in pairs],
            },
        },
        "selected": {"marker": {"color": colours.NAMED["backward" if is_backward else "forward"]}},
        # A paler fill, where a see-through one would hide its label on a dark page.
        "unselected": {
            "marker": {"color": colours.DIMMED[is_backward], "opacity": 1},
            "textfont": {"color": colours.INK},
        },
    }


def memory(model: ViewModel, device: str, limit: int = MEMORY_POINTS) -> Spec:
    """The rise in tensor memory, with the peak and the rows that owned it."""
    curves = [p.memory_timeline[p.memory_timeline["device"] == device] for p in model.profiles]
    points = curves[0]
    beyond = _beyond_tensors(model, device)
    if points.empty and beyond.empty:
        missing = model.profile.summary.missing
        reason = missing.get("memory")
        if device == "cuda":
            reason = reason or missing.get("cuda_memory") or missing.get("cuda")
        return blank(reason or f"This profile has no {model.device_name(device)} memory over time.")

    end = max(float(curve["time_ms"].max()) for curve in (*curves, beyond) if not curve.empty)
    time_size, xaxis = axis("ms", end)
    xaxis["range"] = [0, 1.01 * end / time_size]
    size, yaxis = axis("bytes", max(float(x["bytes"].max()) for x in (points, beyond) if len(x)))

    def line(curve: pd.DataFrame, name: str, colour: str) -> Spec:
        curve = _thinned(curve, limit)
        pairs = zip(curve["path"].fillna("").tolist(), curve["bytes"].tolist(), strict=True)
        return {
            "type": "scatter",
            "name": name,
            "x": (curve["time_ms"] / time_size).tolist(),
            "y": (curve["bytes"] / size).tolist(),
            "hovertext": [f"<b>{format_bytes(n)}</b><br>{plain(path)}" for path, n in pairs],
            "hoverinfo": "text",
            "mode": "lines",
            "line": {"shape": "hv", "width": 1.5, "color": colour},
        }

    whole = line(beyond, BEYOND_TENSORS[device], colours.NAMED["neutral"])
    if points.empty:
        title = f"{BEYOND_TENSORS[device].capitalize()} memory above its starting level"
        return figure(title, [whole], xaxis=xaxis, yaxis=yaxis)

    peak = points.iloc[int(points["bytes"].to_numpy().argmax())]
    shown = _thinned(points, limit)
    traces = [
        line(shown, "after" if model.is_comparison else "tensors", colours.NAMED["memory"])
        | {
            "customdata": shown["path"].fillna("").tolist(),
            "fill": "tozeroy",
            "fillcolor": "rgba(149,128,216,0.18)",
            # Markers appear only on the points of a selected row.
            "mode": "lines+markers",
            "marker": {"opacity": 0, "size": 3.5, "color": colours.NAMED["backward"]},
            "selected": {"marker": {"opacity": 1}},
            "unselected": {"marker": {"opacity": 0}},
        },
        *(line(curve, "before", colours.NAMED["neutral"]) for curve in curves[1:]),
        *([whole] if len(beyond) else []),
    ]

    text, paths = _peak_label(ViewModel(model.profile), device, peak["bytes"], peak["path"])
    # Below the axis, the label covers no part of the curve, however small the chart.
    corner = {"xref": "paper", "x": 0, "xanchor": "left", "yref": "paper", "y": 0, "yanchor": "top"}
    label = {"text": text, "align": "left", "showarrow": False, "yshift": -20, **corner}
    at = float(peak["time_ms"] / time_size)
    mark = {"type": "line", "x0": at, "x1": at, "y0": 0, "y1": float(peak["bytes"] / size)}
    title = f"{model.device_name(device)} tensor memory above its starting level"
    if len(shown) < len(points):
        title += f": {len(shown):,} of {len(points):,} points"
    return figure(
        title,
        traces,
        xaxis=xaxis,
        yaxis=yaxis,
        annotations=[label | {"captureevents": True}],
        shapes=[mark | {"line": {"color": colours.NAMED["worse"], "width": 1.2, "dash": "dot"}}],
        margin={"l": 8, "r": 8, "t": 28, "b": 26 + 15 * len(paths)},
        meta={"labelPaths": paths},
        showlegend=len(traces) > 1,
    )


def _beyond_tensors(model: ViewModel, device: str) -> pd.DataFrame:
    """The process's memory above its start, or a device's reserve above its tensors' start."""
    profile = model.profile
    curve = profile.process_timeline[profile.process_timeline["device"] == device]
    start = starting_level(profile.summary, device)
    if model.is_comparison or start is None:
        return curve.iloc[:0]
    return curve.assign(bytes=curve["bytes"] - start)


def _peak_label(model: ViewModel, device: str, peak: float, path: object) -> tuple[str, list[str]]:
    """The peak and its largest owners as lines of text, and the path that each line names."""
    running = path if isinstance(path, str) else ""
    lines = [f"<b>Peak {format_bytes(peak)}</b>" + (running and f" in {tail(running, 40)}")]
    owners, totals = model.owners(device, _OWNERS_SHOWN), model.values(f"{device}_at_peak_bytes")
    for owner, own in owners:
        total = format_bytes(totals[model.outline.position[owner]])
        # The figures come first, as a narrow chart cuts off a line's end.
        lines.append(f"self {format_bytes(own)}, total {total}: {tail(owner, 28)}")
    return "<br>".join(lines), [running, *(owner for owner, _ in owners)]


def _thinned(curve: pd.DataFrame, limit: int) -> pd.DataFrame:
    """At most `limit` points: the highest and the lowest of each stretch."""
    if len(curve) <= limit:
        return curve
    sizes = curve["bytes"].to_numpy()
    stretches = np.array_split(np.arange(len(curve)), max(1, limit // 2))
    keep = {int(rows[pick(sizes[rows])]) for rows in stretches for pick in (np.argmin, np.argmax)}
    return curve.iloc[sorted(keep)]
