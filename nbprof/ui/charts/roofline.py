"""The roofline: each row's own rate against its arithmetic intensity, under the device's limits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbprof.analysis.limits import BANDWIDTH
from nbprof.analysis.roofline import FIXES, Roofline
from nbprof.errors import ProfileError
from nbprof.ui import colours
from nbprof.ui.charts.base import Spec, blank, figure, highlight, plain
from nbprof.ui.rates import format_intensity, format_rate, roof
from nbprof.ui.view_model import ViewModel, format_value
from nbprof.units import format_ms

POINTS = 500
_COLOURS = {"compute": "forward", "memory": "memory", "overhead": "backward"}
_SMALLEST, _LARGEST = 5, 20
#: Rows with less than this share of the longest's time do not stretch the vertical axis.
_IN_VIEW = 0.02
#: No point is drawn lower than this share of the roof's left end.
_FLOOR = 1e-4


def chart(
    model: ViewModel, view: str, focus: int, limit: int = POINTS, **limits: float | None
) -> Spec:
    """`limits` are `peak_flops` and `bandwidth`."""
    if model.is_comparison:
        return blank("A comparison has no roofline. Its .before and .after each have one.")
    try:
        roofline = Roofline(model.profile, **limits)
    except ProfileError as error:
        if any(value is not None for value in limits.values()):
            raise
        return blank(str(error))
    rows = roofline.own_rows
    rows = rows[(rows["efficiency"] > 0) & (rows["device"] == roofline.device)]
    if rows.empty:
        return blank(next(iter(roofline.rows["why_missing"].dropna()), "No row moved any bytes."))
    title = f"Roof: {roof(roofline)}"
    if len(rows) > limit:
        title += f". The longest {limit:,} of {len(rows):,} rows"
    rows = rows.nlargest(limit, "time_ms")

    bandwidth = roofline.limits[roofline.device, BANDWIDTH]
    peaks = [peak for d in roofline.dtypes if (peak := roofline.limits.get((roofline.device, d)))]
    shown = [*rows["intensity"][rows["flops"] > 0], *(peak / bandwidth for peak in peaks), 1.0]
    # A logarithmic axis has no 0. Rows without FLOPs stand one step left of all others, as far
    # under the roof as their bytes a second are under the bandwidth.
    powers = range(math.floor(math.log10(min(shown))) - 1, math.ceil(math.log10(max(shown))) + 1)
    zero, ends = 10.0 ** powers[0], (10 ** (powers[0] - 0.3), 3 * max(shown))
    rows = rows.assign(
        x=rows["intensity"].where(rows["flops"] > 0, zero),
        y=rows["flops_per_s"].where(rows["flops"] > 0, rows["efficiency"] * bandwidth * zero),
        area=_SMALLEST + (_LARGEST - _SMALLEST) * np.sqrt(rows["time_ms"] / rows["time_ms"].max()),
    )
    rows["y"] = rows["y"].clip(lower=_FLOOR * ends[0] * bandwidth)
    traces = [_roof(peak, bandwidth, *ends) for peak in peaks or [ends[1] * bandwidth]]
    traces += [_points(bound, own) for bound in FIXES if len(own := rows[rows["bound"] == bound])]
    xaxis = _log_axis("FLOPs per byte") | {
        "range": np.log10(ends).tolist(),
        "tickvals": [10.0**power for power in powers],
        "ticktext": ["0", *(format_intensity(10.0**power) for power in powers[1:])],
    }
    weighty = rows["y"][rows["time_ms"] >= _IN_VIEW * rows["time_ms"].max()]
    heights = [*weighty, *(height for trace in traces[: len(peaks) or 1] for height in trace["y"])]
    yaxis = _log_axis("FLOP/s") | {
        "range": [math.log10(min(heights)) - 0.4, math.log10(max(heights)) + 0.3],
        "dtick": 1,
        "exponentformat": "SI",
    }
    legend = {"x": 1, "xanchor": "right", "y": 0, "bgcolor": "rgba(0,0,0,0)"}
    legend |= {"itemsizing": "constant", "itemclick": False, "itemdoubleclick": False}
    spec = figure(title, traces, xaxis=xaxis, yaxis=yaxis, legend=legend, hovermode="closest")
    return highlight(spec, model, focus)


def _log_axis(title: str) -> Spec:
    return {"type": "log", "title": {"text": title, "standoff": 4}, "automargin": True}


def _roof(peak: float, bandwidth: float, left: float, right: float) -> Spec:
    return {
        "type": "scatter",
        "mode": "lines",
        "name": "roof",
        "x": [left, peak / bandwidth, right],
        "y": [left * bandwidth, peak, peak],
        "line": {"color": colours.NAMED["neutral"], "width": 2},
        "hoverinfo": "skip",
        "showlegend": False,
    }


def _points(bound: str, rows: Any) -> Spec:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": bound,
        "x": rows["x"].tolist(),
        "y": rows["y"].tolist(),
        "customdata": rows["path"].tolist(),
        "hovertext": list(map(_hover, rows.itertuples())),
        "hoverinfo": "text",
        "marker": {
            "color": colours.NAMED[_COLOURS[bound]],
            "size": rows["area"].tolist(),
            "opacity": 0.75,
            "line": {"width": 0},
        },
    }


def _hover(row: Any) -> str:
    rates = [format_rate(row.flops_per_s, "FLOP")] * (row.flops > 0)
    rates.append(format_rate(1e3 * row.bytes / row.time_ms, "B"))
    return (
        f"<b>{plain(row.path)}</b><br>self {format_ms(row.time_ms)}, {', '.join(rates)}<br>"
        f"{format_value(100 * row.efficiency, 'percent')} of the roof, bound by {row.bound}"
    )
