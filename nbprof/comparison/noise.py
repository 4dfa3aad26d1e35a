"""Whether a row's time moved by more than repeats of the same code do.

Rows speed up and slow down together, stall, and pay for fresh memory in one sitting but not in the
next. So a t-test on means both misses real changes and finds false ones. Here each row is judged
on a log scale, against its own spread and against what the machine did to the other rows.
tests/benchmarks/compare_noise.py measures how well the constants serve.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from nbprof.attribution.recording import Bools, Floats
from nbprof.comparison.levels import SLICE_MS, Runs, levels

#: The smallest change that counts. Between two sittings, caches and the allocator move an
#: unchanged row by nearly as much, however steady its runs are.
MIN_RATIO = 1.12
#: Standard errors that a change must pass. It is high because every row is a test.
SIGMAS = 3.0
#: Rows that move together by more than this have not merely drifted. On a shared host, 1.8 occurs.
MAX_DRIFT = 1.9
#: The machine's speed does not reach all kinds of work alike. Each row's error grows by these
#: shares of the drift and of the scatter among the rows' changes.
DRIFT_ERROR, SCATTER_ERROR = 0.1, 0.4
#: How much a call's time varies with the state of the caches, at most, and as a share of the run.
CALL_ERROR_MS, CALL_ERROR_SHARE = 0.04, 0.002
#: The rows that it takes to tell the scatter.
SCATTER_ROWS = 5
#: The difference in load that makes one side the busier.
LOAD_GAP = 0.15
#: The most that it costs to touch a fresh page of memory, and later to give it back.
PAGE_MS, PAGE_BYTES = 0.005, 4096
#: From this load on, an operator's threads hold each other up, and this share of all the waiting
#: can fall on any one row.
JAMMED_LOAD, JAMMED_SHARE = 0.5, 0.25


@dataclass
class Verdicts:
    """For each row, the change in milliseconds where it is real, and 0 elsewhere."""

    total: Floats
    own: Floats
    #: The factor by which rows moved together, which was not held against them.
    drift: float
    #: Whether the total moved, but no more than the machine can explain.
    excused: bool
    #: The factor by which a typical row would have had to change.
    resolution: float
    #: Whether page faults were all that kept some row from being flagged.
    paged: bool


def find_changes(before: Runs, after: Runs, calls: Floats, witnesses: Bools) -> Verdicts:
    """Judge every row. `witnesses` marks those that did the same work, and so show the drift.

    `calls` has, for each column, the calls whose logging it pays for: none, for kernel time.
    """
    count, sides = len(witnesses), (before, after)
    smaller = np.minimum(before.typical_ms, after.typical_ms)
    floor = _floor_ms(smaller[0], calls)
    # The cell's own host time is mostly the profiler's, spent on meeting the models.
    floor[count] = max(floor[count], min(calls[0], 1.0))
    paging = _paging_ms(before, after) * np.tile(witnesses, 2)
    witnesses = np.concatenate([np.zeros(count + 1, dtype=bool), witnesses[1:]]) & (smaller > floor)
    (was, was_error), (now, now_error) = (levels(side, witnesses) for side in sides)
    change = np.log(now / was)

    steady = witnesses & (paging.max(axis=0) < 0.1 * smaller)
    drift = _shared(change[steady if steady.sum() > 2 else witnesses])
    scatter = _scatter(change[steady if steady.sum() >= SCATTER_ROWS else witnesses])
    if abs(drift) > math.log(MAX_DRIFT) + max(before.stretch, after.stretch):
        drift = 0.0
    caches = np.minimum(CALL_ERROR_MS * np.sqrt(calls), CALL_ERROR_SHARE * smaller[0])
    variance = was_error**2 + now_error**2 + (caches / np.maximum(was, now)) ** 2
    margin = np.maximum(SIGMAS * np.sqrt(variance), math.log(MIN_RATIO))
    variance += (DRIFT_ERROR * drift) ** 2 + (SCATTER_ERROR * scatter) ** 2
    doubt = np.maximum(SIGMAS * np.sqrt(variance), margin)
    # A row has to leave the others behind, and also to move itself: one that stays put while
    # the rest get faster is not slower.
    rise, fall = (
        np.exp(np.maximum(sign * drift + doubt, 0.3 * doubt).clip(max=9)) for sign in (1, -1)
    )

    def passes(excuses: Floats) -> Bools:
        moved: Bools = (now - excuses[1] > was * rise) | (was - excuses[0] > now * fall)
        return moved & (np.abs(now - was) > floor)

    waiting = np.array([_waiting_ms(before, after, was), _waiting_ms(after, before, now)])
    real = passes(waiting + paging)
    found = np.where(real, now - was, 0.0)
    return Verdicts(
        found[:count],
        found[count:],
        drift=math.exp(drift),
        excused=bool(abs(change[0]) > margin[0] and abs(now - was)[0] > floor[0] and not real[0]),
        resolution=_typical(
            np.exp(doubt.clip(max=9)) + (waiting + paging)[1] / was, was * witnesses
        ),
        paged=bool((passes(waiting) & ~real).any()),
    )


def _floor_ms(whole_ms: float, calls: Floats) -> Floats:
    """The least change that counts: 0.3% of the total, and up to 1.5% for rows of short calls."""
    short_calls: Floats = np.clip(0.015 * whole_ms, 0.02 * calls, 0.1 * calls)
    return np.maximum(max(0.003 * whole_ms, 0.02), short_calls)


def _paging_ms(before: Runs, after: Runs) -> Floats:
    """For each side, how much of each time may be page faults that the other side was spared.

    Whether `malloc` hands a tensor fresh pages or used ones depends on all that the process has
    done before, and it can treble the time of a cheap layer.
    """
    low, usual, high = np.array(
        [np.percentile(s.page_faults, (20, 50, 80)) for s in (before, after)]
    ).T
    # Where the sides' counts overlap, the spread of each row's own runs shows what faults do. Where
    # they are apart, more faults than the gap may have moved from one row to another.
    moved = 3 * max(low.max() - high.min(), 0) + 0.02 * usual.max()
    pages = [
        np.minimum(side.churn_bytes / PAGE_BYTES, min(faults, moved))
        for side, faults in zip((before, after), usual, strict=True)
    ]
    allowed: Floats = np.stack(pages) * PAGE_MS
    return allowed


def _waiting_ms(side: Runs, other: Runs, times: Floats) -> Floats:
    """How much of each of one side's times may be waiting for a core that fell on it alone."""
    share = JAMMED_SHARE * side.load if side.parallel and side.load > JAMMED_LOAD else 0.0
    extra = side.load - other.load if side.load > other.load + LOAD_GAP else 0.0
    return float(side.typical_ms[0]) * np.where(times > SLICE_MS, max(share, extra), share)


def _typical(values: Floats, weights: Floats) -> float:
    """The weighted median, or NaN if nothing has weight."""
    order = np.argsort(values)
    reached = np.cumsum(weights[order])
    return (
        float(values[order[np.searchsorted(reached, reached[-1] / 2)]]) if reached[-1] else math.nan
    )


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
    if len(changes) < SCATTER_ROWS:
        return 0.0
    ordered, half = np.sort(changes), len(changes) // 2
    return 0.74 * float((ordered[half:] - ordered[:-half]).min())
