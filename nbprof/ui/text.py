"""The tree as plain text, for terminals and logs."""

from __future__ import annotations

import math
import shutil
import sys
import textwrap
import unicodedata
from collections import Counter
from dataclasses import replace
from itertools import accumulate

from nbprof.ui import features, header
from nbprof.ui.feature import Listing
from nbprof.ui.metrics import CLASS, Metric
from nbprof.ui.outline import check_depth
from nbprof.ui.view_model import Result, ViewModel, format_value
from nbprof.units import listed

#: A notebook's copy of the text is cut down to its largest rows, whatever the depth.
MAX_ROWS = 400
#: Without a depth, a larger table shows only its hottest path, in about this many lines.
FITTING_ROWS = 36
#: The width where there is no terminal to ask. With a depth, a log gets every column.
COLUMNS = 100
_BAR_WIDTH = 10
_NAME_WIDTH = 60
_LEAST_NAME_WIDTH = 24
_CLASS_WIDTH = 28
_SEPARATOR = "  ·  "


def render(result: Result, view: str | None = None, depth: int | None = None) -> str:
    """The header, the tree down to `depth`, then findings and notes."""
    return render_model(ViewModel(result), view, depth)


def render_model(
    model: ViewModel, view: str | None, depth: int | None, *, capped: bool = False
) -> str:
    """With `capped`, the rows are limited to `MAX_ROWS` even when a depth is given."""
    view = model.resolve(view)
    check_depth(depth)
    terminal = _terminal_width()
    width = terminal or (COLUMNS if depth is None else sys.maxsize)

    def sentence(text: str) -> str:
        # In a log, a remark stays on one line, so that it can be searched for.
        line = prose(text)
        return textwrap.fill(line, terminal, subsequent_indent="  ") if terminal else line

    lines = [
        sentence(str(header.banner(model) or "")),
        *_joined([fact.text for fact in features.facts(model)], width),
        *_joined(header.budget_line(model, view).split(_SEPARATOR), width),
    ]
    if metrics := model.metrics(view):
        lines += _table(model, metrics[0], depth, capped, width)
    else:
        lines.append(sentence(model.why_empty(view)))
    remarks = []
    for finding in model.findings:
        words = replace(finding, code="")
        remarks.append(sentence(f"Finding: {words} This {finding.stake}."))
        if finding.code:  # Not indented or wrapped, so that it can be pasted.
            remarks += ["", *map(_printable, finding.code.split("\n")), ""]
    remarks += [sentence(f"Note: {note}") for note in header.notes(model, view)]
    listings = (render_listing(listing, width) for listing in features.listings(model, view))
    blocks = ["\n".join(filter(None, lines)), *listings, "\n".join(remarks).rstrip()]
    return "\n\n".join(filter(None, blocks))


def _terminal_width() -> int:
    """0 unless the output is a terminal: readline sets $COLUMNS for a pipe or a kernel too."""
    return shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else 0


def _joined(items: list[str], width: int) -> list[str]:
    """The items in as few lines as hold them."""
    lines: list[str] = []
    for item in map(_printable, items):
        if lines and _width(lines[-1] + _SEPARATOR + item) <= width:
            lines[-1] += _SEPARATOR + item
        else:
            lines.append(item)
    return lines


