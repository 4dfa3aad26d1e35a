"""The native recorder as the source of the host's events and of blocks. Kineto adds the kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np

from nbprof.attribution.ops.work import nesting
from nbprof.attribution.ops.work.operands import Arguments
from nbprof.attribution.recording import Events, Ints, Names, Recording
from nbprof.attribution.table import Table
from nbprof.attribution.totals import Totals
from nbprof.capture import calibration, clock
from nbprof.capture.backend import accelerators, torch_state
from nbprof.capture.backend.kineto import control
from nbprof.capture.backend.native.library import Library, Taken
from nbprof.capture.call_log import CallLog
from nbprof.capture.events.source import EventSource
from nbprof.capture.options import Options
from nbprof.capture.source import Flush


class NativeSource(EventSource):
    """It runs on through a flush. Only Kineto restarts, and only once a GPU is in use."""

    recorder = "native"
    stays_on_its_thread = False
    # A device's allocator reports only to the profiler of the thread that calls it.
    unseen_on_workers = ("cuda_memory",)

    def __init__(
        self,
        log: CallLog,
        totals: Totals,
        options: Options,
        flush_now: Callable[[], None],
        library: Library,
    ) -> None:
        super().__init__(log, totals, options, flush_now)
        self._library, self._kineto = library, control.Kineto(host=False)
        self._event_costs = calibration.native_costs(library)
        self._running = False

    def can_flush(self) -> bool:
        if torch_state.in_backward() or self._inside_operator():
            return False
        return self._on_main_thread() or not (accelerators.in_use() or self._log.devices.met())

    def backlog(self) -> int:
        return self._library.backlog

    def start(self, undo: ExitStack) -> None:
        super().start(undo)
        self._log.threads.on_claim = self._library.announce
        undo.callback(self._switch_off)

    def resume(self, in_full: bool) -> None:
        if not self._on_main_thread():
            return
        if self.cut_short or not in_full:
            self._switch_off()
            return
        if self._kineto.has_work and not self._kineto.running:
            self._kineto.start(throwaways=self._device_work.throwaways_needed)
        if not self._running:
            self._running = True
            self._library.start(memory=self._options.memory, ops=self._options.ops)
        self._library.listen(self._options.memory)

    def _switch_off(self) -> None:
        self._running = False
        self._library.listen(False)
        self._library.stop()
        if self._kineto.running:
            self._kineto.stop()

    def leave_child(self) -> None:
        self._library.listen(False)
        self._kineto.abandon()

    def _read(self, recording: Recording, flush: Flush) -> None:
        if not self._running:
            return
        if (
            self._kineto.running
            and (flush.final or accelerators.in_use())
            and self._on_main_thread()
        ):
            self._library.listen(False)
            if not self._kineto.stop_with(self._library.stop_kineto):
                raise RuntimeError("Kineto did not stop.")
        taken, threads, names = self._library.take(), self._log.threads, Names()
        zero = flush.clock.zero_on(self._library.now)
        for system_id, handle, since in taken.threads.tolist():
            threads.meet(system_id, handle, since + clock.counter_lead(self._library.now))

        def placed(part: Events, *times: str) -> Events:
            for field in {"thread", "forward_thread"}.intersection(part.dtype.names or ()):
                part[field] = threads.numbers(part[field])
            # A worker's events may begin before the last flush, or end during this one.
            for field in times:
                cell_time = flush.clock.without_pauses(part[field] - zero)
                part[field] = cell_time.clip(recording.start, recording.end)
            return part

        recording.nodes = placed(taken.nodes, "start", "end")
        recording.memory = placed(taken.blocks, "time")
        if len(taken.kineto_events) or len(taken.ops):
            codes = np.array([names[taken.name(n)] for n in range(len(taken.signatures))])
            found, ops = taken.kineto_events, placed(taken.ops, "start", "end")
            found["name"] = codes[found["name"]]
            self._device_work.fill(recording, found, names, self._kineto.throwaways, flush.clock)
            with self._log.faults.contain("flops"):
                recording.ops = self._counted(ops, codes, names, taken)
        threads.forget_earlier_holders()
        recording.names = list(names)

    def _counted(self, ops: Events, codes: Ints, names: Names, taken: Taken) -> Events:
        signatures = ops["name"].copy()
        ops["name"] = codes[signatures]

        def inputs(position: int, with_lists: bool) -> Arguments:
            return self._library.arguments(taken.signatures[signatures[position]], with_lists)

        return nesting.count(ops, names, inputs, signatures)

    def _costs(self) -> calibration.EventCosts:
        return self._event_costs

    def notes(self, table: Table) -> Iterator[str]:
        yield from super().notes(table)
        if "cuda" in table.summary.memory and table.own("calls_elsewhere")[1:].any():
            yield "Some work ran on other threads, whose GPU memory torch does not report."
