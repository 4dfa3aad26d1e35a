"""Turns the totals by line into `Profile.lines`."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from nbprof.attribution.details import objects
from nbprof.attribution.lines.owners import NO_LINE, Site
from nbprof.attribution.lines.totals import LineTotals
from nbprof.capture.sources import Sources
from nbprof.model import schema
from nbprof.model.tree import without_children

#: Half a nanosecond, in milliseconds. Anything less is left over from rounding.
_CRUMB = 5e-7


def line_columns(
    totals: LineTotals, paths: Any, table: dict[str, Any], sources: Sources
) -> dict[str, Any]:
    """Each row's lines by file and number, and then an entry for the rest of its self figures.

    `paths` is by row index, and `table` has the columns of the finished table.
    """
    order = pd.Index(table["path"], dtype=object)
    parents = order.get_indexer(pd.Index(table["parent"], dtype=object))
    rows, numbers = totals.entries()
    places = order.get_indexer(pd.Index(paths[rows], dtype=object))
    claimed = (numbers != NO_LINE) & (places >= 0)
    places, sites = places[claimed], [totals.sites.by_number[n] for n in numbers[claimed].tolist()]

    figures = {"hits": np.append(totals.figure("hits")[claimed], np.zeros(len(order)))}
    has_rest = np.zeros(len(order), dtype=bool)
    for name in schema.LINE_FIGURES:
        own = without_children(table[name], parents)
        of_lines = np.where(np.isnan(own[places]), np.nan, totals.figure(name)[claimed])
        rest = own - np.bincount(places, of_lines, len(order))
        rest[rest < _CRUMB] = 0
        has_rest |= rest > 0
        figures[name] = np.append(of_lines, rest)

    first_rows = {sites[at]: table["path"][places[at]] for at in np.argsort(-places).tolist()}
    _keep_code(first_rows, sources)
    texts = {site: sources.text(site.file, site.line) for site in first_rows}
    blank: list[Any] = [None] * len(order)
    place = np.append(places, np.arange(len(order)))
    files = [sources.name(site.file) for site in sites]
    columns = {
        "path": table["path"][place],
        "file": objects(files + blank),
        "line": np.array([site.line for site in sites] + blank, dtype=float),
        "function": objects([site.function for site in sites] + blank),
        "source": objects([texts[site] for site in sites] + blank),
        **figures,
        "hits": figures["hits"].astype(np.int64),
    }
    kept = [*range(len(sites)), *(len(sites) + np.flatnonzero(has_rest)).tolist()]
    keys = [(0, file, site.line) for file, site in zip(files, sites, strict=True)]
    kept.sort(key=lambda at: (place[at], keys[at] if at < len(keys) else (1,)))
    return {name: columns[name][kept] for name in schema.LINES}


def _keep_code(first_rows: dict[Site, str], sources: Sources) -> None:
    """Carry each function whole, and of the code outside functions the part that ran."""
    outside: dict[str, list[int]] = {}
    for site, path in sorted(first_rows.items()):
        if site.function == "<module>":
            outside.setdefault(site.file, []).append(site.line)
        elif site.function.isidentifier():
            sources.keep_function(path, site.file, site.first_line)
    for file, lines in outside.items():
        sources.keep_range(schema.ROOT, file, min(lines), max(lines))
