"""NVIDIA's GPUs, and AMD's, which torch drives through the same interface."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from nbprof.capture.backend.accelerators.traced import Traced


class Cuda(Traced):
    type = "cuda"
    cache_property = "L2_cache_size"
    tracer = "CUPTI"
    why_no_blocks = (
        "Only torch's native allocator reports them: not cudaMallocAsync, nor one that was plugged "
        "in."
    )

    def indexes_in_use(self) -> list[int]:
        if not torch.cuda.is_initialized():
            return []
        native: Any = torch._C
        return list(filter(native._cuda_hasPrimaryContext, range(torch.cuda.device_count())))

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

    def has_failed(self, index: int) -> bool:
        try:
            with torch.cuda.device(index):
                torch.cuda.is_current_stream_capturing()
        except RuntimeError:
            return True
        return False
