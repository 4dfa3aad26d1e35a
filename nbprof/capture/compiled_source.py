"""Compiled code, as a `Source`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack

from nbprof.attribution.accumulator import Accumulator, Batch
from nbprof.attribution.recording import Recording
from nbprof.attribution.table import Table
from nbprof.attribution.totals import Totals
from nbprof.capture.backend.compiler import calls as compiled
from nbprof.capture.call_source import CallSource
from nbprof.capture.compiled.events import History
from nbprof.capture.compiled.log import CompiledLog
from nbprof.capture.compiled.results import Results
from nbprof.capture.options import Options
from nbprof.capture.source import Flush, Source
from nbprof.capture.sources import Sources
from nbprof.model.summary import Summary
from nbprof.model.table import Columns


class _Compiles(Accumulator):
    name = "compiles"

    def __init__(self, history: History) -> None:
        self._history = history

    def add(self, batch: Batch) -> None:
        self._history.add(batch.recording)

    def frames(self, table: Table) -> dict[str, Columns]:
        return self._history.frames(table.paths)


class CompiledSource(Source):
    name = "compiles"

    def __init__(
        self, log: CompiledLog, totals: Totals, options: Options, calls: CallSource, code: Sources
    ) -> None:
        self._log, self._options, self._calls, self._code = log, options, calls, code
        totals.include(_Compiles(log.events))

    def start(self, undo: ExitStack) -> None:
        compiled.watch(undo, self._log, self._calls.vacate)

    def fill(self, recording: Recording, flush: Flush) -> None:
        self._log.add_compiled(recording, flush.clock)

    def settle(self) -> None:
        self._results = Results(self._log, Summary(), is_recognised=compiled.is_recognised())

    def summarise(self, table: Table) -> None:
        table.summary.compile_ms = self._log.events.covered_ms

    def frames(self, table: Table, finished: Mapping[str, Columns]) -> dict[str, Columns]:
        self._results.complete(dict(finished), self._code)
        return {}

    def notes(self, table: Table) -> Iterator[str]:
        return self._results.notes(table, has_flops=self._options.ops)
