"""Sums and maxima up the tree of rows."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbprof.recording import Bools
from nbprof.rows import RowTree


class Hierarchy:
    """The shape of a `RowTree` at one moment, as arrays."""

    def __init__(self, tree: RowTree) -> None:
        rows = tree.rows[:]  # Other threads may be adding to it.
        self.size = len(rows)
        self.parent = np.array([0] + [row.parent.index for row in rows[1:]])
        self.kind = np.array([row.kind for row in rows], dtype=object)
        self.depth = np.zeros(self.size, dtype=np.int64)
        above = np.arange(self.size)
        while above.any():
            self.depth += above > 0
            above = self.parent[above]
        self._levels = [np.flatnonzero(self.depth == d) for d in range(self.depth.max(), 0, -1)]

    def total(self, own: NDArray[Any]) -> NDArray[Any]:
        """Each row's value plus all its descendants'. Rows run along the first axis."""
        return self._gather(own, np.add)

    def highest(self, own: NDArray[Any]) -> NDArray[Any]:
        """The largest value in each row's subtree."""
        return self._gather(own, np.maximum)

    def inherited(self, marked: Bools) -> Bools:
        """Whether each row is marked or lies under a marked row."""
        marked = marked.copy()
        for level in reversed(self._levels):
            marked[level] |= marked[self.parent[level]]
        return marked

    def outermost(self, marked: Bools) -> Bools:
        """The marked rows, other than the root, with no such row above them."""
        marked = marked & (self.depth > 0)
        covered: Bools = self.inherited(marked)[self.parent]
        return marked & ~covered

    def _gather(self, own: NDArray[Any], combine: np.ufunc) -> NDArray[Any]:
        values = own.copy()
        for level in self._levels if values.any() else ():
            combine.at(values, self.parent[level], values[level])
        return values


def grown(values: NDArray[Any], size: int) -> NDArray[Any]:
    """`values`, with zeros for the rows that were added since it was made."""
    if len(values) >= size:
        return values
    padding = np.zeros((size - len(values), *values.shape[1:]), dtype=values.dtype)
    return np.concatenate([values, padding])
