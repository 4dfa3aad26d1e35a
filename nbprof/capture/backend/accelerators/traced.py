"""What CUDA and XPU share: Kineto traces them, and torch's modules for them have one form."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

from nbprof.capture.backend.accelerators.base import Accelerator, AllocatorStatistics, Properties

_BUSY_CYCLES = 500_000_000


class Traced(Accelerator):
    """After a device-side assert, any call of the runtime raises `RuntimeError` for good."""

    #: The device property that gives the size of the largest cache.
    cache_property: ClassVar[str]
    #: The library that Kineto traces it with.
    tracer: ClassVar[str]
    #: The likely reason, if its allocator reports no blocks.
    why_no_blocks: ClassVar[str]

    def __init__(self) -> None:
        self._properties: dict[int, Properties] = {}

    def is_available(self) -> bool:
        return bool(self.module.is_available())

    def synchronize(self, index: int) -> None:
        with suppress(RuntimeError):
            self.module.synchronize(index)

    def properties(self, index: int) -> Properties:
        """Those that were read last, if the device has failed."""
        with suppress(RuntimeError):
            gpu = self.module.get_device_properties(index)
            cache_bytes = getattr(gpu, self.cache_property, None)
            self._properties[index] = Properties(gpu.name, gpu.total_memory, cache_bytes)
        return self._properties.get(index, Properties())

    def allocator_statistics(self, index: int) -> AllocatorStatistics | None:
        try:
            figures = self.module.memory_stats(index)
        except RuntimeError:
            return None
        return AllocatorStatistics(
            figures.get("allocated_bytes.all.current", 0),
            figures.get("allocated_bytes.all.peak", 0),
            # cudaMallocAsync leaves this one at 0, and XPU may lack it.
            figures.get("allocation.all.allocated") or None,
            figures.get("reserved_bytes.all.current"),
            figures.get("reserved_bytes.all.peak", 0),
            figures.get("inactive_split_bytes.all.current", 0),
            figures.get("num_alloc_retries", 0) - figures.get("num_ooms", 0),
        )

    def free_and_total_bytes(self, index: int) -> tuple[int, int] | None:
        with suppress(AttributeError, RuntimeError):  # Not every XPU tells.
            free, total = self.module.mem_get_info(index)
            return free, total
        return None

    def seconds(self, index: int, action: Callable[[], object]) -> float:
        with self.module.device(index):
            start, end = (self.module.Event(enable_timing=True) for _ in range(2))
            action()  # It keeps the GPU busy while the host launches the one that is timed.
            start.record()
            action()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3

    def keep_busy(self) -> None:
        if sleep := getattr(self.module, "_sleep", None):  # Older torch has none for XPU.
            sleep(_BUSY_CYCLES)

    def is_capturing_graph(self) -> bool:
        is_capturing = getattr(self.module, "is_current_stream_capturing", bool)
        try:
            return bool(self.indexes_in_use() and is_capturing())
        except RuntimeError:
            return False
