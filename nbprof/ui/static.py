"""The tree as HTML with no script, for a notebook that is read without its kernel.

JupyterLab strips style sheets and `var()` colours from an untrusted notebook, so every style is
inline and text takes the page's own colour.
"""

from __future__ import annotations

import math
from html import escape

from nbprof.ui import colours, features, header
from nbprof.ui.metrics import Heading, Metric
from nbprof.ui.view_model import ViewModel, format_value

#: A larger table is cut down to its largest rows, to keep the notebook small.
MAX_ROWS = 200
_GREY = "rgba(128,128,128,0.35)"
_CLIPPED = "overflow:hidden;text-overflow:ellipsis;text-align:left"

# Where JupyterLab cannot draw the widget, this hides its complaint. It also keeps the tree in a
# copy of the notebook, whose explorer may be live in the original on the same page.
_PAIR_STYLE = """<style>
.jp-OutputArea-child:has(.nbprof-paired) + :not(:has(.nbprof-live)) { display: none !important; }
.jp-OutputArea-child:not(:has(+ * .nbprof-live)) .nbprof-paired { display: block !important; }
</style>"""


def render_html(model: ViewModel, view: str, depth: int | None, *, pair: str = "") -> str:
    """With `pair`, the tree gives way to the explorer that sets the CSS variable of that name.

    A trusted notebook prefers a widget to any fallback in the same output, even when it cannot draw
    it, so the two are separate outputs. A variable reaches across any markup and shadow roots that
    a front end puts between them.
    """
    facts = [
        f"<b>{escape(fact.text)}</b>" if fact.lead else escape(fact.text)
        for fact in features.facts(model)
    ]
    parts = [f'<div style="margin-bottom:6px">{" &nbsp;·&nbsp; ".join(facts)}</div>']
    if banner := header.banner(model):
        parts.insert(0, _remark(escape(str(banner)), colours.NAMED["worse"]))
    for finding in model.findings:
        rest = f"{finding.path}, {finding.stake}. {finding.evidence} {finding.action}"
        text = f"<b>{escape(finding.title)}</b>: {escape(rest)}"
        if finding.code:
            text += f"<details><summary>Code</summary><pre>{escape(finding.code)}</pre></details>"
        parts.append(_remark(text, colours.NAMED["backward"]))
    if line := header.budget_line(model, view):
        parts.append(f"<div>{line}</div>")
    if metrics := model.metrics(view):
        parts.append(_tree(model, metrics[0], depth))
    else:
        parts.append(_remark(escape(model.why_empty(view)), _GREY))
    parts += [_remark(escape(note), _GREY) for note in header.notes(model, view)]

    # The ignore classes keep MathJax from reading a name between dollar signs as a formula.
    classes = "nbprof-static tex2jax_ignore mathjax_ignore"
    style = "font-size:13px;line-height:22px;overflow-x:auto"
    if pair:
        classes += " nbprof-paired"
        style += f";display:var({pair},block)"
        parts.insert(0, _PAIR_STYLE)
    return f'<div class="{classes}" style="{style}">{"".join(parts)}</div>'


def _remark(html: str, colour: str) -> str:
    style = f"border-left:3px solid {colour};padding-left:8px;margin:6px 0;line-height:18px"
    return f'<div style="{style}">{html}</div>'


def _tree(model: ViewModel, metric: Metric, depth: int | None) -> str:
    outline = model.outline
    opened = model.opened(metric.view, depth)
    # Rows that start on screen have the first claim to the space.
    weights = model.weights(metric).copy()
    weights[outline.visible(opened)] += weights[0] + 1
    rows = outline.largest(weights, MAX_ROWS)

    columns = [column for column in metric.columns if column.spare < 4]
    widths = [130 if c.key == "type" or c.unit == "interval" else 70 for c in columns]
    template = " ".join(f"{width}px" for width in widths)
    grid = f"display:grid;grid-template-columns:1fr {template} 90px 44px;text-align:right"
    cells = [[_cell(column, text) for text in model.cells(column, rows)] for column in columns]
    names, shares = features.marked_names(model, metric.view), model.shares(metric)

    headings = "".join(_cell(column, column.label, column.help) for column in columns)
    html = [
        f'<div style="{grid};font-weight:600;border-bottom:1px solid {_GREY};margin-left:14px">'
        f'<span style="text-align:left">Module</span>{headings}'
        f'<span style="text-align:left;padding-left:10px">{metric.title}</span></div>'
    ]
    depths = [int(outline.depths[row]) for row in rows]
    for at, (row, below) in enumerate(zip(rows, [*depths[1:], 0], strict=True)):
        share = "" if model.is_comparison else format_value(100 * shares[row], "percent")
        line = (
            f'<div style="{grid}"><span style="{_CLIPPED}">{escape(names[row])}</span>'
            f"{''.join(column[at] for column in cells)}"
            f"{_bar(model, metric, row, shares[row])}<span>{share}</span></div>"
        )
        if below > depths[at]:
            html.append(
                f'<details{" open" * bool(opened[row])} style="margin:0 0 0 14px">'
                '<summary style="display:list-item;list-style-position:outside;cursor:pointer">'
                f"{line}</summary>"
            )
        else:
            html.append(f'<div style="margin-left:14px">{line}</div>')
            html.append("</details>" * (depths[at] - below))
    if metric.parts:
        forward, backward = (
            f'<span style="color:{colours.NAMED[phase]}">■</span> {phase}'
            for phase in ("forward", "backward")
        )
        html.append(f'<div style="text-align:right">{forward} &nbsp;{backward}</div>')
    if len(rows) < len(names):
        html.append(f"<div>These are the largest {len(rows):,} of {len(names):,} rows.</div>")
    style = f"white-space:nowrap;padding-left:4px;min-width:{290 + sum(widths)}px"
    return f'<div style="{style}">{"".join(html)}</div>'


def _cell(column: Heading, text: str, title: str = "") -> str:
    attributes = f' title="{escape(title)}"' if title else ""
    if column.key == "type":
        attributes += f' style="{_CLIPPED}"'
    return f"<span{attributes}>{escape(text)}</span>"


def _bar(model: ViewModel, metric: Metric, row: int, share: float) -> str:
    """The bar's pieces, each as a colour and a percentage of the cell's width."""
    if not math.isfinite(share) or share == 0:
        return "<span></span>"
    pieces = [(colours.of_bar(metric.measure), 100 * share)]
    if model.is_comparison:
        colour = colours.NAMED["worse" if share > 0 else "better"]
        pieces = [("transparent", 50 + 50 * min(share, 0)), (colour, 50 * abs(share))]
    elif metric.parts and (backward := model.values(metric.parts[1])[row]) > 0:
        later = 100 * share * backward / model.values(metric.measure)[row]
        pieces = [(pieces[0][0], 100 * share - later), (colours.NAMED["backward"], later)]
    spans = "".join(
        f'<span style="width:{width:.1f}%;background-color:{colour}"></span>'
        for colour, width in pieces
    )
    return f'<span style="display:flex;margin:6px 0 6px 10px">{spans}</span>'
