"""Sums and maxima up the tree of rows."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbprof.attribution.recording import Bools, Floats, Ints
from nbprof.attribution.rows import RowTree
from nbprof.model.schema import KINDS

_KIND_CODES = {kind: code for code, kind in enumerate(KINDS)}


class Hierarchy:
    """The shape of a `RowTree` at one moment, as arrays."""

    def __init__(self, tree: RowTree) -> None:
        rows = tree.rows
        self.size = len(rows)
        self.parent = np.array([0] + [row.parent.index for row in rows[1:]])
        self._kind_codes = np.array([_KIND_CODES[row.kind] for row in rows])
        self.depth = np.zeros(self.size, dtype=np.int64)
        # The rows at each depth and their parents, deepest first.
        self._levels: list[tuple[Ints, Ints]] = []
        level = (self.parent == 0).nonzero()[0][1:]
        while len(level):
            self._levels.insert(0, (level, self.parent[level]))
            self.depth[level] = len(self._levels)
            level = (self.depth[self.parent] == len(self._levels)).nonzero()[0]

    def kinds(self) -> NDArray[np.object_]:
        """Each row's kind."""
        return np.array(KINDS, dtype=object).take(self._kind_codes)

    def is_kind(self, *kinds: str) -> Bools:
        """Whether each row is of one of these kinds."""
        return np.array([kind in kinds for kind in KINDS]).take(self._kind_codes)

    def total(self, own: NDArray[Any]) -> NDArray[Any]:
        """Each row's value plus all its descendants'. Rows run along the first axis."""
        return self._gather(own, np.add)

    def highest(self, own: NDArray[Any]) -> NDArray[Any]:
        """The largest value in each row's subtree."""
        return self._gather(own, np.maximum)

    def inherited(self, marked: Bools) -> Bools:
        """Whether each row is marked or lies under a marked row."""
        marked = marked.copy()
        for level, parents in reversed(self._levels) if np.count_nonzero(marked) else ():
            marked[level] |= marked[parents]
        return marked

    def outermost(self, marked: Bools) -> Bools:
        """The marked rows, other than the root, with no such row above them."""
        marked = marked & (self.depth > 0)
        covered: Bools = self.inherited(marked)[self.parent]
        return marked & ~covered

    def _gather(self, own: NDArray[Any], combine: np.ufunc) -> NDArray[Any]:
        values = own.copy()
        for level, parents in self._levels if np.count_nonzero(values) else ():
            combine.at(values, parents, values[level])
        return values


class Sums:
    """Running sums by name and row, without children. Times are nanoseconds."""

    def __init__(self) -> None:
        self._by_name: dict[str, Floats] = {}

    def add(self, name: str, rows: Ints, amounts: Ints | Bools | None = None) -> None:
        """Add each amount, or else 1, to its row."""
        if len(rows):
            sums = np.bincount(rows, amounts, len(self._by_name.get(name, ())))
            self._by_name[name] = self.own(name, len(sums)) + sums

    def own(self, name: str, size: int) -> Floats:
        """The sum for each of `size` rows."""
        return grown(self._by_name[name], size)[:size] if name in self._by_name else np.zeros(size)


def grown(values: NDArray[Any], size: int) -> NDArray[Any]:
    """`values`, with zeros for the rows that were added since it was made."""
    if len(values) >= size:
        return values
    longer = np.zeros(size, dtype=values.dtype)
    longer[: len(values)] = values
    return longer
