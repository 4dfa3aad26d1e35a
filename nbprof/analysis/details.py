"""The columns of `Profile.details`, which are worked out only when they are asked for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nbprof.analysis.hierarchy import Hierarchy, Sums
from nbprof.recording import Floats, Ints
from nbprof.units import NS_PER_MS


def detail_columns(
    sums: Sums, shape: Hierarchy, of: Mapping[str, Any], order: Ints, has_cuda: bool
) -> dict[str, Any]:
    """The rows in `order`. `of` has each row's path and the fields of its `Row`, by name."""

    def own(name: str) -> Floats:
        return sums.own(name, shape.size)

    def on_gpu(name: str) -> Floats:
        return shape.total(own(name)) if has_cuda else np.full(shape.size, np.nan)

    timed, span, first = own("timed_calls") * (shape.depth > 0), own("span"), own("first_call")
    graph = own("graph_nodes")
    later = (span - first) / np.maximum(timed - 1, 1)
    columns = {
        "path": of["path"],
        "extra_repr": objects(of["extra_repr"]),
        "source_file": parts(of["source"], 0),
        "source_line": parts(of["source"], 1).astype(float),
        "input_dtypes": parts(of["inputs"], 1),
        "output_dtypes": parts(of["outputs"], 1),
        "first_call_ms": np.where(timed > 0, first / NS_PER_MS, np.nan),
        "later_call_ms": np.where(timed > 1, later / NS_PER_MS, np.nan),
        "span_ms": np.where(timed > 0, span / NS_PER_MS, np.nan),
        "graph_nodes": np.maximum(graph, shape.total(graph * shape.outermost(timed > 0))),
        "launches": on_gpu("launches"),
        "syncs": on_gpu("sync_calls"),
        "sync_ms": on_gpu("sync") / NS_PER_MS,
        "cpu_comm_ms": shape.total(own("cpu_comm")) / NS_PER_MS,
        "cuda_comm_ms": on_gpu("cuda_comm") / NS_PER_MS,
    }
    return {name: values[order] for name, values in columns.items()}


def objects(values: Iterable[Any]) -> Any:
    """An array of texts or other objects."""
    return np.fromiter(values, dtype=object)


def parts(pairs: Iterable[tuple[Any, Any] | None], index: int) -> Any:
    """One half of each pair, or `None` where there is no pair."""
    return objects([pair and pair[index] for pair in pairs])
