"""NVIDIA's GPUs, and AMD's, which torch drives through the same interface."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from nbprof.capture.backend.accelerators.base import Accelerator, AllocatorStatistics, Properties

_BUSY_CYCLES = 500_000_000


class Cuda(Accelerator):
    """After a device-side assert, any call of the runtime raises `RuntimeError` for good."""

    type = "cuda"

    def __init__(self) -> None:
        self._properties: dict[int, Properties] = {}

    def is_available(self) -> bool:
        return torch.cuda.is_available()

    def indexes_in_use(self) -> list[int]:
        if not torch.cuda.is_initialized():
            return []
        return list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))

    def synchronize(self, index: int) -> None:
        with suppress(RuntimeError):
            torch.cuda.synchronize(index)

    def properties(self, index: int) -> Properties:
        """Those that were read last, if the device has failed."""
        with suppress(RuntimeError):
            gpu = torch.cuda.get_device_properties(index)
            cache_bytes = getattr(gpu, "L2_cache_size", None)
            self._properties[index] = Properties(gpu.name, gpu.total_memory, cache_bytes)
        return self._properties.get(index, Properties())

    def allocator_statistics(self, index: int) -> AllocatorStatistics | None:
        try:
            figures = torch.cuda.memory_stats(index)
        except RuntimeError:
            return None
        return AllocatorStatistics(
            figures.get("allocated_bytes.all.current", 0),
            figures.get("allocated_bytes.all.peak", 0),
            # cudaMallocAsync has the same keys, and leaves this one at 0.
            figures.get("allocation.all.allocated") or None,
        )

    def seconds(self, index: int, action: Callable[[], object]) -> float:
        with torch.cuda.device(index):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            action()  # It keeps the GPU busy while the host launches the one that is timed.
            start.record()
            action()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3

    def versions(self) -> dict[str, str | None]:
        return {"cuda": torch.version.cuda or torch.version.hip}

    def kineto_activities(self) -> set[Any]:
        # Asking whether there is a GPU would start CUDA.
        possible = torch.backends.cuda.is_built() or torch.cuda.is_initialized()
        return {ProfilerActivity.CUDA} if possible else set()

    def launch_throwaways(self, index: int, count: int) -> int:
        """CUPTI loses a session's first kernels: https://github.com/pytorch/pytorch/issues/192021"""
        launched = 0
        with suppress(RuntimeError), torch.cuda.device(index):
            while launched < count:
                torch.cuda._sleep(0)  # It takes no memory or random number, and no mode sees it.
                launched += 1
        return launched

    def keep_busy(self) -> None:
        torch.cuda._sleep(_BUSY_CYCLES)

    def is_capturing_graph(self) -> bool:
        try:
            return bool(self.indexes_in_use()) and torch.cuda.is_current_stream_capturing()
        except RuntimeError:
            return False

    def has_failed(self, index: int) -> bool:
        try:
            with torch.cuda.device(index):
                torch.cuda.is_current_stream_capturing()
        except RuntimeError:
            return True
        return False
