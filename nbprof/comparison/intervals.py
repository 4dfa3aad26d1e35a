"""How much each row's time changed, as a 95% interval for after / before.

The runs are drawn again with replacement, and the ratio is worked out for each draw: a percentile
bootstrap. Sides with equally many runs get the same draws, which keeps a round's two runs together.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from numpy.typing import NDArray

from nbprof.attribution.recording import Bools, Floats

#: A time that changes by less than this share is the same.
WORTH_HAVING = 0.05
#: The same for a row that takes under `SMALL_ROW` of the total. Where its tensors happen to lie in
#: memory, and what ran before it, move such a row by about this much in every run.
WORTH_HAVING_IF_SMALL, SMALL_ROW = 0.15, 0.01
#: The least and the most by which the machine is taken to differ between two sittings.
DRIFT = (1.1, 1.3)

#: The power of a mean that follows the quickest runs: one that takes 25% longer weighs a tenth.
_QUICK = -10
_DRAWS = 400
#: Added to every time, so that a row that took none has a ratio.
_TICK_MS = 1e-6


def bounds(before: Floats, after: Floats) -> Floats:
    """For each row, the ratio from which a change is worth having."""
    times = np.maximum(*(np.median(side, axis=0) for side in (before, after)))
    return 1 + np.where(times < SMALL_ROW * times[0], WORTH_HAVING_IF_SMALL, WORTH_HAVING)


def interval(before: Floats, after: Floats) -> Floats:
    """Each row's low and high end. The sides are milliseconds, as runs by rows, the root first.

    Other processes only ever add time, so a row is judged by its quick runs. But the user also
    waits for the slow ones: where they change the total by an amount worth having, and the quick
    runs tell another story, the mean decides.
    """
    sides = before + _TICK_MS, after + _TICK_MS
    was, now = (times.mean(axis=0) for times in sides)
    quick, mean = _bootstrap(*sides, _QUICK), _bootstrap(*sides, 1)

    direction = partial(_direction, bound=bounds(before, after))
    stalls_ms = np.abs(now - np.clip(now, *(was * quick)))
    agree = direction(quick) * (now - was) > 0
    ends = np.where((stalls_ms > WORTH_HAVING * min(was[0], now[0])) & ~agree, mean, quick)
    # The interval takes in the ratio of the means, so lesser stalls keep a row from being the same.
    # But they do not blur a change that is plain.
    wider = np.stack([np.minimum(ends[0], now / was), np.maximum(ends[1], now / was)])
    blurs = (stalls_ms > WORTH_HAVING * now) | (direction(wider) == 0)
    return np.where(blurs & (direction(ends) != 0), ends, wider)


def _bootstrap(before: Floats, after: Floats, power: int) -> Floats:
    """The interval for the ratio of the two sides' power means.

    A bootstrap of tens of runs is too narrow, so it takes 98% of the draws to cover 95% of cases.
    """
    was, now = (_shares(len(times)) @ times**power for times in (before, after))
    low, high = np.quantile(np.log(now / was) / power, (0.01, 0.99), axis=0)
    # A handful of runs understate their spread even more. This doubles the width for five and
    # spares twenty, but moves no end by more than a factor of 2.
    pad = (high - low) / 2 * (4 / (min(len(before), len(after)) - 1)) ** 3
    ends: Floats = np.exp([low, high] + np.minimum(pad, np.log(2)) * [[-1], [1]])
    return ends


def _shares(runs: int) -> Floats:
    """The share of each draw that each run has."""
    return np.random.default_rng(0).multinomial(runs, np.full(runs, 1 / runs), _DRAWS) / runs


def drift(ends: Floats, leaves: Bools) -> float:
    """The factor by which to widen the intervals of sides that were measured apart.

    No resampling can see what the machine did between them. What the leaves have in common may
    be that, up to a point.
    """
    # "No change" has a vote too, so that a lone leaf is not its own drift.
    shared = np.median([0.0, *np.log(ends[:, leaves]).mean(axis=0)])
    return float(np.clip(np.exp(abs(shared)), *DRIFT))


def statuses(ends: Floats, bound: Floats, margin: float) -> NDArray[np.str_]:
    """`margin` is the least by which the intervals were widened, which `same` allows for."""
    direction = _direction(ends, bound)
    same = (ends[0] >= 1 / (bound * margin)) & (ends[1] <= bound * margin)
    return np.select([direction > 0, direction < 0, same], ["slower", "faster", "same"], "unknown")


def _direction(ends: Floats, bound: Floats) -> NDArray[np.int_]:
    """1 or -1 where the whole interval is a change worth having, and 0 elsewhere."""
    return np.select([ends[0] > bound, ends[1] < 1 / bound], [1, -1])
