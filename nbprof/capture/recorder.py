"""Runs the hooks and Kineto, and flushes what they record into a totals as the cell goes on."""

from __future__ import annotations

import math
import threading
from collections import Counter
from contextlib import ExitStack, suppress

import numpy as np

from nbprof.attribution.backward_owners import BackwardOwners
from nbprof.attribution.hierarchy import Hierarchy
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import OPEN, Recording
from nbprof.attribution.table import count_steps
from nbprof.attribution.totals import Totals
from nbprof.capture import calibration, devices, torch_state
from nbprof.capture.call_log import CallLog
from nbprof.capture.clock import CellClock, now
from nbprof.capture.contention import page_faults
from nbprof.capture.guard import undisturbed
from nbprof.capture.hooks import install
from nbprof.capture.kineto import control
from nbprof.capture.kineto.adapter import Adapter
from nbprof.capture.modules.models import Models
from nbprof.errors import ProfileError
from nbprof.summary import Progress
from nbprof.units import NS_PER_MS

#: The time between flushes follows the rate of events, to have about this many waiting.
EVENTS_PER_FLUSH = 40_000
#: Seconds until the first flush, and the least and most between two.
FIRST_FLUSH_S, MIN_FLUSH_S, MAX_FLUSH_S = 1.0, 0.1, 2.0
# How often to check whether the rate has jumped.
_LOOK_S = 0.05


