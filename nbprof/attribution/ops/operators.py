"""Operators and kernels, totalled by the row that ran them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbprof.attribution.accumulator import Accumulator, Batch
from nbprof.attribution.details import objects
from nbprof.attribution.intervals import Intervals, appended
from nbprof.attribution.ops.work.single import NO_FORMULA
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import PHASES, UNKNOWN, Bools, Events, Floats, Ints, Recording
from nbprof.model.table import Columns
from nbprof.units import NS_PER_MS, listed

if TYPE_CHECKING:
    from nbprof.attribution.table import Table

_NO_FORMULA = "FLOPs leave out operators that have no formula here: {}."
_HIDDEN = (
    "FLOPs are missing for the rows that ran {}, and for the rows above. The recorded shapes do "
    "not tell the work, as with sparse, nested, quantised or wrapped tensors, or in old traces."
)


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


class Runs(NamedTuple):
    """Single runs of operators, or of kernels. A kernel's thread and start are its launch's."""

    thread: Ints
    start: Ints
    rows: Ints
    phases: Ints
    is_kernel: bool
    #: Indexes into `names`, with a column each for the operator, its dtype and its device.
    labels: Ints
    names: list[str]
    #: A column each for calls, own nanoseconds, FLOPs, bytes and its kernels' nanoseconds.
    amounts: Floats
    #: What each adds to its row's FLOPs. One that is NaN makes them missing.
    row_flops: Floats


def operator_runs(recording: Recording, owners: Ownership) -> Runs:
    """The recording's operators."""
    ops, intervals = nested(recording.ops, owners)
    rows, phases = owners.owner(ops["thread"], ops["start"])
    names = [*recording.names, "cuda"]
    kernel_time = _kernel_time(ops, recording.kernels, owners)
    # A trace does not say where a tensor is.
    devices = np.where(kernel_time > 0, len(names) - 1, ops["device"])
    flops, size = (np.where(ops[key] < 0, np.nan, ops[key]) for key in ("flops", "bytes"))
    calls = _is_new_call(ops, rows * len(names) + ops["name"], owners)
    return Runs(
        *(ops["thread"], ops["start"], rows, phases, False),
        np.stack([ops["name"], ops["type"], devices], axis=1),
        names,
        np.stack([calls, self_time(intervals, owners), flops, size, kernel_time], axis=1),
        np.where(ops["flops"] == NO_FORMULA, 0, flops),
    )


def kernel_runs(recording: Recording, rows: Ints, phases: Ints) -> Runs:
    """The recording's kernels, given their owners."""
    kernels, names = recording.kernels, [*recording.names, ""]
    labels, amounts = np.full((len(rows), 3), len(names) - 1), np.full((len(rows), 5), np.nan)
    labels[:, 0], amounts[:, 0], amounts[:, 1] = (
        kernels["name"],
        1,
        kernels["end"] - kernels["start"],
    )
    place = kernels["thread"], kernels["launch"], rows, phases
    return Runs(*place, True, labels, names, amounts, np.zeros(len(rows)))


def _is_new_call(ops: Events, group: Ints, owners: Ownership) -> Bools:
    """False inside a call of the same group, as when a mode or autocast hands an operator on."""
    order = group.argsort(kind="stable")
    start, end = (edge[order] for edge in owners.extent(ops))
    # As ranks, each group's times can be put past the last group's.
    ends, offset = np.sort(end), np.unique(group[order], return_inverse=True)[1] * (len(ops) + 1)
    reach = np.maximum.accumulate(ends.searchsorted(end, "right") + offset)
    is_new = np.ones(len(ops), dtype=bool)
    is_new[order[1:]] = (ends.searchsorted(start, "right") + offset)[1:] >= reach[:-1]
    return is_new


def _kernel_time(ops: Events, kernels: Events, owners: Ownership) -> Floats:
    """The time of each operator's kernels. It goes to the one that has their FLOPs and bytes."""
    time, working = np.zeros(len(ops)), ops["bytes"] != 0
    kernels = kernels[kernels["thread"] != UNKNOWN]
    if len(kernels) and working.any():
        intervals = Intervals(*owners.extent(ops[working]))
        op = intervals.at(owners.position(kernels["thread"], kernels["launch"]))
        time[working] = np.bincount(op + 1, kernels["end"] - kernels["start"], working.sum() + 1)[
            1:
        ]
    return time


