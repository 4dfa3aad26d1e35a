"""What an accelerator's allocator has reserved beside its tensors."""

from __future__ import annotations

from nbprof.attribution.recording import UNKNOWN
from nbprof.capture.backend import accelerators
from nbprof.capture.backend.accelerators.base import AllocatorStatistics, Device
from nbprof.capture.modules.device_watch import DeviceWatch
from nbprof.model.memory import AllocatorMemory


class AllocatorWatch:
    """Follows the sums over the devices in use."""

    def __init__(self, watch: DeviceWatch) -> None:
        self._watch = watch
        self._first: list[AllocatorStatistics] | None = None
        self._last: list[AllocatorStatistics] = []
        self._most_reserved = self._most_split = 0

    def devices(self) -> list[Device]:
        return self._watch.met() or accelerators.in_use()

    @property
    def is_known(self) -> bool:
        """Whether a device told its reserve at the last reading."""
        return bool(self._last)

    def read(self) -> int:
        """The reserved bytes, or `UNKNOWN`."""
        found = (kind.allocator_statistics(index) for kind, index in self.devices())
        self._last = [x for x in found if x is not None and x.reserved_bytes is not None]
        if self._first is None:
            self._first = self._last
        if not self._last:
            return UNKNOWN
        reserved = _sum(self._last, "reserved_bytes")
        self._most_reserved = max(self._most_reserved, reserved)
        self._most_split = max(self._most_split, _sum(self._last, "split_bytes"))
        return reserved

    def summary(self, peak_bytes: float) -> AllocatorMemory | None:
        """`peak_bytes` is how far the tensors rose above their starting level."""
        first, last = self._first or [], self._last
        if not last:
            return None
        reserved = self._most_reserved
        if (highest := _sum(last, "peak_reserved_bytes")) > _sum(first, "peak_reserved_bytes"):
            reserved = max(reserved, highest)
        spare = max(reserved - _sum(first, "allocated_bytes") - peak_bytes, 0)
        # An earlier cell's cache is given back when it is needed, but for segments partly in use.
        cached = _sum(first, "reserved_bytes") - _sum(first, "allocated_bytes")
        sizes = [kind.free_and_total_bytes(index) for kind, index in self.devices()]
        in_use = sum(total - free for free, total in filter(None, sizes))
        return AllocatorMemory(
            reserved_bytes=float(reserved),
            start_bytes=float(_sum(first, "allocated_bytes")),
            gap_bytes=float(max(spare - cached, min(spare, self._most_split))),
            outside_bytes=max(in_use - _sum(last, "reserved_bytes"), 0) if all(sizes) else None,
            retries=max(_sum(last, "retries") - _sum(first, "retries"), 0),
        )


def _sum(readings: list[AllocatorStatistics], figure: str) -> int:
    return sum(getattr(reading, figure) for reading in readings)
