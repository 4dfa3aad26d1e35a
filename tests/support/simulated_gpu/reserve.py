"""What the simulated allocator has taken from the device, beside what it has handed out."""

from dataclasses import dataclass

import torch

MIB = 2**20


class Reserve:
    """A roomy device, whose allocator takes just what it needs."""

    total, outside = 2**34, 0

    def __init__(self, reserved):
        self.reserved = self.peak = reserved
        self.retries = self.failures = 0

    def take(self, address, size):
        self.reserved += size
        self.peak = max(self.peak, self.reserved)

    def give_back(self, address, size):
        self.reserved -= size

    def empty_cache(self):
        pass

    def split_bytes(self):
        return 0

    def free_and_total(self):
        return self.total - self.outside - self.reserved, self.total

    def statistics(self):
        return {
            "reserved_bytes.all.current": self.reserved,
            "reserved_bytes.all.peak": self.peak,
            "inactive_split_bytes.all.current": self.split_bytes(),
            "num_alloc_retries": self.retries,
            "num_ooms": self.failures,
        }


@dataclass(eq=False)
class Segment:
    size: int
    free: int
    is_small: bool


class Segments(Reserve):
    """As in torch, a block is cut from the best free segment of its pool, and only a wholly free
    segment can be given back. With `expandable`, any free bytes can."""

    def __init__(self, reserved, room, outside):
        super().__init__(reserved)
        self.total, self.outside, self.expandable = reserved + room + outside, outside, False
        self._segments, self._homes = [], {}

    def take(self, address, size):
        is_small = size <= MIB
        fitting = [x for x in self._segments if x.free >= size and x.is_small == is_small]
        home = min(fitting, key=lambda x: x.free, default=None) or self._new(size, is_small)
        home.free -= size
        self._homes[address] = home

    def _new(self, size, is_small):
        if size > self.free_and_total()[0]:
            self.retries += 1
            self.empty_cache()
        if size > self.free_and_total()[0]:
            self.failures += 1
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / MIB:.2f} MiB. GPU 0 has a total "
                f"capacity of {self.total / MIB:.2f} MiB."
            )
        super().take(None, size)
        self._segments.append(Segment(size, size, is_small))
        return self._segments[-1]

    def give_back(self, address, size):
        if home := self._homes.pop(address, None):
            home.free += size
        else:
            super().give_back(address, size)

    def empty_cache(self):
        for segment in self._segments:
            if self.expandable or segment.free == segment.size:
                self.reserved -= segment.free
                segment.size, segment.free = segment.size - segment.free, 0
        self._segments = [segment for segment in self._segments if segment.size]

    def split_bytes(self):
        return sum(x.free for x in self._segments if x.free < x.size and not self.expandable)
