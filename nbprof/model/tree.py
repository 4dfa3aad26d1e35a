"""The tree that a table's `path` and `parent` columns describe."""

from __future__ import annotations

import math
from collections.abc import Container

import numpy as np
import pandas as pd
from numpy.typing import NDArray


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
    """Totals from the self figures of rows in tree order."""
    totals = np.array(own, dtype=np.float64)
    for row in range(len(totals) - 1, 0, -1) if totals.any() else ():
        if not math.isnan(totals[row]):
            totals[parents[row]] += totals[row]
    return totals


def highest_below(values: NDArray[np.float64], parents: NDArray[np.intp]) -> NDArray[np.float64]:
    """The largest value in the subtree of each of the rows, which are in tree order."""
    highest = values.copy()
    for row in range(len(highest) - 1, 0, -1) if highest.any() else ():
        highest[parents[row]] = max(highest[parents[row]], highest[row])
    return highest


def unused_path(path: str, taken: Container[str]) -> str:
    """`path`, numbered if need be to differ from those that are taken."""
    candidate, number = path, 1
    while candidate in taken:
        number += 1
        candidate = f"{path}#{number}"
    return candidate
