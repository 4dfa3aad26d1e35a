"""Turns the totals by line into `Profile.lines` and `Profile.line_calls`."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from nbprof.attribution.details import objects
from nbprof.attribution.lines.callers import calling_sites
from nbprof.attribution.lines.owners import Site
from nbprof.attribution.lines.totals import LineTotals
from nbprof.attribution.recording import Floats, Ints
from nbprof.capture.carried_code import CarriedCode
from nbprof.model import schema
from nbprof.model.tree import without_children

#: Half a nanosecond, in milliseconds. Anything less is left over from rounding.
_CRUMB = 5e-7


def line_columns(
    totals: LineTotals, paths: Any, table: dict[str, Any], sources: CarriedCode
) -> dict[str, Any]:
    """Each row's lines by file and number, and then an entry for the rest of its self figures.

    `paths` is by row index, and `table` has the columns of the finished table.
    """
    order = pd.Index(table["path"], dtype=object)
    parents = order.get_indexer(pd.Index(table["parent"], dtype=object))
    rows, numbers, claimed = totals.entries()
    places = order.get_indexer(pd.Index(paths[rows], dtype=object))
    entries = np.flatnonzero(claimed & (places >= 0))
    entries = entries[numbers[entries].argsort(kind="stable")]
    # A line has a site for each way in which it was reached. The first names its function.
    reached = [totals.sites.by_number[number] for number in numbers[entries].tolist()]
    group, firsts = _grouped(
        (at, site.file, site.line) for at, site in zip(places[entries], reached, strict=True)
    )
    places, sites = places[entries][firsts], [reached[at] for at in firsts.tolist()]

    def summed(name: str) -> Floats:
        return np.bincount(group, totals.figure(name)[entries], len(sites)).astype(float)

    figures = {"hits": np.append(summed("hits"), np.zeros(len(order)))}
    has_rest = np.zeros(len(order), dtype=bool)
    for name in schema.LINE_FIGURES:
        own = without_children(table[name], parents)
        of_lines = np.where(np.isnan(own[places]), np.nan, summed(name))
        rest = own - np.bincount(places, of_lines, len(order))
        rest[rest < _CRUMB] = 0
        has_rest |= rest > 0
        figures[name] = np.append(of_lines, rest)

    sites = [Site(*site[:4]) for site in sites]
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


def call_columns(
    totals: LineTotals, paths: Any, table: dict[str, Any], sources: CarriedCode
) -> dict[str, Any]:
    """What each row's children cost, by the line that called them. See `line_columns`."""
    order = pd.Index(table["path"], dtype=object)
    parents = order.get_indexer(pd.Index(table["parent"], dtype=object)).tolist()
    place_of = dict(enumerate(order.get_indexer(pd.Index(paths, dtype=object)).tolist()))

    def is_below(place: int, above: int) -> bool:
        while place > above:  # The table is in tree order.
            if (place := parents[place]) == above:
                return above >= 0
        return False

    entries, keys = [], []
    found = zip(*(column.tolist() for column in totals.entries()), strict=True)
    for entry, (row, number, claimed) in enumerate(found):
        for site, spent_in in calling_sites(totals.sites, number, claimed=claimed):
            if is_below(place_of[row], home := place_of.get(site.home, -1)):
                entries.append(entry)
                keys.append((home, sources.name(site.file), float(site.line), spent_in))
    group, firsts = _grouped(keys)
    lines = pd.DataFrame([keys[at] for at in firsts], columns=["place", "file", "line", "spent_in"])
    places = lines["place"].to_numpy(np.int64)
    for name in schema.LINE_FIGURES:
        sums = np.bincount(group, totals.figure(name)[entries], len(lines))
        lines[name] = np.where(np.isnan(table[name][places]), np.nan, sums)
    lines = lines.assign(path=table["path"][places]).sort_values(["place", "file", "line"])
    return {name: lines[name].to_numpy() for name in schema.LINE_CALLS}


def _grouped(keys: Iterable[Hashable]) -> tuple[Ints, Ints]:
    """A number for each key, the same for equal ones, and where each number is first met."""
    numbers: dict[Hashable, int] = {}
    group = np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int64)
    return group, np.unique(group, return_index=True)[1]


def _keep_code(first_rows: dict[Site, str], sources: CarriedCode) -> None:
    """Carry each function whole, and of the code outside functions the part that ran."""
    outside: dict[str, list[int]] = {}
    for site, path in sorted(first_rows.items()):
        if site.function == "<module>":
            outside.setdefault(site.file, []).append(site.line)
        elif site.function.isidentifier():
            sources.keep_function(path, site.file, site.first_line)
    for file, lines in outside.items():
        sources.keep_range(schema.ROOT, file, min(lines), max(lines))
