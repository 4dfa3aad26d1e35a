"""Compiled code, as a `Source`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

import numpy as np
from torch import nn

from nbprof.attribution.details import objects
from nbprof.attribution.recording import Recording
from nbprof.attribution.table import Table
from nbprof.attribution.totals import Totals
from nbprof.capture.backend.compiler import calls
from nbprof.capture.call_source import CallSource
from nbprof.capture.carried_code import CarriedCode
from nbprof.capture.compiled.log import CompiledLog
from nbprof.capture.compiled.notes import notes
from nbprof.capture.compiled.totals import CompiledTotals
from nbprof.capture.modules.structure import LiveRow
from nbprof.capture.source import Flush, Source
from nbprof.model import schema
from nbprof.model.table import Columns
from nbprof.units import NS_PER_MS


class CompiledSource(Source):
    """`modules` must start first, since its wrapper is kept out of compiled code."""

    name = "compiles"

    def __init__(
        self, log: CompiledLog, totals: Totals, modules: CallSource, code: CarriedCode
    ) -> None:
        self._log, self._modules, self._code = log, modules, code
        self._totals = CompiledTotals(totals.operators)
        self._activity = self._totals.activity
        totals.include(self._totals)

    def start(self, undo: ExitStack) -> None:
        calls.watch(undo, self._log, self._modules.vacate)

    def fill(self, recording: Recording, flush: Flush) -> None:
        self._totals.expect(recording, self._log.drain_compiled(recording, flush.clock))

    def settle(self) -> None:
        for row in self._log.tree.rows:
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
        elif (outer or row.inputs is not None) and calls.is_recognised():
            row.kind, row.sealed = "section" if row.is_function else "module", False

    def columns(self, table: Table) -> Columns:
        if not self._log.obstacles:
            return {}
        rows, fused_into = self._log.tree.rows, self._activity.fused_into()
        is_fused = table.total("cpu_fwd_ms") + table.total("cpu_bwd_ms") == 0
        is_fused &= [
            row.kind == "module" and (row in fused_into or self._ran_in_graph(row, count))
            for row, count in zip(rows, table.calls, strict=True)
        ]
        owners = {row: table.paths[owner.index] for row, owner in fused_into.items()}
        breaks = defaultdict(list)
        for event in self._log.events.breaks():
            file, line = event.place()
            breaks[event.row].append(f"{self._code.name(file)}:{line}: {event.cause.reason}")
        return {
            "kind": np.where(is_fused, "fused", table.kinds()["kind"]),
            "fused_into": objects(map(owners.get, rows)),
            "graph_breaks": objects("\n".join(dict.fromkeys(breaks[row])) or None for row in rows),
        }

    def _ran_in_graph(self, row: LiveRow, count: int) -> bool:
        if count and row in self._activity.traced:
            return True
        # A module that hands its input back leaves no trace in the graph.
        surely_ran = isinstance(row.ref(), nn.Identity) or row.parent.type == "Sequential"
        return surely_ran and row.parent in self._activity.traced

    def frames(self, table: Table, finished: Mapping[str, Columns]) -> dict[str, Columns]:
        """An event in a step that was only timed goes to the nearest row that the table has."""
        if not (dated := self._log.events.dated):
            return {}
        shown, records = set(table.order.tolist()), []
        for event, start in dated.items():
            path = next(table.paths[row.index] for row in event.row.lineage() if row.index in shown)
            (file, line), cause = event.place(), event.cause
            place = self._code.name(file), line
            records.append((cause.kind, path, *place, cause.reason, event.ms, start / NS_PER_MS))
        columns = zip(schema.COMPILES.items(), zip(*records, strict=True), strict=True)
        return {
            "compiles": {
                name: np.array(values, dtype=object if kind is str else kind)
                for (name, kind), values in columns
            }
        }

    def notes(self, table: Table) -> Iterator[str]:
        return notes(self._log, self._activity, table)
