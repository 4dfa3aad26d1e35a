"""The process's resident memory over time, and the rows that took what tensors do not explain."""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from nbprof.attribution.accumulator import Accumulator, Batch
from nbprof.attribution.backward_owners import BackwardOwners
from nbprof.attribution.lines.owners import NO_LINE, LineOwners
from nbprof.attribution.memory.levels import thinned
from nbprof.attribution.recording import MAIN_THREAD, UNKNOWN, Events, Floats, Ints, Recording, join
from nbprof.attribution.rows import RowTree
from nbprof.model.table import Columns
from nbprof.units import NS_PER_MS

if TYPE_CHECKING:
    from nbprof.attribution.table import Table

#: Values of `READING.kind`. The cell's thread reads at the start of a recording, at some changes
#: of row or line, at one that follows the last reading directly, and at a step's end. Another
#: thread reads by the clock.
START, SAMPLED, ADJACENT, STEP_END, TIMED = range(5)
#: Changes of row go unread for this long after a reading. Touching this many fresh bytes takes
#: about as long, so a larger rise is that of the row that was running when the next fell due.
UNREAD_S, _SURE_BYTES = 0.005, 16 * 2**20
#: Importing is taken to explain no more than this for each new module.
_MODULE_BYTES = 2**20
_MAX_STEP_ENDS = 400_000


@dataclass
class Takers:
    """A sample of the growth that is not tensors, in bytes by row and site, counted in two ways."""

    by_pages: Counter[tuple[int, int]] = field(default_factory=Counter)
    by_malloc: Counter[tuple[int, int]] = field(default_factory=Counter)
    #: The growth beside tensors that the sample covers, and the part that came in large jumps.
    covered: int = 0
    jumped: int = 0
    #: Malloc's count and the private memory, less tensors, when malloc was first and last asked.
    asked_levels: list[tuple[int, int]] = field(default_factory=list)
    #: The spans between adjacent readings: all, and those of the steps in which malloc was asked.
    spans: int = 0
    asked_spans: int = 0

    def clearest(self) -> Counter[tuple[int, int]]:
        """The count that can tell who took the growth, or nothing if it does not add up to it.

        Within malloc's heap, fresh pages go to whatever is allocated next, and not to what is kept.
        """
        count, growth = self.by_pages, float(self.covered)
        if self.spans and len(self.asked_levels) == 2 and self.jumped < growth / 2:
            handed_out, private = np.diff(self.asked_levels, axis=0)[0]
            if handed_out > private / 2:
                count, growth = self.by_malloc, growth * self.asked_spans / self.spans
        return count if count.total() > max(growth / 4, 0) else Counter()

    def add(self, batch: Batch, readings: Events) -> None:
        """Count the changes between these readings, where it can be told whose code made them."""
        time, is_adjacent = readings["time"], readings["kind"][1:] == ADJACENT
        level = np.zeros_like(time)
        if (blocks := batch.blocks.get("cpu")) is not None:
            level = blocks.level[blocks.time[blocks.older :].searchsorted(time)]
        # A reading can take longer than the row or the line that follows it.
        went_on = time + readings["took"]
        since = np.minimum(went_on[:-1] + int(UNREAD_S * 1e9) * ~is_adjacent, time[1:])
        middle = (since + time[1:]) // 2

        rise, net = np.diff(readings["private"]), np.diff(level)
        # A tensor may or may not bring fresh pages, and its release may or may not give them back.
        change = rise - rise.clip(net.clip(max=0), net.clip(min=0))
        is_jump = np.abs(change) >= _SURE_BYTES
        sure = is_adjacent | is_jump
        self.jumped += int(change[is_jump].sum())
        self.covered += int(np.where(is_adjacent, rise - net, change)[sure].sum())
        _count(self.by_pages, batch, middle[sure], change[sure])

        self.spans += int(is_adjacent.sum())
        if (readings["handed_out"] != UNKNOWN).any():
            self._add_by_malloc(batch, readings, level, middle)

    def _add_by_malloc(self, batch: Batch, readings: Events, level: Ints, middle: Ints) -> None:
        is_known, count = readings["handed_out"] != UNKNOWN, readings["handed_out"] - level
        for at in np.flatnonzero(is_known)[[0, -1]]:
            self.asked_levels[1:] = [(count[at], readings["private"][at] - level[at])]
        is_adjacent, change = readings["kind"][1:] == ADJACENT, np.diff(count)
        sure = is_adjacent & is_known[:-1] & is_known[1:]
        if not sure.any():
            return
        step = (readings["kind"][1:] == STEP_END).cumsum()
        spans, read, grown = (np.bincount(step, by) for by in (is_adjacent, sure, change * sure))
        # A step that was read in part may show a scratch array's allocation or its release alone.
        usual = self.covered * spans / self.spans
        counts = (read == spans.max()) | ((read > 0) & (np.abs(grown) <= 2 * usual))
        sure &= counts[step]
        self.asked_spans += int(spans[counts].sum())
        _count(self.by_malloc, batch, middle[sure], change[sure])


