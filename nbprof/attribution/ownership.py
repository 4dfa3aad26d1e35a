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
        nodes, passes = recording.nodes, calls.compress(calls["is_pass"] == 1)
        #: Backward nodes as spans of the rows that made them.
        self.nodes = calls[:0]
        #: What follows the last node of a pass under DistributedDataParallel: waits for gradients.
        self.reductions = calls[:0]
        # For each span, until when it is surely at work, and until when it may be.
        self._sure_end = self._likely_end = calls["end"]
        #: Calls, passes and nodes, by thread and start. The masks below run along it.
        self.spans = calls
        self.is_node: Bools = np.zeros(len(calls), dtype=bool)
        if len(nodes):
            nodes = _in_order(nodes)
            workers = np.unique(calls["thread"][calls["thread"] != MAIN_THREAD])[::-1]
            tails = self._tails(nodes, passes, recording.reducer)
            until, likely = self._linger(nodes, passes, tails)
            self.nodes = _spans(nodes, backward_owners.rows_of(nodes, workers), until)
            on_main = tails["thread"] == MAIN_THREAD
            if recording.reducer is not None:
                self.reductions = tails[on_main]
            spans = join(calls, self.nodes, tails)
            order = _order(spans)
            self.spans = spans.take(order)
            self.is_node = (order >= len(calls)) & (order < len(calls) + len(nodes))
            # A tail's time counts once, on the main thread.
            tail_ends = np.where(on_main, tails["end"], tails["start"])
            self._sure_end = np.concatenate([calls["end"], nodes["end"], tail_ends])[order]
            self._likely_end = np.concatenate([calls["end"], likely, tail_ends])[order]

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

    def host_pieces(self, idles: Bools, *cuts: Ints) -> tuple[Ints, Ints, Ints]:
        """Self time, also cut at `cuts`: each piece's position, span and nanoseconds.

        The main thread's time outside any span is the cell's. It is taken to be waiting while it is
        in a row that `idles` and another thread works, or between backward nodes while a device's
        thread runs some. Threads that both surely work both count.
        """
        width, threads = self.end - self.start, self.spans["thread"]
        if (threads == MAIN_THREAD).all():
            start, length = self.intervals.pieces(np.array([0, width]), *cuts)
            return start, self.intervals.at(start), length
        sure_end, likely_end = (
            self.position(threads, t) for t in (self._sure_end, self._likely_end)
        )
        start, length = self.intervals.pieces(np.array([0, width]), sure_end, likely_end, *cuts)
        index = self.intervals.at(start)
        counted = np.where(index < 0, start < width, start < appended(likely_end, 0)[index])
        start, length, index = start[counted], length[counted], index[counted]

        rows, phases = self.owner_of_span(index)
        main, backward, idle = start < width, phases == 1, idles[rows]
        begin = start % (width + 1)
        finish = begin + length
        lingering = (index >= 0) & (start >= appended(sure_end, 0)[index])
        in_node = IntervalSet(*self.extent(self.nodes)).holds(start)
        for waiting, working in (
            (main & idle & ~backward, ~main & (backward | ~idle)),
            (main & backward & ~in_node, ~main & in_node),
            (lingering, in_node & ~lingering),
        ):
            busy = IntervalSet(begin[working], finish[working])
            length[waiting] -= busy.overlap(begin[waiting], finish[waiting])
        return start, index, length

    def _tails(self, nodes: Events, passes: Events, reducer: int | None) -> Events:
        """The rest of each outermost pass after its last node, on every thread that may run it.

        The engine's final callbacks run there. They belong to the reducer, or else to the pass.
        """
        passes = passes[passes["thread"] == MAIN_THREAD]
        outer = passes[np.diff(np.maximum.accumulate(passes["end"]), prepend=-1) > 0]
        last_ends = np.sort(nodes["end"])
        tails = outer.copy()
        tails["start"] = appended(last_ends, -1)[last_ends.searchsorted(outer["end"], "right") - 1]
        tails = tails[tails["start"] >= outer["start"]]
        rows = tails["row"] if reducer is None else reducer
        by_thread = []
        for thread in {MAIN_THREAD, *np.unique(nodes["thread"]).tolist()}:
            tails["thread"] = thread
            by_thread.append(_spans(tails, rows, tails["end"]))
        return join(*by_thread)

    def _linger(self, nodes: Events, passes: Events, tails: Events) -> tuple[Ints, Ints]:
        """Extend each node over the engine's work on its results.

        Returns when its thread next does something else, and when any thread does. Recordings
        without passes are traces, whose nodes include that work already.
        """
        ends = np.minimum(np.concatenate([passes["end"], tails["start"]]), self.end)
        limit = next_at_or_after(np.sort(ends), nodes["end"], OPEN)
        limit = np.where(limit == OPEN, nodes["end"], limit)
        start, end = self.extent(nodes)
        here = np.minimum(nodes["end"] + (next_at_or_after(start, end, OPEN) - end), limit)
        return here, np.minimum(next_at_or_after(np.sort(nodes["start"]), nodes["end"], OPEN), here)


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
