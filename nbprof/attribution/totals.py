"""Sums recordings into totals by row, so that memory stays flat however long a cell runs."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from nbprof import schema
from nbprof.attribution.backward_owners import BackwardOwners
from nbprof.attribution.blocks import Blocks
from nbprof.attribution.hierarchy import Hierarchy, Sums
from nbprof.attribution.intervals import IntervalSet
from nbprof.attribution.memory import MemoryTotals
from nbprof.attribution.operators import OperatorTotals
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import (
    COMMUNICATION_KERNEL,
    HOST,
    MAIN_THREAD,
    OPEN,
    UNKNOWN,
    Bools,
    Events,
    Floats,
    Ints,
    Recording,
)
from nbprof.attribution.rows import RowTree
from nbprof.attribution.timeline import SpanSample
from nbprof.faults import Faults

# Rows of these types do nothing but wait while their children run on other threads.
_DISPATCHERS = ("DataParallel",)


class Follower(Protocol):
    """Totals of another kind, kept beside those by row."""

    def add(
        self, recording: Recording, owners: Ownership, shape: Hierarchy, blocks: dict[str, Blocks]
    ) -> None:
        """Take in the next recording. `blocks` are by device, for those that have had any."""

    def frames(self, paths: Any) -> dict[str, dict[str, Any]]:
        """The columns of its frames by their names, given each row's path."""


