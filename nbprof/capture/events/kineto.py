"""Kineto's backward nodes, allocations, operators and kernels, as a `Source`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from nbprof.attribution.recording import Recording
from nbprof.attribution.table import Table
from nbprof.attribution.totals import Totals
from nbprof.capture import calibration
from nbprof.capture.backend import accelerators, torch_state
from nbprof.capture.backend.kineto import control, quiet
from nbprof.capture.backend.kineto.adapter import Adapter
from nbprof.capture.call_log import CallLog
from nbprof.capture.options import Options
from nbprof.capture.source import Flush, Source
from nbprof.errors import ProfileError


class KinetoSource(Source):
    """Kineto gives its events only when it stops, so it restarts at each flush.

    `flush_now` is called when torch.profiler wants Kineto, which serves one user at a time.
    """

    def __init__(
        self, log: CallLog, totals: Totals, options: Options, flush_now: Callable[[], None]
    ) -> None:
        self._log, self._totals, self._options, self._flush_now = log, totals, options, flush_now
        self._adapter = Adapter(
            log.threads, calibration.kineto_thread(), log.faults, ops=options.ops
        )
        self._kineto = control.Kineto(memory=options.memory, ops=options.ops)
        #: Why it stopped for good, as the start of a sentence.
        self.cut_short: str | None = None
        #: Whether the GPU tracer's buffers filled up.
        self.overflowed = False

    def can_restart(self) -> bool:
        """Whether none of Kineto's ranges is open, whose end would be written into freed memory.

        These checks find the usual ones in time, and `fill` finds any other.
        """
        if torch_state.in_backward():
            return False
        in_compiled_code = self._log.main.top[0].opaque
        return not (self._options.ops and (in_compiled_code or torch_state.inside_operator()))

    def start(self, undo: ExitStack) -> None:
        control.give_way(undo, self._step_aside)
        if self._options.memory:
            quiet.mute_allocator(undo)
        undo.callback(lambda: self._kineto.running and self._kineto.stop())

    def _step_aside(self) -> None:
        if self.cut_short:
            return
        if not self._on_main_thread() or torch_state.in_backward():
            raise ProfileError(
                "torch.profiler cannot start on another thread, or in a backward pass, while "
                "nbprof is recording. Use one profiler at a time."
            )
        self.cut_short = "torch.profiler started while nbprof was recording"
        self._flush_now()

    def _on_main_thread(self) -> bool:
        return threading.current_thread() is self._log.main.python_thread

    def resume(self, in_full: bool) -> None:
        if in_full and not self.cut_short:
            self._kineto.start(throwaways=self._adapter.throwaways_needed)

    def stop(self) -> None:
        if not self._on_main_thread():
            self._kineto.take_over()
            self.cut_short = "The thread that was being recorded ended"

    def fill(self, recording: Recording, flush: Flush) -> None:
        if not self._kineto.running:
            return
        try:
            self.overflowed |= control.gave_up()
            if self._options.ops and not flush.final:
                self._kineto.mark()
            threaded = self._log.graphs_elsewhere or bool(accelerators.in_use())
            result = self._kineto.stop()
            self._adapter.fill(recording, result, flush.clock.unix_zero(), threaded=threaded)
        except Exception as error:
            self._log.faults.record("rows", error)
            self.cut_short = "Kineto's events could not be read"
        if self._adapter.left_open and not (flush.final or self.cut_short):
            self.cut_short = "Recording could not go on inside a range opened from C++"

    def leave_child(self) -> None:
        self._kineto.abandon()

    def missing(self) -> dict[str, str]:
        missing = {}
        if self.cut_short:
            reason = (
                f"{self.cut_short}. Memory, CUDA times and FLOPs are missing, and from then on "
                "backward time is charged to the caller of backward() instead of to modules."
            )
            missing = dict.fromkeys(("memory", "flops"), reason)
        if not self._options.memory:
            missing["memory"] = "Memory was not recorded (--no-memory), so its columns are missing."
        if not self._options.ops:
            missing["flops"] = "Operators and FLOPs are recorded only with --ops or ops=True."
        return missing

    def overhead_ns(self) -> float:
        counts, costs = self._totals.counts, calibration.costs()
        ranges = counts["nodes"] + counts["ops"] + counts["kernels"]
        return counts["memory"] * costs.allocation + ranges * costs.range

    def summarise(self, table: Table) -> None:
        table.summary.backward_incomplete = bool(self.cut_short) or self._log.graphs_elsewhere

    def notes(self, table: Table) -> Iterator[str]:
        # With either of these, the reason why their columns are missing says it.
        if self.cut_short and not (self._options.memory or self._options.ops):
            yield f"{self.cut_short}, so later backward time is not charged to modules."
        if table.own("calls_elsewhere")[1:].any():
            yield (
                "Some work ran on other threads, where only forward times are recorded. Memory "
                "and operators there are missing, and a backward pass there is not split by module."
            )
