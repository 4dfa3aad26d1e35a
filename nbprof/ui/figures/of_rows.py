"""Charts of the table: the icicle and the top rows.

web/figures.js draws the same two from the rows that the browser holds, so that they follow the
selection with no kernel. A browser test holds the two to the same answers.
"""

from __future__ import annotations

import numpy as np

from nbprof.ui import colours
from nbprof.ui.figures.base import Spec, axis, blank, figure, plain
from nbprof.ui.lenses import Lens
from nbprof.ui.sheet import Sheet, format_value

ICICLE_ROWS = 200
ICICLE_LEVELS = 7
TOP_ROWS = 15
LABEL_LENGTH = 44


def icicle(sheet: Sheet, lens: Lens, focus: int, limit: int = ICICLE_ROWS) -> Spec:
    outline, sizes = sheet.outline, sheet.sizes(lens)
    paths, names, types = sheet.texts("path"), sheet.texts("name"), sheet.texts("type")
    within = [row for row in outline.subtree(focus) if sizes[row] > 0]
    if not within:
        return blank(f"{paths[focus]} has no {lens.title}.")
    drawn = outline.largest(sizes, limit, within)
    rows = [*reversed(outline.ancestors(focus)), *drawn]

    title = f"{'Change in ' * sheet.is_comparison}{lens.title} of {paths[focus]}"
    if len(drawn) < len(within):
        title += f": the largest {len(drawn):,} of {len(within):,} rows"
    if sheet.is_comparison:
        change = np.sign(np.nan_to_num(sheet.values(f"{lens.measure}_delta")))
        percent = sheet.values(f"{lens.measure}_percent")
        marker = {
            "colors": np.where(np.isfinite(percent), percent, 100 * change)[rows].tolist(),
            "colorscale": colours.CHANGE_SCALE,
            "cmin": -colours.CHANGE_RANGE,
            "cmax": colours.CHANGE_RANGE,
            "colorbar": {"thickness": 8, "ticksuffix": "%", "outlinewidth": 0},
        }
    else:
        palette = sheet.class_colours(lens)
        marker = {"colors": [palette.get(types[row], colours.OTHER_CLASSES) for row in rows]}
    trace = {
        "type": "icicle",
        "ids": [paths[row] for row in rows],
        "parents": [paths[outline.parents[row]] if row else "" for row in rows],
        "labels": [plain(names[row]) for row in rows],
        "values": sizes[rows].tolist(),
        "text": _amounts(sheet, lens, lens.measure, rows),
        "hovertext": _hovers(sheet, lens, rows),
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
    margin = {"l": 8, "r": 8, "t": 54 if focus else 34, "b": 8}
    return figure(title, [trace], margin=margin, uniformtext={"minsize": 10, "mode": "hide"})


def top(sheet: Sheet, lens: Lens, focus: int, limit: int = TOP_ROWS) -> Spec:
    paths = sheet.texts("path")
    own = np.nan_to_num(sheet.values(sheet.keys(lens.own)[-1]))
    within = [row for row in sheet.outline.subtree(focus) if own[row] != 0]
    what = f"{'Change in self' if sheet.is_comparison else 'Self'} {lens.title}"
    if not within:
        return blank(f"{what} in {paths[focus]}: nothing to draw.")
    rows = sorted(within, key=lambda row: -abs(own[row]))[:limit]

    size, xaxis = axis(lens.unit, abs(own[rows[0]]))
    colour: str | list[str] = colours.of_bar(lens.measure)
    if sheet.is_comparison:
        colour = [colours.NAMED["worse" if own[row] > 0 else "better"] for row in rows]
    places = list(range(len(rows)))
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": (own[rows] / size).tolist(),
        "y": places,
        "customdata": [paths[row] for row in rows],
        "text": _amounts(sheet, lens, lens.own, rows),
        "hovertext": _hovers(sheet, lens, rows),
        "hoverinfo": "text",
        "marker": {"color": colour},
        "constraintext": "none",
    }
    yaxis = {
        "tickvals": places,
        "ticktext": [plain(_tail(paths[row])) for row in rows],
        "autorange": "reversed",
        "automargin": True,
        "showgrid": False,
        "zeroline": False,
    }
    title = f"{what} in {paths[focus]}: the largest {len(rows):,} of {len(within):,} rows"
    return figure(title, [trace], xaxis=xaxis, yaxis=yaxis, height=70 + 18 * max(len(rows), 3))


def _tail(path: str) -> str:
    return path if len(path) <= LABEL_LENGTH else "…" + path[1 - LABEL_LENGTH :]


def _amounts(sheet: Sheet, lens: Lens, metric: str, rows: list[int]) -> list[str]:
    """The rows' figures as text or, in a comparison, their changes."""
    values = sheet.values(sheet.keys(metric)[-1])[rows].tolist()
    return [format_value(value, lens.unit, signed=sheet.is_comparison) for value in values]


def _hovers(sheet: Sheet, lens: Lens, rows: list[int]) -> list[str]:
    paths, types = sheet.texts("path"), sheet.texts("type")
    totals, owns = (_amounts(sheet, lens, metric, rows) for metric in (lens.measure, lens.own))
    return [
        f"<b>{plain(paths[row])}</b><br>{plain(types[row])}<br>total {total}, self {own}"
        for row, total, own in zip(rows, totals, owns, strict=True)
    ]
