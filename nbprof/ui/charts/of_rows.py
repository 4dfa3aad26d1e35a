"""Charts of the table: the icicle and the top rows.

web/row-charts.js draws the same two from the rows that the browser holds, so that they follow the
selection with no kernel. A browser test holds the two to the same answers.
"""

from __future__ import annotations

import numpy as np

from nbprof.ui import colours
from nbprof.ui.charts.base import Spec, axis, blank, figure, plain, tail
from nbprof.ui.metrics import Metric
from nbprof.ui.view_model import ViewModel, format_value

ICICLE_ROWS = 200
ICICLE_LEVELS = 7
TOP_ROWS = 15
LABEL_LENGTH = 44
#: The room beside the longest bar for its amount, as a share of the bars' range.
AMOUNT_ROOM = 0.35


def icicle(model: ViewModel, metric: Metric, focus: int, limit: int = ICICLE_ROWS) -> Spec:
    outline, sizes = model.outline, model.sizes(metric)
    paths, names, types = model.texts("path"), model.texts("name"), model.texts("type")
    within = [row for row in outline.subtree(focus) if sizes[row] > 0]
    if not within:
        return blank(f"{paths[focus]} has no {metric.title}.")
    drawn = outline.largest(sizes, limit, within)
    rows = [*reversed(outline.ancestors(focus)), *drawn]

    title = f"{'Change in ' * model.is_comparison}{metric.title} of {paths[focus]}"
    if len(drawn) < len(within):
        title += f": the largest {len(drawn):,} of {len(within):,} rows"
    if model.is_comparison:
        change = np.sign(np.nan_to_num(model.values(f"{metric.measure}_delta")))
        percent = model.values(f"{metric.measure}_percent")
        marker = {
            "colors": np.where(np.isfinite(percent), percent, 100 * change)[rows].tolist(),
            "colorscale": colours.CHANGE_SCALE,
            "cmin": -colours.CHANGE_RANGE,
            "cmax": colours.CHANGE_RANGE,
            "colorbar": {"thickness": 8, "ticksuffix": "%", "outlinewidth": 0},
        }
    else:
        palette = model.class_colours(metric)
        marker = {"colors": [palette.get(types[row], colours.OTHER_CLASSES) for row in rows]}
    trace = {
        "type": "icicle",
        "ids": [paths[row] for row in rows],
        "parents": [paths[outline.parents[row]] if row else "" for row in rows],
        "labels": [plain(names[row]) for row in rows],
        "values": sizes[rows].tolist(),
        "text": _amounts(model, metric, metric.measure, rows),
        "hovertext": _hovers(model, metric, rows),
        "hoverinfo": "text",
        "textinfo": "label+text",
        "textfont": {"color": colours.INK},
        "marker": marker,
        "leaf": {"opacity": 1},
        "pathbar": {"thickness": 18, "textfont": {"color": colours.INK, "size": 11}},
        "branchvalues": "total",
        "level": paths[focus],
        "maxdepth": ICICLE_LEVELS,
        "sort": False,
        "tiling": {"orientation": "v"},
    }
    margin = {"l": 8, "r": 8, "t": 48 if focus else 28, "b": 8}
    return figure(title, [trace], margin=margin, uniformtext={"minsize": 10, "mode": "hide"})


def top(model: ViewModel, metric: Metric, focus: int, limit: int = TOP_ROWS) -> Spec:
    paths = model.texts("path")
    own = np.nan_to_num(model.values(model.keys(metric.own)[-1]))
    within = [row for row in model.outline.subtree(focus) if own[row] != 0]
    what = f"{'Change in self' if model.is_comparison else 'Self'} {metric.title}"
    if not within:
        return blank(f"{what} in {paths[focus]}: nothing to draw.")
    rows = sorted(within, key=lambda row: -abs(own[row]))[:limit]

    size, xaxis = axis(metric.unit, abs(own[rows[0]]))
    colour: str | list[str] = colours.of_bar(metric.measure)
    if model.is_comparison:
        colour = [colours.NAMED["worse" if own[row] > 0 else "better"] for row in rows]
    low, high = min(0, own[rows].min() / size), max(0, own[rows].max() / size)
    room = AMOUNT_ROOM * (high - low)
    xaxis |= {"range": [low and low - room, high and high + room], "visible": False}
    places = list(range(len(rows)))
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": (own[rows] / size).tolist(),
        "y": places,
        "customdata": [paths[row] for row in rows],
        "text": _amounts(model, metric, metric.own, rows),
        "hovertext": _hovers(model, metric, rows),
        "hoverinfo": "text",
        "marker": {"color": colour},
        "textposition": "outside",
        "cliponaxis": False,
        "constraintext": "none",
    }
    yaxis = {
        "tickvals": places,
        "ticktext": [tail(paths[row], LABEL_LENGTH) for row in rows],
        "range": [max(len(rows), 6) - 0.5, -0.5],
        "automargin": True,
        "showgrid": False,
        "zeroline": False,
    }
    title = f"{what} in {paths[focus]}: the largest {len(rows):,} of {len(within):,} rows"
    return figure(title, [trace], xaxis=xaxis, yaxis=yaxis, height=40 + 18 * max(len(rows), 6))


def _amounts(model: ViewModel, metric: Metric, figure: str, rows: list[int]) -> list[str]:
    """The rows' figures as text or, in a comparison, their changes."""
    values = model.values(model.keys(figure)[-1])[rows].tolist()
    return [format_value(value, metric.unit, signed=model.is_comparison) for value in values]


def _hovers(model: ViewModel, metric: Metric, rows: list[int]) -> list[str]:
    paths, types = model.texts("path"), model.texts("type")
    totals, owns = (
        _amounts(model, metric, figure, rows) for figure in (metric.measure, metric.own)
    )
    return [
        f"<b>{plain(paths[row])}</b><br>{plain(types[row])}<br>total {total}, self {own}"
        for row, total, own in zip(rows, totals, owns, strict=True)
    ]
