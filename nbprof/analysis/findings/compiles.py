"""Findings on torch.compile: a cold start, recompilation and graph breaks."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from nbprof.analysis.findings.figures import Figures, known, largest
from nbprof.analysis.findings.rules import COLD_SHARE
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding


class Remedy(NamedTuple):
    """What to do about a guard that failed."""

    #: A pattern that the guard's text has.
    sign: str
    action: str
    #: Whether the action does away with the recompilation.
    saves: bool = True


#: Each of these cases needs a graph of its own, so compiling it once is no fault.
_OTHER_MODE = Remedy(
    r"GLOBAL_STATE|grad_mode|requires_grad|dispatch key|autocast|\.training",
    "Each mode needs a graph of its own. Raise torch._dynamo.config.recompile_limit.",
    saves=False,
)
_OTHER_LAYER = Remedy(
    r"_parameters\[|_buffers\[|_modules\b|check_type_id\(self\b",
    "Layers of another size or class need graphs of their own. Raise "
    "torch._dynamo.config.recompile_limit.",
    saves=False,
)
#: The first that fits applies.
_REMEDIES = (
    _OTHER_MODE,
    _OTHER_LAYER,
    Remedy(
        r"size mismatch.*(expected|actual) [01]\b|^2 <= |\.size\(\)\[\d+\] (!= [01]|>= 2)\b",
        "A size of 0 or 1 always needs a graph of its own. Pad the inputs to one shape, or drop "
        "that batch.",
    ),
    Remedy(
        r"size mismatch",
        "Compile with dynamic=True, mark that dimension with torch._dynamo.mark_dynamic, or pad "
        "the inputs to one shape.",
    ),
    Remedy(r"\.size\(\)", "The graph depends on that size. Pad the inputs to one shape."),
    Remedy(r"stride mismatch", "Call .contiguous() on that input before it is passed."),
    Remedy(r"dtype mismatch|rank mismatch", "Give the inputs one dtype and rank in every call."),
    Remedy(r"^len\(", "Pass a list of one length in every call, or stack it into a tensor."),
    Remedy(r" == -?\d", "Keep that number in a tensor, so that its value is no part of the graph."),
    Remedy(
        "",
        "Keep that value the same between calls, or move its use out of the compiled code.",
        saves=False,
    ),
)


def find(profile: ProfileData) -> Iterator[Finding]:
    figures, events = Figures(profile), profile.compiles
    # The events are those of every run, and the table is of one.
    events = events.assign(ms=events["ms"] / profile.summary.runs)
    again = list(_recompilation(figures, events[events["kind"].isin(["recompile", "fallback"])]))
    yield from again or _compilation(figures)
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
            cost_ms=compiling,
        )


def _remedy(guard: object) -> Remedy:
    text = guard if isinstance(guard, str) else ""
    return next(remedy for remedy in _REMEDIES if re.search(remedy.sign, text))


def _recompilation(figures: Figures, again: pd.DataFrame) -> Iterator[Finding]:
    """Speaks of the costliest events that share their code and their remedy."""
    again = again.assign(remedy=[_REMEDIES.index(_remedy(guard)) for guard in again["reason"]])
    faults = [
        events
        for _, events in again.groupby(["file", "line", "remedy"], dropna=False)
        if _fell_back(events)
        or _REMEDIES[events["remedy"].iloc[0]] not in (_OTHER_MODE, _OTHER_LAYER)
    ]
    if not faults:
        return
    events = max(faults, key=lambda events: (_fell_back(events), events["ms"].sum()))
    last, count = events.iloc[-1], int((events["kind"] == "recompile").sum())
    guard = last["reason"] if isinstance(last["reason"], str) else "dynamo does not say which"
    did = [f"was compiled again {'once' if count == 1 else f'{count:,} times'}"] if count else []
    if fell_back := _fell_back(events):
        did.append("hit the recompile limit, past which it runs eagerly")
    remedy, ms = _REMEDIES[last["remedy"]], float(events["ms"].sum())
    # With `steps=`, some events may be in steps that the table leaves out.
    in_table = min(ms, figures.summary.compile_ms or 0.0)
    saves = remedy.saves and count and in_table
    yield Finding(
        "recompilation",
        last["path"],
        "Recompiling made it fall back to eager" if fell_back else "It is compiled again",
        f"The code at {last['file']}:{last['line']:.0f} {' and '.join(did)}. The guard that "
        f"failed: {guard}.",
        remedy.action,
        saving_ms=in_table if saves else None,
        cost_ms=None if saves else ms,
    )


def _fell_back(events: pd.DataFrame) -> bool:
    return bool((events["kind"] == "fallback").any())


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
        cost_ms=known(in_python[row["path"]]),
    )
