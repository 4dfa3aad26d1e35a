"""Whether a row's time moved by more than repeats of the same code do.

Timings have outliers on the slow side only, and rows speed up and slow down together, so a t-test
on means both misses real changes and finds false ones. Here each row is judged by its faster
runs, on a log scale, against its own spread and against what the machine did to the other rows.
tests/benchmarks/compare_noise.py measures how well the constants serve.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]

#: The smallest change that counts. Between two sittings, caches and the allocator move an
#: unchanged row by nearly as much, however steady its runs are.
MIN_RATIO = 1.12
#: Standard errors that a change must pass. It is high because every row is a test.
SIGMAS = 3.5
#: The share of each row's runs that is left out, slowest first.
STALLED_RUNS = 0.2
#: Rows that move together by more than this have not merely drifted. On a shared host, 1.6 occurs.
MAX_DRIFT = 1.75
#: The share of time spent waiting for a core that makes a machine busy, and the difference in it
#: that makes one side the busier.
BUSY_LOAD = 0.05
LOAD_GAP = 0.15
#: How much of a busy machine's slowdown can fall on one row and not on the next.
UNEVENNESS = 0.7
#: The rows that it hits worst. Shorter ones mostly keep their core, and longer ones average out.
EXPOSED_MS = (1.0, 8.0)
#: A thread that loses its core stays without it for at least this long.
STALL_MS = 2.5
#: What is left of the unevenness in runs that did not stall: they still find colder caches.
CACHE_UNEVENNESS = 0.3
#: The machine's speed does not reach all kinds of work alike. A change must pass this many times
#: the scatter among the rows' changes, and twice every margin if its row is a small share.
SCATTERS = 2.5
SMALL_SHARE = 0.02
#: The rows that it takes to tell one run's pace, or the scatter.
PACE_ROWS = 5


@dataclass
class Runs:
    """One side's times in milliseconds, as runs by rows. Row 0 is the root."""

    total: Floats
    own: Floats
    #: The share of the time that threads waited for a core.
    load: float = 0.0

    @property
    def stretch(self) -> float:
        """The log of the slowdown that the load causes."""
        return -math.log(1 - min(self.load, 0.9))


@dataclass
class Verdicts:
    """For each row, the change in milliseconds where it is real, and 0 elsewhere."""

    total: Floats
    own: Floats
    #: The factor by which rows moved together, which was not held against them.
    drift: float
    #: Whether the total moved, but no more than drift or load can explain.
    excused: bool


def find_changes(before: Runs, after: Runs, calls: Floats, witnesses: Bools) -> Verdicts:
    """Judge every row. `witnesses` marks those that did the same work, and so show the drift."""
    count = len(calls)
    floor = _floor_ms(min(np.median(side.total[:, 0]) for side in (before, after)), calls)
    smaller = np.minimum(np.median(before.own, axis=0), np.median(after.own, axis=0))
    witnesses = witnesses & (smaller >= floor)
    stretch, gap = after.stretch - before.stretch, after.load - before.load
    was, now = _Level.of(before, witnesses), _Level.of(after, witnesses)
    longer_ms = np.exp(np.maximum(was.log, now.log))
    exposure = np.minimum(longer_ms / EXPOSED_MS[0], np.sqrt(EXPOSED_MS[1] / longer_ms)).clip(max=1)
    unevenness = UNEVENNESS * exposure
    if max(before.load, after.load) > BUSY_LOAD and abs(gap) <= LOAD_GAP:
        # Where both sides have runs that did not stall, those give a much sharper picture. A
        # difference as large as a stall may mean that one side's runs all did.
        sharp = [_Level.of(side, witnesses, unstalled=True) for side in (before, after)]
        usable = np.abs(np.exp(sharp[1].log) - np.exp(sharp[0].log)) < STALL_MS
        was, now = was.replaced(usable, sharp[0]), now.replaced(usable, sharp[1])
        unevenness = np.where(usable, CACHE_UNEVENNESS * exposure, unevenness)
    change, change_ms = now.log - was.log, np.exp(now.log) - np.exp(was.log)
    margin = np.maximum(SIGMAS * np.hypot(was.error, now.error), math.log(MIN_RATIO))

    drift = _shared(change[count:][witnesses])
    if abs(drift) > math.log(MAX_DRIFT) + max(stretch * np.sign(drift), 0):
        drift = 0.0
    doubt = np.maximum(margin, unevenness * max(before.stretch, after.stretch))
    doubt = np.maximum(doubt, SCATTERS * _scatter(change[count:][witnesses]))
    doubt[longer_ms < SMALL_SHARE * longer_ms[0]] *= 2
    # A row has to leave the others behind, and also to move itself: one that stays put while
    # the rest get faster is not slower.
    slower = (change > drift + doubt) & (change > max(stretch, 0) + doubt * 0.7)
    faster = (change < drift - doubt) & (change < min(stretch, 0) - doubt * 0.7)
    real = (slower | faster) & (np.abs(change_ms) > np.tile(floor, 2))
    if abs(gap) > LOAD_GAP:
        # All of the extra waiting may have fallen on any one row.
        waited_ms = abs(gap) * (after if gap > 0 else before).total[:, 0].mean()
        real &= (change_ms * gap < 0) | (np.abs(change_ms) > 1.5 * waited_ms)

    found = np.where(real, change_ms, 0.0)
    excused = bool(abs(change[0]) > margin[0] and abs(change_ms[0]) > floor[0] and not real[0])
    return Verdicts(found[:count], found[count:], math.exp(drift), excused)


