"""The tree that a table's `path` and `parent` columns describe."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray


class Tree:
    """Sums and maxima up a tree, given each row's parent. Row 0 is the root."""

    def __init__(self, parents: NDArray[Any]) -> None:
        self.size = len(parents)
        #: The root is its own parent here.
        self.parent = np.maximum(parents, 0)
        self.depth = (np.arange(self.size) > 0).astype(np.int64)
        above = self.parent
        while above.any():
            self.depth, above = self.depth + self.depth[above], above[above]
        levels = np.split(self.depth.argsort(kind="stable"), np.bincount(self.depth).cumsum()[:-1])
        # The rows at each depth and their parents, deepest first.
        self._levels = [(rows, self.parent[rows]) for rows in levels[:0:-1]]

    def total(self, own: NDArray[Any]) -> NDArray[Any]:
        """Each row's value plus all its descendants'. Rows run along the first axis."""
        return self._gather(own, np.add)

    def highest(self, own: NDArray[Any]) -> NDArray[Any]:
        """The largest value in each row's subtree, or NaN if one is missing."""
        with np.errstate(invalid="ignore"):
            return self._gather(own, np.maximum)

    def inherited(self, marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Whether each row is marked or lies under a marked row."""
        marked = marked.copy()
        for rows, parents in reversed(self._levels) if np.count_nonzero(marked) else ():
            marked[rows] |= marked[parents]
        return marked

    def outermost(self, marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The marked rows, other than the root, with no such row above them."""
        marked = marked & (self.depth > 0)
        covered: NDArray[np.bool_] = self.inherited(marked)[self.parent]
        return marked & ~covered

    def _gather(self, own: NDArray[Any], combine: np.ufunc) -> NDArray[Any]:
        values = own.copy()
        for rows, parents in self._levels if np.count_nonzero(values) else ():
            combine.at(values, parents, values[rows])
        return values


def parent_positions(df: pd.DataFrame) -> NDArray[np.intp]:
    """The position of each row's parent, and -1 for the root."""
    return np.asarray(pd.Index(df["path"]).get_indexer(pd.Index(df["parent"])))


def without_children(totals: NDArray[np.float64], parents: NDArray[np.intp]) -> NDArray[np.float64]:
    """Self figures: each row's total minus its children's. Rows run along the last axis.

    A child with a missing total counts as 0.
    """
    own = np.array(totals, dtype=np.float64)
    children = parents >= 0
    np.subtract.at(own.T, parents[children], np.nan_to_num(own.T[children]))
    # Rounding leaves crumbs where the true answer is zero.
    return np.where(np.abs(own) < 1e-9 * np.abs(totals), 0.0, own)


def with_children(own: NDArray[np.float64], parents: NDArray[np.intp]) -> NDArray[np.float64]:
    """Totals from self figures. A row whose own figure is missing has no total, and adds none."""
    missing = np.isnan(own)
    return np.where(missing, np.nan, Tree(parents).total(np.where(missing, 0.0, own)))


def tree_order(paths: Sequence[str], parents: Sequence[str | None]) -> dict[int, int]:
    """The rows' positions in tree order, each with its depth. Siblings keep their order.

    `paths` must be unique. Rows that do not lead up to one without a parent are left out.
    """
    children: dict[str | None, list[int]] = defaultdict(list)
    for at, parent in enumerate(parents):
        children[parent].append(at)
    depths: dict[int, int] = {}
    stack = [(at, 0) for at in children[None]]
    while stack:
        at, depth = stack.pop()
        depths[at] = depth
        stack += [(child, depth + 1) for child in reversed(children.get(paths[at], ()))]
    return depths


def unused_path(path: str, taken: Container[str]) -> str:
    """`path`, numbered if need be to differ from those that are taken."""
    candidate, number = path, 1
    while candidate in taken:
        number += 1
        candidate = f"{path}#{number}"
    return candidate