class Totals:
    """The one attribution behind live profiles and imported traces."""

    def __init__(self, tree: RowTree) -> None:
        self.tree = tree
        self._backward_owners = BackwardOwners()
        self.sums = Sums()
        #: A part that is a key of `Summary.missing` costs those columns, and no more.
        self.faults = Faults()
        self.wall_ns = 0
        self.gpu_busy_ns: Counter[int] = Counter()
        self.memory = {"cpu": MemoryTotals(False), "cuda": MemoryTotals(True)}
        self.operators = OperatorTotals()
        self.timeline = {device: SpanSample(device) for device in ("cpu", "cuda")}
        #: By the name of the part that a fault in them costs.
        self.followers: dict[str, Follower] = {}
        #: The row of the backward node that started last.
        self.last_node_row: int | None = None

    def add(self, recording: Recording) -> Ownership:
        """Take in the recording that follows the last one."""
        shape = Hierarchy(self.tree)
        owners = Ownership(recording, self._backward_owners)
        self.wall_ns += recording.end - recording.start

        self._add_host_time(owners, shape)
        self._add_calls(owners, shape)
        with self.faults.contain("waits"):
            self._add_waits(recording, owners)
        with self.faults.contain("flops"):
            if len(recording.ops):
                self.sums.add("flops", *self.operators.add_operators(recording, owners))
        with self.faults.contain("cuda"):
            self.sums.add(
                "lost", owners.owner(recording.lost["thread"], recording.lost["launch"])[0]
            )
            if len(recording.kernels):
                self._add_kernels(recording, owners)
        on_host = recording.memory["device"] == HOST
        blocks: dict[str, Blocks] = {}
        for device, wanted in (("cpu", on_host), ("cuda", ~on_host)):
            with self.faults.contain(f"{device}_memory"):
                if found := self.memory[device].add(
                    recording.memory.compress(wanted), owners, shape
                ):
                    blocks[device] = found
        for part, follower in self.followers.items():
            with self.faults.contain(part):
                follower.add(recording, owners, shape, blocks)
        return owners

    def add_early(self, recording: Recording, threads: list[int]) -> int:
        """Take in the calls that have ended on these threads, and return how many they are.

        All other calls must come again in the next `add`, which covers this time again. So only
        the difference that the ended ones make is added now.
        """
        shape, calls = Hierarchy(self.tree), recording.calls
        theirs = np.isin(calls["thread"], threads)
        ended = theirs & (calls["end"] != OPEN)
        for kept, sign in ((calls, 1), (calls[~ended], -1)):
            self._add_host_time(
                Ownership(replace(recording, calls=kept), BackwardOwners()), shape, sign
            )
        alone = Ownership(replace(recording, calls=calls[theirs]), self._backward_owners)
        self._add_calls(alone, shape)
        return int(ended.sum())

    def preview(self, recording: Recording) -> tuple[Floats, int]:
        """Each row's forward self time, and the steps, as if these calls had been added."""
        shape, owners = Hierarchy(self.tree), Ownership(recording, BackwardOwners())
        index, length = owners.host_time(shape.is_kind("root"))
        rows, phases = owners.owner_of_span(index)
        time = self.sums.own("cpu_fwd", shape.size) + np.bincount(
            rows, length * (1 - phases), shape.size
        )
        ended = owners.spans["row"][owners.is_call & (owners.spans["end"] != OPEN)]
        calls = self.sums.own("calls", shape.size) + np.bincount(ended, None, shape.size)
        return time, count_steps(shape, calls)

    def _add_host_time(self, owners: Ownership, shape: Hierarchy, sign: int = 1) -> None:
        idles = shape.is_kind("root", "section")
        if (owners.spans["thread"] != MAIN_THREAD).any():
            idles |= [row.type in _DISPATCHERS for row in self.tree.rows]
        index, length = owners.host_time(idles)
        self._add_by_phase("cpu", *owners.owner_of_span(index), sign * length)

    def _add_by_phase(self, device: str, rows: Ints, phases: Ints, time: Ints) -> None:
        self.sums.add(f"{device}_fwd", rows, time * (1 - phases))
        self.sums.add(f"{device}_bwd", rows, time * phases)

    def _add_calls(self, owners: Ownership, shape: Hierarchy) -> None:
        spans = owners.spans
        closed = spans["end"] != OPEN
        shown = closed & (spans["row"] != RowTree.ROOT_INDEX)
        shown &= owners.is_node | (spans["is_pass"] == 0)
        start, end, rows, thread = (spans[n][shown] for n in ("start", "end", "row", "thread"))
        self.timeline["cpu"].add(start, end, rows, owners.is_backward[shown], thread, thread)
        if len(owners.nodes):
            self.last_node_row = int(owners.nodes["row"][owners.nodes["start"].argmax()])

        rows, ended = spans["row"], closed & owners.is_call
        self.sums.add("calls", rows[ended])
        self.sums.add("calls_elsewhere", rows[ended & (spans["thread"] != MAIN_THREAD)])
        self.sums.add("nodes", owners.nodes["row"])

        calls = _outermost(spans.compress(owners.is_call), owners)
        self.sums.add("graph_nodes", calls["row"], calls["end_seq"] - calls["first_seq"])
        calls = calls.compress(calls["end"] != OPEN)
        calls = calls.take(np.lexsort((calls["start"], calls["row"])))
        rows, duration = calls["row"], calls["end"] - calls["start"]
        first = _rises(rows) & (self.sums.own("timed_calls", shape.size)[rows] == 0)
        self.sums.add("first_call", rows[first], duration[first])
        self.sums.add("timed_calls", rows)
        self.sums.add("span", rows, duration)

    def _add_waits(self, recording: Recording, owners: Ownership) -> None:
        for name, waits in (("sync", recording.syncs), ("cpu_comm", recording.collectives)):
            if len(waits):
                rows, _ = owners.owner(waits["thread"], (waits["start"] + waits["end"]) // 2)
                self.sums.add(name, rows, waits["end"] - waits["start"])
                self.sums.add(f"{name}_calls", rows)
        tails = owners.reductions
        self.sums.add("cpu_comm", tails["row"], tails["end"] - tails["start"])

    def _add_kernels(self, recording: Recording, owners: Ownership) -> None:
        kernels = recording.kernels
        start, end, device = kernels["start"], kernels["end"], kernels["device"]
        launched = kernels["thread"] != UNKNOWN
        rows, phases = owners.owner(kernels["thread"], kernels["launch"])
        rows, phases = np.where(launched, rows, RowTree.UNATTRIBUTED_INDEX), phases * launched
        self._add_by_phase("cuda", rows, phases, end - start)
        self.sums.add("launches", rows)
        talks = np.array([bool(COMMUNICATION_KERNEL.search(name)) for name in recording.names])
        self.sums.add("cuda_comm", rows, (end - start) * talks[kernels["name"]])
        self.operators.add_kernels(recording, rows, phases)
        self.timeline["cuda"].add(start, end, rows, phases, device, kernels["stream"])
        for gpu in np.unique(device).tolist():
            self.gpu_busy_ns[gpu] += IntervalSet(start[device == gpu], end[device == gpu]).length


def count_steps(shape: Hierarchy, calls: Any) -> int:
    """Optimizer steps or, without any, the calls of the most-called outermost module."""
    optimizers = shape.is_kind("optimizer")
    if optimizers.any():
        return int(calls[optimizers].max())
    called = (calls > 0) & shape.is_kind(*schema.MODULE_KINDS)
    return int(calls[shape.outermost(called)].max(initial=0))


def _outermost(calls: Events, owners: Ownership) -> Events:
    """Leave out each call that lies inside another of the same row, which is recursion."""
    calls = calls.take(calls["row"].argsort(kind="stable"))
    ends = owners.position(calls["thread"], calls["end"])
    ranks = np.sort(ends).searchsorted(ends) + calls["row"] * len(calls)
    return calls.compress(_rises(np.maximum.accumulate(ranks)))


def _rises(values: Ints) -> Bools:
    """Whether each value is the first, or above the one before."""
    rises = np.ones(len(values), dtype=bool)
    rises[1:] = values[1:] > values[:-1]
    return rises
