"""Findings on torch.compile: a cold start, recompilation and graph breaks."""

from __future__ import annotations

import re
from collections.abc import Iterator

import pandas as pd

from nbprof.analysis.findings.figures import Figures, known, largest
from nbprof.analysis.findings.rules import COLD_SHARE
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding

#: What to do about a guard that failed, by the first pattern that its text has.
_REMEDIES = {
    r"size mismatch|stride mismatch|\.size\(\)": (
        "Compile with dynamic=True, mark that dimension with torch._dynamo.mark_dynamic, or pad "
        "the inputs to one shape."
    ),
    r"grad_mode|requires_grad|dispatch key|autocast|\.training": (
        "Each mode needs a graph of its own. Keep to one, or warm each of them up first."
    ),
    r"dtype mismatch|rank mismatch": "Give the inputs the same dtype and rank in every call.",
    r"^len\(": "Pass a list of one length in every call, or stack it into a tensor.",
    r" == -?\d": "Keep that number in a tensor, so that its value is no part of the graph.",
}
_REMEDY = "Keep that value the same between calls, or move its use out of the compiled code."


def find(profile: ProfileData) -> Iterator[Finding]:
    figures, events = Figures(profile), profile.compiles
    # The events are those of every run, and the table is of one.
    total = events["ms"].sum()
    events = events.assign(ms=events["ms"] * (profile.summary.compile_ms / total if total else 0))
    again = events[events["kind"].isin(["recompile", "fallback"])]
    yield from _recompilation(figures, again) if len(again) else _compilation(figures)
    yield from _graph_break(figures, events)


def _compilation(figures: Figures) -> Iterator[Finding]:
    compiling, rows = figures.summary.compile_ms, figures.rows
    if figures.matters(compiling, COLD_SHARE):
        row = largest(rows[rows["kind"] == "compiled"], rows["cpu_ms"])
        yield Finding(
            "compilation",
            schema.ROOT if row is None else row["path"],
            "Compilation dominates",
            f"torch.compile spent {figures.of_cell(compiling)}.",
            "Profile again with --warmup 1 to see the compiled speed.",
            saving_ms=compiling,
        )


def _recompilation(figures: Figures, again: pd.DataFrame) -> Iterator[Finding]:
    functions = [events for _, events in again.groupby(["path", "file", "line"], dropna=False)]
    events = max(functions, key=lambda one: ((one["kind"] == "fallback").any(), one["ms"].sum()))
    last, count = events.iloc[-1], int((events["kind"] == "recompile").sum())
    guard = last["reason"] if isinstance(last["reason"], str) else "dynamo does not say which"
    did = [f"was compiled again {'once' if count == 1 else f'{count:,} times'}"] if count else []
    if fell_back := (events["kind"] == "fallback").any():
        did.append("hit the recompile limit, past which it runs eagerly")
    yield Finding(
        "recompilation",
        last["path"],
        "Recompiling made it fall back to eager" if fell_back else "It is compiled again",
        f"The code at {last['file']}:{last['line']:.0f} {' and '.join(did)}. The guard that "
        f"failed: {guard}.",
        next((text for sign, text in _REMEDIES.items() if re.search(sign, guard)), _REMEDY),
        saving_ms=float(events["ms"].sum()),
    )


def _graph_break(figures: Figures, events: pd.DataFrame) -> Iterator[Finding]:
    rows = figures.rows[figures.rows["graph_breaks"].notna()]
    # What runs in Python round a break is part of its row's self time, and so is compiling.
    compiling = events.groupby("path")["ms"].sum().reindex(rows.index, fill_value=0)
    in_python = (rows["cpu_self_ms"] - compiling).clip(lower=0)
    if (row := largest(rows, in_python)) is None:
        return
    first = row["graph_breaks"].partition("\n")[0]
    others = len({line for text in rows["graph_breaks"] for line in text.split("\n")}) - 1
    yield Finding(
        "graph_break",
        row["path"],
        "A graph break splits the compiled code",
        f"It is at {first.rstrip('.')}. Nothing is fused across it."
        + (f" details.graph_breaks has {others:,} more." if others else ""),
        "Move that line out of the compiled code, or write it with tensor operations such as "
        "torch.where. With fullgraph=True, torch explains each break.",
        saving_ms=known(in_python[row["path"]]),
    )
