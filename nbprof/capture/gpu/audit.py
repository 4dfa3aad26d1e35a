"""Holds a profile's GPU figures against what torch's allocator counts by itself.

It only reads the allocator's statistics, so the user's own stay as they are.
"""

from __future__ import annotations

from collections.abc import Iterator

from nbprof.attribution.totals import Totals
from nbprof.capture.backend import accelerators
from nbprof.capture.backend.accelerators.base import AllocatorStatistics, Device
from nbprof.model.summary import Summary
from nbprof.units import format_bytes, format_ms

#: The host's clock and a GPU's are matched to within this factor and this many milliseconds.
_CLOCK_FACTOR, _CLOCK_MS = 1.02, 0.1


def _read() -> dict[Device, AllocatorStatistics | None]:
    return {x: x.accelerator.allocator_statistics(x.number) for x in accelerators.in_use()}


def _failed() -> set[Device]:
    return {x for x in accelerators.in_use() if x.accelerator.has_failed(x.number)}


class Audit:
    """The allocator's statistics at the two ends of a capture."""

    def __init__(self) -> None:
        self._before: dict[Device, AllocatorStatistics | None] = {}
        #: For each device, or for none if one of them could not be read.
        self._pairs: list[tuple[AllocatorStatistics, AllocatorStatistics]] = []
        #: The module of torch whose statistics those are.
        self._module = "torch"
        self._failed_before: set[Device] = set()
        self._failed_since: set[Device] = set()

    def start(self) -> None:
        self._before, self._failed_before = _read(), _failed()
        for kind, index in self._before:
            kind.properties(index)  # They are remembered, in case the device fails in the cell.

    def stop(self) -> None:
        self._failed_since = _failed() - self._failed_before
        pairs = []
        for device, now in _read().items():
            pairs.append((self._before.get(device, AllocatorStatistics()), now))
            self._module = f"torch.{device.accelerator.type}"
        readable = [(before, after) for before, after in pairs if before and after]
        self._pairs = readable if len(readable) == len(pairs) else []

    def start_bytes(self) -> int:
        """What the GPUs' allocators had handed out when the capture began."""
        return sum(reading.allocated_bytes for reading in self._before.values() if reading)

    @property
    def nothing_allocated(self) -> bool:
        """Whether it is certain that no GPU handed out a block."""
        return bool(self._pairs) and all(
            after.allocations is not None and after.allocations == before.allocations
            for before, after in self._pairs
        )

    def notes(self, totals: Totals, summary: Summary) -> Iterator[str]:
        """A sentence for each figure that torch contradicts, and for each device that failed."""
        for device in sorted(map(str, self._failed_since)):
            yield (
                f"{device} failed during the run, as it does after a device-side assert, and work "
                "that it had not finished is in no figure. The error shows some time after its "
                "cause: restart Python with CUDA_LAUNCH_BLOCKING=1 to find the row."
            )
        memory = totals.memory["cuda"]
        if "cuda" in summary.memory and self._pairs:
            change = sum(
                after.allocated_bytes - before.allocated_bytes for before, after in self._pairs
            )
            # A maximum that was older than the cell says nothing of the cell's.
            rise = max(
                after.peak_bytes - before.allocated_bytes
                if after.peak_bytes > before.peak_bytes
                else 0
                for before, after in self._pairs
            )
            advice = (
                "Blocks were missed, as those of other threads are, so the "
                f"{summary.device_name()} memory figures are off."
            )
            if change != memory.level:
                yield (
                    f"The recorded GPU blocks come to a net {format_bytes(memory.level)}, "
                    f"but {self._module}.memory_allocated() changed by {format_bytes(change)}: "
                    f"a difference of {format_bytes(abs(change - memory.level))}. {advice}"
                )
            elif len(self._pairs) == 1 and rise > memory.peak_bytes:
                yield (
                    f"The recorded GPU peak is {format_bytes(memory.peak_bytes)}, but "
                    f"{self._module}.max_memory_allocated() rose to {format_bytes(rise)} above the "
                    f"starting level. {advice}"
                )
        for gpu, busy_ms in summary.gpu_busy_ms.items():
            if summary.wall_ms and busy_ms > summary.wall_ms * _CLOCK_FACTOR + _CLOCK_MS:
                yield (
                    f"The kernels of {gpu} cover {format_ms(busy_ms)}, more than the "
                    f"{format_ms(summary.wall_ms)} of wall time, so the "
                    f"{summary.device_name()} times are too high."
                )
