"""Who owns each instant on each thread. Time, memory, operators and kernels all follow this."""

from __future__ import annotations

import numpy as np

from nbprof.attribution.backward_owners import BackwardOwners
from nbprof.attribution.intervals import Intervals, IntervalSet, appended, next_at_or_after
from nbprof.attribution.recording import (
    CALL,
    MAIN_THREAD,
    OPEN,
    Bools,
    Events,
    Ints,
    Recording,
    from_columns,
    join,
)
from nbprof.attribution.rows import RowTree


class Ownership:
    """The innermost call or backward node at any time on any thread.

    Each instant has one owner, a row and a phase, which is why the table adds up. Threads lie end
    to end on one axis, so that one search serves them all.
    """

    def __init__(self, recording: Recording, backward_owners: BackwardOwners) -> None:
        self.start, self.end = recording.start, recording.end
        calls = _in_order(recording.calls)
        backward_owners.learn(calls)
        nodes, passes = recording.nodes, calls.compress(calls["is_pass"])
        #: Backward nodes as spans of the rows that made them.
        self.nodes = calls[:0]
        #: Waits for DistributedDataParallel's gradients.
        self.reductions = calls[:0]
        #: Calls, passes and nodes, by thread and start. The masks below run along it.
        self.spans = calls
        self.is_node: Bools = np.zeros(len(calls), dtype=bool)
        if len(nodes):
            nodes = _in_order(nodes)
            workers = np.unique(calls["thread"][calls["thread"] != MAIN_THREAD])[::-1]
            until, self.reductions = self._linger(nodes, passes, recording.reducer)
            self.nodes = _spans(nodes, backward_owners.rows_of(nodes, workers), until)
            spans = join(calls, self.nodes, self.reductions)
            order = _order(spans)
            self.spans, self.is_node = spans.take(order), order >= len(calls)

        spans = self.spans
        start, end = self.extent(spans)
        self.intervals = Intervals(start, end)
        engine = spans["is_pass"] == 1
        self.is_backward: Bools = engine
        if engine.any():
            self.is_backward = engine | IntervalSet(start[engine], end[engine]).holds(start)
        #: Forward calls, leaving out recomputation.
        self.is_call: Bools = ~self.is_backward
        self._rows = appended(spans["row"], RowTree.ROOT_INDEX)
        self._phases = appended(self.is_backward, 0)
        #: When each outermost backward pass of this recording began.
        self.backward_starts = _backward_starts(passes, nodes, self.start)

    def position(self, thread: Ints, time: Ints) -> Ints:
        """Where a moment of a thread lies on the shared axis."""
        clipped = np.minimum(np.maximum(time, self.start), self.end)
        position: Ints = thread * (self.end - self.start + 1) + (clipped - self.start)
        return position

    def extent(self, spans: Events) -> tuple[Ints, Ints]:
        """The part of each span that lies in this recording, on the shared axis."""
        thread = spans["thread"]
        return self.position(thread, spans["start"]), self.position(thread, spans["end"])

    def owner(self, thread: Ints, time: Ints) -> tuple[Ints, Ints]:
        """The row, and the phase (1 for backward), that was running at each moment."""
        return self.owner_of_span(self.intervals.at(self.position(thread, time)))

    def owner_of_span(self, index: Ints) -> tuple[Ints, Ints]:
        """The row and phase of each index into `spans`. -1 is the cell itself."""
        return self._rows[index], self._phases[index]

    def host_time(self, idles: Bools) -> tuple[Ints, Ints]:
        """Self time in pieces: each piece's index into `spans`, and its nanoseconds.

        The main thread's time outside any span is the cell's. While another thread works, the main
        one is taken to be waiting for it if it is in a backward pass or in a row that `idles`.
        """
        width = self.end - self.start
        start, length = self.intervals.pieces(np.array([0, width]))
        index = self.intervals.at(start)
        main = start < width
        elsewhere = ~main & (index >= 0)
        if elsewhere.any():
            rows, phases = self.owner_of_span(index)
            backward = phases == 1
            begin = start % (width + 1)
            finish = begin + length
            idle = idles[rows]
            for waiting, working in (
                (main & idle & ~backward, elsewhere & (backward | ~idle)),
                (main & backward, elsewhere & backward),
            ):
                busy = IntervalSet(begin[working], finish[working])
                length[waiting] -= busy.overlap(begin[waiting], finish[waiting])
        return index[main | elsewhere], length[main | elsewhere]

    def _linger(self, nodes: Events, passes: Events, reducer: int | None) -> tuple[Ints, Events]:
        """Extend each node over the engine's work on its results, up to the next node.

        Recordings without passes are traces, whose nodes include that work already.
        """
        if not len(passes):
            return nodes["end"], passes[:0]
        pass_ends = np.sort(np.minimum(passes["end"], self.end))
        limit = next_at_or_after(pass_ends, nodes["end"], OPEN)
        limit = np.where(limit == OPEN, nodes["end"], limit)
        start, end = self.extent(nodes)
        here = nodes["end"] + (next_at_or_after(start, end, OPEN) - end)
        anywhere = next_at_or_after(np.sort(nodes["start"]), nodes["end"], OPEN)
        until = np.where(here < limit, here, np.minimum(anywhere, limit))
        if reducer is None:
            return until, passes[:0]
        outermost = np.minimum(IntervalSet(passes["start"], passes["end"]).end, self.end)
        last = (until == limit) & np.isin(limit, outermost) & (nodes["thread"] == MAIN_THREAD)
        tails = nodes[last]
        tails["start"] = tails["end"]
        return np.where(last, nodes["end"], until), _spans(tails, reducer, until[last])


def _order(spans: Events) -> Ints:
    return np.lexsort((-spans["end"], spans["start"], spans["thread"]))


def _in_order(spans: Events) -> Events:
    return spans.take(_order(spans))


def _spans(nodes: Events, rows: Ints | int, end: Ints) -> Events:
    return from_columns(
        CALL,
        thread=nodes["thread"],
        row=rows,
        start=nodes["start"],
        end=end,
        first_seq=0,
        end_seq=0,
        is_pass=1,
    )


def _backward_starts(passes: Events, nodes: Events, since: int) -> Ints:
    if len(passes):
        starts = IntervalSet(passes["start"], passes["end"]).start
        return starts[starts >= since]
    if not len(nodes):
        return nodes["start"]
    # A trace has no passes. Within one, the outermost nodes run in falling order of number.
    nodes = nodes[nodes["seq"] >= 0]
    nodes = nodes[np.argsort(nodes["start"], kind="stable")]
    reach = np.maximum.accumulate(nodes["end"])
    nodes = nodes[nodes["start"] >= np.concatenate([nodes["start"][:1], reach[:-1]])]
    highest = np.maximum.accumulate(nodes["seq"])
    return nodes["start"][np.diff(highest, prepend=-1) > 0]
