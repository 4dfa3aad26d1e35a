"""Decides when a capture's sources record, and when their events are flushed into totals."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import Recording
from nbprof.attribution.totals import Totals
from nbprof.capture import clock, schedule
from nbprof.capture.backend import accelerators, torch_state
from nbprof.capture.channels import Channels
from nbprof.capture.compiled.log import CompiledLog
from nbprof.capture.guard import undisturbed
from nbprof.capture.modules.models import Models
from nbprof.capture.options import Options
from nbprof.capture.source import Flush
from nbprof.capture.steps.gate import Need, StepGate
from nbprof.capture.thread_log import ThreadLog
from nbprof.model.summary import Progress
from nbprof.units import NS_PER_MS


class Recorder:
    """The running part of a capture."""

    def __init__(self, models: Models, options: Options) -> None:
        self.options = options
        self.totals = Totals(models.tree)
        self.log = CompiledLog(models, self.totals.faults, self._on_due)
        self.channels = Channels(self.log, self.totals, options, self.pause, self._unflushed)
        self._undo = ExitStack()
        self._clock, self._schedule = clock.CellClock(), schedule.Schedule()
        # The cell's time at the last flush.
        self._flushed = 0
        self._workers_due = 0.0
        self._deferred: Callable[[], None] | None = None
        self._gate = options.steps and StepGate(options.steps, self.log.steps.counter)
        self._need = self._gate.need() if self._gate else Need.RECORD
        if self._gate:
            self.log.steps.on_news = self._on_step
        #: With `keep_events`, all that was recorded and who owns it.
        self.only_batch: tuple[Recording, Ownership] | None = None

    @property
    def thread(self) -> threading.Thread:
        """The thread that started it. No other can stop Kineto."""
        return self.log.main.python_thread

    @property
    def paused_s(self) -> float:
        """Seconds for which the cell stood still."""
        return self._clock.paused_s

    def start(self) -> None:
        with self.log.lock, ExitStack() as undo:
            undo.push(self._undo)
            for source in self.channels.sources:
                source.start(self._undo)
            for source in reversed(self.channels.sources):
                source.resume(Need.RECORD in self._need)
            undo.pop_all()
            self._clock, self._schedule = clock.CellClock(), schedule.Schedule()
            self._look_again()

    def stop(self) -> None:
        """Flush what is left, and leave torch as it was found."""
        with self._undo, self.log.lock:
            self.log.ended = True
            self.channels.each(lambda source: source.catch_up(final=True))
            end = self.channels.gpus.wait(can_put_off=False)
            self.channels.each(lambda source: source.stop())
            self._flush(end, final=True)

    def leave_child(self) -> None:
        """Stop recording in a forked child, such as a DataLoader's worker."""
        self.log.ended = True
        self.log.lock = threading.RLock()  # A thread that the child lacks may hold the old one.
        with self._undo:
            self.channels.each(lambda source: source.leave_child())

    def can_pause(self) -> bool:
        """Whether it is safe to flush here."""
        return threading.current_thread() is self.thread and self._can_flush()

    def _can_flush(self) -> bool:
        return self.channels.events.can_flush() and self.channels.gpus.can_wait()

    def at_next_chance(self, action: Callable[[], None]) -> None:
        """Have the recorded thread call `action` as soon as it can pause. Any thread may ask."""
        self._deferred = action
        self.log.main.due = -math.inf

    def _look_again(self) -> None:
        self.log.main.due = math.inf if self.options.keep_events else self._schedule.next_look()

    def _on_due(self, thread: ThreadLog) -> None:
        if thread is not self.log.main:
            thread.due = clock.now() + schedule.LOOK_S
            self._flush_workers()
        elif self._deferred:
            if self.can_pause():
                self._deferred()
        elif not self._schedule.is_due(
            thread.backlog + torch_state.next_seq() - thread.flushed_seq,
            self.channels.events.backlog(),
        ):
            self._look_again()
        elif self.can_pause() and not self.channels.gpus.is_stuck:
            self.pause()

    def _on_step(self, marked: bool) -> None:
        """Cut the recording where the steps before and after may not both be wanted."""
        assert self._gate
        need = self._gate.need()
        if need == self._need and (need != Need.UNSURE or not marked):
            return
        if not marked and Need.RECORD in need & self._need:
            self._need = need
        elif self.can_pause():
            self.pause(need, marked=marked)

    def pause(self, need: Need | None = None, *, marked: bool = False) -> None:
        """Flush. That is put off if the GPUs stay busy, since their kernels would be lost.

        A cut between steps cannot be put off. It gives the `need` of the code that follows, and is
        `marked` if a step has just ended.
        """
        can_put_off = need is None
        need, channels = need or self._need, self.channels
        with undisturbed(), self.log.lock:
            recording = Need.RECORD in need | self._need
            if recording:
                channels.each(lambda source: source.catch_up(final=False))
            end = channels.gpus.wait(can_put_off=can_put_off) if recording else clock.now()
            if can_put_off and channels.gpus.is_stuck and not channels.events.cut_short:
                return
            before, events = self._flushed, 0
            if marked:
                self.log.steps.counter.postpone(end)
            with self._going_on_without_events():
                events = self._flush(end, final=False)
                self._need = need
            for source in reversed(channels.sources):
                with self._going_on_without_events():
                    source.resume(Need.RECORD in self._need)
            seconds = (self._flushed - before) / 1e9
            self._schedule.flushed(events, seconds, self.totals.counts["kernels"] > 0)
            self._look_again()
            self._clock.merge_old_pauses(self.log.running_starts)
            self._clock.pause(end, clock.now())

    @contextmanager
    def _going_on_without_events(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.totals.faults.record("rows", error)
            self.channels.events.cut_short = "Recording failed part of the way"

    def _flush(self, end: float, final: bool) -> int:
        """Add all that happened until the reading `end` to the totals, and count its events."""
        self.log.leave_out_meetings(self._clock, end, alone=not accelerators.in_use())
        recording = Recording(self._flushed, self._clock.elapsed(end))
        flush = Flush(self._clock, end, self.log.thread_logs, final)
        self._flushed = recording.end
        self.channels.each(lambda source: source.fill(recording, flush))
        settled = [(recording, True)]
        if self._gate:
            settled = self._gate.put(recording, Need.RECORD in self._need, final)
        for finished, keep in settled:
            if keep:
                owners = self.totals.add(finished)
                self.only_batch = (finished, owners) if self.options.keep_events else None
            else:
                self.totals.skip(finished)
        return sum(recording.counts().values())

    def _flush_workers(self) -> None:
        """Sum events away, which the recorded thread cannot do while it waits for its workers.

        Kineto's can be taken only on its own thread, so with it that is just the workers' calls.
        On a GPU the calls must wait for the kernels that they launched.
        """
        began = clock.now()
        if began < self._workers_due or self.options.keep_events or self._gate:
            return
        workers = self.log.workers()
        backlog = sum(worker.backlog for worker in workers)
        if not self.channels.events.stays_on_its_thread:
            if (
                self._schedule.is_crowded(backlog, self.channels.events.backlog())
                and self._can_flush()
            ):
                self.pause()
        elif backlog > schedule.EVENTS_PER_FLUSH and not accelerators.in_use():
            recording = Recording(self._flushed, self._clock.elapsed(began))
            flush = Flush(self._clock, began, workers)
            self.channels.each(lambda source: source.fill_early(recording, flush))
            self.totals.add_early(recording, [worker.number for worker in workers])
            self.log.slow_s += clock.now() - began
        self._workers_due = clock.now() + schedule.LOOK_S

    def _unflushed(self) -> tuple[Recording, clock.CellClock]:
        """The calls since the last flush, and the clock of their times. Needs the log's lock."""
        end = clock.now()
        calls = self.log.calls(self._clock, end, drain=[])
        return Recording(self._flushed, self._clock.elapsed(end), calls), self._clock

    def progress(self, top: int = 3) -> Progress:
        """The totals so far, with the calls that are not flushed yet."""
        with self.log.lock:
            end = clock.now()
            time = self.totals.preview(self._unflushed()[0])
            paths = self.totals.tree.paths()
        hottest = [row for row in np.argsort(-time)[: top + 1].tolist() if row and time[row]]
        return Progress(
            elapsed_s=end - self._clock.origin,
            steps=self.log.steps.counter.count,
            hottest=[(paths[row], time[row] / NS_PER_MS) for row in hottest[:top]],
        )
