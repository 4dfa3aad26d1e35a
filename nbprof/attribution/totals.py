"""Hands each recording to the accumulators, so that memory stays flat however long a cell runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from nbprof.attribution.accumulator import Accumulator, Amounts, Batch
from nbprof.attribution.backward_owners import BackwardOwners
from nbprof.attribution.hierarchy import Hierarchy, Sums
from nbprof.attribution.host import HostTotals, WaitTotals
from nbprof.attribution.memory.totals import MemoryTotals
from nbprof.attribution.ops.kernels import KernelTotals
from nbprof.attribution.ops.operators import OperatorTotals
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import OPEN, Floats, Recording
from nbprof.attribution.rows import RowTree
from nbprof.attribution.steps.parts import PartTotals
from nbprof.attribution.timeline import Timeline
from nbprof.faults import Faults

T = TypeVar("T")


class Totals:
    """The one attribution behind live profiles and imported traces."""

    def __init__(self, tree: RowTree) -> None:
        self.tree = tree
        self.sums = Sums()
        #: One under a key of `Summary.missing` costs those columns, and no more.
        self.faults = Faults()
        self.wall_ns = 0
        #: How many calls, nodes, operators, allocations and kernels were added.
        self.counts: Counter[str] = Counter()
        self._backward_owners = BackwardOwners()
        # Amounts of early batches, which wait for the next one to tell their steps.
        self._early: list[Amounts] = []

        timeline = Timeline()
        self.host = HostTotals(self._backward_owners, timeline.spans["cpu"])
        self.operators = OperatorTotals()
        self.memory = MemoryTotals(tree, timeline, self.faults)
        self.parts = PartTotals(tree)
        #: In the order in which they see a batch. The steps come last, to sum what all count.
        self.accumulators: list[Accumulator] = [
            self.host,
            WaitTotals(),
            self.operators,
            KernelTotals(self.operators, timeline.spans["cuda"]),
            self.memory,
            timeline,
            self.parts,
        ]

    @property
    def last_node_row(self) -> int | None:
        return self.host.last_node_row

    def include(self, accumulator: Accumulator) -> None:
        """Have one more see each batch, with its blocks and operators worked out."""
        self.accumulators.insert(-1, accumulator)

    def each(self, action: Callable[[Accumulator], T]) -> list[T]:
        """Do this with every accumulator, and return the results of those that had no fault."""
        results = []
        for accumulator in self.accumulators:
            with self.faults.contain(accumulator.name):
                results.append(action(accumulator))
        return results

    def _batch(self, recording: Recording, backward_owners: BackwardOwners) -> Batch:
        owners = Ownership(recording, backward_owners)
        return Batch(recording, owners, self.tree, Hierarchy(self.tree), self.sums)

    def add(self, recording: Recording) -> Ownership:
        """Take in the recording that follows the last one."""
        batch = self._batch(recording, self._backward_owners)
        self.wall_ns += recording.end - recording.start
        self.counts.update(recording.counts())
        spans = batch.owners.spans
        is_section = batch.owners.is_call & batch.shape.is_kind("section")[spans["row"]]
        batch.segments = self.parts.cut(recording, spans.compress(is_section))
        batch.amounts, self._early = self._early, []
        self.each(lambda accumulator: accumulator.add(batch))
        return batch.owners

    def skip(self, recording: Recording) -> None:
        """Pass over a recording of which only the steps and their wall times count."""
        self.each(lambda accumulator: accumulator.skip(recording))

    def add_early(self, recording: Recording, threads: list[int]) -> None:
        """Take in the calls that have ended on these threads.

        All other calls must come again in the next `add`, which covers this time again. So only
        the difference that the ended ones make is added now.
        """
        batch, calls = self._batch(recording, BackwardOwners()), recording.calls
        ended = np.isin(calls["thread"], threads) & (calls["end"] != OPEN)
        again = Ownership(replace(recording, calls=calls[~ended]), BackwardOwners())
        self.each(lambda accumulator: accumulator.add_early(batch, threads, again))
        self.counts["calls"] += int(ended.sum())
        # Only sums are kept, as if all had happened now.
        time = np.full(batch.shape.size, recording.end - 1)
        self._early += [
            Amounts(column, time[rows := np.unique(row)], rows, np.bincount(row, amount)[rows])
            for column, _, row, amount in batch.amounts
        ]

    def preview(self, recording: Recording) -> Floats:
        """Each row's forward self time, as if these calls had been added."""
        shape, owners = Hierarchy(self.tree), Ownership(recording, BackwardOwners())
        _, index, length = owners.host_pieces(shape.is_kind("root"))
        rows, phases = owners.owner_of_span(index)
        time = np.bincount(rows, length * (1 - phases), shape.size)
        return self.sums.own("cpu_fwd_ms", shape.size) + time
