"""Turns one Kineto result into the event arrays of a `Recording`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nbprof.attribution.recording import (
    KERNEL,
    MAIN_THREAD,
    MEMORY,
    NODE,
    OP,
    UNKNOWN,
    WAIT,
    Events,
    Ints,
    Names,
    Recording,
    events,
)
from nbprof.capture.kineto.device_events import DeviceEvents
from nbprof.capture.kineto.host_events import HostEvents
from nbprof.capture.threads import Threads


class Adapter:
    """Remembers what carries over from one result to the next."""

    def __init__(self, threads: Threads, kineto_thread: int, *, ops: bool, gpu: bool) -> None:
        self._threads, self._main = threads, kineto_thread
        self._ops, self._gpu = ops, gpu
        self._numbers = {kineto_thread: MAIN_THREAD}
        self.lost_kernels = 0
        self.uncounted: set[str] = set()
        #: Whether one of Kineto's ranges was open when it last stopped.
        self.left_open = False

    def fill(self, recording: Recording, result: Any, zero: int, *, threaded: bool) -> None:
        """Add Kineto's events to `recording`, given the Unix time of the cell's zero.

        Unless `threaded`, all events are taken to be the main thread's, which saves reading ids.
        """
        names = Names()
        threaded |= self._gpu
        host = HostEvents(
            result, names, ops=self._ops, only_thread=None if threaded else self._main
        )
        self.uncounted |= host.uncounted
        self.left_open = host.left_open
        nodes = recording.nodes = events(NODE, host.nodes)
        recording.memory = events(MEMORY, host.memory)
        recording.ops = events(OP, host.ops)
        nodes["forward_thread"] = MAIN_THREAD
        if threaded:
            device = DeviceEvents(result.events(), names)
            for kineto_id, system_id in device.system_threads.items():
                if kineto_id not in self._numbers:
                    self._numbers[kineto_id] = self._threads.of(system_id)
            made_on = map(device.forward_threads.get, nodes["start"].tolist())
            nodes["forward_thread"] = [self._numbers.get(t or 0, UNKNOWN) for t in made_on]
            self._fill_device(recording, device, zero)
        for part in (nodes, recording.memory, recording.ops):
            # An id that was never matched to a system thread gets a number of its own.
            part["thread"] = _mapped(
                part["thread"],
                lambda t: (
                    self._numbers[t] if t in self._numbers else self._threads.of(-(1 << 40) - t)
                ),
            )
            _shift(part, zero)
        recording.names = list(names)

    def _fill_device(self, recording: Recording, device: DeviceEvents, zero: int) -> None:
        self.lost_kernels += device.lost
        kernels, syncs = events(KERNEL, device.kernels), events(WAIT, device.syncs)
        for part in (kernels, syncs):
            part["thread"] = _mapped(
                part["thread"], lambda t: UNKNOWN if t == UNKNOWN else self._threads.of(t)
            )
            _shift(part, zero)
        recording.kernels, recording.syncs = kernels, syncs


def _mapped(values: Ints, function: Callable[[int], int]) -> Ints:
    if not len(values):
        return values
    if (values == values[0]).all():
        return np.full(len(values), function(int(values[0])))
    distinct, index = np.unique(values, return_inverse=True)
    return np.array([function(value) for value in distinct.tolist()])[index]


def _shift(part: Events, zero: int) -> None:
    for name in {"start", "end", "time", "launch"}.intersection(part.dtype.names or ()):
        part[name] -= zero
