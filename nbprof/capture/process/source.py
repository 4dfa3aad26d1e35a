"""The process's resident memory, and a device's reserved memory, as a `Source`."""

from __future__ import annotations

import math
import struct
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack

import numpy as np

from nbprof.attribution.memory.survivors import Survivors
from nbprof.attribution.process import (
    ADJACENT,
    SAMPLED,
    START,
    STEP_END,
    TIMED,
    UNREAD_S,
    ProcessTotals,
)
from nbprof.attribution.recording import READING, UNKNOWN, Events, Ints, Recording, events
from nbprof.attribution.table import Table
from nbprof.attribution.totals import Totals
from nbprof.capture import clock
from nbprof.capture.call_log import CallLog
from nbprof.capture.process import system
from nbprof.capture.process.allocator import AllocatorWatch
from nbprof.capture.process.malloc_sample import MallocSample
from nbprof.capture.process.partial import PartialProfile
from nbprof.capture.process.watcher import Watcher
from nbprof.capture.source import Flush, Source
from nbprof.capture.thread_log import READING_INTERVAL_S
from nbprof.model.memory import ProcessMemory
from nbprof.model.table import Columns

#: A `READING` with its time in seconds. Unlike tuples, these bring no collection nearer.
_RECORD = struct.Struct("dqqqqqqq")
#: Once a step ends this far above the first, this many changes of row or line are all read, to
#: tell whose the growth is. That is done again whenever the growth has doubled.
_SUSPECT_BYTES, _BURST = 16 * 2**20, 4096
#: The allocator is read at a step's end only if that keeps its cost under this share of the time.
_ALLOCATOR_SHARE = 0.01


