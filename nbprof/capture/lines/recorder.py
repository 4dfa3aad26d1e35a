"""Switches the tracer on and off, and hands what it has logged to a capture's recorder."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from nbprof.attribution.lines.totals import LineTotals
from nbprof.attribution.recording import Events
from nbprof.attribution.totals import Totals
from nbprof.capture import calibration, clock
from nbprof.capture.call_log import CallLog
from nbprof.capture.lines.frame import line_columns
from nbprof.capture.lines.log import LineLog
from nbprof.capture.lines.scope import users_frames
from nbprof.capture.lines.tracers import tracer_for
from nbprof.capture.python_stack import outward
from nbprof.capture.sources import Sources
from nbprof.capture.thread_log import ThreadLog


class LineRecorder:
    """Has `totals` keep totals by line. `on_due` is as for `LineLog`."""

    def __init__(self, calls: CallLog, totals: Totals, on_due: Callable[[ThreadLog], None]) -> None:
        self._calls = calls
        self._totals = totals.lines = LineTotals()
        self._log = LineLog(calls, self._totals.sites, on_due)
        self._tracer = tracer_for(self._log)
        self._wrapper_ns = calibration.costs().call
        calls.on_call, calls.aside = self._on_call, self._tracer.aside
        self._is_on = self._displaced = False
        self._has_traced = False

    @property
    def missing(self) -> str | None:
        """Why there are no lines, if the tracer had to give way from the start."""
        gave_way = self._displaced and not self._has_traced
        return f"Lines were not recorded: {self._tracer.TAKEN}." if gave_way else None

    def start(self) -> None:
        """Trace from here on, unless another tool does. Call it on the main thread."""
        if self._is_on:
            return
        running = users_frames(outward(sys._getframe(1)))[::-1]
        self._log.scope.widen()
        self._is_on = self._tracer.start(running)
        self._has_traced |= self._is_on
        self._displaced |= not self._is_on

    def stop(self) -> None:
        """Stop tracing. It can be started again."""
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

    def read(
        self, cell: clock.CellClock, end: float, *, drain: list[ThreadLog], final: bool = False
    ) -> Events:
        """The changes of line since the last drain. The `final` reading ends the tracing."""
        self._check()
        if final and self._is_on:
            self._log.disown_last()  # It is the line that ends the capture.
            self.stop()
        return self._log.read(cell, end, drain=drain)

    def overhead_ns(self) -> float:
        """An estimate. A change of line is half the work of the Python wrapper round a call."""
        return self._log.changes * self._wrapper_ns / 2

    def columns(self, paths: Any, table: dict[str, Any], sources: Sources) -> dict[str, Any]:
        """Those of `Profile.lines`, given each row's path and the finished table."""
        return line_columns(self._totals, paths, table, sources) if self._has_traced else {}

    def notes(self) -> Iterator[str]:
        if self._displaced and self._has_traced:
            yield (
                "Line tracing was ended part of the way, by a debugger or an interrupt. What ran "
                "after that is in the entries with no line."
            )
