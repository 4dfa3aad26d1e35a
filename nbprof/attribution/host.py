"""The host's time, calls and waits, by row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from nbprof.attribution.accumulator import Accumulator, Batch
from nbprof.attribution.backward_owners import BackwardOwners
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import MAIN_THREAD, OPEN, UNCOUNTED, Bools, Events, Ints
from nbprof.attribution.rows import RowTree
from nbprof.attribution.timeline import SpanSample
from nbprof.model.table import Columns
from nbprof.units import NS_PER_MS, format_ms

if TYPE_CHECKING:
    from nbprof.attribution.table import Table


class HostTotals(Accumulator):
    def __init__(self, backward_owners: BackwardOwners, timeline: SpanSample) -> None:
        self._backward_owners, self._timeline = backward_owners, timeline
        #: The row of the backward node that started last.
        self.last_node_row: int | None = None

    def add(self, batch: Batch) -> None:
        assert batch.segments is not None
        _add_time(batch, batch.owners, batch.segments.end - batch.recording.start)
        self._add_calls(batch, batch.owners)
        ends = batch.recording.not_calls
        batch.count("calls", ends["time"], ends["row"], np.full(len(ends), -1))

    def add_early(self, batch: Batch, threads: list[int], again: Ownership) -> None:
        _add_time(batch, batch.owners)
        _add_time(batch, again, sign=-1)
        calls = batch.recording.calls
        theirs = replace(batch.recording, calls=calls[np.isin(calls["thread"], threads)])
        self._add_calls(batch, Ownership(theirs, self._backward_owners), early=True)

    def _add_calls(self, batch: Batch, owners: Ownership, *, early: bool = False) -> None:
        spans, sums = owners.spans, batch.sums
        closed = spans["end"] != OPEN
        shown = closed & (spans["row"] != RowTree.ROOT_INDEX)
        shown &= owners.is_node | (spans["is_pass"] != 1)
        start, end, rows, thread = (spans[n][shown] for n in ("start", "end", "row", "thread"))
        self._timeline.add(start, end, rows, owners.is_backward[shown], thread, thread)
        if len(owners.nodes):
            self.last_node_row = int(owners.nodes["row"][owners.nodes["start"].argmax()])

        rows, ended = spans["row"], closed & owners.is_call & (spans["is_pass"] != UNCOUNTED)
        batch.count("calls", spans["end"][ended] - 1, rows[ended])
        sums.add("calls_elsewhere", rows[ended & (spans["thread"] != MAIN_THREAD)])
        sums.add("nodes", owners.nodes["row"])

        calls = _outermost(spans.compress(owners.is_call), owners)
        start, end = (calls[edge].clip(owners.start, owners.end) for edge in ("start", "end"))
        batch.count("graph_nodes", start, calls["row"], calls["end_seq"] - calls["first_seq"])
        # A call that is open in an early recording comes again with the same time.
        batch.count(
            "span_ms", start, calls["row"], (end - start) * ((calls["end"] != OPEN) | (not early))
        )
        calls = calls.compress((calls["end"] != OPEN) & (calls["is_pass"] != UNCOUNTED))
        calls = calls.take(np.lexsort((calls["start"], calls["row"])))
        rows, duration = calls["row"], calls["end"] - calls["start"]
        first = _rises(rows) & (sums.own("timed_calls", batch.shape.size)[rows] == 0)
        sums.add("first_call", rows[first], duration[first])
        sums.add("later_calls", rows[~first], duration[~first])
        sums.add("timed_calls", rows)

    def columns(self, table: Table) -> Columns:
        own, shape = table.own, table.shape
        timed, span = own("timed_calls") * (shape.depth > 0), own("span_ms")
        later, graph = own("later_calls") / np.maximum(timed - 1, 1), own("graph_nodes")
        return {
            "first_call_ms": np.where(timed > 0, own("first_call"), np.nan),
            "later_call_ms": np.where(timed > 1, later, np.nan),
            "span_ms": np.where((timed > 0) | (span * shape.depth > 0), span, np.nan),
            "graph_nodes": np.maximum(graph, shape.total(graph * shape.outermost(timed > 0))),
        }

    def notes(self, table: Table) -> Iterator[str]:
        charged_ms = float((table.own("cpu_fwd_ms") + table.own("cpu_bwd_ms")).sum()) / NS_PER_MS
        wall_ms = table.summary.wall_ms or 0
        if wall_ms and charged_ms > wall_ms * 1.001:
            yield (
                f"Threads overlapped, so the rows add up to {format_ms(charged_ms)} of host "
                f"time, more than the {format_ms(wall_ms)} of wall time."
            )
        if table.own("nodes")[RowTree.UNATTRIBUTED_INDEX]:
            yield (
                "Some backward work belongs to a forward pass that was not recorded, such as one "
                "made before profiling began. It is in the unattributed row."
            )


class WaitTotals(Accumulator):
    """The host time in which a row waited for a GPU, for other ranks or for the collector."""

    name = "waits"

    def add(self, batch: Batch) -> None:
        recording = batch.recording
        # A runtime's wait may be reported again as its driver's, inside it.
        syncs = np.sort(recording.syncs, order=["thread", "start"])
        syncs = syncs[_rises(np.maximum.accumulate(batch.owners.extent(syncs)[1]))]
        for column, waits in (
            ("sync_ms", syncs),
            ("sync_ms", recording.queue_waits),
            ("cpu_comm_ms", recording.collectives),
            ("own_sync_ms", recording.own_syncs),
            ("gc_ms", recording.collections),
        ):
            if len(waits):
                middle = (waits["start"] + waits["end"]) // 2
                rows, _ = batch.owners.owner(waits["thread"], middle)
                batch.count(column, middle, rows, waits["end"] - waits["start"])
                if waits is syncs:
                    batch.count("syncs", middle, rows)
        tails = batch.owners.reductions
        batch.count("cpu_comm_ms", tails["start"], tails["row"], tails["end"] - tails["start"])


def _add_time(batch: Batch, owners: Ownership, *cuts: Ints, sign: int = 1) -> None:
    position, index, length = owners.host_pieces(batch.idles, *cuts)
    start = owners.start + position % (owners.end - owners.start + 1)
    batch.count_time("cpu", start, *owners.owner_of_span(index), sign * length)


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
