"""Module calls, methods, named ranges and backward passes, as a `Source`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np

from nbprof.attribution.details import objects
from nbprof.attribution.recording import MOMENT, WAIT, Recording, events, from_columns, join
from nbprof.attribution.table import Table
from nbprof.attribution.totals import Totals
from nbprof.capture import calibration
from nbprof.capture.backend.hooks import install, wrapper
from nbprof.capture.call_log import CallLog, drain_waits
from nbprof.capture.carried_code import CarriedCode
from nbprof.capture.methods.hooks import MethodHooks
from nbprof.capture.methods.rows import MethodRows
from nbprof.capture.source import Flush, Source
from nbprof.model.schema import MODULE_KINDS
from nbprof.model.table import Columns
from nbprof.units import listed


class CallSource(Source):
    """`code` is given the source code of the classes that are from a notebook."""

    def __init__(self, log: CallLog, totals: Totals, code: CarriedCode) -> None:
        self._log, self._totals, self._code = log, totals, code
        self._call_ns = calibration.call_ns()
        self._has_recorded = False
        #: Counts one more (1) or one fewer (-1) reason to keep the wrapper out of module calls.
        self.vacate: Callable[[int], None] = lambda change: None

    def start(self, undo: ExitStack) -> None:
        vacate_slot, models = install.install(undo, self._log), self._log.models
        methods = MethodHooks(undo, MethodRows(self._log))
        with self._log.faults.contain("methods"):
            methods.watch_models(models.in_sight())
            models.on_found = methods.watch_models

        def vacate(change: int) -> None:
            vacate_slot(change)
            methods.vacate(change)

        self.vacate = vacate

    def resume(self, in_full: bool) -> None:
        if in_full and not self._has_recorded:
            # A row's shapes are those of its first call that is in the table.
            self._has_recorded = True
            for row in self._log.tree.rows:
                row.inputs = row.outputs = None

    def fill_early(self, recording: Recording, flush: Flush) -> None:
        recording.calls = self._log.calls(flush.clock, flush.end, drain=flush.threads)

    def fill(self, recording: Recording, flush: Flush) -> None:
        log, cell = self._log, flush.clock
        recording.reducer = log.reducer
        recording.given = log.call_watch.drain(cell)
        waits = [drain_waits(t.waits, cell, t.number) for t in flush.threads if t.waits]
        recording.collectives = join(events(WAIT), *waits)
        recording.calls = log.calls(cell, flush.end, drain=flush.threads, final=flush.final)
        if log.not_calls:
            rows, times = np.array(log.not_calls).T
            recording.not_calls = from_columns(MOMENT, row=rows, time=cell.convert(times))
            log.not_calls.clear()

    def settle(self) -> None:
        with self._log.faults.contain("names"):
            self._log.models.finish()

    def overhead_ns(self) -> float:
        """Logging a call is part of its caller's self time, so it cannot have taken longer."""
        totals, rows = self._totals, self._log.tree.rows
        callers = [row.index for row in rows if row.children]
        most_ns = float(totals.sums.own("cpu_fwd_ms", len(rows))[callers].sum())
        measured_s = self._log.slow_s + self._log.main.reading_s
        return min(totals.counts["calls"] * self._call_ns, most_ns) + measured_s * 1e9

    def summarise(self, table: Table) -> None:
        log, summary = self._log, table.summary
        summary.given_models = log.models.limited
        summary.varying_inputs = [table.paths[row.index] for row in log.tree.rows if row.varies]
        with log.faults.contain("sizes"):
            trained = self._totals.counts["nodes"] > 0
            log.optimizers.fill(summary.memory, log.tree.rows, trained=trained)

    def columns(self, table: Table) -> Columns:
        """Call a notebook's cells by their numbers, and carry their classes' code."""
        files: list[str | None] = [None] * table.shape.size
        with self._log.faults.contain("sources"):
            for index in table.order.tolist():
                if source := self._log.tree.rows[index].source:
                    files[index] = self._code.name(source[0])
                    if files[index] != source[0]:
                        self._code.keep_function(table.paths[index], *source)
        return {"source_file": objects(files)}

    def notes(self, table: Table) -> Iterator[str]:
        if "cpu" not in table.summary.missing:
            yield from self._model_notes(table)
        for text, paths in self._log.models.structure.remarks():
            yield text.format(listed(paths))
        if not wrapper.has_call_slot():
            yield (
                "This torch has no call slot, so global hooks were used. They cost more, and can "
                "make compiled models recompile."
            )
        if self._log.tasks_overlapped:
            yield (
                "The sections of concurrent tasks overlapped. Time outside modules counts once, "
                "for the open section that began last; details.span_ms has their whole spans."
            )

    def _model_notes(self, table: Table) -> Iterator[str]:
        tree = self._log.tree
        models = [row for row in tree.root.children if row.kind in MODULE_KINDS]
        idle = [table.paths[row.index] for row in models if not table.ran[row.index]]
        if len(idle) == len(models):
            where = f" in {listed(idle)}" if idle else ""
            yield f"No module ran{where}, so there are no module times."
        elif idle:
            yield f"No module ran in {listed(idle)}."
        sealed = [row for row in tree.rows if row.sealed and table.ran[row.index]]
        if scripted := [table.paths[row.index] for row in sealed if row.kind == "scripted"]:
            yield f"TorchScript code is one row, with no breakdown: {listed(scripted)}."
