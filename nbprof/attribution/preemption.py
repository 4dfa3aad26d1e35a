"""Each row's part of the time in which the cell's thread waited for a core."""

from __future__ import annotations

import numpy as np

from nbprof.attribution.accumulator import Accumulator, Batch
from nbprof.attribution.rows import RowTree


class PreemptionTotals(Accumulator):
    """A wait is shared by time between all that ran in the span in which it is known to lie.

    That is one row, but in a backward pass. No reading is made between its nodes, so its waits
    count for the cell alone.
    """

    name = "preemption"

    def add(self, batch: Batch) -> None:
        waits, owners = batch.recording.preemptions, batch.owners
        if not len(waits):
            return
        assert batch.segments is not None
        start, end = owners.extent(waits)
        position, index, length = owners.host_pieces(
            batch.idles, start, end, batch.segments.end - owners.start
        )
        wait = start.searchsorted(position, side="right") - 1
        inside = (wait >= 0) & (position < end[wait])
        shares = np.minimum(waits["waited"] / np.maximum(waits["end"] - waits["start"], 1), 1)
        rows, phases = owners.owner_of_span(index[inside])
        batch.count(
            "preempted_ms",
            owners.start + position[inside],
            np.where(phases == 1, RowTree.ROOT_INDEX, rows),
            length[inside] * shares[wait[inside]],
        )