class Recorder:
    """The running part of a capture. With `whole`, it never flushes and keeps its one recording."""

    def __init__(self, models: Models, *, memory: bool, ops: bool, whole: bool) -> None:
        self.memory, self.ops, self._whole = memory, ops, whole
        self.gpu = control.can_time_kernels()
        #: Makes the wrapper round module calls. Without one, global hooks are used.
        self.wrap = install.choose_wrapper()
        self.log = CallLog(models, self._flush_if_due)
        self.totals = Totals(models.tree)
        self.costs = calibration.costs(self.wrap) if self.wrap else None
        thread = calibration.warm_up(self.gpu)
        self.adapter = Adapter(self.log.threads, thread, ops=ops, gpu=self.gpu)
        self._kineto = control.Kineto(memory=memory, ops=ops, gpu=self.gpu)
        self._undo = ExitStack()
        self._lock = threading.RLock()
        self.clock = CellClock()
        self._flushed = 0
        self._next_flush = math.inf
        #: How many calls, nodes, operators and allocations were recorded.
        self.counts: Counter[str] = Counter()
        #: Why Kineto's part of the recording is incomplete, as the start of a sentence.
        self.cut_short: str | None = None
        self.overflowed = False
        #: Outside the pauses. `None` where the system does not count them.
        self.page_faults: int | None = None
        self._faults_before: int | None = None
        self.place = devices.place_in_job()
        self.last: tuple[Recording, Ownership] | None = None

    def start(self) -> None:
        with ExitStack() as undo:
            undo.push(self._undo)
            install.install(self._undo, self.log, self.wrap(self.log) if self.wrap else None)
            control.give_way(self._undo, self._step_aside)
            if self.memory:
                control.mute_allocator(self._undo)
            devices.synchronize()
            self._kineto.start()
            undo.pop_all()
        self._faults_before = page_faults()
        self.clock = CellClock()
        self._schedule(FIRST_FLUSH_S)

    def stop(self) -> None:
        """Leave torch as it was found, and flush what is left."""
        try:
            self._flush(final=True)
        finally:
            self.log.main.due = math.inf
            self._undo.close()

    def abandon(self) -> None:
        """Stop recording in a forked child, such as a DataLoader's worker."""
        self.log.main.due = math.inf
        self._undo.close()
        self._kineto.abandon()

    def _schedule(self, seconds: float) -> None:
        self._next_flush = now() + seconds
        self._look_again()

    def _look_again(self) -> None:
        self.log.main.due = math.inf if self._whole else min(self._next_flush, now() + _LOOK_S)

    def _flush_if_due(self) -> None:
        # Kineto does not tell how many events it holds, but most calls and nodes make a few.
        if now() < self._next_flush and 3 * self.log.backlog() < 1.6 * EVENTS_PER_FLUSH:
            self._look_again()
            return
        # Kineto must not restart while one of its ranges is open: its end would be written into
        # freed memory. These checks find the usual ones in time, and `_pause` finds any other.
        if torch_state.in_backward() or devices.capturing_graph():
            return
        if self.ops and (self.log.main.top[0].opaque or torch_state.inside_operator()):
            return
        self._pause(resume=self._kineto.running)

    def _step_aside(self) -> None:
        if not self._kineto.running:
            return
        if (
            threading.current_thread() is not self.log.main.python_thread
            or torch_state.in_backward()
        ):
            raise ProfileError(
                "torch.profiler cannot start on another thread, or in a backward pass, while "
                "nbprof is recording. Use one profiler at a time."
            )
        self.cut_short = "torch.profiler started while nbprof was recording"
        self._pause(resume=False)

    def _pause(self, resume: bool) -> None:
        with undisturbed(), self._lock:
            before, counted = self._flushed, self.counts.total()
            end = now()
            try:
                end = self._flush(final=False)
                if resume and self.adapter.left_open:
                    self.cut_short = "Recording could not go on inside a range opened from C++"
                elif resume:
                    self._kineto.start()
            except Exception as error:
                self.log.fault = self.log.fault or error
                self.cut_short = "Recording failed part of the way"
            rate = (self.counts.total() - counted + 1) / max(self._flushed - before, 1) * 1e9
            self._schedule(min(max(EVENTS_PER_FLUSH / rate, MIN_FLUSH_S), MAX_FLUSH_S))
            self._faults_before = page_faults()
            self.clock.pause(end, now())

    def _flush(self, final: bool) -> float:
        """Add all that has happened to the totals, and return the reading at which that ends."""
        waiting = now()
        # A GPU that has failed raises here too. That is the user's error, and theirs to see.
        with suppress(RuntimeError):
            devices.synchronize()
        end, faults = now(), page_faults()
        if faults is not None and self._faults_before is not None:
            self.page_faults = (self.page_faults or 0) + faults - self._faults_before
        with self._lock:
            result = None
            if self._kineto.running:
                self.overflowed |= self.gpu and control.gave_up()
                if self.ops and not final:
                    self._kineto.mark()
                result = self._kineto.stop()
            log, clock = self.log, self.clock
            recording = Recording(self._flushed, clock.elapsed(end), reducer=log.reducer)
            self._flushed = recording.end
            recording.collectives = log.collectives(clock)
            recording.calls = log.calls(clock, end, drain=True, final=final)
            self.place = self.place or devices.place_in_job()
            if result is not None:
                threaded = bool(self.place) or log.graphs_elsewhere or devices.has_accelerator()
                self.adapter.fill(recording, result, clock.unix_zero(), threaded=threaded)
                del result
                theirs = recording.syncs["start"] < clock.elapsed(waiting)
                recording.syncs = recording.syncs[theirs]
            for name in ("calls", "nodes", "ops", "memory", "kernels"):
                self.counts[name] += len(getattr(recording, name))
            owners = self.totals.add(recording)
            self.last = (recording, owners) if self._whole else None
        return end

    def overhead_ns(self) -> float | None:
        """An estimate of the profiler's own share of the recorded time."""
        if self.costs is None:
            return None
        counts, costs = self.counts, self.costs
        ranges = counts["nodes"] + counts["ops"] + counts["kernels"]
        estimate = counts["calls"] * costs.call + counts["memory"] * costs.allocation
        # Sketching a first call's inputs and outputs costs about as much as logging two calls.
        first_calls = sum(row.given is not None for row in self.totals.tree.rows)
        estimate += 2 * first_calls * costs.call + ranges * costs.range + self.log.slow_s * 1e9
        return min(estimate, self.totals.wall_ns)

    def progress(self, top: int = 3) -> Progress:
        """The totals so far, with the calls that are not flushed yet."""
        with self._lock:
            end = now()
            calls = self.log.calls(self.clock, end, drain=False)
            shape = Hierarchy(self.totals.tree)
            owners = Ownership(
                Recording(self._flushed, self.clock.elapsed(end), calls), BackwardOwners()
            )
            index, length = owners.host_time(shape.is_kind("root"))
            rows, phases = owners.owner_of_span(index)
            sums = self.totals.sums
            time = sums.own("cpu_fwd", shape.size)
            time = time + np.bincount(rows, length * (1 - phases), shape.size)
            ended = owners.spans["row"][owners.is_call & (owners.spans["end"] != OPEN)]
            counts = sums.own("calls", shape.size) + np.bincount(ended, None, shape.size)
            paths = self.totals.tree.paths()
        hottest = [row for row in np.argsort(-time)[: top + 1].tolist() if row and time[row]]
        return Progress(
            elapsed_s=end - self.clock.origin,
            steps=count_steps(shape, counts),
            hottest=[(paths[row], time[row] / NS_PER_MS) for row in hottest[:top]],
        )
