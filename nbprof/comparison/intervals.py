"""How much each row's time changed, as a 95% interval for after / before.

The runs are drawn again with replacement, and the ratio is worked out for each draw: a percentile
bootstrap. Sides with equally many runs get the same draws, which keeps a round's two runs together.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from nbprof.attribution.recording import Bools, Floats

#: A time that changes by less than this share is the same.
WORTH_HAVING = 0.05
#: The least and the most by which the machine is taken to differ between two sittings.
DRIFT = (1.1, 1.3)

_DRAWS = 400
#: Added to every time, so that a row that took none has a ratio.
_TICK_MS = 1e-6
_Counts = NDArray[np.int32]


def interval(before: Floats, after: Floats) -> Floats:
    """Each row's low and high end. The sides are milliseconds, as runs by rows, the root first.

    Other processes only ever add time, so a row is judged by its quick runs. But the user also
    waits for the slow ones: where they change the total by an amount worth having, and the quick
    runs tell another story, the mean decides.
    """
    sides = before + _TICK_MS, after + _TICK_MS
    was, now = (times.mean(axis=0) for times in sides)
    quick, mean = _bootstrap(_first_decile, *sides), _bootstrap(_mean, *sides)

    stalls_ms = np.abs(now - np.clip(now, *(was * quick)))
    agree = _direction(quick) * (now - was) > 0
    ends = np.where((stalls_ms > WORTH_HAVING * min(was[0], now[0])) & ~agree, mean, quick)
    # The interval takes in the ratio of the means, so lesser stalls keep a row from being the same.
    # But they do not blur a change that is plain.
    wider = np.stack([np.minimum(ends[0], now / was), np.maximum(ends[1], now / was)])
    blurs = (stalls_ms > WORTH_HAVING * now) | (_direction(wider) == 0)
    return np.where(blurs & (_direction(ends) != 0), ends, wider)


def _bootstrap(
    figure: Callable[[Floats, _Counts], Floats], before: Floats, after: Floats
) -> Floats:
    """The middle 95% of the draws' ratios. `figure` gives a time for each row and draw."""
    ratios = figure(after, _draws(len(after))) / figure(before, _draws(len(before)))
    low, high = np.log(np.quantile(ratios, (0.025, 0.975), axis=1))
    # A few runs understate their own spread. This doubles the width for five and spares twenty,
    # but moves no end by more than a factor of 2.
    pad = (high - low) / 2 * (4 / (min(len(before), len(after)) - 1)) ** 3
    ends: Floats = np.exp([low, high] + np.minimum(pad, np.log(2)) * [[-1], [1]])
    return ends


def _draws(runs: int) -> _Counts:
    """How often each run is in each draw, as runs by draws."""
    counts = np.random.default_rng(0).multinomial(runs, np.full(runs, 1 / runs), _DRAWS)
    return np.ascontiguousarray(counts.T, dtype=np.int32)


def _mean(times: Floats, counts: _Counts) -> Floats:
    return times.T @ counts / len(times)


def _first_decile(times: Floats, counts: _Counts) -> Floats:
    """The time that a tenth of the drawn runs beat, and at least one: the quickest may be luck."""
    passed, place = np.zeros((2, times.shape[1], _DRAWS), dtype=np.int32)
    for run in np.argsort(times, axis=0):
        passed += counts[run]
        further = passed <= max(len(times) // 10, 1)
        if not further.any():
            break
        place += further
    return np.take_along_axis(np.sort(times.T), place, axis=1)


def drift(ends: Floats, leaves: Bools) -> float:
    """The factor by which to widen the intervals of sides that were measured apart.

    No resampling can see what the machine did between them. What the leaves have in common may
    be that, up to a point.
    """
    # "No change" has a vote too, so that a lone leaf is not its own drift.
    shared = np.median([0.0, *np.log(ends[:, leaves]).mean(axis=0)])
    return float(np.clip(np.exp(abs(shared)), *DRIFT))


def statuses(ends: Floats, margin: float) -> NDArray[np.str_]:
    """`margin` is the least by which the intervals were widened, which `same` allows for."""
    bound, direction = (1 + WORTH_HAVING) * margin, _direction(ends)
    same = (ends[0] >= 1 / bound) & (ends[1] <= bound)
    return np.select([direction > 0, direction < 0, same], ["slower", "faster", "same"], "unknown")


def _direction(ends: Floats) -> NDArray[np.int_]:
    """1 or -1 where the whole interval is a change worth having, and 0 elsewhere."""
    return np.select([ends[0] > 1 + WORTH_HAVING, ends[1] < 1 / (1 + WORTH_HAVING)], [1, -1])
