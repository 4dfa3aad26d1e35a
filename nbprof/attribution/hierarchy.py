"""The rows of a capture as arrays, and running sums for each."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbprof.attribution.recording import Bools, Floats, Ints
from nbprof.attribution.rows import RowTree
from nbprof.model.schema import KINDS
from nbprof.model.tree import Tree

_KIND_CODES = {kind: code for code, kind in enumerate(KINDS)}


class Hierarchy(Tree):
    """The shape and the kinds of a `RowTree` at one moment, as arrays."""

    def __init__(self, tree: RowTree) -> None:
        super().__init__(np.array([0] + [row.parent.index for row in tree.rows[1:]]))
        self._kind_codes = np.array([_KIND_CODES[row.kind] for row in tree.rows])

    def kinds(self) -> NDArray[np.object_]:
        """Each row's kind."""
        return np.array(KINDS, dtype=object).take(self._kind_codes)

    def is_kind(self, *kinds: str) -> Bools:
        """Whether each row is of one of these kinds."""
        return np.array([kind in kinds for kind in KINDS]).take(self._kind_codes)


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
