"""The cell's own clock, which stands still while the profiler folds events."""

from __future__ import annotations

import time

import numpy as np

from nbprof.analysis.intervals import Union
from nbprof.recording import Ints

now = time.perf_counter_ns


class CellClock:
    """Turns readings of `now` into nanoseconds of the cell."""

    def __init__(self) -> None:
        self.origin = now()
        self.paused = 0
        self._pauses: list[tuple[int, int]] = []

    def pause(self, start: int, end: int) -> None:
        """Leave this stretch out."""
        self._pauses.append((start, end))
        self.paused += end - start

    def elapsed(self, reading: int) -> int:
        """The cell's time at a reading taken since the last pause."""
        return reading - self.origin - self.paused

    def convert(self, readings: Ints) -> Ints:
        """The cell's time at any readings."""
        times = readings - self.origin
        if not self._pauses:
            return times
        start, end = np.array(self._pauses).T - self.origin
        return times - Union(start, end).overlap(np.zeros(1, dtype=np.int64), times)

    def unix_zero(self) -> int:
        """What to subtract from a Unix time, which Kineto uses, taken since the last pause."""
        samples = []
        for _ in range(5):
            # Some systems' Unix clock ticks in milliseconds, so wait for its next tick.
            previous = unix = time.time_ns()
            while unix == previous:
                before, unix, after = now(), time.time_ns(), now()
            samples.append((after - before, unix - (before + after) // 2))
        return min(samples)[1] + self.origin + self.paused
