"""Runs the hooks and Kineto, and flushes what they record into totals as the cell goes on."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from nbprof.attribution.intervals import IntervalSet
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import Recording
from nbprof.attribution.steps.counter import BY_TRAINER, StepCounter
from nbprof.attribution.totals import Totals
from nbprof.capture import calibration, clock, devices, schedule
from nbprof.capture.audit import Audit
from nbprof.capture.backend import gpus, torch_state
from nbprof.capture.backend.hooks import install
from nbprof.capture.backend.kineto import control, quiet
from nbprof.capture.backend.kineto.adapter import Adapter
from nbprof.capture.call_log import drain_waits
from nbprof.capture.compiled.log import CompiledLog
from nbprof.capture.contention import page_faults
from nbprof.capture.guard import undisturbed
from nbprof.capture.lines.recorder import LineRecorder
from nbprof.capture.modules.models import Models
from nbprof.capture.options import Options
from nbprof.capture.steps.gate import StepGate
from nbprof.capture.thread_log import ThreadLog
from nbprof.errors import ProfileError
from nbprof.model.summary import Progress
from nbprof.units import NS_PER_MS

#: How long the first pause waits for the GPUs. Each wait that runs out doubles it.
PAUSE_PATIENCE_S = 1.0
#: How long the start and the stop wait in a distributed job. Elsewhere they have no limit.
JOB_PATIENCE_S = 10.0


class Recorder:
    """The running part of a capture."""

    def __init__(self, models: Models, options: Options) -> None:
        self.options = options
        self.memory, self.ops, self._whole = options.memory, options.ops, options.whole
        self.totals = Totals(models.tree)
        self.faults = self.totals.faults
        self.log = CompiledLog(models, self.faults, self._on_due)
        self.totals.followers["compiles"] = self.log.events
        self.lines = LineRecorder(self.log, self.totals, self._on_due) if options.lines else None
        #: Makes the wrapper round module calls. Without one, global hooks are used.
        self._costs = calibration.costs()
        self.adapter = Adapter(
            self.log.threads, calibration.kineto_thread(), self.faults, ops=self.ops
        )
        self.audit = Audit()
        self._kineto = control.Kineto(memory=self.memory, ops=self.ops)
        self._synchroniser = gpus.Synchroniser()
        self._patience_s = PAUSE_PATIENCE_S
        # The start and end of each of nbprof's own waits for the GPUs.
        self._own_waits: list[float] = []
        self._undo = ExitStack()
        self._clock, self._schedule = clock.CellClock(), schedule.Schedule()
        self._flushed = 0
        self._workers_due = 0.0
        self._errand: Callable[[], None] | None = None
        #: How many calls, nodes, operators, allocations and kernels were recorded.
        self.counts: Counter[str] = Counter()
        #: Why Kineto's part of the recording is incomplete, as the start of a sentence.
        self.cut_short: str | None = None
        self.overflowed = False
        #: Outside the pauses. `None` where the system does not count them.
        self.page_faults: int | None = None
        self._faults_before: int | None = None
        self.place = devices.place_in_job()
        #: Seconds for which the cell stood still.
        self.paused_s = 0.0
        if options.own_steps:
            self.log.steps.counter = StepCounter(BY_TRAINER)
        self._gate = options.steps and StepGate(options.steps, self.log.steps.counter)
        # What the gate wanted of the stretch that is running.
        self._wanted = self._gate.wants() if self._gate else {True}
        self._has_recorded = True in self._wanted
        if self._gate:
            self.log.steps.on_news = self._on_step
        self.last: tuple[Recording, Ownership] | None = None

    @property
    def thread(self) -> threading.Thread:
        """The thread that started it. No other can stop Kineto."""
        return self.log.main.python_thread

    def start(self) -> None:
        with self.log.lock, ExitStack() as undo:
            undo.push(self._undo)
            install.install(self._undo, self.log)
            control.give_way(self._undo, self._step_aside)
            if self.memory:
                quiet.mute_allocator(self._undo)
            self._undo.callback(self._stop_kineto)
            self.log.steps.time_collections(self._undo)
            self._synchroniser.wait(JOB_PATIENCE_S if self.place else None)
            self._start_kineto()
            with self.faults.contain("audit"):
                self.audit.start()
            if self.lines:
                self._undo.callback(self.lines.stop)
            self._trace_lines()
            undo.pop_all()
            self._faults_before = page_faults()
            self._clock, self._schedule = clock.CellClock(), schedule.Schedule()
            self._look_again()

    def stop(self) -> None:
        """Flush what is left, and leave torch as it was found."""
        with self._undo, self.log.lock:
            self.log.ended = True
            if threading.current_thread() is not self.thread:
                self._kineto.take_over()
                self.cut_short = "The thread that was being recorded ended"
            end = self._wait_for_gpus(JOB_PATIENCE_S if devices.place_in_job() else None)
            with self.faults.contain("audit"):
                self.audit.stop()
            counter = self.log.steps.counter
            # Joined to a recorded step, work that was not recorded would cost it its figures.
            counter.finish(end, apart=True not in self._wanted and self._wants(counter.step))
            self._flush(end, final=True)
            self.paused_s += clock.now() - end

    def _wants(self, step: int) -> bool:
        return self.options.steps is None or step in self.options.steps

    def leave_child(self) -> None:
        """Stop recording in a forked child, such as a DataLoader's worker."""
        self.log.ended = True
        self.log.lock = threading.RLock()  # A thread that the child lacks may hold the old one.
        self._kineto.abandon()
        self._undo.close()

    def can_pause(self) -> bool:
        """Whether Kineto can be stopped here.

        It must not restart while one of its ranges is open: its end would be written into freed
        memory. These checks find the usual ones in time, and `pause` finds any other.
        """
        if threading.current_thread() is not self.thread:
            return False
        if torch_state.in_backward() or gpus.capturing_graph():
            return False
        return not (self.ops and (self.log.main.top[0].opaque or torch_state.inside_operator()))

    def at_next_chance(self, errand: Callable[[], None]) -> None:
        """Have the recorded thread call `errand` as soon as it can pause. Any thread may ask."""
        self._errand = errand
        self.log.main.due = -math.inf

    def _start_kineto(self) -> None:
        if True not in self._wanted:
            return
        self._kineto.start(throwaways=self.adapter.throwaways_needed)
        if not self._has_recorded:
            self._has_recorded = True
            for row in self.totals.tree.rows:
                row.inputs = row.outputs = None

    def _trace_lines(self) -> None:
        if self.lines:
            self.lines.start() if True in self._wanted else self.lines.stop()

    def _stop_kineto(self) -> None:
        if self._kineto.running:
            self._kineto.stop()

    def _look_again(self) -> None:
        self.log.main.due = math.inf if self._whole else self._schedule.next_look()

    def _on_due(self, thread: ThreadLog) -> None:
        if thread is not self.log.main:
            thread.due = clock.now() + schedule.LOOK_S
            self._flush_workers()
        elif self._errand:
            if self.can_pause():
                self._errand()
        elif not self._schedule.is_due(
            thread.backlog + torch_state.next_seq() - thread.flushed_seq
        ):
            self._look_again()
        elif self.can_pause() and not self._synchroniser.is_stuck:
            self.pause()

    def _on_step(self, marked: bool) -> None:
        """Cut the recording where the steps before and after may not both be wanted."""
        assert self._gate
        wanted, before = self._gate.wants(), self._wanted
        if wanted == before and (len(wanted) == 1 or not marked):
            return
        if not marked and True in wanted:
            self._wanted = wanted
        elif self.can_pause():
            self.pause(wanted, marked=marked)

    def _step_aside(self) -> None:
        if self.cut_short:
            return
        if threading.current_thread() is not self.thread or torch_state.in_backward():
            raise ProfileError(
                "torch.profiler cannot start on another thread, or in a backward pass, while "
                "nbprof is recording. Use one profiler at a time."
            )
        self.cut_short = "torch.profiler started while nbprof was recording"
        self.pause()

    def _wait_for_gpus(self, patience_s: float | None) -> float:
        """Return when the wait ended. It is the cell's own time, whichever row is open."""
        start, seq = clock.now(), torch_state.next_seq()
        if not gpus.in_use():
            return start
        self._synchroniser.wait(patience_s)
        self.log.main.append((self.totals.tree.root, start, seq, None))
        self._own_waits += (start, clock.now())
        return self._own_waits[-1]

    def pause(self, wanted: set[bool] | None = None, *, marked: bool = False) -> None:
        """Flush and restart Kineto, unless the GPUs stay busy: their kernels would be lost.

        `wanted` is what the gate wants of the next stretch. With `marked`, a step has just ended.
        """
        wanted = wanted or self._wanted
        with undisturbed(), self.log.lock:
            recording = True in wanted | self._wanted
            end = self._wait_for_gpus(self._patience_s) if recording else clock.now()
            if self._synchroniser.is_stuck and not self.cut_short:
                self._patience_s *= 2
                return
            before, events = self._flushed, 0
            if marked:
                self.log.steps.counter.postpone(end)
            try:
                events = self._flush(end, final=False)
                self._wanted = wanted
                if self.adapter.left_open and not self.cut_short:
                    self.cut_short = "Recording could not go on inside a range opened from C++"
                if not self.cut_short:
                    self._start_kineto()
            except Exception as error:
                self.faults.record("rows", error)
                self.cut_short = "Recording failed part of the way"
            seconds = (self._flushed - before) / 1e9
            self._schedule.flushed(events, seconds, self.counts["kernels"] > 0)
            self._look_again()
            self._trace_lines()
            self._faults_before = page_faults()
            self._clock.pause(end, resumed := clock.now())
            self.paused_s += resumed - end

    def _flush(self, end: float, final: bool) -> int:
        """Add all that happened until the reading `end` to the totals, and count its events."""
        faults = page_faults()
        if faults is not None and self._faults_before is not None:
            self.page_faults = (self.page_faults or 0) + faults - self._faults_before
        threads = self.log.thread_logs
        recording = self.log.drain(self._clock, self._flushed, end, final)
        recording.own_syncs = drain_waits(self._own_waits, self._clock)
        self._flushed = recording.end
        if self.lines:
            recording.lines = self.lines.read(self._clock, end, drain=threads, final=final)
        self.place = self.place or devices.place_in_job()
        if self._kineto.running:
            try:
                self._read_kineto(recording, final)
            except Exception as error:
                self.faults.record("rows", error)
                self.cut_short = "Kineto's events could not be read"
        with self.faults.contain("compiles"):
            self.log.add_compiled(recording, self._clock)
        settled = [(recording, True)]
        if self._gate:
            settled = self._gate.put(recording, True in self._wanted, final)
        for stretch, keep in settled:
            if keep:
                self.counts.update(stretch.counts())
                owners = self.totals.add(stretch)
                self.last = (stretch, owners) if self._whole else None
            else:
                self.totals.skip(stretch)
        return sum(recording.counts().values())

    def _read_kineto(self, recording: Recording, final: bool) -> None:
        self.overflowed |= control.gave_up()
        if self.ops and not final:
            self._kineto.mark()
        threaded = self.log.graphs_elsewhere or bool(gpus.in_use())
        self.adapter.fill(
            recording, self._kineto.stop(), self._clock.unix_zero(), threaded=threaded
        )
        waits = IntervalSet(recording.own_syncs["start"], recording.own_syncs["end"])
        recording.syncs = recording.syncs[~waits.holds(recording.syncs["start"])]

    def _flush_workers(self) -> None:
        """Sum the workers' calls away, which the recorded thread cannot do while it waits for them.

        On a GPU the calls must wait for the kernels that they launched.
        """
        began = clock.now()
        if began < self._workers_due or self._whole or self._gate:
            return
        workers = self.log.workers()
        if (
            sum(worker.backlog for worker in workers) > schedule.EVENTS_PER_FLUSH
            and not gpus.in_use()
        ):
            calls = self.log.calls(self._clock, began, drain=workers)
            recording = Recording(self._flushed, self._clock.elapsed(began), calls)
            if self.lines:
                recording.lines = self.lines.read(self._clock, began, drain=workers)
            self.counts["calls"] += self.totals.add_early(recording, [w.number for w in workers])
            self.log.slow_s += clock.now() - began
        self._workers_due = clock.now() + schedule.LOOK_S

    def overhead_ns(self) -> float:
        """An estimate of the profiler's own share of the recorded time."""
        counts, costs = self.counts, self._costs
        ranges = counts["nodes"] + counts["ops"] + counts["kernels"]
        estimate = counts["calls"] * costs.call + counts["memory"] * costs.allocation
        estimate += counts["marks"] * costs.step
        # Reading a first call's inputs and outputs costs about as much as logging a few calls.
        first_calls = sum(row.inputs is not None for row in self.totals.tree.rows)
        estimate += 4 * first_calls * costs.call + ranges * costs.range + self.log.slow_s * 1e9
        estimate += self.lines.overhead_ns() if self.lines else 0
        return min(estimate, self.totals.wall_ns)

    def progress(self, top: int = 3) -> Progress:
        """The totals so far, with the calls that are not flushed yet."""
        with self.log.lock:
            end = clock.now()
            calls = self.log.calls(self._clock, end, drain=[])
            time = self.totals.preview(Recording(self._flushed, self._clock.elapsed(end), calls))
            paths = self.totals.tree.paths()
        hottest = [row for row in np.argsort(-time)[: top + 1].tolist() if row and time[row]]
        return Progress(
            elapsed_s=end - self._clock.origin,
            steps=self.log.steps.counter.count,
            hottest=[(paths[row], time[row] / NS_PER_MS) for row in hottest[:top]],
        )
