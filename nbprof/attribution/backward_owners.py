"""Which row's forward made each backward node."""

from __future__ import annotations

import numpy as np

from nbprof.attribution.intervals import Intervals, appended, fill_forward
from nbprof.attribution.recording import MAIN_THREAD, UNKNOWN, Events, Ints
from nbprof.attribution.rows import RowTree

#: Runs of sequence numbers that are remembered, at 16 bytes each. Only a graph kept alive for
#: more runs than this loses its owners.
MAX_RUNS = 2_000_000
# Sequence numbers count per thread, so each thread gets its own stretch of one axis.
_STRETCH = 2**40


class BackwardOwners:
    """Remembers, across recordings, the row that was running as each sequence number was used."""

    def __init__(self) -> None:
        # Oldest first: the start of each run of numbers, and its row or UNKNOWN.
        self._chunks: list[tuple[Ints, Ints]] = []
        # The other threads that have run nodes.
        self._engines: set[int] = set()

    def learn(self, calls: Events) -> None:
        """Take in calls, sorted by thread and start."""
        calls = calls.compress(calls["end_seq"] > calls["first_seq"])
        if not len(calls):
            return
        base = calls["thread"] * _STRETCH
        first, end = base + calls["first_seq"], base + calls["end_seq"]
        cuts = np.unique(np.concatenate([first, end]))
        rows = appended(calls["row"], UNKNOWN)[Intervals(first, end).at(cuts)]
        self._chunks.append((cuts, rows))
        kept = sum(len(cuts) for cuts, _ in self._chunks)
        while kept > MAX_RUNS and len(self._chunks) > 1:
            kept -= len(self._chunks.pop(0)[0])

    def rows_of(self, nodes: Events, threads: Ints) -> Ints:
        """The row of each node, given sorted by thread and start.

        Where a node's forward thread is not known, each of `threads` is tried.
        """
        numbered = nodes["seq"] >= 0
        placed = nodes["forward_thread"] != UNKNOWN
        rows = np.full(len(nodes), UNKNOWN)
        wanted = numbered & placed
        rows[wanted] = self._look_up((nodes["forward_thread"] * _STRETCH + nodes["seq"])[wanted])
        for thread in threads:
            wanted = numbered & ~placed & (rows == UNKNOWN)
            if not wanted.any():
                break
            rows[wanted] = self._look_up(thread * _STRETCH + nodes["seq"][wanted])
        # What a device's thread makes outside any call, it makes for a second derivative.
        self._engines |= set(np.unique(nodes["thread"]).tolist()) - {MAIN_THREAD}
        by_engine = np.isin(nodes["forward_thread"], list(self._engines))
        rows[by_engine & (rows == UNKNOWN)] = RowTree.ROOT_INDEX
        # AccumulateGrad has no number, but the engine runs it straight after the node that made
        # the parameter's gradient.
        before = fill_forward(numbered)
        follows = (before >= 0) & (nodes["thread"][before] == nodes["thread"])
        rows = np.where(follows, rows[before], RowTree.ROOT_INDEX)
        return np.where(rows == UNKNOWN, RowTree.UNATTRIBUTED_INDEX, rows)

    def _look_up(self, keys: Ints) -> Ints:
        found = np.full(len(keys), UNKNOWN)
        pending = np.arange(len(keys))
        for cuts, rows in reversed(self._chunks):
            if not len(pending):
                break
            # A key below the first cut wraps round to the last run, which is always UNKNOWN.
            found[pending] = rows[np.searchsorted(cuts, keys[pending], side="right") - 1]
            pending = pending[found[pending] == UNKNOWN]
        return found
