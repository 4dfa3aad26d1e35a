"""`nbprof.fit`: the largest whole number for which a function's dry run is within a budget."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral

from nbprof.analysis import dry_verdict
from nbprof.analysis.forecast import cards
from nbprof.capture.session import Capture
from nbprof.errors import ProfileError
from nbprof.result import Profile
from nbprof.units import format_bytes

#: Until a size is too large, each is at most so many times the last. Some grow with its square.
_GROWTH = 8


@dataclass(frozen=True, repr=False)
class LargestFit:
    """What `nbprof.fit` found."""

    #: The largest number that fits.
    size: int
    #: Its dry run.
    profile: Profile
    #: The total to stay within.
    budget_bytes: float
    #: The total in bytes of each number that was tried.
    totals: dict[int, float]

    def __str__(self) -> str:
        text = (
            f"{self.size:,} is the largest size that fits in {format_bytes(self.budget_bytes)}, "
            f"with a total of {format_bytes(self.totals[self.size])}."
        )
        if following := self.totals.get(self.size + 1):
            return f"{text} {self.size + 1:,} needs {format_bytes(following)}."
        return f"{text} No larger one was tried."

    __repr__ = __str__


def fit(
    fn: Callable[[int], object], budget: float | str, *, low: int = 1, high: int = 2**24
) -> LargestFit:
    """Find the largest `n` for which `fn(n)` fits, by calling it dry a few times.

    Args:
        fn: A function that runs a step. Its `n` can be a batch size, a sequence length, a depth, or
            anything else with which memory never falls.
        budget: A size such as "24 GiB" or a number of bytes, which is held to the total on the
            device that the code uses. With a card's name, such as "A100-40GB", the runs are for
            that card.
        low: The least `n` that `fn` accepts.
        high: The most that it accepts.

    Raises:
        ProfileError: If `low` does not fit. An error of `fn`'s is raised as it is.
    """
    if not callable(fn) or inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
        raise ProfileError("fit needs a plain function of one whole number, which runs a step.")
    if not (all(isinstance(end, Integral) for end in (low, high)) and 0 <= low <= high):
        raise ProfileError(
            f"low and high must be whole numbers in order, not {low!r} and {high!r}."
        )
    card = cards.find(budget)
    limit, device = card.memory_bytes or 0.0, card.name if card in cards.CARDS else None
    totals: dict[int, float] = {}
    best: Profile | None = None
    fits, too_large, size = low - 1, high + 1, low
    while fits + 1 < too_large:
        with Capture(dry=True, device=device) as profile:
            fn(size)
        totals[size] = _total(profile, size)
        if totals[size] <= limit:
            fits, best = size, profile
        else:
            too_large = size
        size = _next(totals, limit, fits, too_large)
    if best is None:
        raise ProfileError(
            f"Nothing fits in {format_bytes(limit)}: fn({low}) needs {format_bytes(totals[low])}."
        )
    return LargestFit(fits, best, limit, dict(sorted(totals.items())))


def _total(profile: Profile, size: int) -> float:
    if not (total := dry_verdict.total_bytes(profile._data())):
        why = profile.summary.no_forecast or "It allocated no tensor, or its steps are too long."
        raise ProfileError(f"The dry run of fn({size}) has no total. {why}")
    return total


def _next(totals: dict[int, float], limit: float, fits: int, too_large: int) -> int:
    """Where the line through the last two runs meets the limit, unless that is slow to close in."""
    is_bounded = too_large in totals
    guess = (fits + too_large) / 2 if is_bounded else _GROWTH * max(fits, 1)
    sizes = list(totals)
    if len(sizes) > 1 and (rise := totals[sizes[-1]] - totals[sizes[-2]]):
        crossing = sizes[-1] + (limit - totals[sizes[-1]]) * (sizes[-1] - sizes[-2]) / rise
        if not is_bounded:
            guess = min(guess, crossing + 1) if crossing >= fits else guess
        elif fits <= crossing <= too_large and len(sizes) % 4:
            guess = crossing
    return min(max(math.floor(guess), fits + 1), too_large - 1)
