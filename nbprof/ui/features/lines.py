"""The costliest lines, and the code that the explorer shows for a row."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from nbprof.analysis.lines import NOTABLE_SHARE, changed, costliest
from nbprof.formats.redaction import blanked_lines
from nbprof.model import schema
from nbprof.model.source_files import is_library
from nbprof.ui import packing
from nbprof.ui.feature import Feature, Listing
from nbprof.ui.metrics import Metric
from nbprof.ui.view_model import ViewModel, format_value

TOP_LINES = 8


def _place(file: str, line: float) -> str:
    if file.partition(" ")[0] == "Cell":
        return f"{file}, line {line:.0f}"
    name = re.split(r"[/\\]", file)[-1]
    return f"{name}:{line:.0f}"


def _listings(model: ViewModel, view: str) -> Sequence[Listing]:
    metrics = model.metrics(view)
    if not metrics or any(profile.lines.empty for profile in model.profiles):
        return []
    metric = metrics[0]
    phases = [f"{metric.device}_{phase}_ms" for phase in ("fwd", "bwd")]
    columns = phases if metric.unit == "ms" else [metric.measure]
    return [(_changes if model.is_comparison else _top)(model, metric, columns)]


def _top(model: ViewModel, metric: Metric, columns: list[str]) -> Listing:
    figures = {"Cost": "cost"} | dict(zip(("Forward", "Backward"), metric.parts, strict=False))
    rows = [
        [
            _place(line["file"], line["line"]),
            *(format_value(line[key], metric.unit) for key in figures.values()),
            line["path"] + (f" and {line['rows'] - 1:,} more" if line["rows"] > 1 else ""),
            line["source"] if isinstance(line["source"], str) else "",
        ]
        for line in costliest(model.profile, columns, TOP_LINES).to_dict("records")
    ]
    title = f"{metric.title}: the costliest lines. Yours are first, with the libraries they call."
    return Listing(title, ["Line", *figures, "Module", "Code"], rows, list(figures), runs_on=True)


def _changes(model: ViewModel, metric: Metric, columns: list[str]) -> Listing:
    after, before = (p.lines.assign(blanked=blanked_lines(p)) for p in model.profiles)
    rows = [
        [
            _place(line["file"], line["line"]),
            *(
                format_value(line[side], metric.unit, signed=side == "delta")
                for side in schema.SIDES
            ),
            line["source"],
        ]
        for line in changed(before, after, columns, TOP_LINES).to_dict("records")
    ]
    figures = ["Before", "After", "Change"]
    title = f"{metric.title}: the lines that changed most, with no test for noise."
    return Listing(title, ["Line", *figures, "Code"], rows, figures, runs_on=True)


def _data(model: ViewModel) -> Any:
    """The lines, with each one's place and text sent once, as its `site`."""
    lines, sources = model.profile.lines, model.profile.sources.dropna(subset=list(schema.SOURCES))
    if lines.empty and sources.empty:
        return None
    keys = ["file", "line", "source"]
    sites = lines[keys].drop_duplicates()
    sites = sites.assign(site=range(len(sites)))
    numbers = lines[keys].merge(sites, how="left")["site"]
    entries = lines[["path", "hits", *schema.LINE_FIGURES]].assign(site=numbers.to_numpy())
    calls = model.profile.line_calls.merge(sites.drop_duplicates(["file", "line"]))
    frames: dict[str, pd.DataFrame] = {
        "entries": entries,
        "calls": calls[["path", "site", "spent_in", *schema.LINE_FIGURES]],
        "sites": sites[keys],
        "sources": sources[keys],
    }
    libraries = list(filter(is_library, sites["file"].dropna().unique()))
    packed = {name: packing.frame(frame) for name, frame in frames.items()}
    return packed | {"libraries": libraries, "notableShare": NOTABLE_SHARE}


FEATURE = Feature("lines", listings=_listings, data=_data)
