"""The blocks that outlive their use: those that the collector frees, and those left at the end."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nbprof.attribution.accumulator import Accumulator, Batch
from nbprof.attribution.intervals import NEVER
from nbprof.attribution.memory.blocks import Blocks
from nbprof.attribution.recording import GIVEN, Events, Floats, Ints, events
from nbprof.attribution.rows import RowTree


class Live(NamedTuple):
    """Blocks, with their addresses as `Blocks.address` has them."""

    address: Ints
    size: Ints
    row: Ints
    phase: Ints
    time: Ints


class Survivors(Accumulator):
    name = "causes of memory"

    def __init__(self) -> None:
        self._blocks: dict[str, Blocks] = {}
        self._last_call = 0
        #: By device and row, what the collection that freed the most freed.
        self.collected: dict[str, Floats] = {}
        self._collections = 0
        #: The latest tensors that models were given.
        self.given = events(GIVEN)

    def add(self, batch: Batch) -> None:
        self._blocks, recording = batch.blocks, batch.recording
        self._last_call = int(batch.owners.spans["start"].max(initial=self._last_call))
        if len(recording.given):
            self.given = recording.given
        if len(recording.collections):
            for device, blocks in batch.blocks.items():
                self._add_collected(device, blocks, recording.collections, batch.shape.size)

    def _add_collected(self, device: str, blocks: Blocks, spans: Events, rows: int) -> None:
        freed = np.flatnonzero(blocks.release != NEVER)
        time = blocks.time[blocks.release[freed]]
        span = spans["start"].searchsorted(time, side="right") - 1
        # A block that is younger than the collection is another thread's.
        inside = (span >= 0) & (time <= spans["end"][span])
        inside &= blocks.time[freed] < spans["start"][span]
        if not inside.any():
            return
        freed, span = freed[inside], span[inside]
        sizes = np.bincount(span, blocks.size[freed])
        self._collections += int(np.count_nonzero(sizes))
        most = freed[span == sizes.argmax()]
        by_row = np.bincount(blocks.row[most], blocks.size[most], rows).astype(np.float64)
        if self._collections == 1:
            by_row[RowTree.ROOT_INDEX] = 0  # Such as a model that was deleted, once.
        if by_row.sum() > np.sum(self.collected.get(device, 0)):
            self.collected[device] = by_row

    def live(self, device: str, *, at_failure: bool = False) -> Live:
        """The blocks at the end or, with `at_failure`, before an error unwound the stack."""
        if (blocks := self._blocks.get(device)) is None:
            return Live(*np.zeros((5, 0), dtype=np.int64))
        live = blocks.survives
        if at_failure and blocks.address.all():
            last_call = blocks.older + blocks.time[blocks.older :].searchsorted(self._last_call)
            last_block = np.flatnonzero(blocks.size > 0).max(initial=0)
            live = blocks.live_at(max(int(last_call), int(last_block) + 1))
        return Live(*(getattr(blocks, name)[live] for name in Live._fields))
