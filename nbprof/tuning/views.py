"""The result of tuning as text, as Markdown, and as a chart that needs no script."""

from __future__ import annotations

import math
import textwrap
from dataclasses import dataclass, replace
from html import escape

from nbprof.tuning.row import Row
from nbprof.ui import colours, markdown, text
from nbprof.ui.feature import Listing
from nbprof.units import MISSING, format_bytes, format_error, format_factor, format_ms

_HEADINGS = ("Change", "Status", "Speed-up", "95% interval", "Total", "Error", "Remark")
_GREY = "rgba(128,128,128,0.35)"
_ORDER = ("faster", "smaller", "same", "slower", "differs", "failed", "skipped")
_COLOURS = {"faster": "better", "smaller": "memory", "slower": "worse"}


@dataclass(frozen=True)
class Report:
    goal: str
    rows: list[Row]
    original: Row
    #: The best combination, unless nothing helped.
    best: Row | None
    code: str
    notes: list[str]

    @property
    def tried(self) -> list[Row]:
        """Those that were tried, after their combination if that has several."""
        rows = [row for row in self.rows if row.status != "skipped"]
        if self.best and sum(row.chosen for row in rows) > 1:
            return [replace(self.best, change="together", reason="", chosen=True), *rows]
        return rows

    @property
    def skipped(self) -> list[Row]:
        return [row for row in self.rows if row.status == "skipped"]


def ranked(rows: list[Row], goal: str) -> list[Row]:
    def rank(row: Row) -> tuple[int, float]:
        cost = -row.speedup if goal == "time" else row.total_bytes
        is_aim = goal == "memory" and row.status == "smaller"
        return -1 if is_aim else _ORDER.index(row.status), 0 if math.isnan(cost) else cost

    return sorted(rows, key=rank)


def reason(row: Row) -> str:
    """Why it has its status, and what else a reader should know of it."""
    parts = [f"{row.reason[:-1]}: {row.message}" if row.message else row.reason]
    if row.runs_to_repay > 0:
        runs = f"{row.runs_to_repay:,.0f} run{'s repay' if row.runs_to_repay > 1 else ' repays'}"
        parts.append(f"It compiles for {format_ms(row.compile_ms)}, which {runs}.")
    if row.checked_without_dropout:
        parts.append("It was checked with dropout off.")
    if row.change == "cudnn_benchmark" and row.status == "same":
        parts.append("torch keeps the algorithms it has chosen, so a new process may still gain.")
    return " ".join(filter(None, parts))


def _headline(report: Report) -> list[str]:
    """The verdict, and then its figures."""
    best, original = report.best, report.original
    if best is None:
        verdict = "Nothing helped" if report.tried else "No change was tried"
        total = [f"total {format_bytes(original.total_bytes)}"] * (original.total_bytes > 0)
        return [verdict, f"{format_ms(original.ms_before)} a run", *total]
    speed = memory = ""
    if best.ms_before > 0:
        speed = f"{_factor(best.speedup)} as fast ({_interval(best)})"
    if original.total_bytes > 0 and best.total_bytes > 0:
        change = f"{round(100 * (best.total_bytes / original.total_bytes - 1)):+}%"
        memory = f"total {format_bytes(original.total_bytes)} → {format_bytes(best.total_bytes)}"
        memory += f" ({change.replace('+0%', '0%')})"
    times = speed and f"{format_ms(best.ms_before)} → {format_ms(best.ms_after)}"
    error = (
        f"results differ by {format_error(best.max_error)}" if best.max_error else "same results"
    )
    facts = [speed, times, memory] if report.goal == "time" else [memory, speed, times]
    return [*filter(None, facts), error]


def _factor(ratio: float) -> str:
    if math.isnan(ratio):
        return MISSING
    return f"{ratio:.2f}×" if 0.1 <= ratio < 10 else format_factor(ratio)


def _interval(row: Row) -> str:
    if math.isnan(row.speedup_low):
        return MISSING
    return f"{_factor(row.speedup_low)} to {_factor(row.speedup_high)}"


def _cells(row: Row) -> list[str]:
    figures = _factor(row.speedup), _interval(row), format_bytes(row.total_bytes)
    name = f"{row.change} ✓" if row.chosen else row.change
    return [name, row.status, *figures, format_error(row.max_error), reason(row)]


def _listing(report: Report) -> Listing:
    title = "Each change alone, against the original." + " ✓ is in the code." * bool(report.best)
    return Listing(title, _HEADINGS, list(map(_cells, report.tried)), _HEADINGS[2:6], runs_on=True)


def _skipped(report: Report) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for row in report.skipped:
        by_reason.setdefault(reason(row), []).append(row.change)
    return [f"{', '.join(names)}: {why}" for why, names in by_reason.items()]


