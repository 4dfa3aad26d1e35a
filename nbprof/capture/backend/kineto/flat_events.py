"""Reads what the event tree lacks out of Kineto's flat list: GPUs' events, and threads' ids."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from nbprof.attribution.recording import Names, events
from nbprof.capture.backend.kineto.device_work import KINETO_EVENT, NOT_WORK

_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_ON_HOST = ("cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver", "overhead")
_RUNTIME_NAME = re.compile(r"(cuda|cu|hip)[A-Z_]\w*$|INVALID$")


def _category(event: Any) -> str:
    """Stands in for `activity_type`, which torch has had only since 2.12."""
    name = event.name()
    if name in ("[memory]", "[OutOfMemory]") or event.is_user_annotation():
        return "cpu_op" if event.device_type().name == "CPU" or name[:1] == "[" else "other"
    if name in NOT_WORK:
        return "overhead"
    if event.device_type().name != "CPU":
        return "kernel"
    return "cuda_runtime" if _RUNTIME_NAME.match(name) else "cpu_op"


class FlatEvents:
    def __init__(self, flat: Iterable[Any], names: Names) -> None:
        #: The system's id for each of Kineto's thread ids.
        self.system_threads: dict[int, int] = {}
        #: Kineto's id of the forward thread, by the backward node's own thread and start.
        self.forward_threads: dict[tuple[int, int], int] = {}
        #: Whether any block of memory was not the host's.
        self.has_blocks = False
        fields: list[int] = []
        for event in flat:
            kind = event.activity_type() if hasattr(event, "activity_type") else _category(event)
            if kind in _DEVICE_WORK or kind in _ON_HOST:
                fields += (
                    names[event.name()],
                    kind in _DEVICE_WORK,
                    event.start_ns(),
                    event.end_ns(),
                )
                fields += event.correlation_id(), event.device_index(), event.device_resource_id()
            elif kind in ("cpu_op", "cpu_instant_event"):
                thread = event.start_thread_id()
                self.system_threads.setdefault(thread, event.device_resource_id())
                if forward := event.fwd_thread_id():
                    self.forward_threads[thread, event.start_ns()] = forward
                self.has_blocks = self.has_blocks or event.device_type().name != "CPU"
        #: `KINETO_EVENT`s.
        self.of_devices = events(KINETO_EVENT, fields)
