"""How much each row's time changed: the ratio of its mean times, and a 95% interval for that.

The interval is Fieller's: every factor r for which Student's test cannot tell `after` from r times
`before`. So the ratio always lies inside it, and one stall alone never makes a verdict. Sides with
equally many runs are paired round by round, which cancels what hit both runs of a round.
"""

from __future__ import annotations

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

#: The least that a mean is taken to be, so that a row that took no time has a ratio.
_TICK_MS = 1e-9


def bounds(before: Floats, after: Floats) -> Floats:
    """For each row, the ratio from which a change is worth having."""
    times = np.maximum(*(np.median(side, axis=0) for side in (before, after)))
    return 1 + np.where(times < SMALL_ROW * times[0], WORTH_HAVING_IF_SMALL, WORTH_HAVING)


def ratio(before: Floats, after: Floats) -> Floats:
    """Each row's mean after, over its mean before. The sides are milliseconds, as runs by rows."""
    return _means(after) / _means(before)


def _means(side: Floats) -> Floats:
    means: Floats = np.maximum(side.mean(axis=0), _TICK_MS)
    return means


def interval(before: Floats, after: Floats) -> Floats:
    """Each row's low and high end. Where the runs set no bound, they are 0 and infinity."""
    # Each run's deviation from its mean, scaled so that the squares add up to the squared margin.
    t = student_95(min(len(before), len(after)) - 1)
    was, now = (
        t * (side - side.mean(axis=0)) / _means(side) / np.sqrt(len(side) * (len(side) - 1))
        for side in (before, after)
    )
    # The ends are the roots of a·x² - 2·b·x + c, as multiples of the ratio.
    a, c = 1 - (was**2).sum(axis=0), 1 - (now**2).sum(axis=0)
    b = 1 - (was * now).sum(axis=0) if len(was) == len(now) else 1
    outer = b + np.sqrt(np.maximum(b**2 - a * c, 0))
    low = np.divide(c, outer, out=np.zeros_like(c), where=c > 0)
    high = np.divide(outer, a, out=np.full_like(a, np.inf), where=a > 0)
    ends: Floats = ratio(before, after) * np.stack([low, high])
    return ends


def student_95(degrees: int) -> float:
    """The size that Student's t stays under 19 times in 20."""
    # With t = √degrees · tan(angle), the angle's density is a power of its cosine.
    edges = np.linspace(0, np.pi / 2, 10_000)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return float(np.sqrt(degrees) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))


def drift(ratios: Floats, leaves: Bools) -> float:
    """The factor by which to widen the intervals of sides that were measured apart.

    The spread of the runs cannot show what the machine did between the sides. What the leaves have
    in common may be that, up to a point.
    """
    # "No change" has a vote too, so that a lone leaf is not its own drift.
    shared = np.median([0.0, *np.log(ratios[leaves])])
    return float(np.clip(np.exp(abs(shared)), *DRIFT))


def statuses(ends: Floats, bound: Floats, margin: float) -> NDArray[np.str_]:
    """`margin` is the least by which the intervals were widened, which `same` allows for."""
    low, high = ends
    same = (low >= 1 / (bound * margin)) & (high <= bound * margin)
    return np.select([low > bound, high < 1 / bound, same], ["slower", "faster", "same"], "unknown")
