"""The cell's own clock, which stands still while the profiler does work of its own."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

from nbprof.attribution.intervals import IntervalSet
from nbprof.attribution.recording import Floats, Ints
from nbprof.capture import unix_time

#: Seconds. Python makes a float in about half the time that it takes to make a long integer.
now = time.perf_counter
#: The latest pauses that are always kept apart.
_KEPT_PAUSES = 20_000


def _together(other_ns: Callable[[], int], own: Callable[[], float]) -> tuple[int, float]:
    """A reading of each clock at one moment: the closest of a few tries."""
    samples = [(own(), other_ns(), own()) for _ in range(5)]
    before, other, after = min(samples, key=lambda sample: sample[2] - sample[0])
    return other, (before + after) / 2


def counter_lead(other_ns: Callable[[], int]) -> int:
    """How far `time.perf_counter_ns` is ahead of another clock."""
    other, counter = _together(other_ns, time.perf_counter_ns)
    return int(counter) - other


class CellClock:
    """Turns readings of `now` into nanoseconds of the cell."""

    def __init__(self) -> None:
        self.origin = now()
        self._pauses = IntervalSet(*np.zeros((2, 0), np.int64))

    def _since_origin(self, readings: Floats) -> Ints:
        return np.rint((readings - self.origin) * 1e9).astype(np.int64)

    @property
    def paused_s(self) -> float:
        return self._pauses.length / 1e9

    def pause(self, *readings: float) -> None:
        """Leave out the stretches whose starts and ends these are, in turn.

        What lies before the end of an earlier pause stays in, since it may have been summed.
        """
        old = self._pauses
        start, end = (
            self._since_origin(np.array(readings)).clip(old.end[-1:].sum()).reshape(-1, 2).T
        )
        self._pauses = IntervalSet(np.append(old.start, start), np.append(old.end, end))

    def merge_old_pauses(self, still_wanted: Callable[[], list[float]]) -> None:
        """Bound their number. Of older readings, only those `still_wanted` then convert exactly."""
        start, end = self._pauses.start, self._pauses.end
        if (old := len(start) - _KEPT_PAUSES) < _KEPT_PAUSES:
            return
        # A pause that holds such a reading, and the one after it, each begin a group.
        cuts = end[:old].searchsorted(self._since_origin(np.array(still_wanted())))
        heads = np.unique(np.concatenate([[0], cuts, cuts + 1]))
        heads = heads[heads < old]
        lengths = np.add.reduceat((end - start)[:old], heads)
        self._pauses = IntervalSet(
            np.append(start[heads], start[old:]), np.append(start[heads] + lengths, end[old:])
        )

    def elapsed(self, reading: float) -> int:
        """The cell's time at a reading."""
        return int(self.convert(np.array([reading]))[0])

    def convert(self, readings: Floats) -> Ints:
        """The cell's time at any readings."""
        return self.without_pauses(self._since_origin(readings))

    def without_pauses(self, since_origin: Ints) -> Ints:
        """The cell's time at these nanoseconds since its start."""
        if not len(self._pauses.start):
            return since_origin
        return since_origin - self._pauses.overlap(np.zeros(1, dtype=np.int64), since_origin)

    def zero_on(self, other_ns: Callable[[], int]) -> int:
        """What another clock read at the cell's start, going by what it reads now."""
        other, reading = _together(other_ns, now)
        return other - int((reading - self.origin) * 1e9)

    def unix_zero(self) -> int:
        """The Unix time, which Kineto uses, of the cell's start."""
        return self.zero_on(time.perf_counter_ns) + unix_time.lead_ns()
