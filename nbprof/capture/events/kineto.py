"""Kineto as the source of all events, for where the native recorder cannot be built."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack

from nbprof.attribution.memory.blocks import shows_unseen_release
from nbprof.attribution.recording import HOST, Recording
from nbprof.attribution.table import Table
from nbprof.attribution.totals import Totals
from nbprof.capture import calibration
from nbprof.capture.backend import accelerators, torch_state
from nbprof.capture.backend.kineto import control, quiet
from nbprof.capture.backend.kineto.adapter import Adapter
from nbprof.capture.call_log import CallLog
from nbprof.capture.events.source import EventSource
from nbprof.capture.options import Options
from nbprof.capture.source import Flush


class KinetoSource(EventSource):
    """Kineto gives its events only when it stops, so it restarts at each flush."""

    recorder = "kineto"
    stays_on_its_thread = True
    unseen_on_workers = ("memory", "flops")

    def __init__(
        self, log: CallLog, totals: Totals, options: Options, flush_now: Callable[[], None]
    ) -> None:
        super().__init__(log, totals, options, flush_now)
        self._warm_up = calibration.warm_up_kineto()
        self._adapter = Adapter(
            log.threads, self._device_work, self._warm_up.thread, log.faults, ops=options.ops
        )
        self._kineto = control.Kineto(memory=options.memory, ops=options.ops)
        self._missed_releases = False

    def can_flush(self) -> bool:
        """None of Kineto's ranges may be open, or its end would be written into freed memory.

        These checks find the usual ones in time, and `_read` finds any other.
        """
        return self._on_main_thread() and not (torch_state.in_backward() or self._inside_operator())

    def start(self, undo: ExitStack) -> None:
        super().start(undo)
        if self._options.memory:
            quiet.mute_allocator(undo)
        undo.callback(lambda: self._kineto.running and self._kineto.stop())

    def resume(self, in_full: bool) -> None:
        if in_full and not self.cut_short:
            self._kineto.start(throwaways=self._device_work.throwaways_needed)

    def _read(self, recording: Recording, flush: Flush) -> None:
        if not self._kineto.running:
            return
        if self._options.ops and not flush.final:
            self._kineto.mark()
        threaded = self._log.graphs_elsewhere or bool(accelerators.in_use())
        result = self._kineto.stop()
        self._adapter.fill(
            recording, result, self._kineto.throwaways, flush.clock, threaded=threaded
        )
        blocks = recording.memory
        self._missed_releases |= shows_unseen_release(blocks[blocks["device"] == HOST])
        if self._adapter.left_open and not (flush.final or self.cut_short):
            self.cut_short = "Recording could not go on inside a range opened from C++"

    def leave_child(self) -> None:
        self._kineto.abandon()

    def missing(self) -> dict[str, str]:
        missing = super().missing()
        if self._missed_releases and "memory" not in missing:
            missing["cpu_memory"] = (
                "Another thread released tensors, which Kineto does not see, so CPU memory is "
                "missing. The native recorder sees it, and needs a C++ compiler."
            )
        return missing

    def _costs(self) -> calibration.EventCosts:
        return self._warm_up.costs

    def summarise(self, table: Table) -> None:
        table.summary.backward_incomplete = bool(self.cut_short) or self._log.graphs_elsewhere

    def notes(self, table: Table) -> Iterator[str]:
        yield from super().notes(table)
        if table.own("calls_elsewhere")[1:].any():
            yield (
                "Some work ran on other threads, where Kineto records only forward times. Memory "
                "and operators there are missing, and a backward pass there is not split by module."
            )
