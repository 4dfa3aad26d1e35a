"""Sums recordings into totals by row, so that memory stays flat however long a cell runs."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from nbprof.attribution.backward_owners import BackwardOwners
from nbprof.attribution.hierarchy import Hierarchy, Sums
from nbprof.attribution.lines.totals import LineTotals
from nbprof.attribution.memory.blocks import Blocks
from nbprof.attribution.memory.levels import MemoryTotals
from nbprof.attribution.memory.peak_steps import PeakSteps
from nbprof.attribution.ops.operators import OperatorTotals, Runs, kernel_runs, operator_runs
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import (
    COMMUNICATION_KERNEL,
    HOST,
    MAIN_THREAD,
    OPEN,
    PART,
    UNKNOWN,
    Bools,
    Events,
    Floats,
    Ints,
    Recording,
)
from nbprof.attribution.rows import RowTree
from nbprof.attribution.steps.parts import Amounts, PartTotals
from nbprof.attribution.timeline import SpanSample
from nbprof.faults import Faults
from nbprof.model import schema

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
        self.peak_steps = {device: PeakSteps() for device in self.memory}
        self.operators = OperatorTotals()
        self.timeline = {device: SpanSample(device) for device in ("cpu", "cuda")}
        self.lines: LineTotals | None = None
        #: By the name of the part that a fault in them costs.
        self.followers: dict[str, Follower] = {}
        self.parts = PartTotals(tree)
        # What the next recording brings to the parts.
        self._amounts: list[Amounts] = []
        self._runs: list[Runs] = []
        #: The row of the backward node that started last.
        self.last_node_row: int | None = None

    def add(self, recording: Recording) -> Ownership:
        """Take in the recording that follows the last one."""
        shape = Hierarchy(self.tree)
        owners = Ownership(recording, self._backward_owners)
        self.wall_ns += recording.end - recording.start

        spans = owners.spans
        sections = spans.compress(owners.is_call & shape.is_kind("section")[spans["row"]])
        segments = self.parts.cut(recording, sections)

        self._add_host_time(owners, shape, segments.end - recording.start)
        self._add_calls(owners, shape)
        ends = recording.not_calls
        self._count("calls", ends["time"], ends["row"], np.full(len(ends), -1))
        with self.faults.contain("waits"):
            self._add_waits(recording, owners)
        with self.faults.contain("flops"):
            if len(recording.ops):
                runs = self._add_runs(operator_runs(recording, owners))
                self._count("flops", runs.start, runs.rows, runs.row_flops)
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
        amounts, self._amounts = self._amounts, []
        operators, self._runs = self._runs, []
        with self.faults.contain("steps"):
            self.parts.add(segments, shape, amounts, blocks, operators)
        with self.faults.contain("forecasts"):
            for device, found in blocks.items():
                self.peak_steps[device].add(found, recording, owners, shape)
        for part, follower in self.followers.items():
            with self.faults.contain(part):
                follower.add(recording, owners, shape, blocks)
        if self.lines:
            with self.faults.contain("lines"):
                self.lines.add(recording, owners, shape, self._idles(owners, shape), blocks)
        return owners

    def skip(self, recording: Recording) -> None:
        """Pass over a stretch, of which only the steps and their wall times count."""
        for device, memory in self.memory.items():
            memory.forget()
            with self.faults.contain("forecasts"):
                self.peak_steps[device].skip(recording.end)
        with self.faults.contain("steps"):
            self.parts.skip(recording)

    def add_early(self, recording: Recording, threads: list[int]) -> int:
        """Take in the calls that have ended on these threads, and return how many they are.

        All other calls must come again in the next `add`, which covers this time again. So only
        the difference that the ended ones make is added now.
        """
        shape, calls = Hierarchy(self.tree), recording.calls
        theirs = np.isin(calls["thread"], threads)
        ended = theirs & (calls["end"] != OPEN)
        before = len(self._amounts)
        now = Ownership(recording, BackwardOwners())
        again = Ownership(replace(recording, calls=calls[~ended]), BackwardOwners())
        self._add_host_time(now, shape)
        self._add_host_time(again, shape, sign=-1)
        if self.lines:
            with self.faults.contain("lines"):
                self.lines.add_early(recording, threads, now, again, shape, self._idles(now, shape))
        alone = Ownership(replace(recording, calls=calls[theirs]), self._backward_owners)
        self._add_calls(alone, shape, early=True)
        # Until the next `add` tells their steps, only sums are kept, as if all had happened now.
        time = np.full(shape.size, recording.end - 1)
        self._amounts[before:] = [
            Amounts(column, time[rows := np.unique(row)], rows, np.bincount(row, amount)[rows])
            for column, _, row, amount in self._amounts[before:]
        ]
        return int(ended.sum())

    def preview(self, recording: Recording) -> Floats:
        """Each row's forward self time, as if these calls had been added."""
        shape, owners = Hierarchy(self.tree), Ownership(recording, BackwardOwners())
        _, index, length = owners.host_pieces(shape.is_kind("root"))
        rows, phases = owners.owner_of_span(index)
        time = np.bincount(rows, length * (1 - phases), shape.size)
        return self.sums.own("cpu_fwd_ms", shape.size) + time

    def _count(self, column: str, time: Ints, rows: Ints, amounts: Any = None) -> None:
        """Add each amount, or else 1, to its row: in all, and in the part that its time is in."""
        self.sums.add(column, rows, amounts)
        self._amounts.append(
            Amounts(column, time, rows, np.ones_like(rows) if amounts is None else amounts)
        )

    def _add_runs(self, runs: Runs) -> Runs:
        self.operators.add(runs)
        self._runs.append(runs)
        return runs

    def _idles(self, owners: Ownership, shape: Hierarchy) -> Bools:
        if (owners.spans["thread"] == MAIN_THREAD).all():
            return shape.is_kind("root")
        # A section inside a module works or waits as that module does.
        hosts = (self.tree.caller(row.lineage()) for row in self.tree.rows)
        idles: Bools = np.array(
            [host.kind == "root" or host.type in _DISPATCHERS for host in hosts]
        )
        return idles & ~shape.is_kind("optimizer")

    def _add_host_time(
        self, owners: Ownership, shape: Hierarchy, *cuts: Ints, sign: int = 1
    ) -> None:
        position, index, length = owners.host_pieces(self._idles(owners, shape), *cuts)
        start = owners.start + position % (owners.end - owners.start + 1)
        self._add_by_phase("cpu", start, *owners.owner_of_span(index), sign * length)

    def _add_by_phase(self, device: str, when: Ints, rows: Ints, phases: Ints, time: Ints) -> None:
        for name, wanted in (("fwd", phases == 0), ("bwd", phases == 1)):
            self._count(f"{device}_{name}_ms", when[wanted], rows[wanted], time[wanted])

    def _add_calls(self, owners: Ownership, shape: Hierarchy, *, early: bool = False) -> None:
        spans = owners.spans
        closed = spans["end"] != OPEN
        shown = closed & (spans["row"] != RowTree.ROOT_INDEX)
        shown &= owners.is_node | (spans["is_pass"] != 1)
        start, end, rows, thread = (spans[n][shown] for n in ("start", "end", "row", "thread"))
        self.timeline["cpu"].add(start, end, rows, owners.is_backward[shown], thread, thread)
        if len(owners.nodes):
            self.last_node_row = int(owners.nodes["row"][owners.nodes["start"].argmax()])

        rows, ended = spans["row"], closed & owners.is_call & (spans["is_pass"] != PART)
        self._count("calls", spans["end"][ended] - 1, rows[ended])
        self.sums.add("calls_elsewhere", rows[ended & (spans["thread"] != MAIN_THREAD)])
        self.sums.add("nodes", owners.nodes["row"])

        calls = _outermost(spans.compress(owners.is_call), owners)
        start, end = (calls[edge].clip(owners.start, owners.end) for edge in ("start", "end"))
        self._count("graph_nodes", start, calls["row"], calls["end_seq"] - calls["first_seq"])
        # A call that is open in an early recording comes again with the same time.
        self._count(
            "span_ms", start, calls["row"], (end - start) * ((calls["end"] != OPEN) | (not early))
        )
        calls = calls.compress((calls["end"] != OPEN) & (calls["is_pass"] != PART))
        calls = calls.take(np.lexsort((calls["start"], calls["row"])))
        rows, duration = calls["row"], calls["end"] - calls["start"]
        first = _rises(rows) & (self.sums.own("timed_calls", shape.size)[rows] == 0)
        self.sums.add("first_call", rows[first], duration[first])
        self.sums.add("later_calls", rows[~first], duration[~first])
        self.sums.add("timed_calls", rows)

    def _add_waits(self, recording: Recording, owners: Ownership) -> None:
        for column, waits in (
            ("sync_ms", recording.syncs),
            ("cpu_comm_ms", recording.collectives),
            ("own_sync_ms", recording.own_syncs),
            ("gc_ms", recording.collections),
        ):
            if len(waits):
                middle = (waits["start"] + waits["end"]) // 2
                rows, _ = owners.owner(waits["thread"], middle)
                self._count(column, middle, rows, waits["end"] - waits["start"])
                if column == "sync_ms":
                    self._count("syncs", middle, rows)
        tails = owners.reductions
        self._count("cpu_comm_ms", tails["start"], tails["row"], tails["end"] - tails["start"])

    def _add_kernels(self, recording: Recording, owners: Ownership) -> None:
        kernels = recording.kernels
        start, end, device = kernels["start"], kernels["end"], kernels["device"]
        launched = kernels["thread"] != UNKNOWN
        rows, phases = owners.owner(kernels["thread"], kernels["launch"])
        rows, phases = np.where(launched, rows, RowTree.UNATTRIBUTED_INDEX), phases * launched
        when = np.where(launched, kernels["launch"], start)
        self._add_by_phase("cuda", when, rows, phases, end - start)
        self._count("launches", when, rows)
        talks = np.array([bool(COMMUNICATION_KERNEL.search(name)) for name in recording.names])
        self._count("cuda_comm_ms", when, rows, (end - start) * talks[kernels["name"]])
        self._add_runs(kernel_runs(recording, rows, phases)._replace(start=when))
        self.timeline["cuda"].add(start, end, rows, phases, device, kernels["stream"])
        for gpu in np.unique(device).tolist():
            on = np.flatnonzero(device == gpu)
            on = on[start[on].argsort(kind="stable")]
            # What each kernel adds to the time that those before it cover.
            reach = np.maximum.accumulate(end[on])
            busy = reach - np.maximum(start[on], np.append(start[on][0], reach[:-1]))
            self.gpu_busy_ns[gpu] += int(busy.sum())
            self._count("busy_ms", when[on], rows[on], busy)


def count_steps(shape: Hierarchy, calls: Any) -> int:
    """For a run with no step on its own thread: the calls of the most-called outermost module."""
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
