"""What the native recorder and Kineto share as sources."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import ClassVar

from nbprof.attribution.recording import Recording
from nbprof.attribution.table import Table
from nbprof.attribution.totals import Totals
from nbprof.capture import calibration
from nbprof.capture.backend import torch_state
from nbprof.capture.backend.kineto import control
from nbprof.capture.backend.kineto.device_work import DeviceWork
from nbprof.capture.call_log import CallLog
from nbprof.capture.options import Options
from nbprof.capture.source import Flush, Source
from nbprof.errors import ProfileError


class EventSource(Source):
    """Backward nodes, allocations, operators and kernels.

    `flush_now` is called when torch.profiler wants Kineto, which serves one user at a time.
    """

    #: As in `Profile.env["recorder"]`.
    recorder: ClassVar[str]
    #: The keys of `Summary.missing` that hold for a row that ran only on worker threads.
    unseen_on_workers: ClassVar[tuple[str, ...]]
    #: Whether only the thread that started it can ever take its events.
    stays_on_its_thread: ClassVar[bool]
    _kineto: control.Kineto

    def __init__(
        self, log: CallLog, totals: Totals, options: Options, flush_now: Callable[[], None]
    ) -> None:
        self._log, self._totals, self._options, self._flush_now = log, totals, options, flush_now
        self._device_work = DeviceWork(log.threads)
        #: Why it stopped for good, as the start of a sentence.
        self.cut_short: str | None = None
        #: Whether the GPU tracer's buffers filled up.
        self.overflowed = False

    def can_flush(self) -> bool:
        """Whether the calling thread may take the events here."""
        raise NotImplementedError

    def backlog(self) -> int:
        """About how many events wait, or 0 if that cannot be told."""
        return 0

    def _read(self, recording: Recording, flush: Flush) -> None:
        raise NotImplementedError

    def _costs(self) -> calibration.EventCosts:
        raise NotImplementedError

    def start(self, undo: ExitStack) -> None:
        control.give_way(undo, self._step_aside)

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

    def _inside_operator(self) -> bool:
        in_compiled_code = self._log.main.top[0].opaque
        return self._options.ops and (in_compiled_code or torch_state.inside_operator())

    def stop(self) -> None:
        if not self._on_main_thread():
            self._kineto.take_over()
            self.cut_short = "The thread that was being recorded ended"

    def fill(self, recording: Recording, flush: Flush) -> None:
        try:
            self.overflowed |= self._kineto.running and control.gave_up()
            self._read(recording, flush)
        except Exception as error:
            self._log.faults.record("rows", error)
            self.cut_short = "The recorded events could not be read"

    def missing(self) -> dict[str, str]:
        missing = {}
        if self.cut_short:
            reason = (
                f"{self.cut_short}. Memory, GPU times and FLOPs are missing, and from then on "
                "backward time is charged to the caller of backward() instead of to modules."
            )
            missing = dict.fromkeys(("memory", "flops"), reason)
        if not self._options.memory:
            missing["memory"] = "Memory was not recorded (--no-memory), so its columns are missing."
        if not self._options.ops:
            missing["flops"] = "Operators and FLOPs are recorded only with --ops or ops=True."
        return missing

    def overhead_ns(self) -> float:
        counts, costs = self._totals.counts, self._costs()
        ranges = counts["nodes"] + counts["ops"] + counts["kernels"]
        return counts["memory"] * costs.allocation + ranges * costs.range

    def summarise(self, table: Table) -> None:
        table.summary.backward_incomplete = bool(self.cut_short)

    def notes(self, table: Table) -> Iterator[str]:
        # With either of these, the reason why their columns are missing says it.
        if self.cut_short and not (self._options.memory or self._options.ops):
            yield f"{self.cut_short}, so later backward time is not charged to modules."
