"""Reads kernels, their launches and thread ids out of Kineto's flat list of events."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from nbprof.attribution.recording import SYNC_CALL, UNKNOWN, Names

_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_RUNTIME = ("cuda_runtime", "cuda_driver")
_RUNTIME_NAME = re.compile(r"(cuda|cu|hip)[A-Z_]\w*$|INVALID$")
# Calls that always put a kernel on the GPU, unless a graph is being captured.
_KERNEL_LAUNCH = re.compile(r"Launch(Cooperative)?Kernel")
_SYNC_ROWS = ("Context Sync", "Stream Sync", "Event Sync", "Stream Wait Event")
_HOST_OVERHEAD = ("Activity Buffer Request", "Command Buffer Full", "Buffer Flush")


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


class DeviceEvents:
    """Flat lists of the fields of `KERNEL` and `WAIT`, with Unix times and system thread ids."""

    def __init__(self, events: Iterable[Any], names: Names) -> None:
        self.kernels: list[int] = []
        self.syncs: list[int] = []
        #: The system's id for each of Kineto's thread ids.
        self.system_threads: dict[int, int] = {}
        #: Kineto's id of the forward thread, by the start of the backward node.
        self.forward_threads: dict[int, int] = {}
        # Operators number their correlation ids separately, so only runtime calls go in here.
        launches: dict[int, tuple[int, int]] = {}
        work, expected, captures = [], {}, []
        for event in events:
            category = (
                event.activity_type() if hasattr(event, "activity_type") else _category(event)
            )
            if category in _DEVICE_WORK:
                work.append(event)
            elif category in _RUNTIME:
                name, start, end = event.name(), event.start_ns(), event.end_ns()
                thread, correlation = event.device_resource_id(), event.correlation_id()
                launches[correlation] = thread, (start + end) // 2
                if _KERNEL_LAUNCH.search(name):
                    expected[correlation] = start
                elif SYNC_CALL.match(name):
                    self.syncs += (thread, start, end)
                elif "BeginCapture" in name or "EndCapture" in name:
                    captures.append((start, 1 if "Begin" in name else -1))
            elif category in ("cpu_op", "cpu_instant_event"):
                self.system_threads.setdefault(event.start_thread_id(), event.device_resource_id())
                if forward := event.fwd_thread_id():
                    self.forward_threads[event.start_ns()] = forward
        for event in work:
            correlation = event.correlation_id()
            expected.pop(correlation, None)
            self.kernels += launches.get(correlation, (UNKNOWN, 0))
            self.kernels += (event.start_ns(), event.end_ns(), event.device_index())
            self.kernels += (event.device_resource_id(), names[event.name()])
        #: Kernels that were launched but never reported.
        self.lost = sum(
            sum(step for time, step in captures if time < start) <= 0 for start in expected.values()
        )
