"""Time and memory on a device that has no tracer, by waiting for it at each change of row."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from nbprof.attribution.intervals import IntervalSet
from nbprof.attribution.recording import (
    KERNEL,
    MEMORY,
    WAIT,
    Events,
    Ints,
    Recording,
    from_columns,
    join,
)
from nbprof.attribution.table import Table
from nbprof.capture import clock
from nbprof.capture.backend import accelerators
from nbprof.capture.backend.accelerators.untraced import UNSUPPORTED, Untraced
from nbprof.capture.backend.accelerators.xla import Xla
from nbprof.capture.backend.torch_state import hidden_from_dynamo, in_backward
from nbprof.capture.call_log import CallLog
from nbprof.capture.guard import came_from_signal
from nbprof.capture.options import Options
from nbprof.capture.source import Flush, Source
from nbprof.model.notes import Note
from nbprof.model.summary import BY_WAITS, UNTIMED, Summary

#: What stands in `Profile.ops` for a row's kernels, whose names are not known.
WORK = "(all work)"
#: The cost of waiting for an idle device is the least of this many waits.
_IDLE_WAITS = 5


class _Wait(NamedTuple):
    thread: int
    device: int
    start: float
    end: float
    #: The change in the device's allocated bytes since the wait before.
    change: int
    #: Whether it was made in a backward pass.
    in_backward: bool


class SampledSource(Source):
    """The device is idle when a row begins, so the wait at its end is for that row's work alone.

    Each wait stands in the recording as one kernel, and each change of level as one allocation.
    """

    name = "cuda"

    def __init__(self, log: CallLog, options: Options) -> None:
        self._log, self._options = log, options
        self._kind: Untraced | None = None
        #: The kind of device that was met, if it cannot be waited for.
        self._unsupported: Untraced | None = None
        self._waits: list[_Wait] = []
        # The allocated bytes by kind and index: at the start, and by index at the last wait.
        self._start_levels: dict[tuple[Untraced, int], int | None] = {}
        self._levels: dict[int, int | None] = {}
        self._idle_s = self._cost_s = 0.0
        self._in_full, self._is_waiting = True, False
        # What the device raised where it could not be passed on to the user's code at once.
        self._error: Exception | None = None

    def start(self, undo: ExitStack) -> None:
        """Which device the models use shows only later, so wait for any that may be behind."""
        self._log.devices.on_device.append(self._add_device)
        undo.callback(self._log.set_device_wait, None)
        for kind in accelerators.untraced():
            for index in kind.indexes_in_use():
                kind.synchronize(index)
                self._start_levels[kind, index] = kind.allocated_bytes(index)

    def _add_device(self, kind: Untraced, index: int) -> None:
        if isinstance(kind, Xla):
            return
        level = self._start_levels.get((kind, index)) if self._in_full else None
        self._levels[index] = kind.allocated_bytes(index) if level is None else level
        try:
            self._waits += [self._wait_for(kind, index)] * self._in_full
            idle = [self._wait_for(kind, index) for _ in range(_IDLE_WAITS)]
        except UNSUPPORTED:
            self._unsupported = None if self._kind else kind
            del self._levels[index]
            return
        self._idle_s = min(wait.end - wait.start for wait in idle)
        self._kind = kind
        self.resume(self._in_full)

    def resume(self, in_full: bool) -> None:
        if self._kind:
            if in_full and not self._in_full:
                self._levels = {index: self._kind.allocated_bytes(index) for index in self._levels}
            self._log.set_device_wait(hidden_from_dynamo(self._wait) if in_full else None)
        elif not in_full:
            self._start_levels.clear()
        self._in_full = in_full

    def _wait_for(self, kind: Untraced, index: int) -> _Wait:
        start = clock.now()
        kind.wait(index)
        end, before = clock.now(), self._levels[index]
        level = self._levels[index] = None if before is None else kind.allocated_bytes(index)
        change = 0 if level is None or before is None else level - before
        thread = self._log.threads.of(threading.get_native_id())
        self._cost_s += self._idle_s + clock.now() - end
        return _Wait(thread, index, start, end, change, in_backward())

    def _wait(self, may_raise: bool = False) -> None:
        """A device reports some errors only once, so one that a wait meets must reach the user."""
        assert self._kind
        if self._is_waiting:  # The backend's own code is being followed line by line.
            return
        try:
            self._is_waiting = True
            if not self._kind.is_capturing_graph():
                self._waits += [self._wait_for(self._kind, index) for index in self._levels]
        except Exception as error:
            if came_from_signal(error):
                raise
            self._error = self._error or error
        finally:
            self._is_waiting = False
        if may_raise and self._error:
            raised, self._error = self._error, None
            raise raised

    def catch_up(self, final: bool) -> None:
        if self._kind:
            self._wait()
            if not self._in_full:
                self._waits.clear()

    def fill(self, recording: Recording, flush: Flush) -> None:
        taken, self._waits = self._waits, []
        if not taken:
            return
        thread, index, began, ended, change, backward = map(np.array, zip(*taken, strict=True))
        start, end = flush.clock.convert(began), flush.clock.convert(ended)
        middle = (start + end) // 2
        _stretch_nodes(recording.nodes, thread[backward], middle[backward], end[backward])
        if self._options.memory and None not in self._levels.values():
            # With no address, a change is one whose blocks are not known.
            changes = from_columns(
                MEMORY, thread=thread, time=middle, size=change, address=0, device=index
            )
            is_kept = (change != 0) | (np.arange(len(change)) == 0)
            recording.memory = join(recording.memory, changes[is_kept])

        start += round(self._idle_s * 1e9)
        spans, worked = {"thread": thread, "start": start, "end": end}, end > start
        recording.names = [*recording.names, WORK]
        name = len(recording.names) - 1
        work = from_columns(KERNEL, **spans, launch=middle, device=index, stream=0, name=name)
        recording.kernels = join(recording.kernels, work[worked])
        recording.queue_waits = join(recording.queue_waits, from_columns(WAIT, **spans)[worked])

    def missing(self) -> dict[str, str]:
        if kind := self._unsupported:
            reason = (
                f"torch cannot wait for {kind.name}, so its time and memory are missing. The CPU "
                "times show only how long the host took to queue the work or wait for it."
            )
            return {"cuda": reason, "cuda_memory": reason}
        if not (kind := self._kind):
            return {}
        missing = {
            "kernels": f"{kind.name} has no tracer, so its kernels are not counted or named."
        }
        if None in self._levels.values():
            missing["cuda_memory"] = (
                f"{kind.name} does not tell its allocated bytes, so its memory is missing."
            )
        elif self._options.memory:
            missing["owners"] = (
                f"{kind.name} does not tell whose each block is, so at-peak and held bytes are "
                "missing. A dry run (--dry) gives them."
            )
        return missing

    def overhead_ns(self) -> float:
        return self._cost_s * 1e9

    def describe(self, summary: Summary) -> None:
        if kind := self._kind or self._unsupported:
            summary.accelerator = kind.type
            summary.device_timing = BY_WAITS if self._kind else UNTIMED

    def notes(self, table: Table) -> Iterator[str]:
        if not (kind := self._kind):
            return
        if self._error and not table.summary.failure:
            yield Note(
                f"{kind.name} raised {type(self._error).__name__} for the last of the cell's work, "
                "so its results may be wrong.",
                "failure",
            )


def _stretch_nodes(nodes: Events, thread: Ints, middle: Ints, end: Ints) -> None:
    """Have backward nodes last until the end of these waits, which their hooks made."""
    for number in np.intersect1d(thread, nodes["thread"]).tolist():
        own = np.flatnonzero(nodes["thread"] == number)
        own = own[nodes["end"][own].argsort()]
        # With operators, a node's range has its hooks in it already.
        inside = IntervalSet(nodes["start"][own], nodes["end"][own]).holds(middle)
        before = nodes["end"][own].searchsorted(middle) - 1
        wanted = (thread == number) & ~inside & (before >= 0)
        np.maximum.at(nodes["end"], own[before[wanted]], end[wanted])