def _floor_ms(whole_ms: float, calls: Floats) -> Floats:
    """The least change that counts: 0.3% of the total, and up to 1% for rows of short calls."""
    short_calls: Floats = np.clip(0.01 * whole_ms, 0.02 * calls, 0.15 * calls)
    return np.maximum(max(0.003 * whole_ms, 0.02), short_calls)


class _Level(NamedTuple):
    """The log of each total and then of each self time, and its standard error."""

    log: Floats
    error: Floats

    @classmethod
    def of(cls, side: Runs, witnesses: Bools, unstalled: bool = False) -> _Level:
        """With `unstalled`, use only runs close to the fastest, and give NaN if they are few."""
        times = np.hstack([side.total, side.own]) + 1e-4
        logs = np.log(times)
        seen = len(witnesses) + np.flatnonzero(witnesses)
        if len(seen) >= PACE_ROWS:
            pace = np.median(logs[:, seen] - np.median(logs[:, seen], axis=0), axis=1)
            logs -= (pace - np.median(pace))[:, None]

        runs = len(logs) - int(len(logs) * STALLED_RUNS)
        close = (times < times.min(axis=0) + STALL_MS).sum(axis=0)
        counts = np.clip(close, 2, runs) if unstalled else np.full(len(close), runs)
        kept = np.where(np.arange(len(logs))[:, None] < counts, np.sort(logs, axis=0), np.nan)
        variance = np.nanvar(kept, axis=0, ddof=1)
        if len(seen):
            # A row that looks steadier than its peers in a few runs has probably been lucky.
            variance = np.maximum(variance, (variance + np.median(variance[seen])) / 2)
        # The spread of a few runs is itself uncertain, which the last factor allows for.
        error = np.sqrt(variance / counts) * (1 + 4 / (runs - 1) ** 1.5)
        return cls(np.where(unstalled & (close < 4), np.nan, np.nanmean(kept, axis=0)), error)

    def replaced(self, where: Bools, other: _Level) -> _Level:
        return _Level(*np.where(where, other, self))


def _shared(changes: Floats) -> float:
    """The change that most rows have in common."""
    if len(changes) < 2:
        return 0.0
    # Counting "no change" as one more row settles a tie between two groups in its favour.
    return float(np.median(changes if len(changes) % 2 else np.append(changes, 0.0)))


def _scatter(changes: Floats) -> float:
    """How far apart the changes of unchanged rows lie, as a standard deviation.

    It is taken from the narrowest half, so that rows that really changed do not widen it.
    """
    if len(changes) < PACE_ROWS:
        return 0.0
    ordered, half = np.sort(changes), len(changes) // 2
    return 0.74 * float((ordered[half:] - ordered[:-half]).min())
