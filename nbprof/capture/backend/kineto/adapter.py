"""Turns one Kineto result into the event arrays of a `Recording`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nbprof.attribution.ops.work import nesting
from nbprof.attribution.recording import (
    MAIN_THREAD,
    MEMORY,
    NODE,
    UNKNOWN,
    Ints,
    Names,
    Recording,
    events,
    join,
)
from nbprof.capture.backend.kineto import gpu_blocks
from nbprof.capture.backend.kineto.control import Throwaways
from nbprof.capture.backend.kineto.device_work import DeviceWork
from nbprof.capture.backend.kineto.flat_events import FlatEvents
from nbprof.capture.backend.kineto.host_events import HostEvents
from nbprof.capture.backend.kineto.op_inputs import OpInputs
from nbprof.capture.clock import CellClock
from nbprof.capture.threads import Threads
from nbprof.faults import Faults


class Adapter:
    """Remembers what carries over from one result to the next."""

    def __init__(
        self, threads: Threads, work: DeviceWork, kineto_thread: int, faults: Faults, *, ops: bool
    ) -> None:
        self._threads, self._work, self._faults, self._ops = threads, work, faults, ops
        self._main, self._numbers = kineto_thread, {kineto_thread: MAIN_THREAD}
        self._threaded = False
        #: Whether one of Kineto's ranges was open when it last stopped.
        self.left_open = False

    def fill(
        self, recording: Recording, result: Any, own: Throwaways, cell: CellClock, *, threaded: bool
    ) -> None:
        """Add the events of torch's `_ProfilerResult` to `recording`.

        The flat list of events, which takes as long again to read, is read only if `threaded` or
        once the tree has shown a sign of a GPU or of another thread.
        """
        names = Names()
        host = HostEvents(result, names, ops=self._ops)
        self.left_open = host.left_open
        nodes, memory, ops = (
            events(NODE, host.nodes),
            events(MEMORY, host.memory),
            events(nesting.SPAN, host.ops),
        )
        nodes["forward_thread"] = MAIN_THREAD
        self._threaded |= threaded or host.has_others
        self._threaded |= any((part["thread"] != self._main).any() for part in (nodes, memory, ops))
        if self._threaded:
            flat = FlatEvents(result.events(), names)
            for kineto_id, system_id in flat.system_threads.items():
                if kineto_id not in self._numbers:
                    self._numbers[kineto_id] = self._threads.of(system_id)
            made_on = map(flat.forward_threads.get, nodes[["thread", "start"]].tolist())
            nodes["forward_thread"] = [self._numbers.get(t or 0, UNKNOWN) for t in made_on]
            self._work.fill(recording, flat.of_devices, names, own, cell)
            if flat.has_blocks:
                with self._faults.contain("cuda_memory"):
                    blocks = events(MEMORY, gpu_blocks.read(result))
                    recording.memory = self._work.placed(blocks, "time", cell)
        self._threads.forget_earlier_holders()
        zero = cell.unix_zero()
        for part in (nodes, memory, ops):
            part["thread"] = _mapped(part["thread"], self._of_kineto)
            for field in {"start", "end", "time"}.intersection(part.dtype.names or ()):
                part[field] = cell.without_pauses(part[field] - zero)
        if len(ops):
            with self._faults.contain("flops"):
                recording.ops = nesting.count(ops, names, OpInputs(host.op_events, result))
        recording.nodes, recording.names = nodes, list(names)
        recording.memory = join(recording.memory, memory)

    def _of_kineto(self, thread: int) -> int:
        # An id that was never matched to a system thread gets a number of its own.
        known = self._numbers.get(thread)
        return self._threads.of(-(1 << 40) - thread) if known is None else known


def _mapped(values: Ints, function: Callable[[int], int]) -> Ints:
    distinct, index = np.unique(values, return_inverse=True)
    return np.array([function(value) for value in distinct.tolist()], dtype=np.int64)[index]
