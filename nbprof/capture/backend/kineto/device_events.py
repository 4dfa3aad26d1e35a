"""Reads kernels, their launches and thread ids out of Kineto's flat list of events."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from nbprof.attribution import launch_queue
from nbprof.attribution.intervals import IntervalSet
from nbprof.attribution.recording import (
    BLOCKING_COPY,
    GRAPH_LAUNCH,
    SYNC_CALL,
    UNKNOWN,
    WAIT,
    Names,
)
from nbprof.attribution.recording import events as as_events

_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_RUNTIME = ("cuda_runtime", "cuda_driver")
_RUNTIME_NAME = re.compile(r"(cuda|cu|hip)[A-Z_]\w*$|INVALID$")
_KERNEL_LAUNCH = re.compile(r"Launch(Cooperative)?Kernel")
_SYNC_ROWS = ("Context Sync", "Stream Sync", "Event Sync", "Stream Wait Event")
_HOST_OVERHEAD = ("Activity Buffer Request", launch_queue.QUEUE_FULL, "Buffer Flush")


def _category(event: Any) -> str:
    """Stands in for `activity_type`, which torch has had only since 2.12."""
    name = event.name()
    if name in ("[memory]", "[OutOfMemory]") or event.is_user_annotation():
        return "cpu_op" if event.device_type().name == "CPU" or name[:1] == "[" else "other"
    if name in _SYNC_ROWS or name in _HOST_OVERHEAD:
        return "other"
    if event.device_type().name != "CPU":
        return "kernel"
    return "cuda_runtime" if _RUNTIME_NAME.match(name) else "cpu_op"


#: Kineto's clock and Python's agree to within this many nanoseconds.
_CLOCK_NS = 1_000_000


class _Call(NamedTuple):
    """A call of the GPU's runtime."""

    start: int
    end: int
    thread: int
    name: str

    @property
    def place(self) -> tuple[int, int]:
        return self.thread, (self.start + self.end) // 2


class DeviceEvents:
    """Flat lists of the fields of `KERNEL`, `LAUNCH` and `WAIT`, with Unix times and system ids.

    The first `throwaways` kernels, launched by the time `ready_ns`, are left out.
    """

    def __init__(self, events: Iterable[Any], names: Names, throwaways: int, ready_ns: int) -> None:
        self.kernels: list[int] = []
        self.syncs: list[int] = []
        #: The system's id for each of Kineto's thread ids.
        self.system_threads: dict[int, int] = {}
        #: Kineto's id of the forward thread, by the backward node's own thread and start.
        self.forward_threads: dict[tuple[int, int], int] = {}
        #: Whether any block of memory was not the host's.
        self.has_blocks = False
        self._queue_full: list[tuple[int, int]] = []
        calls, work = self._sort(events)
        self.graph_replays = sum(GRAPH_LAUNCH in call.name for call in calls.values())

        launches = _kernel_launches(calls)
        own = {key for key in launches[:throwaways] if calls[key].start < ready_ns + _CLOCK_NS}
        reported, queued = set(), {}
        for event in work:
            key, name = event.correlation_id(), event.name()
            reported.add(key)
            if key in own:
                continue
            call = calls.get(key)
            self.kernels += call.place if call else (UNKNOWN, 0)
            self.kernels += (event.start_ns(), event.end_ns(), event.device_index())
            self.kernels += (event.device_resource_id(), names[name])
            if call and BLOCKING_COPY in name and not SYNC_CALL.match(call.name):
                self.syncs += (call.thread, call.start, call.end)
            elif call and self._queue_full and not SYNC_CALL.match(call.name):
                queued[key] = call.thread, call.start, call.end
        full = IntervalSet(*np.array(self._queue_full, dtype=np.int64).reshape(-1, 2).T)
        self.queue_waits = launch_queue.waits(as_events(WAIT, list(queued.values())), full)
        #: The launches whose kernels were never reported, and how many throwaways were not.
        self.lost = [calls[key].place for key in launches if key not in reported and key not in own]
        self.lost_throwaways = len(own - reported)

    def _sort(self, events: Iterable[Any]) -> tuple[dict[int, _Call], list[Any]]:
        """The runtime's calls by correlation id, and the GPUs' work."""
        # Operators number their correlation ids separately, so only runtime calls go in here.
        calls, work = {}, []
        for event in events:
            category = (
                event.activity_type() if hasattr(event, "activity_type") else _category(event)
            )
            if category in _DEVICE_WORK:
                work.append(event)
            elif category in _RUNTIME:
                call = _Call(
                    event.start_ns(), event.end_ns(), event.device_resource_id(), event.name()
                )
                calls[event.correlation_id()] = call
                if SYNC_CALL.match(call.name):
                    self.syncs += (call.thread, call.start, call.end)
            elif category in ("cpu_op", "cpu_instant_event"):
                thread = event.start_thread_id()
                self.system_threads.setdefault(thread, event.device_resource_id())
                if forward := event.fwd_thread_id():
                    self.forward_threads[thread, event.start_ns()] = forward
                self.has_blocks = self.has_blocks or event.device_type().name != "CPU"
            elif event.name() == launch_queue.QUEUE_FULL:
                self._queue_full.append((event.start_ns(), event.end_ns()))
        return calls, work


def _kernel_launches(calls: dict[int, _Call]) -> list[int]:
    """In order, the calls that must put a kernel on a GPU. One that a graph captures does not."""
    launches, capturing = [], 0
    for key in sorted(calls, key=calls.__getitem__):
        name = calls[key].name
        capturing = max(capturing + ("BeginCapture" in name) - ("EndCapture" in name), 0)
        if not capturing and _KERNEL_LAUNCH.search(name):
            launches.append(key)
    return launches
