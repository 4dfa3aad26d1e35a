"""The operators of every single call, for callers that want events rather than totals."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from nbprof.attribution.ops.operators import nested, self_time
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import HOST, UNKNOWN, Floats, Ints, Recording
from nbprof.attribution.rows import RowTree


class OpEvent(NamedTuple):
    """One run of an operator. The CUDA time and the net bytes leave out operators inside it."""

    name: str
    cpu_us: float
    self_cpu_us: float
    cuda_us: float
    self_cpu_bytes: int
    self_cuda_bytes: int
    start_us: float


def op_calls(
    recording: Recording, owners: Ownership, paths: dict[int, str]
) -> dict[str, list[list[OpEvent]]]:
    """For each path, one list of operators per forward call, children's included."""
    ops, intervals = nested(recording.ops, owners)

    def inside(thread: Ints, time: Ints, amount: Ints) -> Floats:
        op = intervals.at(owners.position(thread, time))
        return np.bincount(op + 1, amount, len(ops) + 1)[1:].astype(np.float64)

    kernels = recording.kernels[recording.kernels["thread"] != UNKNOWN]
    memory = recording.memory
    on_host = memory["device"] == HOST
    columns = (
        (ops["end"] - ops["start"]) / 1e3,
        self_time(intervals, owners) / 1e3,
        inside(kernels["thread"], kernels["launch"], kernels["end"] - kernels["start"]) / 1e3,
        inside(memory["thread"], memory["time"], memory["size"] * on_host).astype(np.int64),
        inside(memory["thread"], memory["time"], memory["size"] * ~on_host).astype(np.int64),
        ops["start"] / 1e3,
    )
    names = [recording.names[index] for index in ops["name"]]
    everything = list(map(OpEvent, names, *(column.tolist() for column in columns)))

    calls = owners.spans[owners.is_call & (owners.spans["row"] != RowTree.ROOT_INDEX)]
    first, last = (np.searchsorted(intervals.start, edge) for edge in owners.extent(calls))
    result = defaultdict(list)
    for row, low, high in zip(calls["row"].tolist(), first, last, strict=True):
        result[paths[row]].append(everything[low:high])
    return dict(result)
