"""The cell's own clock, which stands still while the profiler flushes events."""

from __future__ import annotations

import time

import numpy as np

from nbprof.attribution.intervals import IntervalSet
from nbprof.attribution.recording import Floats, Ints

#: Seconds. Python makes a float in about half the time that it takes to make a long integer.
now = time.perf_counter


class CellClock:
    """Turns readings of `now` into nanoseconds of the cell."""

    def __init__(self) -> None:
        self.origin = now()
        self._paused = 0
        self._pauses: list[tuple[int, int]] = []

    def _since_origin(self, reading: float) -> int:
        return int((reading - self.origin) * 1e9)

    def pause(self, start: float, end: float) -> None:
        """Leave this stretch out."""
        first, last = self._since_origin(start), self._since_origin(end)
        self._pauses.append((first, last))
        self._paused += last - first

    def elapsed(self, reading: float) -> int:
        """The cell's time at a reading taken since the last pause."""
        return self._since_origin(reading) - self._paused

    def convert(self, readings: Floats) -> Ints:
        """The cell's time at any readings."""
        times = ((readings - self.origin) * 1e9).astype(np.int64)
        if not self._pauses:
            return times
        start, end = np.array(self._pauses).T
        return times - IntervalSet(start, end).overlap(np.zeros(1, dtype=np.int64), times)

    def unix_zero(self) -> int:
        """What to subtract from a Unix time, which Kineto uses, taken since the last pause."""
        samples = []
        for _ in range(5):
            # Some systems' Unix clock ticks in milliseconds, so wait for its next tick.
            previous = unix = time.time_ns()
            while unix == previous:
                before, unix, after = now(), time.time_ns(), now()
            samples.append((after - before, unix - self.elapsed((before + after) / 2)))
        return min(samples)[1]
