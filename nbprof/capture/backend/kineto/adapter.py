"""Turns one Kineto result into the event arrays of a `Recording`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nbprof.attribution.ops.work import nesting
from nbprof.attribution.recording import (
    KERNEL,
    LAUNCH,
    MAIN_THREAD,
    MEMORY,
    NODE,
    UNKNOWN,
    WAIT,
    Events,
    Ints,
    Names,
    Recording,
    events,
    join,
)
from nbprof.capture import unix_time
from nbprof.capture.backend.kineto import gpu_blocks
from nbprof.capture.backend.kineto.control import Result
from nbprof.capture.backend.kineto.device_events import DeviceEvents
from nbprof.capture.backend.kineto.host_events import HostEvents
from nbprof.capture.backend.kineto.op_inputs import OpInputs
from nbprof.capture.threads import Threads
from nbprof.faults import Faults

#: Kernels to launch on each GPU after a start, beyond twice the most that a session has lost.
SPARE_THROWAWAYS, MAX_THROWAWAYS = 32, 1024


class Adapter:
    """Remembers what carries over from one result to the next."""

    # The loss grows over the life of the process, so this outlives a capture.
    _most_lost = 0

    def __init__(self, threads: Threads, kineto_thread: int, faults: Faults, *, ops: bool) -> None:
        self._threads, self._main, self._faults, self._ops = threads, kineto_thread, faults, ops
        self._numbers = {kineto_thread: MAIN_THREAD}
        self._threaded = False
        #: Whether one of Kineto's ranges was open when it last stopped.
        self.left_open = False

    @property
    def throwaways_needed(self) -> int:
        return min(SPARE_THROWAWAYS + 2 * Adapter._most_lost, MAX_THROWAWAYS)

    def fill(self, recording: Recording, result: Result, zero: int, *, threaded: bool) -> None:
        """Add Kineto's events to `recording`, given the Unix time of the cell's zero.

        The flat list of events, which takes as long again to read, is read only if `threaded` or
        once the tree has shown a sign of a GPU or of another thread.
        """
        names = Names()
        host = HostEvents(result.events, names, ops=self._ops)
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
            lead = unix_time.lead_ns()
            flat = result.events.events()
            device = DeviceEvents(flat, names, result.throwaways, result.ready_ns + lead)
            for kineto_id, system_id in device.system_threads.items():
                if kineto_id not in self._numbers:
                    self._numbers[kineto_id] = self._threads.of(system_id)
            made_on = map(device.forward_threads.get, nodes[["thread", "start"]].tolist())
            nodes["forward_thread"] = [self._numbers.get(t or 0, UNKNOWN) for t in made_on]
            self._fill_device(recording, device, result, zero, lead)
        self._threads.forget_earlier_holders()
        for part in (nodes, memory, ops):
            part["thread"] = _mapped(part["thread"], self._of_kineto)
            _shift(part, zero)
        if len(ops):
            with self._faults.contain("flops"):
                recording.ops = nesting.count(ops, names, OpInputs(host.op_events, result.events))
        recording.nodes, recording.names = nodes, list(names)
        recording.memory = join(recording.memory, memory)

    def _fill_device(
        self, recording: Recording, device: DeviceEvents, result: Result, zero: int, lead: int
    ) -> None:
        Adapter._most_lost = max(Adapter._most_lost, device.lost_throwaways)

        def placed(part: Events, when: str) -> Events:
            reported = part["thread"].copy()
            for name in np.unique(reported[reported != UNKNOWN]).tolist():
                own = reported == name
                part["thread"][own] = self._threads.at(name, part[when][own] - lead)
            _shift(part, zero)
            return part

        recording.kernels = placed(events(KERNEL, device.kernels), "launch")
        recording.lost = placed(events(LAUNCH, device.lost), "launch")
        recording.graph_replays = device.graph_replays
        recording.syncs = placed(events(WAIT, device.syncs), "start")
        recording.queue_waits = placed(device.queue_waits, "start")
        if device.has_blocks:
            with self._faults.contain("cuda_memory"):
                recording.memory = placed(events(MEMORY, gpu_blocks.read(result.events)), "time")

    def _of_kineto(self, thread: int) -> int:
        # An id that was never matched to a system thread gets a number of its own.
        known = self._numbers.get(thread)
        return self._threads.of(-(1 << 40) - thread) if known is None else known


def _mapped(values: Ints, function: Callable[[int], int]) -> Ints:
    distinct, index = np.unique(values, return_inverse=True)
    return np.array([function(value) for value in distinct.tolist()], dtype=np.int64)[index]


def _shift(part: Events, zero: int) -> None:
    for name in {"start", "end", "time", "launch"}.intersection(part.dtype.names or ()):
        part[name] -= zero
