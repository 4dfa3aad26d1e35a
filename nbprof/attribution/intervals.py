"""Vectorised questions about intervals, which mostly nest."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbprof.attribution.recording import Bools, Floats, Ints

#: Later than any time or index.
NEVER = 2**63 - 1


class Intervals:
    """Half-open intervals, sorted by start with the outer one first on a tie."""

    def __init__(self, start: Ints, end: Ints) -> None:
        self.start = start
        # Index -1 stands for "none", and so holds every point.
        self._end = appended(end, NEVER)
        #: For each, the latest earlier one that outlasts it.
        self.outer = np.arange(-1, len(start) - 1)
        self._climb(self.outer, end)

    def _climb(self, index: Ints, points: Ints) -> None:
        # While `outer` is itself being built this is pointer jumping: runs of siblings halve.
        pending = (self._end[index] <= points).nonzero()[0]
        while len(pending):
            index[pending] = self.outer[index[pending]]
            pending = pending[self._end[index[pending]] <= points[pending]]

    def at(self, points: Ints) -> Ints:
        """For each point, the latest-starting interval that holds it, or -1."""
        index = self.start.searchsorted(points, side="right") - 1
        self._climb(index, points)
        return index

    def pieces(self, *more_cuts: Ints) -> tuple[Ints, Ints]:
        """Cut the axis at every start and end, and return each piece's start and length."""
        cuts = np.concatenate([self.start, self._end[:-1], *more_cuts])
        cuts.sort()
        length = cuts[1:] - cuts[:-1]
        return cuts[:-1][length > 0], length[length > 0]


class IntervalSet:
    """The points that lie in at least one of some intervals, given in any order."""

    def __init__(self, start: Ints, end: Ints) -> None:
        order = np.argsort(start, kind="stable")
        start, reach = start[order], np.maximum.accumulate(end[order])
        gaps = np.flatnonzero(start[1:] > reach[:-1])
        self.start = np.concatenate([start[:1], start[gaps + 1]])
        self.end = np.concatenate([reach[gaps], reach[-1:]])
        self._before = np.concatenate([[0], np.cumsum(self.end - self.start)])

    @property
    def length(self) -> int:
        return int(self._before[-1])

    def holds(self, points: Ints) -> Bools:
        """Whether each point is covered."""
        begun = np.searchsorted(self.start, points, side="right")
        return begun > np.searchsorted(self.end, points, side="right")

    def overlap(self, start: Ints, end: Ints) -> Ints:
        """How much of each given interval is covered."""
        return self._up_to(end) - self._up_to(start)

    def _up_to(self, points: Ints) -> Ints:
        whole = np.searchsorted(self.end, points, side="right")
        partial = np.maximum(points - appended(self.start, NEVER // 2)[whole], 0)
        covered: Ints = self._before[whole] + partial
        return covered


def appended(values: Ints | Bools, last: int) -> Ints:
    """`values` and one more, which index -1 then finds."""
    longer = np.empty(len(values) + 1, dtype=np.int64)
    longer[:-1], longer[-1] = values, last
    return longer


def summed(start: Ints, end: Ints, size: Floats | Ints, count: int) -> Floats:
    """The level at each of `count` places, where each size counts from `start` until `end`."""
    rises = np.bincount(start, size, count + 1) - np.bincount(end, size, count + 1)
    return np.cumsum(rises, dtype=np.float64)[:count]


def highest_between(level: NDArray[Any], first: Ints, last: Ints) -> NDArray[Any]:
    """The highest level from each index in `first` to the one in `last`, with both included."""
    bounds = np.array([first, last + 1]).T.ravel()
    highest: NDArray[Any] = np.maximum.reduceat(np.append(level, 0), bounds)[::2]
    return highest


def next_at_or_after(sorted_values: Ints, points: Ints, default: int) -> Ints:
    """For each point, the first value that is not smaller."""
    return appended(sorted_values, default)[np.searchsorted(sorted_values, points)]


def fill_forward(known: Bools) -> Ints:
    """For each position, the last position up to it that is `known`, or -1."""
    return np.maximum.accumulate(np.where(known, np.arange(len(known)), -1))
