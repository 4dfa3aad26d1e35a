"""Intel's GPUs."""

from __future__ import annotations

from typing import Any

import torch
from torch.profiler import ProfilerActivity

from nbprof.capture.backend.accelerators.traced import Traced


class Xpu(Traced):
    type = "xpu"
    cache_property = "last_level_cache_size"
    tracer = "PTI"
    why_no_blocks = (
        "Older versions of torch report none, nor does an allocator that was plugged in."
    )

    def indexes_in_use(self) -> list[int]:
        """torch starts all devices at once, so those count whose allocators have handed out any."""
        if not torch.xpu.is_initialized():
            return []
        indexes = range(torch.xpu.device_count())
        found = [(index, self.allocator_statistics(index)) for index in indexes]
        return [index for index, figures in found if figures and figures.peak_bytes] or [0]

    def versions(self) -> dict[str, str | None]:
        version = getattr(torch.version, "xpu", None)
        return {"xpu": version} if version else {}

    def kineto_activities(self) -> set[Any]:
        possible = torch.xpu._is_compiled() or torch.xpu.is_initialized()
        return {ProfilerActivity.XPU} if possible else set()
