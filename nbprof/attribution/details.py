"""What the table and `Profile.details` say of each row besides its time and memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from nbprof.attribution.hierarchy import Hierarchy, Sums
from nbprof.attribution.recording import Floats
from nbprof.attribution.rows import Row


def row_facts(rows: list[Row]) -> dict[str, Any]:
    """The columns that describe the rows, by row index."""

    def halves(field: str) -> list[Any]:
        pairs = (getattr(row, field) or (None, None) for row in rows)
        return [objects(half) for half in zip(*pairs, strict=True)]

    columns = {
        "name": objects(row.name for row in rows),
        "type": objects(row.type for row in rows),
        "extra_repr": objects(row.extra_repr for row in rows),
    }
    columns["input_shapes"], columns["input_dtypes"] = halves("input_text")
    columns["output_shapes"], columns["output_dtypes"] = halves("output_text")
    columns["source_file"], lines = halves("source")
    return columns | {"source_line": lines.astype(float)}


def detail_figures(sums: Sums, shape: Hierarchy) -> dict[str, Floats]:
    """The details' figures by row index, before any roll-up. Times are nanoseconds."""

    def own(name: str) -> Floats:
        return sums.own(name, shape.size)

    timed, span, first = own("timed_calls") * (shape.depth > 0), own("span_ms"), own("first_call")
    graph = own("graph_nodes")
    return {
        "first_call_ms": np.where(timed > 0, first, np.nan),
        "later_call_ms": np.where(timed > 1, own("later_calls") / np.maximum(timed - 1, 1), np.nan),
        "span_ms": np.where((timed > 0) | (span * shape.depth > 0), span, np.nan),
        "graph_nodes": np.maximum(graph, shape.total(graph * shape.outermost(timed > 0))),
        **{
            name: own(name)
            for name in ("launches", "syncs", "sync_ms", "cpu_comm_ms", "cuda_comm_ms")
        },
    }


def objects(values: Iterable[Any]) -> Any:
    """An array of texts or other objects."""
    return np.fromiter(values, dtype=object)
