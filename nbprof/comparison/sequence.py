"""Lining up two sequences, as a diff does."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

#: With more pairs than this to weigh, the items that differ pair up in the order that they have.
MAX_PAIRS = 4_000_000

Traits = tuple[Hashable, ...]


def line_up(
    olds: Sequence[Traits], news: Sequence[Traits], weights: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """The positions of the pairs that keep both orders and have the most in common.

    A pair scores the `weights` of the traits that it shares, and 1 for being a pair at all. That
    makes an item that stands where another stood its replacement.
    """
    start, shorter = 0, min(len(olds), len(news))
    while start < shorter and olds[start] == news[start]:
        yield start, start
        start += 1
    old_end, new_end = len(olds), len(news)
    while start < min(old_end, new_end) and olds[old_end - 1] == news[new_end - 1]:
        old_end, new_end = old_end - 1, new_end - 1
        yield old_end, new_end
    olds, news = olds[start:old_end], news[start:new_end]
    if 0 < len(olds) * len(news) <= MAX_PAIRS:
        yield from ((start + old, start + new) for old, new in _best(olds, news, weights))
    else:
        yield from ((at, at) for at in range(start, min(old_end, new_end)))


def _best(
    olds: Sequence[Traits], news: Sequence[Traits], weights: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """Needleman and Wunsch's alignment, with no cost for a gap."""
    scores = np.ones((len(olds), len(news)), dtype=np.int32)
    for weight, values in zip(weights, zip(*olds, *news, strict=True), strict=True):
        numbers: dict[Hashable, int] = {}
        codes = np.array([numbers.setdefault(value, len(numbers)) for value in values])
        scores[codes[: len(olds), None] == codes[len(olds) :]] += weight

    # The best score for the first `old` and `new` items is at [old, new].
    best = np.zeros((len(olds) + 1, len(news) + 1), dtype=np.int32)
    for old, row in enumerate(scores):
        best[old + 1, 1:] = np.maximum.accumulate(np.maximum(best[old, 1:], best[old, :-1] + row))

    old, new = scores.shape
    while old and new:
        if best[old, new] == best[old - 1, new]:
            old -= 1
        elif best[old, new] == best[old, new - 1]:
            new -= 1
        else:
            old, new = old - 1, new - 1
            yield old, new
