"""The tree as plain text, for terminals and logs."""

from __future__ import annotations

import math
import unicodedata

from nbprof.ui import features, header
from nbprof.ui.feature import Listing
from nbprof.ui.metrics import Metric
from nbprof.ui.outline import check_depth
from nbprof.ui.view_model import Result, ViewModel, format_value

#: Without a depth, a larger table is cut down to its largest rows.
MAX_ROWS = 400
_BAR_WIDTH = 10
_NAME_WIDTH = 60


def render(result: Result, view: str | None = None, depth: int | None = None) -> str:
    """The header, the tree down to `depth`, then findings and notes."""
    return render_model(ViewModel(result), view, depth)


def render_model(
    model: ViewModel, view: str | None, depth: int | None, *, capped: bool = False
) -> str:
    """With `capped`, the limit on rows also holds when a depth is given."""
    view = model.resolve(view)
    check_depth(depth)
    lines = [
        prose(str(header.banner(model) or "")),
        _printable("  ·  ".join(fact.text for fact in features.facts(model))),
    ]
    if metrics := model.metrics(view):
        if view == "memory":
            lines.append(header.budget_line(model, metrics[0].device))
        lines += _table(model, metrics[0], depth, capped or depth is None)
    else:
        lines.append(prose(model.why_empty(view)))
    remarks = [
        f"Finding: {finding} This {header.saving(finding)}." for finding in model.findings
    ] + [f"Note: {note}" for note in header.notes(model, view)]
    listings = map(_listing, features.listings(model, view))
    blocks = ["\n".join(filter(None, lines)), *listings, "\n".join(map(prose, remarks))]
    return "\n\n".join(filter(None, blocks))


def _table(model: ViewModel, metric: Metric, depth: int | None, capped: bool) -> list[str]:
    depths = model.outline.depths
    wanted = [row for row in range(len(depths)) if depth is None or depths[row] <= depth]
    rows = model.outline.largest(model.weights(metric), MAX_ROWS, wanted) if capped else wanted

    columns = [_aligned(["Module", *_branches(model, rows)], left=True)]
    for column in metric.columns:
        cells = [_clipped(cell) for cell in model.cells(column, rows)]
        columns.append(_aligned([column.label, *cells], left=column.unit == "text"))
    bars = _change_bars if model.is_comparison else _share_bars
    legend = " (█ forward ▒ backward)" if metric.parts else ""
    columns.append([metric.title + legend, *bars(model, metric, rows)])

    lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    if len(rows) < len(wanted):
        lines.append(f"These are the largest {len(rows):,} of {len(wanted):,} rows; .df has all.")
    return lines


def _listing(listing: Listing) -> str:
    columns = [
        _aligned([_clipped(cell) for cell in cells], left=cells[0] not in listing.numbers)
        for cells in zip(listing.headings, *listing.rows, strict=True)
    ]
    lines = ("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))
    return "\n".join([prose(listing.title), *lines])


def _branches(model: ViewModel, rows: list[int]) -> list[str]:
    """Each row's name behind the lines that tie it to its parent."""
    parents, names = model.outline.parents, features.marked_names(model)
    last_child = {parents[row]: row for row in rows}
    indents: dict[int, str] = {}
    labels = []
    for row in rows:
        parent = parents[row]
        is_last = last_child[parent] == row
        branch, trunk = ("", "") if parent < 0 else ("└─ ", "   ") if is_last else ("├─ ", "│  ")
        indent = indents.get(parent, "")
        indents[row] = indent + trunk
        labels.append(indent + branch + _clipped(names[row]))
    return labels


def _share_bars(model: ViewModel, metric: Metric, rows: list[int]) -> list[str]:
    shares, totals = model.shares(metric), model.values(metric.measure)
    bars = []
    for row in rows:
        length = round(_BAR_WIDTH * shares[row]) if math.isfinite(shares[row]) else 0
        backward = model.values(metric.parts[1])[row] if metric.parts else 0
        shaded = round(length * backward / totals[row]) if length and backward > 0 else 0
        bar = "█" * (length - shaded) + "▒" * shaded
        bars.append(f"{format_value(100 * shares[row], 'percent'):>5} {bar}")
    return bars


def _change_bars(model: ViewModel, metric: Metric, rows: list[int]) -> list[str]:
    half = _BAR_WIDTH // 2
    shares = model.shares(metric)[rows].tolist()
    lengths = [round(half * share) if math.isfinite(share) else 0 for share in shares]
    return [f"{'█' * -length:>{half}}│{'█' * length}" for length in lengths]


def _aligned(cells: list[str], *, left: bool) -> list[str]:
    widths = [_width(cell) for cell in cells]
    widest = max(widths)
    gaps = [" " * (widest - width) for width in widths]
    return [cell + gap if left else gap + cell for cell, gap in zip(cells, gaps, strict=True)]


def _width(text: str) -> int:
    """Columns on a terminal, where East Asian characters take two."""
    return sum(
        0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
    )


def _printable(text: str) -> str:
    """Spell out line breaks and terminal escapes, which would otherwise act on the screen."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _clipped(text: str) -> str:
    text = _printable(text)
    return text if len(text) <= _NAME_WIDTH else text[: _NAME_WIDTH - 1] + "…"


def prose(text: str) -> str:
    """One line for each remark, so that a log can be searched for it."""
    return _printable(" ".join(text.split()))
