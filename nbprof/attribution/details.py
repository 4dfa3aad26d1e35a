"""What the table and `Profile.details` say of each row besides its time and memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from nbprof.attribution.hierarchy import Hierarchy
from nbprof.attribution.rows import Row
from nbprof.model.table import Columns

_TEXTS = (
    "name",
    "type",
    "extra_repr",
    "variable",
    "variable_scope",
    "submodule",
    "checkpoint_obstacle",
)


def row_facts(rows: list[Row]) -> dict[str, Any]:
    """The columns that describe the rows, by row index."""

    def halves(field: str) -> list[Any]:
        pairs = [pair or (None, None) for pair in map(attrgetter(field), rows)]
        return [objects(half) for half in zip(*pairs, strict=True)]

    columns = {name: objects(map(attrgetter(name), rows)) for name in _TEXTS}
    columns["input_shapes"], columns["input_dtypes"] = halves("input_text")
    columns["output_shapes"], columns["output_dtypes"] = halves("output_text")
    columns["source_file"], lines = halves("source")
    return columns | {"source_line": lines.astype(float)}


def parameter_columns(rows: list[Row], shape: Hierarchy) -> Columns:
    """Each row's parameters with its children's. One that several rows hold counts once."""
    held = [(param, row) for row in rows for param in row.params]
    holders = Counter(param.identity for param, _ in held)
    tied: dict[Any, set[int]] = defaultdict(set)
    if len(holders) < len(held):
        for param, row in held:
            if holders[param.identity] > 1:
                tied[param].update(above.index for above in row.lineage())
        held = [pair for pair in held if pair[0] not in tied]
    indexes = np.array([row.index for _, row in held], dtype=np.int64)
    columns = {}
    for name, field in (("params", "elements"), ("param_bytes", "bytes")):
        own = np.bincount(indexes, [getattr(param, field) for param, _ in held], shape.size)
        columns[name] = shape.total(own.astype(np.float64))
        for param, above in tied.items():
            columns[name][list(above)] += getattr(param, field)
    return columns


def objects(values: Iterable[Any]) -> Any:
    """An array of texts or other objects."""
    return np.fromiter(values, dtype=object)
