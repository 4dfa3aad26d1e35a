"""What a profile's notes say of compiled code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from nbprof.attribution.table import Table
from nbprof.capture.backend import torch_state
from nbprof.capture.backend.compiler.calls import is_recognised
from nbprof.capture.compiled.activity import Activity
from nbprof.capture.compiled.log import CompiledLog
from nbprof.units import listed

_EAGER_STANCES = ("force_eager", "eager_then_compile", "eager_on_recompile")


def notes(log: CompiledLog, activity: Activity, table: Table) -> Iterator[str]:
    """The notes on the steps that the table covers, whose `activity` this is."""
    usage = {table.paths[row.index]: use for row, use in activity.usage.items()}
    closed = defaultdict(list)
    for row, use in activity.usage.items():
        for why in sorted(log.obstacles[row]) if use.compiled else ():
            closed[why].append(table.paths[row.index])
    for why, names in closed.items():
        yield (
            f"Compiled code is one row, with no breakdown, because {why}: {listed(names)}. For "
            "the eager breakdown, profile the uncompiled model, or run under "
            'torch.compiler.set_stance("force_eager").'
        )
    if activity.shared:
        yield (
            "A compiled kernel that fuses several modules is the self time of their nearest "
            "common ancestor. p.ops lists it with the modules that it fuses."
        )
    if names := [path for path, use in usage.items() if use.has_unknown_modules]:
        yield (
            f"Some modules in {listed(names)} could not be identified, so their time is their "
            "callers'."
        )
    if "flops" not in table.summary.missing and any(use.compiled for use in usage.values()):
        yield "FLOPs leave out the kernels that the compiler generated."
    eager = defaultdict(list)
    for path, use in usage.items():
        for stance, calls in use.eager.items():
            eager[stance].append(f"{path} in {calls:,} of {use.calls:,} calls")
    for stance, names in eager.items():
        yield (
            f'The stance "{stance}" kept torch.compile out of {listed(names)}.'
            if stance in _EAGER_STANCES
            else f"torch.compile ran no graph, and fell back to eager, for {listed(names)}."
        )
    if not is_recognised() and torch_state.compile_seconds():
        yield (
            "nbprof does not recognise how this torch starts compiled code. Compiled functions "
            "have no row, so their time is their caller's, and they may be compiled again."
        )
    if table.summary.compile_ms:
        again = any(event.cause.kind in ("recompile", "fallback") for event in log.events.dated)
        yield "The figures include the time of compilation, which p.compiles lists." + (
            "" if again else " Run it again, or use --warmup 1, to see the steady state."
        )