def _table(
    model: ViewModel, metric: Metric, depth: int | None, capped: bool, width: int
) -> list[str]:
    outline, weights = model.outline, model.weights(metric)
    rows = [row for row, level in enumerate(outline.depths) if depth is None or level <= depth]
    ending = []
    if depth is None and len(rows) > FITTING_ROWS:
        rows = outline.trimmed(model.opened(metric.view, None), weights, FITTING_ROWS)
        ending = [
            f"{len(rows):,} of {len(model.df):,} rows. to_text(depth=N) or --depth N opens more."
        ]
    elif capped and len(rows) > MAX_ROWS:
        ending = [f"These are the largest {MAX_ROWS} of {len(rows):,} rows; .df has all."]
        rows = outline.largest(weights, MAX_ROWS, rows)

    names = ["Module", *_branches(model, metric.view, rows)]
    bars = _change_bars if model.is_comparison else _share_bars
    legend = " █fwd ▒bwd" if metric.parts else ""
    last = [metric.title + legend, *bars(model, metric, rows)]
    columns = {
        column: _aligned(
            [column.label, *(_clipped(cell, _CLASS_WIDTH) for cell in model.cells(column, rows))],
            left=column.unit == "text",
        )
        for column in metric.columns
    }

    def room() -> int:
        return width - sum(2 + max(map(_width, cells)) for cells in (*columns.values(), last))

    for spare in (4, 3, 2, 1):
        if room() < max(map(_width, names)):
            columns = {column: cells for column, cells in columns.items() if column.spare != spare}
    # A replaced layer is said in full where its cell is clipped, or its row or column left out.
    shown = {cell.strip() for cells in columns.values() for cell in cells}
    swaps = dict.fromkeys(map(_printable, model.cells(CLASS, model.replaced)))
    if unseen := [swap for swap in swaps if swap not in shown]:
        ending.append(f"Replaced: {listed(unseen)}.")
    names = _aligned([_clipped(name, max(room(), _LEAST_NAME_WIDTH)) for name in names], left=True)
    table = zip(names, *columns.values(), last, strict=True)
    return ["  ".join(cells).rstrip() for cells in table] + ending


def render_listing(listing: Listing, width: int) -> str:
    """Where the listing is too wide, its widest columns are clipped."""
    table = zip(listing.headings, *listing.rows, strict=True)
    columns = [list(map(_printable, cells)) for cells in table]
    tail = [[_clipped(cell, width) for cell in columns.pop()]] if listing.runs_on else []
    widths = [max(map(_width, cells)) for cells in columns]
    longest = max(widths)
    while longest > _LEAST_NAME_WIDTH and sum(min(w, longest) + 2 for w in widths) - 2 > width:
        longest -= 1

    def fitted(heading: str, cell: str) -> str:
        # The end of a path says the most.
        return (
            _clipped(cell[::-1], longest)[::-1] if heading == "Module" else _clipped(cell, longest)
        )

    columns = [
        _aligned([fitted(cells[0], cell) for cell in cells], left=cells[0] not in listing.numbers)
        for cells in columns
    ]
    lines = ("  ".join(cells).rstrip() for cells in zip(*columns, *tail, strict=True))
    # Only a terminal would break a line that runs on.
    edge = _terminal_width() or sys.maxsize
    return "\n".join([prose(listing.title), *(_clipped(line, edge) for line in lines)])


def _branches(model: ViewModel, view: str, rows: list[int]) -> list[str]:
    """Each name behind the lines that tie it to its parent. One that hides children says so."""
    outline, names = model.outline, features.marked_names(model, view)
    last_child = {outline.parents[row]: row for row in rows}
    shown = Counter(outline.parents[row] for row in rows)
    indents: dict[int, str] = {}
    labels = []
    for row in rows:
        parent = outline.parents[row]
        is_last = last_child[parent] == row
        branch, trunk = ("", "") if parent < 0 else ("└─ ", "   ") if is_last else ("├─ ", "│  ")
        indent = indents.get(parent, "")
        indents[row] = indent + trunk
        children = len(outline.children[row])
        some = f" ({shown[row]:,} of {children:,})" if 0 < shown[row] < children else ""
        labels.append(indent + branch + _clipped(names[row], _NAME_WIDTH) + some)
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
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
    )


def _printable(text: str) -> str:
    """Spell out line breaks and terminal escapes, which would otherwise act on the screen."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _clipped(text: str, width: int) -> str:
    text = _printable(text)
    if _width(text) <= width:
        return text
    ends = accumulate(map(_width, text))
    return text[: sum(end < width for end in ends)] + "…"


def prose(text: str) -> str:
    """`text` on one line."""
    return _printable(" ".join(text.split()))
