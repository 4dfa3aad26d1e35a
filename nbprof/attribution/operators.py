"""Operators and kernels, totalled by the row that ran them."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbprof.attribution.intervals import Intervals, appended
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import Events, Floats, Ints, Recording
from nbprof.units import NS_PER_MS

PHASES = np.array(["forward", "backward"], dtype=object)


def nested(ops: Events, owners: Ownership) -> tuple[Events, Intervals]:
    """The operators by thread and start, and their intervals on the shared axis."""
    ops = ops.take(np.lexsort((-ops["end"], ops["start"], ops["thread"])))
    return ops, Intervals(*owners.extent(ops))


def self_time(intervals: Intervals, owners: Ownership) -> Floats:
    """Each operator's time outside the operators, modules and nodes that ran inside it."""
    start, length = intervals.pieces(*owners.extent(owners.spans))
    op, span = intervals.at(start), owners.intervals.at(start)
    innermost = (op >= 0) & (intervals.start[op] >= appended(owners.intervals.start, 0)[span])
    return np.bincount(op[innermost], length[innermost], len(intervals.start)).astype(np.float64)


class OperatorTotals:
    """Running totals for `Profile.ops`."""

    def __init__(self) -> None:
        # (row, phase, name, is a kernel) -> calls, nanoseconds, FLOPs
        self._totals: dict[tuple[int, int, str, bool], list[float]] = {}

    def add_operators(self, recording: Recording, owners: Ownership) -> tuple[Ints, Ints]:
        """Take in the operators, and return the row and FLOPs of each."""
        ops, intervals = nested(recording.ops, owners)
        rows, phases = owners.owner(ops["thread"], ops["start"])
        time = self_time(intervals, owners)
        self._add(rows, phases, ops["name"], recording.names, False, time, ops["flops"])
        return rows, ops["flops"]

    def add_kernels(self, recording: Recording, rows: Ints, phases: Ints) -> None:
        """Take in the kernels, given their owners."""
        kernels = recording.kernels
        time = (kernels["end"] - kernels["start"]).astype(np.float64)
        self._add(rows, phases, kernels["name"], recording.names, True, time, np.zeros_like(rows))

    def _add(
        self,
        rows: Ints,
        phases: Ints,
        ids: Ints,
        names: list[str],
        is_kernel: bool,
        time: Floats,
        flops: Ints,
    ) -> None:
        keys, group = np.unique((rows * 2 + phases) * len(names) + ids, return_inverse=True)
        sums = np.stack([np.bincount(group, weight) for weight in (None, time, flops)], axis=1)
        for code, values in zip(keys.tolist(), sums.tolist(), strict=True):
            owner, name = divmod(code, len(names))
            key = owner // 2, owner % 2, names[name], is_kernel
            before = self._totals.get(key)
            if before is not None:
                values = [old + new for old, new in zip(before, values, strict=True)]
            self._totals[key] = values

    def columns(self, paths: Any, place: Ints, has_flops: bool, has_cuda: bool) -> dict[str, Any]:
        """The frame's columns: rows in order of `place`, and the longest first within each."""
        totals = {key: sums for key, sums in self._totals.items() if has_cuda or not key[3]}
        if not totals:
            return {}
        rows, phases, names, is_kernel = (
            np.array(column, dtype=object if isinstance(column[0], str) else None)
            for column in zip(*totals, strict=True)
        )
        calls, time, flops = np.array(list(totals.values())).T
        order = np.lexsort((-time, is_kernel, place[rows]))
        columns = {
            "path": paths[rows],
            "op": names,
            "phase": PHASES[phases],
            "calls": calls.astype(np.int64),
            "cpu_self_ms": np.where(is_kernel, np.nan, time / NS_PER_MS),
            "cuda_ms": np.where(is_kernel, time / NS_PER_MS, np.nan),
            "flops": np.where(is_kernel | (not has_flops), np.nan, flops),
        }
        return {name: values[order] for name, values in columns.items()}
