"""A row's time in repeated runs, cleared as far as can be of what the machine did to them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nbprof.attribution.recording import Bools, Floats

#: The share of each row's runs that is left out, slowest first.
SLOWEST_RUNS = 0.2
#: The rows that it takes to tell one run's pace.
PACE_ROWS = 4
#: The share of time spent waiting for a core that makes a machine busy.
BUSY_LOAD = 0.05
#: A thread that loses its core stays without it for at least this long.
STALL_MS = 1.5
#: Work that is shorter than this often keeps its core on a busy machine.
SLICE_MS = 5.0
#: The share of the machine's slowdown that reaches longer work, and how unevenly it does.
STRETCHED, UNEVENNESS = 0.7, 0.4
_TINY_MS = 1e-4


@dataclass
class Runs:
    """One side's runs. Its columns are every row's total, the root's first, then every self."""

    #: Milliseconds, as runs by columns.
    forward: Floats
    backward: Floats
    #: The memory that each column took and gave back. Infinite where it was not recorded.
    churn_bytes: Floats
    page_faults: tuple[int, ...] = (0,)
    #: The share of the time that threads waited for a core.
    load: float = 0.0
    #: Whether operators ran on several threads.
    parallel: bool = False

    @cached_property
    def typical_ms(self) -> Floats:
        """Each column's median over the runs."""
        medians: Floats = np.median(self.forward + self.backward, axis=0)
        return medians

    @property
    def stretch(self) -> float:
        """The log of the slowdown that the load causes."""
        return -math.log(1 - min(self.load, 0.9))


def levels(runs: Runs, witnesses: Bools) -> tuple[Floats, Floats]:
    """Each column's milliseconds, and their relative standard error.

    `witnesses` marks the columns that show how fast the machine was in each run.
    """
    # Apart, the two phases are shorter, so each more often has runs without a stall.
    logs = np.log(np.hstack([runs.forward, runs.backward]) + _TINY_MS)
    width = len(witnesses)
    longer = np.median(runs.backward, axis=0) > np.median(runs.forward, axis=0)
    seen = np.flatnonzero(witnesses) + width * longer[witnesses]
    logs = np.sort(logs - _pace(logs[:, seen], runs.load), axis=0)

    most = len(logs) - int(len(logs) * SLOWEST_RUNS)
    counts, unstalled = np.full(2 * width, most), np.ones(2 * width, dtype=bool)
    if runs.load > BUSY_LOAD:
        times = np.exp(logs)
        close = (times < times[1] + STALL_MS).sum(axis=0)
        unstalled = (times[1] < SLICE_MS) & (close > 2)
        counts[unstalled] = np.minimum(close, most)[unstalled]
    kept = np.arange(len(logs))[:, None] < counts
    ms, spread = np.exp(logs.mean(axis=0, where=kept)), logs.var(axis=0, ddof=1, where=kept)
    if len(seen):
        # A row that looks steadier than its peers in a few runs has probably been lucky.
        spread = np.maximum(spread, (spread + np.median(spread[seen])) / 2)
    # The spread of a few runs is itself uncertain, which the last factor allows for.
    variance = spread / counts * (1 + 4 / (most - 1) ** 1.5) ** 2
    # Work that stalled in every run is allowed for. The longer it is, the more evenly it stalled.
    stretch = runs.stretch * ~unstalled
    variance += (UNEVENNESS * stretch) ** 2 * np.minimum(SLICE_MS / ms, 1)
    ms *= np.exp(-STRETCHED * stretch)
    both = ms.reshape(2, -1).sum(axis=0)
    return both, np.sqrt((variance * ms**2).reshape(2, -1).sum(axis=0)) / both


def _pace(logs: Floats, load: float) -> Floats:
    """The log of how much slower than usual each run was, as a column."""
    pace = np.zeros((len(logs), 1))
    middle = 0.35 if load > BUSY_LOAD else 0.5
    for _ in range(2 if logs.shape[1] >= PACE_ROWS else 0):
        usual = np.quantile(logs - pace, middle, axis=0)
        pace = np.quantile(logs - usual, middle, axis=1, keepdims=True)
        pace -= np.median(pace)
    return pace
