"""Holds a profile's GPU figures against what torch's allocator counts by itself.

It only reads the allocator's statistics, so the user's own stay as they are.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from nbprof.attribution.totals import Totals
from nbprof.capture.backend import gpus
from nbprof.model.summary import Summary
from nbprof.units import format_bytes, format_ms

#: The host's clock and a GPU's are matched to within this factor and this many milliseconds.
_CLOCK_FACTOR, _CLOCK_MS = 1.02, 0.1


class _Reading(NamedTuple):
    allocated: int = 0
    highest: int = 0
    #: `None` where the allocator does not count them.
    allocations: int | None = 0


def _read() -> dict[int, _Reading]:
    return {
        gpu: _Reading(
            torch.cuda.memory_allocated(gpu), torch.cuda.max_memory_allocated(gpu), _count(gpu)
        )
        for gpu in gpus.in_use()
    }


def _count(gpu: int) -> int | None:
    # cudaMallocAsync has the same keys, and leaves this one at 0.
    count: int | None = torch.cuda.memory_stats(gpu).get("allocation.all.allocated")
    return count or None


class Audit:
    """The allocator's statistics at the two ends of a capture."""

    def __init__(self) -> None:
        self._before: dict[int, _Reading] = {}
        self._pairs: list[tuple[_Reading, _Reading]] = []

    def start(self) -> None:
        self._before = _read()

    def stop(self) -> None:
        self._pairs = [(self._before.get(gpu, _Reading()), now) for gpu, now in _read().items()]

    def start_bytes(self) -> int:
        """What the GPUs' allocators had handed out when the capture began."""
        return sum(reading.allocated for reading in self._before.values())

    @property
    def nothing_allocated(self) -> bool:
        """Whether it is certain that no GPU handed out a block."""
        return bool(self._pairs) and all(
            after.allocations is not None and after.allocations == before.allocations
            for before, after in self._pairs
        )

    def notes(self, totals: Totals, summary: Summary) -> Iterator[str]:
        """A sentence for each figure that torch contradicts."""
        memory = totals.memory["cuda"]
        if "cuda" in summary.memory and self._pairs:
            change = sum(after.allocated - before.allocated for before, after in self._pairs)
            # A maximum that was older than the cell says nothing of the cell's.
            rise = max(
                after.highest - before.allocated if after.highest > before.highest else 0
                for before, after in self._pairs
            )
            advice = (
                "Blocks were missed, as those of other threads are, so the CUDA memory figures "
                "are off."
            )
            if change != memory.level:
                yield (
                    f"The recorded GPU blocks come to a net {format_bytes(memory.level)}, "
                    f"but torch.cuda.memory_allocated() changed by {format_bytes(change)}: a "
                    f"difference of {format_bytes(abs(change - memory.level))}. {advice}"
                )
            elif len(self._pairs) == 1 and rise > memory.peak_bytes:
                yield (
                    f"The recorded GPU peak is {format_bytes(memory.peak_bytes)}, but "
                    f"torch.cuda.max_memory_allocated() rose to {format_bytes(rise)} above the "
                    f"starting level. {advice}"
                )
        for gpu, busy_ms in summary.gpu_busy_ms.items():
            if summary.wall_ms and busy_ms > summary.wall_ms * _CLOCK_FACTOR + _CLOCK_MS:
                yield (
                    f"The kernels of {gpu} cover {format_ms(busy_ms)}, more than the "
                    f"{format_ms(summary.wall_ms)} of wall time, so the CUDA times are too high."
                )
