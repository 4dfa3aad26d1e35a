"""Devices that Kineto does not trace: Apple's, and any other that torch has a backend for."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from nbprof.capture.backend.accelerators.base import Accelerator, AllocatorStatistics, Properties

#: What a backend raises for a function that it does not have.
UNSUPPORTED = (AttributeError, RuntimeError)


class Untraced(Accelerator):
    """It uses the backend's own module, and `torch.accelerator` for what that lacks."""

    def __init__(self, device_type: str) -> None:
        self.type = device_type

    def _function(self, name: str) -> Any:
        if own := getattr(getattr(torch, self.type, None), name, None):
            return own
        if backend_type() != self.type:
            raise AttributeError(f"torch has no {name} for {self.type}")
        return getattr(torch.accelerator, name)

    def is_available(self) -> bool:
        with suppress(*UNSUPPORTED):
            return bool(self._function("is_available")())
        return False

    def indexes_in_use(self) -> list[int]:
        """The current one. Only tensors tell of others."""
        with suppress(*UNSUPPORTED):
            return [self.module.current_device()] if self.module.is_initialized() else []
        return []

    def wait(self, index: int) -> None:
        """As `synchronize`, but it raises what the device raises."""
        self._function("synchronize")(index)

    def synchronize(self, index: int) -> None:
        with suppress(*UNSUPPORTED):
            self.wait(index)

    def properties(self, index: int) -> Properties:
        name = memory_bytes = None
        with suppress(*UNSUPPORTED):
            name = self.module.get_device_name(index)
        with suppress(*UNSUPPORTED):
            memory_bytes = self._function("get_memory_info")(index)[1]
        return Properties(name, memory_bytes)

    def allocated_bytes(self, index: int) -> int | None:
        """The allocator's level, if it can be read. It is read at every change of row."""
        with suppress(*UNSUPPORTED):
            return int(self._function("memory_allocated")(index))
        return None

    def allocator_statistics(self, index: int) -> AllocatorStatistics | None:
        level = self.allocated_bytes(index)
        if level is None:
            return None
        return AllocatorStatistics(level, level, None, self._reserved_bytes(index))

    def _reserved_bytes(self, index: int) -> int | None:
        with suppress(*UNSUPPORTED):
            return int(self._function("memory_reserved")(index))
        return None

    def seconds(self, index: int, action: Callable[[], object]) -> float:
        self.wait(index)
        start = time.perf_counter()
        action()
        self.wait(index)
        return time.perf_counter() - start

    def is_capturing_graph(self) -> bool:
        module = getattr(torch, self.type, None)
        return bool(getattr(module, "is_current_stream_capturing", bool)())


class Mps(Untraced):
    """There is one device. Its events are not used, since reading their times can hang.

    https://github.com/pytorch/pytorch/issues/162872
    """

    def __init__(self) -> None:
        super().__init__("mps")

    def is_available(self) -> bool:
        return bool(torch.backends.mps.is_available())

    def indexes_in_use(self) -> list[int]:
        return [0] if self.is_available() and self.allocated_bytes(0) else []

    def wait(self, index: int) -> None:
        torch.mps.synchronize()

    def properties(self, index: int) -> Properties:
        name = memory_bytes = None
        with suppress(*UNSUPPORTED):
            name = torch.backends.mps.get_name()
        with suppress(*UNSUPPORTED):
            memory_bytes = torch.mps.recommended_max_memory()
        return Properties(name, memory_bytes)

    def allocated_bytes(self, index: int) -> int | None:
        with suppress(*UNSUPPORTED):
            return torch.mps.current_allocated_memory()
        return None

    def _reserved_bytes(self, index: int) -> int | None:
        with suppress(*UNSUPPORTED):
            return torch.mps.driver_allocated_memory()
        return None


def backend_type() -> str | None:
    """The kind of device that `torch.accelerator` stands for, which need not be the model's."""
    with suppress(*UNSUPPORTED):
        return getattr(torch.accelerator.current_accelerator(), "type", None)
    return None