def as_text(report: Report) -> str:
    blocks = [
        "  ·  ".join(_headline(report)),
        text.render_listing(_listing(report), 2 * text.COLUMNS) if report.tried else "",
        "\n".join(f"Skipped {text.prose(line)}" for line in _skipped(report)),
        "\n".join(f"Note: {text.prose(note)}" for note in report.notes),
        report.code and f"Run this once, before the code:\n\n{report.code}",
    ]
    return "\n\n".join(filter(None, blocks))


def as_markdown(report: Report) -> str:
    verdict, *facts = map(markdown.plain, _headline(report))
    blocks = [
        " · ".join([f"**{verdict}**", *facts]),
        markdown.render_listing(_listing(report)) if report.tried else "",
        report.code
        and f"Run this once, before the code:\n\n{textwrap.indent(report.code, '    ')}",
        report.skipped and "Skipped:",
        "\n".join(f"- {markdown.plain(line)}" for line in _skipped(report)),
        *(f"Note: {markdown.plain(note)}" for note in report.notes),
    ]
    return "\n\n".join(str(block) for block in blocks if block)


def as_html(report: Report) -> str:
    """Every style is inline, since JupyterLab strips style sheets from an untrusted notebook."""
    verdict, *facts = map(escape, _headline(report))
    parts = [f"<div>{' &nbsp;·&nbsp; '.join([f'<b>{verdict}</b>', *facts])}</div>"]
    remark = f"border-left:3px solid {_GREY};padding-left:8px;margin:6px 0;line-height:18px"
    parts += [f'<div style="{remark}">{escape(note)}</div>' for note in report.notes]
    if report.tried:
        parts.append(_chart(report))
    if skipped := _skipped(report):
        lines = "".join(f"<div>{escape(line)}</div>" for line in skipped)
        parts.append(
            '<details style="opacity:0.7"><summary style="display:list-item;cursor:pointer">'
            f"{len(report.skipped)} skipped</summary>{lines}</details>"
        )
    if report.code:
        style = "margin:2px 0;padding:8px 10px;border-radius:3px;overflow-x:auto;user-select:all"
        style += ";white-space:pre;line-height:18px;background-color:rgba(128,128,128,0.1)"
        parts.append('<div style="margin-top:6px">Run this once, before the code:</div>')
        parts.append(f'<pre style="{style}">{escape(report.code)}</pre>')
    classes = "nbprof-static nbprof-tuning tex2jax_ignore mathjax_ignore"
    style = "font-size:13px;line-height:22px;overflow-x:auto"
    return f'<div class="{classes}" style="{style}">{"".join(parts)}</div>'


def _chart(report: Report) -> str:
    """A bar for each change: its speed-up or its total, beside a line for the original's."""
    is_time = report.goal == "time"
    rows = report.tried
    values = [row.speedup if is_time else row.total_bytes for row in rows]
    mark = 1.0 if is_time else report.original.total_bytes
    full = 1.1 * max([value for value in (mark, *values) if value > 0], default=1)
    grid = "display:grid;grid-template-columns:150px 56px 76px 124px 80px 64px 1fr"
    grid += ";column-gap:10px;min-width:720px;max-width:900px"
    title = "Speed-up" if is_time else "Total memory"
    lines = [_line(f"{grid};font-weight:600;border-bottom:1px solid {_GREY}", _HEADINGS, "")]
    for row, value in zip(rows, values, strict=True):
        colour = colours.NAMED[_COLOURS.get(row.status, "neutral")]
        layers = [_layer(0, value / full, 5, colour), _layer(mark / full, mark / full, 0, "gray")]
        if is_time:
            layers.append(
                _layer(row.speedup_low / full, row.speedup_high / full, 10.5, "currentcolor")
            )
        bar = f'<span title="{title}" style="display:block;height:22px">{"".join(layers)}</span>'
        lines.append(
            _line(grid + ";font-weight:600" * (row.change == "together"), _cells(row), bar)
        )
    return f'<div style="margin:6px 0">{"".join(lines)}</div>'


def _layer(start: float, end: float, inset: float, colour: str) -> str:
    """A box across a share of the bar's cell. The layers of a cell lie on top of each other."""
    left, width = (100 * start, 100 * (min(end, 1) - start)) if 0 <= start <= end else (0, 0)
    box = f"margin-left:{left:.1f}%;width:{width:.1f}%;min-width:{int(end > 0)}px"
    box += f";height:{22 - 2 * inset}px;background-color:{colour}"
    return (
        f'<span style="display:block;height:0"><span style="display:block;padding-top:{inset}px">'
        f'<span style="display:block;{box}"></span></span></span>'
    )


def _line(style: str, cells: list[str] | tuple[str, ...], bar: str) -> str:
    name, status, *figures, remark = map(escape, cells)
    numbers = "".join(f'<span style="text-align:right">{figure}</span>' for figure in figures)
    below = '<div style="margin:0 0 4px 16px;line-height:18px;opacity:0.7">'
    return (
        f'<div style="{style}"><span style="overflow-wrap:anywhere">{name}</span>'
        f"<span>{status}</span>{numbers}{bar}</div>"
        + (f"{below}{remark}</div>" if remark and bar else "")
    )
