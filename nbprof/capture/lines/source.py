"""The lines of Python that run, as a `Source`. It switches the tracer on and off."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

from nbprof.attribution.lines.totals import LineTotals
from nbprof.attribution.recording import Recording
from nbprof.attribution.table import Table
from nbprof.attribution.totals import Totals
from nbprof.capture import calibration
from nbprof.capture.call_log import CallLog
from nbprof.capture.carried_code import CarriedCode
from nbprof.capture.lines.frame import call_columns, line_columns
from nbprof.capture.lines.log import LineLog
from nbprof.capture.lines.scope import users_frames
from nbprof.capture.lines.tracers import tracer_for
from nbprof.capture.python_stack import outward
from nbprof.capture.source import Flush, Source
from nbprof.model.table import Columns


class LineSource(Source):
    """`code` is given the code round the lines that ran."""

    name = "lines"

    def __init__(self, calls: CallLog, totals: Totals, code: CarriedCode) -> None:
        self._calls, self._code = calls, code
        self._totals = LineTotals()
        totals.include(self._totals)
        self.sites = self._totals.sites
        self._log = LineLog(calls, self.sites, calls.on_due)
        self._tracer = tracer_for(self._log)
        self._wrapper_ns = calibration.call_ns()
        calls.on_call, calls.aside = self._on_call, self._tracer.aside
        self._is_on = self._displaced = False
        self._has_traced = False

    def start(self, undo: ExitStack) -> None:
        undo.callback(self._switch_off)

    def resume(self, in_full: bool) -> None:
        if threading.current_thread() is self._calls.main.python_thread:
            self._switch_on() if in_full else self._switch_off()

    def _switch_on(self) -> None:
        """Trace from here on, unless another tool does. Call it on the main thread."""
        if self._is_on:
            return
        running = users_frames(outward(sys._getframe(1)))[::-1]
        self._log.scope.widen()
        self._is_on = self._tracer.start(running)
        self._has_traced |= self._is_on
        self._displaced |= not self._is_on

    def _switch_off(self) -> None:
        if self._is_on:
            self._check()
            self._is_on = False
            self._tracer.stop()
            self._log.end()

    def _on_call(self) -> None:
        if self._is_on:
            with self._calls.faults.contain("lines"):
                if self._log.scope.widen():
                    self._tracer.reconsider()
                if self._calls.local.log is not self._calls.main:
                    self._tracer.join()

    def _check(self) -> None:
        on_main = threading.current_thread() is self._calls.main.python_thread
        if self._is_on and on_main and self._tracer.was_displaced():
            self._displaced = True
            self._log.disown_last()

    def fill(self, recording: Recording, flush: Flush) -> None:
        self._check()
        if flush.final and self._is_on:
            self._log.disown_last()  # It is the line that ends the capture.
            self._switch_off()
        recording.lines = self._log.read(flush.clock, flush.end, drain=flush.threads)

    fill_early = fill

    def missing(self) -> dict[str, str]:
        gave_way = self._displaced and not self._has_traced
        return {"lines": f"Lines were not recorded: {self._tracer.TAKEN}."} if gave_way else {}

    def overhead_ns(self) -> float:
        """An estimate. A change of line is half the work of the wrapper round a call."""
        return self._log.changes * self._wrapper_ns / 2

    def frames(self, table: Table, finished: Mapping[str, Columns]) -> dict[str, Columns]:
        if not self._has_traced:
            return {}
        given = self._totals, table.paths, finished["df"], self._code
        return {"lines": line_columns(*given), "line_calls": call_columns(*given)}

    def notes(self, table: Table) -> Iterator[str]:
        if self._displaced and self._has_traced:
            yield (
                "Line tracing was ended part of the way, by a debugger or an interrupt. What ran "
                "after that is in the entries with no line."
            )
