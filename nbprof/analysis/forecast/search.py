"""The rows whose checkpointing keeps memory within a limit in the least time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nbprof.analysis.forecast.choice import Chooser
from nbprof.analysis.forecast.replay import Replay
from nbprof.attribution.intervals import summed
from nbprof.attribution.recording import Floats, Ints

#: One try looks at this many rows that free the most. This many classes get a try of their own.
_MAX_ROWS, _MAX_CLASSES = 1000, 6


class Plan(NamedTuple):
    rows: list[int]
    peak: float
    extra_ms: float
    #: How many classes the rows are of.
    classes: int


def cheapest(replay: Replay, limit: float) -> Plan:
    """The fastest plan that keeps the level within `limit`, or else the lowest."""
    return min(plans(replay, limit), key=lambda plan: (max(plan.peak, limit), plan.extra_ms))


def plans(replay: Replay, limit: float) -> list[Plan]:
    """Tries at `limit`. The search is greedy, so it is made from several sets of rows."""
    chooser = Chooser(replay)
    rows = chooser.candidates()
    classes, freed = chooser.types[rows], replay.effects.freed[rows]
    _, codes = np.unique(classes.astype(str), return_inverse=True)
    largest = np.argsort(-np.bincount(codes, freed), kind="stable")[:_MAX_CLASSES]
    # A row that holds most of the peak frees it, only to need it all again in backward.
    pools = [*(codes == code for code in largest), freed > 0, freed < freed.max(initial=0) / 2]
    return [_Try(replay, chooser, rows[pool][:_MAX_ROWS]).plan(limit) for pool in pools]


class _Try:
    """A search among some rows. Here a row is a position in `pool`."""

    def __init__(self, replay: Replay, chooser: Chooser, pool: Ints) -> None:
        self._pool = pool = np.sort(pool)
        self._changes, _, self._level = replay.condensed(pool)
        self._extra_ms = replay.effects.extra_ms[pool]
        self._ends, self._types = chooser.ends[pool], chooser.types[pool]
        self._bounds = self._changes.row.searchsorted(np.arange(len(pool) + 1))

    def plan(self, limit: float) -> Plan:
        rows = self._needed(self._greedy(limit), limit)
        extra_ms, classes = float(self._extra_ms[rows].sum()), len(set(self._types[rows]))
        return Plan(sorted(self._pool[rows].tolist()), float(self._level.max()), extra_ms, classes)

    def _change(self, row: int) -> Floats:
        own = slice(*self._bounds[row : row + 2])
        _, start, end, size = self._changes
        return summed(start[own], end[own], size[own], len(self._level))

    def _greedy(self, limit: float) -> list[int]:
        """Again and again, take the row that lowers the highest moment most for its time."""
        changes, pool, rows = self._changes, self._pool, []
        free = np.ones(len(pool), dtype=bool)
        while (peak := self._level[top := self._level.argmax()]) > limit:
            there = (changes.start <= top) & (top < changes.end)
            relief = -np.bincount(changes.row[there], changes.size[there], len(pool)) * free
            if relief.max(initial=0) <= 0:
                break
            row = int((np.minimum(relief, peak - limit) / (self._extra_ms + 1e-6)).argmax())
            free[row] = False
            # Another moment may be as high, as when a step calls the same layers twice.
            if (changed := self._level + self._change(row)).max() <= peak:
                rows.append(row)
                self._level = changed
                free &= (self._ends <= pool[row]) | (pool >= self._ends[row])
        return rows

    def _needed(self, rows: list[int], limit: float) -> list[int]:
        """Leave out the rows that later ones made needless, the slowest first."""
        limit, kept = max(limit, self._level.max()), []
        for row in sorted(rows, key=lambda row: -self._extra_ms[row]):
            if (without := self._level - self._change(row)).max() <= limit:
                self._level = without
            else:
                kept.append(row)
        return kept