class OperatorTotals(Accumulator):
    """Running totals for `Profile.ops`."""

    name = "flops"

    def __init__(self) -> None:
        # (row, phase, name, is a kernel) -> the sums of `Runs.amounts`
        self._totals: dict[tuple[int, int, str, bool], Floats] = {}
        # For the same keys, the bytes, dtype and device of the run that moved the most.
        self._largest: dict[tuple[int, int, str, bool], tuple[float, str, str]] = {}
        #: By row, phase and name, the rows whose work a kernel of compiled code does.
        self.fuses: dict[tuple[int, int, str], set[int]] = defaultdict(set)
        self._no_formula: set[str] = set()
        self._hidden: set[str] = set()

    def add(self, batch: Batch) -> None:
        if len(batch.recording.ops):
            runs = operator_runs(batch.recording, batch.owners)
            self.add_runs(batch, runs)
            batch.count("flops", runs.start, runs.rows, runs.row_flops)

    def add_runs(self, batch: Batch, runs: Runs) -> None:
        """Add each run to the totals of its row and phase."""
        batch.runs.append(runs)
        names, ids = runs.names, runs.labels[:, 0]
        codes = (runs.rows * 2 + runs.phases) * len(names) + ids
        keys, group, counts = np.unique(codes, return_inverse=True, return_counts=True)
        sums = np.stack([np.bincount(group, amount) for amount in runs.amounts.T], axis=1)
        size = np.nan_to_num(runs.amounts[:, 3], nan=1)
        largest = np.lexsort((size, group))[counts.cumsum() - 1]
        for code, values, most, (name, dtype, device) in zip(
            keys.tolist(), sums, size[largest].tolist(), runs.labels[largest].tolist(), strict=True
        ):
            row, phase = divmod(code // len(names), 2)
            key = row, phase, names[name], runs.is_kernel
            self._totals[key] = self._totals[key] + values if key in self._totals else values
            found = most, names[dtype], names[device]
            self._largest[key] = max(self._largest.get(key, found), found)
        if not runs.is_kernel:
            hidden, missing = np.isnan(runs.row_flops), np.isnan(runs.amounts[:, 2])
            self._hidden.update(names[name] for name in np.unique(ids[hidden]))
            self._no_formula.update(names[name] for name in np.unique(ids[missing & ~hidden]))

    def notes(self, table: Table) -> Iterator[str]:
        no_formula = self._no_formula - {name for _, _, name in self.fuses}  # They have a note.
        for text, names in ((_NO_FORMULA, no_formula), (_HIDDEN, self._hidden)):
            if names and "flops" not in table.summary.missing:
                yield text.format(listed(sorted(names), 20))

    def frames(self, table: Table) -> dict[str, Columns]:
        place, missing = np.zeros(table.shape.size, dtype=np.int64), table.summary.missing
        place[table.order] = np.arange(len(table.order))
        has_flops, has_cuda = "flops" not in missing, "cuda" not in missing
        with table.totals.faults.contain("operators"):
            return {"ops": self._columns(table.paths, place, has_flops, has_cuda)}
        return {}

    def _columns(self, paths: Any, place: Ints, has_flops: bool, has_cuda: bool) -> dict[str, Any]:
        """The frame's columns: rows in order of `place`, and the longest first within each."""
        keys = [key for key in self._totals if has_cuda or not key[3]]
        if not keys:
            return {}
        rows, phases, names, is_kernel, _, dtypes, devices = (
            np.array(column, dtype=object if isinstance(column[0], str) else None)
            for column in zip(*((*key, *self._largest[key]) for key in keys), strict=True)
        )
        calls, time, flops, size, kernel_time = np.array([self._totals[key] for key in keys]).T
        order = np.lexsort((-time, is_kernel, place[rows]))
        fused = (sorted(self.fuses.get(key[:3], ()), key=place.__getitem__) for key in keys)
        columns = {
            "path": paths[rows],
            "op": names,
            "phase": PHASES[phases],
            "calls": calls.astype(np.int64),
            "cpu_self_ms": np.where(is_kernel, np.nan, time / NS_PER_MS),
            "cuda_ms": np.where(is_kernel, time / NS_PER_MS, np.nan),
            "flops": np.where(has_flops, flops, np.nan),
            "bytes": np.where(has_flops, size, np.nan),
            "kernel_ms": np.where(has_flops and has_cuda, kernel_time / NS_PER_MS, np.nan),
            "dtype": objects(dtype or None for dtype in dtypes),
            "device": objects(device or None for device in devices),
            "fuses": objects(", ".join(paths[group]) if group[1:] else None for group in fused),
        }
        return {name: values[order] for name, values in columns.items()}
