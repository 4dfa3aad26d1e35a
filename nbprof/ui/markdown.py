"""A short report in GitHub's Markdown, for a pull request."""

from __future__ import annotations

import html
import re
import textwrap
from dataclasses import replace
from numbers import Integral

import numpy as np

from nbprof.errors import ProfileError
from nbprof.ui import features, header
from nbprof.ui.feature import Listing
from nbprof.ui.metrics import Metric
from nbprof.ui.outline import check_depth
from nbprof.ui.text import prose
from nbprof.ui.view_model import Result, ViewModel

# GitHub makes mentions, links and emoji of these even when they are escaped, but not in code.
_LINKED = re.compile(r"((?:@[\w/-]+|(?<!\w)#\d+|\w+://[\w./-]*|www\.[\w./-]*|:[a-z_]+:)+)")
# An underscore inside a word, as in q_proj, means nothing.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")


def render(result: Result, view: str | None = None, depth: int | None = None, top: int = 10) -> str:
    """The header, findings, a table of the `top` rows down to `depth`, and notes."""
    if not isinstance(top, Integral) or top < 0:
        raise ProfileError(f"top must be a whole number of 0 or more, not {top!r}.")
    check_depth(depth)
    model = ViewModel(result)
    view = model.resolve(view)
    blocks = []
    if banner := header.banner(model):
        blocks.append(f"> **{plain(str(banner))}**")
    facts = (f"**{plain(f.text)}**" if f.lead else plain(f.text) for f in features.facts(model))
    blocks.append(" · ".join(facts))
    blocks.append(plain(header.budget_line(model, view)))
    # What is left to gain after a change matters to its reviewer too.
    findings = [] if model.is_partial and model.is_comparison else ViewModel(model.profile).findings
    blocks.append(
        "\n".join(
            f"- **{plain(finding.title)}**: "
            + plain(f"{finding.path}, {finding.stake}. {finding.evidence} {finding.action}")
            + (finding.code and "\n\n" + textwrap.indent(finding.code, " " * 6) + "\n")
            for finding in findings
        )
    )
    metrics = model.metrics(view)
    blocks.append(
        _table(model, metrics[0], depth, top) if metrics else plain(model.why_empty(view))
    )
    blocks += map(render_listing, features.listings(model, view))
    blocks += [f"Note: {plain(note)}" for note in header.notes(model, view)]
    return "\n\n".join(filter(None, blocks))


def _table(model: ViewModel, metric: Metric, depth: int | None, top: int) -> str:
    rows = _ranked(model, metric, depth)[:top]
    if not rows:
        return ""
    columns = [replace(metric.columns[0], key="path", label="Module"), *metric.columns]
    order = "change" if model.is_comparison else "own share"
    return render_listing(
        Listing(
            f"{metric.title}: {len(rows):,} of {len(model.df):,} rows, by their {order}.",
            [column.label for column in columns],
            list(zip(*(model.cells(column, rows) for column in columns), strict=True)),
            [column.label for column in columns if column.unit != "text"],
        )
    )


def render_listing(listing: Listing) -> str:
    lines = [
        map(plain, listing.headings),
        ("--:" if heading in listing.numbers else "---" for heading in listing.headings),
        *(map(plain, cells) for cells in listing.rows),
    ]
    return "\n".join([plain(listing.title), "", *(f"| {' | '.join(line)} |" for line in lines)])


def _ranked(model: ViewModel, metric: Metric, depth: int | None) -> list[int]:
    """Rows with a verdict, then the others, each by its own figure or the change in that."""
    depths = model.outline.depths
    deepest = depths.max() if depth is None else depth
    total, own = (model.values(model.keys(key)[-1]) for key in (metric.measure, metric.own))
    # A row at the last level shown stands for all that is below it.
    sizes = np.abs(np.nan_to_num(np.where((depths == deepest) | np.isnan(own), total, own)))
    changed = set(model.changed()) if model.is_comparison else set()
    rows = [
        row for row in np.flatnonzero(depths <= deepest).tolist() if sizes[row] or row in changed
    ]
    return sorted(rows, key=lambda row: (row not in changed, -sizes[row]))


def plain(text: str) -> str:
    """`text` on one line, such that it shows as it is."""
    parts = _LINKED.split(prose(text))
    parts[::2] = [html.escape(_MARKUP.sub(r"\\\g<0>", part), quote=False) for part in parts[::2]]
    return "`".join(parts)
