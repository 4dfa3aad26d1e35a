"""Makes DataFrames of the analysis's arrays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

try:
    from pandas.api.internals import create_dataframe_from_blocks  # type: ignore[import-not-found]
except ImportError:  # Before pandas 3.
    create_dataframe_from_blocks = None


def from_columns(columns: Mapping[str, Any]) -> pd.DataFrame:
    """The same as `pd.DataFrame(columns)`, whose checks take twice as long for a small table."""
    arrays = list(columns.values())
    shapes = {array.shape if _is_plain(array) else () for array in arrays}
    plain = len(shapes) == 1 and len(shapes.pop()) == 1
    labels = _labels(tuple(columns))
    text = labels.dtype
    if not (plain and create_dataframe_from_blocks and isinstance(text, pd.StringDtype)):
        return pd.DataFrame(dict(columns), copy=False)
    to_text = text.construct_array_type()._from_sequence  # type: ignore[attr-defined]
    blocks: list[tuple[Any, Any]] = []
    places = defaultdict(list)
    for place, array in enumerate(arrays):
        if array.dtype.kind == "O" and pd.api.types.infer_dtype(array) == "string":
            blocks.append((to_text(array, dtype=text), np.array([place])))
        else:
            places[array.dtype].append(place)
    blocks += [(np.array([arrays[i] for i in same]), np.array(same)) for same in places.values()]
    rows = pd.RangeIndex(len(arrays[0]))
    frame: pd.DataFrame = create_dataframe_from_blocks(blocks, rows, labels.copy(deep=True))
    return frame


def _is_plain(array: Any) -> bool:
    return type(array) is np.ndarray and array.dtype.kind in "ifO"


@lru_cache(maxsize=16)
def _labels(names: tuple[str, ...]) -> pd.Index[str]:
    return pd.Index(names)
