"""Speaks when XLA keeps compiling, since each new shape or constant makes a new graph."""

from __future__ import annotations

from collections.abc import Iterator

from nbprof.analysis.findings.figures import Figures, counted
from nbprof.analysis.findings.rules import COLD_SHARE
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding

#: The share of the cell from which compiling again counts.
SHARE = 0.10
#: One step that differs, such as an epoch's short last batch, is no pattern.
MIN_STEPS = 2


def find(profile: ProfileData) -> Iterator[Finding]:
    figures, steps, events = Figures(profile), profile.steps, profile.compiles
    again = events[events["kind"] == "recompile"]
    places = steps["start_ms"].searchsorted(again["start_ms"], side="right") - 1
    count, ms = len(set(places)), float(again["ms"].sum()) / profile.summary.runs
    if count >= MIN_STEPS and figures.matters(ms, SHARE):
        shapes = steps["input_shapes"].nunique()
        by_shapes = shapes > count / 2 and shapes > 1
        cause = f"had {shapes:,} different shapes" if by_shapes else "kept their shapes"
        yield Finding(
            "recompilation",
            schema.ROOT,
            "XLA keeps compiling",
            f"{counted(count, 'step')} had a new graph, and compiling those took "
            f"{figures.of_cell(min(ms, figures.wall))}. The inputs {cause}.",
            "Pad the inputs to one shape, or to a few."
            if by_shapes
            else "Keep numbers and slice bounds that change from step to step in tensors, and end "
            "each step with torch_xla.sync().",
            saving_ms=min(ms, figures.wall),
        )
    elif figures.matters(compiling := profile.summary.compile_ms, COLD_SHARE):
        yield Finding(
            "compilation",
            schema.ROOT,
            "Compilation dominates",
            f"XLA spent {figures.of_cell(compiling)}.",
            "Profile again with --warmup 1 to see the compiled speed.",
            cost_ms=compiling,
        )