class ProcessTotals(Accumulator):
    """Growth is that of private memory, without what imports and nbprof's own pauses took."""

    name = "process memory"

    def __init__(self) -> None:
        #: Columns of time, resident bytes and row, and the same for a device's reserved bytes.
        self.resident = self.reserved = np.zeros((3, 0), dtype=np.int64)
        # Columns of time, resident bytes and reserved bytes.
        self._step_ends = np.zeros((3, 0), dtype=np.int64)
        self.growth = self.peak_growth = 0
        #: The growth when the first step ended, if one has.
        self.first_step_growth: int | None = None
        #: Who took the growth: in all, and up to its peak.
        self.takers, self.peak_takers = Takers(), Takers()

    def skip(self, recording: Recording) -> None:
        readings = recording.readings
        self._add_levels(readings, np.zeros(len(readings), dtype=np.int64))

    def add(self, batch: Batch) -> None:
        readings = batch.recording.readings
        if not len(readings):
            return
        time = readings["time"]
        self._add_levels(readings, batch.owners.owner(np.zeros_like(time), time)[0])
        rise, imported = np.diff(readings["private"]), np.diff(readings["modules"])
        if imported.any():
            rise -= np.minimum(rise, imported * _MODULE_BYTES).clip(min=0)
        growth = self.growth + np.append(0, rise.cumsum())
        # It counts from the lowest level, or the release of something older would hide it.
        growth -= np.minimum.accumulate(growth.clip(max=0))
        if self.first_step_growth is None and (ends := readings["kind"] == STEP_END).any():
            assert batch.segments is not None
            first_end = batch.segments.end[batch.segments.step == 0].max(initial=0)
            if first_end < batch.recording.end:
                self.first_step_growth = int(growth[ends & (time <= first_end)].max(initial=0))

        top = int(growth.argmax())
        if growth[top] - growth.min() >= _SURE_BYTES or (readings["kind"] == ADJACENT).any():
            readings = readings.copy()
            readings["private"] = growth
            # A timed reading falls inside an operator, whose output is yet to be touched.
            own = readings["kind"] != TIMED
            if growth[top] > self.peak_growth:
                self.peak_takers = copy.deepcopy(self.takers)
                to_peak = join(readings[:top][own[:top]], readings[top : top + 1])
                self.peak_takers.add(batch, to_peak)
            self.takers.add(batch, readings[own])
        self.growth, self.peak_growth = int(growth[-1]), max(self.peak_growth, int(growth[top]))

    def _add_levels(self, readings: Events, rows: Ints) -> None:
        if not len(readings):
            return
        points = np.array([readings["time"], readings["resident"], rows, readings["reserved"]])
        self.resident = thinned(np.concatenate([self.resident, points[:3]], axis=1))
        if (known := points[3] != UNKNOWN).any():
            self.reserved = thinned(np.hstack([self.reserved, points[[0, 3, 2]][:, known]]))
        ends = points[[0, 1, 3]][:, readings["kind"] == STEP_END]
        self._step_ends = np.concatenate([self._step_ends, ends], axis=1)
        if self._step_ends.shape[1] > _MAX_STEP_ENDS:
            self._step_ends = self._step_ends[:, ::-2][:, ::-1]

    def by_step(self, start_ms: Floats) -> Columns:
        """The columns of `schema.STEP_LEVELS`, given when each step began."""
        time_ns, resident, reserved = self._step_ends
        time, end_ms = time_ns / NS_PER_MS, np.append(start_ms[1:], np.inf)
        last = time.searchsorted(end_ms, side="right") - 1
        columns: Columns = {
            "rss_bytes": np.append(resident, self.resident[1, :1])[last].astype(float)
        }
        if (known := reserved != UNKNOWN).any():
            last = time[known].searchsorted(end_ms, side="right") - 1
            is_in_step = (last >= 0) & (time[known][last] > start_ms)
            columns["cuda_reserved_bytes"] = np.where(is_in_step, reserved[known][last], np.nan)
        return columns

    def frames(self, table: Table) -> dict[str, Columns]:
        time, level, rows = np.concatenate([self.resident, self.reserved], axis=1)
        counts = self.resident.shape[1], self.reserved.shape[1]
        columns = {
            "device": np.array(["cpu", "cuda"], dtype=object).repeat(counts),
            "time_ms": time / NS_PER_MS,
            "bytes": level.astype(np.float64),
            "path": table.paths[rows],
        }
        return {"process_timeline": columns}


def _count(count: Counter[tuple[int, int]], batch: Batch, time: Ints, change: Ints) -> None:
    """Add each change to the row and the line that were running."""
    time, change = time[change != 0], change[change != 0]
    if not len(time):
        return
    thread = np.full_like(time, MAIN_THREAD)
    rows, phases = batch.owners.owner(thread, time)
    sites = np.full_like(rows, NO_LINE)
    if len(batch.recording.lines):
        lines = LineOwners(batch.recording, batch.owners, batch.shape, BackwardOwners())
        sites = lines.at(batch.owners.position(thread, time))[2]
    # No reading is made between the nodes of a backward pass.
    rows[phases == 1], sites[phases == 1] = RowTree.ROOT_INDEX, NO_LINE
    for row, site, size in zip(rows.tolist(), sites.tolist(), change.tolist(), strict=True):
        count[row, site] += size
