"""What a finished capture says of compiled code: kinds of rows, frames and notes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from torch import nn

from nbprof.attribution.details import objects
from nbprof.attribution.table import Columns, Table
from nbprof.capture.backend import torch_state
from nbprof.capture.compiled.log import CompiledLog
from nbprof.capture.modules.structure import LiveRow
from nbprof.capture.sources import Sources
from nbprof.model.summary import Summary
from nbprof.units import listed

_EAGER_STANCES = ("force_eager", "eager_then_compile", "eager_on_recompile")


class Results:
    """Make it before the table, which needs the rows' final kinds."""

    def __init__(self, log: CompiledLog, summary: Summary, *, is_recognised: bool) -> None:
        self._log, self._summary, self._is_recognised = log, summary, is_recognised
        self._activity = log.events.activity
        self._fused_into = self._activity.fused_into()
        summary.compile_ms = log.events.covered_ms
        for row in log.tree.rows:
            if row.kind == "compiled":
                self._settle(row)

    def _settle(self, row: LiveRow) -> None:
        """A row stays "compiled" if a graph ran in it, in the steps that the table covers."""
        obstacles, usage = self._log.obstacles, self._activity.usage
        outer = next((above for above in row.lineage() if above in obstacles), None)
        # Inside compiled code, the wrapper that torch.compiler.disable makes is never traced.
        is_traced = row is outer or row in self._activity.traced
        ran_graph = outer in usage and usage[outer].compiled and is_traced
        if outer and (ran_graph or (row.is_function and row not in usage)):
            row.sealed = bool(obstacles[outer])
        elif (outer or row.inputs is not None) and self._is_recognised:
            row.kind, row.sealed = "section" if row.is_function else "module", False

    def complete(self, frames: dict[str, Columns], sources: Sources) -> None:
        """Add to the table's frames."""
        log, df = self._log, frames["df"]
        if not log.obstacles:
            return
        paths = log.tree.paths()
        by_path = {path: log.tree.rows[index] for index, path in paths.items()}
        rows = [by_path[path] for path in df["path"]]
        is_fused = np.array(list(map(self._is_compiled_away, rows, df["calls"])))
        is_fused &= df["cpu_ms"] == 0
        df["kind"] = np.where(is_fused, "fused", df["kind"])

        breaks = defaultdict(list)
        for event in log.events.breaks():
            file, line = event.place()
            breaks[event.row].append(f"{sources.name(file)}:{line}: {event.cause.reason}")
        into = {row: paths[owner.index] for row, owner in self._fused_into.items()}
        frames["details"]["fused_into"] = objects(map(into.get, rows))
        frames["details"]["graph_breaks"] = objects(
            "\n".join(dict.fromkeys(breaks[r])) or None for r in rows
        )
        for ops in filter(None, map(frames.get, ("ops", "part_ops"))):
            self._describe(ops, paths)
        if compiles := frames.get("compiles"):
            shown = set(rows)
            compiles["path"] = objects(
                next(paths[r.index] for r in by_path[path].lineage() if r in shown)
                for path in compiles["path"]
            )
            compiles["file"] = objects(map(sources.name, compiles["file"]))

    def _describe(self, ops: Columns, paths: dict[int, str]) -> None:
        """Complete the columns of a frame of operators. `paths` are in the order of the tree."""
        place = {index: number for number, index in enumerate(paths)}
        texts = {}
        for (owner, name, phase), rows in self._activity.fuses.items():
            fused = [paths[row.index] for row in sorted(rows, key=lambda row: place[row.index])]
            texts[paths[owner.index], name, phase] = ", ".join(fused) if fused[1:] else None
        keys = list(zip(ops["path"], ops["op"], ops["phase"], strict=True))
        ops["fuses"] = objects(map(texts.get, keys))
        ops["flops"] = np.where([key in texts for key in keys], np.nan, ops["flops"])

    def _is_compiled_away(self, row: LiveRow, calls: int) -> bool:
        """Whether the row's module ran in a graph, if only as part of another's kernel."""
        if row.kind != "module":
            return False
        if (calls and row in self._activity.traced) or row in self._fused_into:
            return True
        # A module that hands its input back leaves no trace in the graph.
        surely_ran = isinstance(row.ref(), nn.Identity) or row.parent.type == "Sequential"
        return surely_ran and row.parent in self._activity.traced

    def notes(self, table: Table, *, has_flops: bool) -> Iterator[str]:
        log, paths = self._log, table.paths
        usage = {paths[row.index]: use for row, use in self._activity.usage.items()}
        closed = defaultdict(list)
        for row, use in self._activity.usage.items():
            for why in sorted(log.obstacles[row]) if use.compiled else ():
                closed[why].append(paths[row.index])
        for why, names in closed.items():
            yield (
                f"Compiled code is one row, with no breakdown, because {why}: {listed(names)}. For "
                "the eager breakdown, profile the uncompiled model, or run under "
                'torch.compiler.set_stance("force_eager").'
            )
        if self._fused_into:
            yield (
                "A compiled kernel that fuses several modules is the self time of their nearest "
                "common ancestor. p.ops lists it with the modules that it fuses."
            )
        if names := [path for path, use in usage.items() if use.has_unknown_modules]:
            yield (
                f"Some modules in {listed(names)} could not be identified, so their time is their "
                "callers'."
            )
        if has_flops and any(use.compiled for use in usage.values()):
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
        if not self._is_recognised and torch_state.compile_seconds():
            yield (
                "nbprof does not recognise how this torch starts compiled code. Compiled functions "
                "have no row, so their time is their caller's, and they may be compiled again."
            )
        if self._summary.compile_ms:
            again = any(e.cause.kind in ("recompile", "fallback") for e in log.events.dated)
            yield "The figures include the time of compilation, which p.compiles lists." + (
                "" if again else " Run it again, or use --warmup 1, to see the steady state."
            )
