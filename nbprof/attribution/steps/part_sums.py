"""Amounts that are summed by part and by some key."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbprof.attribution.recording import Floats, Ints, Names


class PartSums:
    def __init__(self) -> None:
        self._keys = Names()
        # Parts, the numbers of keys, and a row of sums for each.
        self._chunks: list[tuple[Ints, Ints, Floats]] = []

    @property
    def kinds(self) -> int:
        """How many entries one part can have."""
        return len(self._keys)

    @property
    def size(self) -> int:
        return sum(len(part) for part, _, _ in self._chunks)

    def add(self, part: Ints, key: Ints, amounts: Floats) -> None:
        cells, group = np.unique(part * self.kinds + key, return_inverse=True)
        sums: Any = np.stack([np.bincount(group, amount) for amount in amounts.T], axis=1)
        self._chunks.append((cells // self.kinds, cells % self.kinds, sums))

    def combine(self, target: Ints) -> None:
        """Move each part's entries to the part that it goes to."""
        if self._chunks:
            part, key, amounts = self._entries()
            self._chunks = []
            self.add(target[part], key, amounts)

    def _entries(self) -> tuple[Ints, Ints, Floats]:
        part, key, amounts = map(np.concatenate, zip(*self._chunks, strict=True))
        return part, key, amounts
