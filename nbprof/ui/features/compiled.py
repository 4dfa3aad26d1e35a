"""What the views say of torch.compile: its time, marks on rows, and a list of what went wrong."""

from __future__ import annotations

import os
from collections import defaultdict

import pandas as pd

from nbprof.ui.feature import Feature, Listing, Mark
from nbprof.ui.header import Fact
from nbprof.ui.view_model import ViewModel
from nbprof.units import format_ms

_LISTED = 8
_WORDS = {"recompile": "recompiled", "graph_break": "graph break", "fallback": "fell back to eager"}


def _facts(model: ViewModel) -> list[Fact]:
    ms = model.profile.summary.compile_ms
    if model.is_comparison or not ms:
        return []
    return [Fact(f"compiling {format_ms(ms)}", "The part of the time that torch.compile took.")]


def _marks(model: ViewModel) -> dict[str, list[Mark]]:
    profile = model.profile
    events, details = profile.compiles, profile.details.set_index("path")
    marks: dict[str, list[Mark]] = defaultdict(list)
    traced = set(events["path"][events["kind"] == "compile"])
    into = details["fused_into"].dropna().to_dict()
    for path, kind in zip(model.texts("path"), model.texts("kind"), strict=True):
        if kind == "compiled":
            marks[path].append(Mark("compiled", "It ran under torch.compile."))
        elif kind == "fused":
            where = f"kernels of {into[path]}" if path in into else "no kernel at all"
            marks[path].append(Mark("fused", f"It ran compiled, and its work is in {where}."))
        elif path in traced:
            marks[path].append(Mark("compiled here", "Its time includes compiling its code."))
    for row, text in details["graph_breaks"].dropna().items():
        marks[str(row)].append(Mark(_WORDS["graph_break"], text, alert=True))
    again = events[events["kind"].isin(["recompile", "fallback"])]
    for (row, event), same in again.groupby(["path", "kind"], sort=False):
        times = f" ×{len(same):,}" if len(same) > 1 else ""
        guard = f"The guard that failed: {_reasons(same).iloc[-1]}"
        marks[str(row)].append(Mark(_WORDS[str(event)] + times, guard, alert=True))
    return marks


def _reasons(events: pd.DataFrame) -> pd.Series[str]:
    return events["reason"].fillna("not known")


def _listings(model: ViewModel, view: str) -> list[Listing]:
    events = model.profile.compiles
    events = events[events["kind"].isin(list(_WORDS))]
    if model.is_comparison or events.empty:
        return []
    groups = events.groupby(["kind", "path", "file", "line"], sort=False)
    rows = [
        (
            _WORDS[last["kind"]],
            f"{len(same):,}",
            last["path"],
            f"{os.path.basename(last['file'])}:{last['line']:.0f}",
            _reasons(same).iloc[-1],
        )
        for _, same in groups
        for last in [same.iloc[-1]]
    ]
    more = f", {_LISTED} of {len(rows):,}; .compiles has all" if rows[_LISTED:] else ""
    headings = ("Event", "Times", "Module", "Line", "Reason")
    return [Listing(f"torch.compile{more}", headings, rows[:_LISTED], numbers=("Times",))]


FEATURE = Feature("compiled", facts=_facts, marks=_marks, listings=_listings)