class ProcessSource(Source):
    """`unflushed` gives the calls since the last flush, and the cell's clock."""

    name = "process memory"

    def __init__(
        self,
        log: CallLog,
        totals: Totals,
        unflushed: Callable[[], tuple[Recording, clock.CellClock]],
    ) -> None:
        self._log, self._thread, self._unflushed = log, log.main, unflushed
        self.totals, self.survivors = ProcessTotals(), Survivors()
        totals.include(self.totals)
        totals.include(self.survivors)
        self.allocator = AllocatorWatch(log.devices)
        self._partial = PartialProfile(log, totals, self._so_far)
        self._records = bytearray()
        #: It is in use from the last `fill` until the profile has been made, and must be closed.
        self.spare = system.Spare()
        self._start_bytes = self._peak_bytes = self._end_bytes = self._highest_before = 0
        self._sample_due = self._step_due = self._allocator_due = -math.inf
        self._step_bytes = 0
        self._first_step_bytes, self._suspect_bytes = 0, _SUSPECT_BYTES
        self._burst = 0
        self._span_start = 0.0
        self.optimizers = log.optimizers.living

    def start(self, undo: ExitStack) -> None:
        self._resident, self._malloc = system.Resident(), MallocSample()
        undo.callback(self._resident.close)
        self._highest_before = system.highest_resident()
        self._start_bytes = self._first_step_bytes = self._resident.read()[0]
        self._thread.readers.append(self._between_rows)
        undo.callback(self._thread.readers.remove, self._between_rows)
        steps, tell = self._log.steps, self._log.steps.on_news

        def on_news(marked: bool) -> None:
            if marked:
                self._at_mark()
            tell(marked)

        steps.on_news = on_news
        self._watcher = Watcher(lambda: self._read(TIMED), self._partial, self._start_bytes)
        self._watcher.start(undo)

    def leave_child(self) -> None:
        self.spare.close()

    def resume(self, in_full: bool) -> None:
        self.spare.set_aside()
        self._records.clear()
        self._read(START, self.allocator.read())
        self._sample_due = clock.now() + UNREAD_S
        self._begin_span()

    def _read(
        self,
        kind: int,
        reserved: int = UNKNOWN,
        time: float | None = None,
        handed_out: int = UNKNOWN,
    ) -> int:
        time = clock.now() if time is None else time
        resident, private = self._resident.read()
        took = int((clock.now() - time) * 1e9)
        self._records.extend(
            _RECORD.pack(
                time, took, resident, private, reserved, handed_out, len(sys.modules), kind
            )
        )
        return resident

    def _between_rows(self, changed_at: float) -> None:
        if self._burst:
            self._read_in_burst(changed_at)
            self._burst -= 1
        elif changed_at >= self._sample_due:
            self._read(SAMPLED, time=changed_at)
            self._sample_due = changed_at + UNREAD_S
        self._begin_span()

    def _begin_span(self) -> None:
        self._span_start = now = clock.now()
        self._thread.next_reading = -math.inf if self._burst else now + READING_INTERVAL_S

    def _read_in_burst(self, time: float) -> None:
        self._read(ADJACENT, time=time, handed_out=self._malloc.end_span(time - self._span_start))

    def _at_mark(self) -> None:
        """A step has ended, or may have."""
        counter, now = self._log.steps.counter, clock.now()
        # A device's reserve is wanted at every step, as far as that is cheap.
        wants_reserve = self.allocator.is_known and now >= self._allocator_due
        if now < self._step_due and not (wants_reserve or self._burst):
            return
        # The reading counts as the mark's, unless that was made in hindsight.
        time = counter.marks[-1].time
        if now - time >= READING_INTERVAL_S or (self._burst and time < self._span_start):
            time = now
        reserved = UNKNOWN
        if self._burst:  # What came before the mark is still one row's.
            self._read_in_burst(time)
        if now >= self._allocator_due:
            began, reserved = clock.now(), self.allocator.read()
            self._allocator_due = began + (clock.now() - began) / _ALLOCATOR_SHARE
        resident = self._read(STEP_END, reserved, time)
        # While the level stands still, quick steps share a reading.
        self._step_due = now + (UNREAD_S if resident == self._step_bytes else READING_INTERVAL_S)
        self._step_bytes, self._sample_due = resident, now + UNREAD_S
        if not counter.step:
            self._first_step_bytes = resident
        growth = resident - self._first_step_bytes
        if begins_burst := growth >= self._suspect_bytes:
            self._suspect_bytes, self._burst = 2 * growth, _BURST
        if self._burst:
            self._read(SAMPLED, time=time, handed_out=self._malloc.begin_step(begins_burst))
            self._begin_span()

    def _readings(self, cell: clock.CellClock, recording: Recording) -> Events:
        table = np.frombuffer(self._records[:], dtype=np.int64).reshape(-1, _RECORD.size // 8)
        table[:, 0] = cell.convert(table.view(np.float64)[:, 0]).clip(
            recording.start, recording.end
        )
        return events(READING, table[table[:, 0].argsort(kind="stable")])

    def _so_far(self) -> tuple[Recording, Ints]:
        """What has not been flushed, and all the resident memory as columns of time and bytes."""
        recording, cell = self._unflushed()
        readings = self._readings(cell, recording)
        return recording, np.hstack(
            [self.totals.resident[:2], [readings["time"], readings["resident"]]]
        )

    def fill(self, recording: Recording, flush: Flush) -> None:
        if flush.final:
            self.limit = system.limit()
        self.spare.use()
        self._end_bytes = self._read(STEP_END if flush.final else SAMPLED, self.allocator.read())
        recording.readings = self._readings(flush.clock, recording)
        self._records.clear()
        self._peak_bytes = max(self._peak_bytes, int(recording.readings["resident"].max()))
        if flush.final and (highest := system.highest_resident()) > self._highest_before:
            self._peak_bytes = max(self._peak_bytes, highest)

    def summarise(self, table: Table) -> None:
        summary = table.summary
        summary.process_memory = ProcessMemory(
            self._start_bytes,
            max(self._peak_bytes, self._start_bytes),
            self._end_bytes,
            *self.limit,
            workers_bytes=self._watcher.workers_bytes,
        )
        if budget := summary.memory.get("cuda"):
            summary.allocator = self.allocator.summary(budget.peak_bytes)

    def frames(self, table: Table, finished: Mapping[str, Columns]) -> dict[str, Columns]:
        if not (steps := finished.get("steps")):
            return {}
        return {"steps": steps | self.totals.by_step(steps["start_ms"])}
