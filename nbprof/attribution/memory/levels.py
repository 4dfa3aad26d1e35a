"""Follows each allocation from the row that made it to its release."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nbprof.attribution.accumulator import Batch
from nbprof.attribution.hierarchy import Hierarchy, grown
from nbprof.attribution.intervals import NEVER, highest_between, summed
from nbprof.attribution.memory.blocks import Blocks, releases
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import HOST, OPEN, Events, Floats, Ints
from nbprof.attribution.rows import RowTree
from nbprof.attribution.timeline import Timeline
from nbprof.model import schema
from nbprof.model.summary import MemoryBudget
from nbprof.model.table import Columns, is_measured
from nbprof.units import NS_PER_MS

if TYPE_CHECKING:
    from nbprof.attribution.table import Table

#: Points kept of memory over time.
MAX_POINTS = 2_000


class DeviceMemory:
    """Running totals of tensor memory on the host, or on all GPUs together.

    The host allocator reports the release of an older block only if some earlier profile saw that
    address, and then possibly with another block's size. So there those are ignored.
    """

    def __init__(self, device: str, timeline: Timeline) -> None:
        self._device, self._curves = device, timeline.curves
        #: What the device held when the cell began, if its allocator tells.
        self.start_bytes: int | None = None
        #: The net of all blocks so far.
        self.level = 0
        # Live blocks as columns of address, size, row, phase, time and thread.
        self._live = np.zeros((6, 0), dtype=np.int64)
        # For each call that is still running: its starting level, and the highest since.
        self._running: dict[tuple[int, ...], tuple[int, int]] = {}
        self._last_pass = -1
        self.events = 0
        #: False once an event came without an address, after which owners are unknown.
        self.has_owners = True
        self.peak_bytes = 0
        self.peak_time = 0
        self.peak_row = RowTree.ROOT_INDEX
        #: The most that models' forward passes held when a backward pass began.
        self.activation_bytes = 0.0
        # By row. `held` includes children; the others do not.
        self.alloc: Floats = np.zeros(0)
        self.freed: Floats = np.zeros(0)
        self.at_peak: Floats = np.zeros(0)
        self.peak: Floats = np.zeros(0)
        self.held: Floats = np.zeros(0)
        #: What was held when the latest backward pass began, and was not released after it.
        self.lasting: Floats = np.zeros(0)

    @property
    def curve(self) -> Ints:
        """The level over time, as columns of time, level and row."""
        return self._curves[self._device]

    def add(self, batch: Batch) -> None:
        memory = batch.recording.memory
        memory = memory.compress((memory["device"] == HOST) == (self._device == "cpu"))
        if len(memory) or self.events:
            batch.blocks[self._device] = self._follow(memory, batch.owners, batch.shape)

    def _follow(self, memory: Events, owners: Ownership, tree: Hierarchy) -> Blocks:
        self.grow(tree.size)
        self.events += len(memory)
        self.has_owners &= bool(memory["address"].all())
        columns, release = self._match(memory, owners)
        address, size, rows, phases, time, thread = columns
        older = self._live.shape[1]
        level = self.level + np.concatenate([[0], np.cumsum(size[older:])])
        forward = (size > 0) & (phases == 0) & ~tree.is_kind("optimizer")[rows]
        survives = (size > 0) & (release == NEVER) & self.has_owners
        moments = older + np.searchsorted(time[older:], owners.backward_starts)
        rises = self._add_call_peaks(time[older:], level, owners)
        passes = owners.backward_starts, moments
        blocks = Blocks(
            older,
            address,
            time,
            thread,
            size,
            rows,
            phases,
            release,
            forward,
            survives,
            level,
            *passes,
            rises,
        )
        self.alloc += np.bincount(rows[older:], np.maximum(size[older:], 0), tree.size)
        self.freed += np.bincount(rows[older:], np.maximum(-size[older:], 0), tree.size)

        top = int(level.argmax())
        if level[top] > self.peak_bytes:
            moment = blocks.peak_moment = older + top - 1
            self.peak_bytes = int(level[top])
            self.peak_time, self.peak_row = int(time[moment]), int(rows[moment])
            live = blocks.live_at(moment + 1)
            self.at_peak = np.bincount(rows[live], size[live], tree.size).astype(np.float64)

        if len(moments):
            blocks.fullest_pass = self._add_held(blocks, tree)
            self._add_activations(blocks, tree)
            kept = forward & blocks.live_at(moments[-1]) & (release == NEVER)
            self.lasting = np.bincount(rows[kept], size[kept], tree.size).astype(np.float64)

        self._live = columns[:, survives]
        self.level = int(level[-1])
        points = np.array([time[older:], level[1:], rows[older:]])
        curve = np.concatenate([self.curve, points], axis=1)
        self._curves[self._device] = thinned(curve)
        return blocks

    def skip(self) -> None:
        """Start again from level 0, since releases went unseen."""
        self.level, self._running = 0, {}
        self._live[1] = 0  # They keep their places, which other accumulators count on.

    def summarise(self, table: Table) -> None:
        if is_measured(f"{self._device}_peak_bytes", table.summary.missing):
            is_known = self.has_owners and table.shape.is_kind(*schema.MODULE_KINDS).any()
            table.summary.memory[self._device] = MemoryBudget(
                peak_bytes=float(self.peak_bytes),
                peak_ms=self.peak_time / NS_PER_MS,
                peak_path=table.paths[self.peak_row],
                activation_bytes=float(self.activation_bytes) if is_known else None,
            )

    def columns(self, table: Table) -> Columns:
        self.grow(table.shape.size)
        figures = {"alloc": self.alloc, "freed": self.freed, "peak": self.peak.copy()}
        figures["peak"][RowTree.ROOT_INDEX] = self.peak_bytes
        if self.has_owners:
            figures |= {"at_peak": self.at_peak, "held": self.held, "lasting": self.lasting}
        return {f"{self._device}_{name}_bytes": values for name, values in figures.items()}

    def grow(self, size: int) -> None:
        """Make room for new rows."""
        for name in ("alloc", "freed", "at_peak", "peak", "held", "lasting"):
            setattr(self, name, grown(getattr(self, name), size))

    def _match(self, memory: Events, owners: Ownership) -> tuple[Ints, Ints]:
        """Put the live blocks before the new events, and find the event that releases each block.

        Returns the columns of both, and each release's index.
        """
        memory = memory.take(np.argsort(memory["time"], kind="stable"))
        time, thread = memory["time"], memory["thread"]
        address = memory["address"] ^ (memory["device"] << 56)
        new = np.array([address, memory["size"], *owners.owner(thread, time), time, thread])
        columns = np.concatenate([self._live, new], axis=1)
        if not self.has_owners:
            return columns, np.full(columns.shape[1], NEVER)

        release = releases(*columns[:2])
        ended = np.flatnonzero(release != NEVER)
        if self._device == "cpu":
            matched = columns[1] > 0
            matched[release[ended]] = True
            columns[1, ~matched] = 0
        # An address that is handed out again was released unseen, as on a worker thread.
        unseen = ended[columns[1, release[ended]] > 0]
        if len(unseen):
            missed = columns[:, release[unseen]]
            missed[1] = -columns[1, unseen]
            columns = np.insert(columns, release[unseen], missed, axis=1)
            release = releases(*columns[:2])
        return columns, release

    def _add_call_peaks(self, time: Ints, level: Ints, owners: Ownership) -> tuple[Events, Ints]:
        spans = owners.spans
        calls = spans.compress(owners.is_call | (spans["row"] == RowTree.UNATTRIBUTED_INDEX))
        first = np.searchsorted(time, calls["start"])
        last = np.searchsorted(time, calls["end"])
        highest = highest_between(level, first, last)
        base = level[first]

        running = {}
        for i in np.flatnonzero((calls["start"] < owners.start) | (calls["end"] == OPEN)):
            key = tuple(int(calls[name][i]) for name in ("thread", "row", "start"))
            # A call with no record began before the first event, at level 0.
            fresh = base[i] if calls["start"][i] >= owners.start else 0
            base[i], before = self._running.get(key, (fresh, fresh))
            highest[i] = max(highest[i], before)
            if calls["end"][i] == OPEN:
                running[key] = int(base[i]), int(highest[i])
        self._running = running
        np.maximum.at(self.peak, calls["row"], (highest - base).astype(np.float64))
        return calls, highest - base

    def _add_held(self, blocks: Blocks, tree: Hierarchy) -> Ints:
        """Returns `Blocks.fullest_pass`."""
        fullest = np.full(tree.size, -1)
        for passes, held in blocks.held_at_passes(tree, np.arange(len(blocks.backward_moments))):
            higher = held.max(axis=1) > self.held
            fullest = np.where(higher, passes[held.argmax(axis=1)], fullest)
            self.held = np.maximum(self.held, held.max(axis=1))
        return fullest

    def _add_activations(self, blocks: Blocks, tree: Hierarchy) -> None:
        """A block that no backward pass frees, as in a leak, counts for its first pass only."""
        models = (tree.depth == 1) & tree.is_kind("module", "compiled", "scripted")
        wanted = np.flatnonzero(blocks.forward & tree.inherited(models)[blocks.row])
        moments, size, release = (
            blocks.backward_moments,
            blocks.size[wanted],
            blocks.release[wanted],
        )
        first = moments.searchsorted(wanted, side="right")
        once = first + (blocks.time[wanted] > self._last_pass)
        last = np.where(release == NEVER, once, moments.searchsorted(release, side="right"))
        last = np.minimum(last, len(moments))
        held = summed(first, last, size, len(moments))
        self.activation_bytes = max(self.activation_bytes, held.max())
        self._last_pass = int(blocks.backward_times[-1])


def thinned(curve: Ints) -> Ints:
    """Keep the lowest and the highest point of each slice of time, and the last point."""
    if curve.shape[1] <= MAX_POINTS:
        return curve
    time, level, _ = curve
    edges = np.linspace(time[0], time[-1], MAX_POINTS // 2 - 1, endpoint=False).astype(np.int64)
    starts = np.unique(np.searchsorted(time, edges))
    counts = np.diff(starts, append=len(time))
    keep = [np.array([len(time) - 1])]
    for extreme in (np.minimum, np.maximum):
        hits = np.flatnonzero(level == np.repeat(extreme.reduceat(level, starts), counts))
        keep.append(hits[np.searchsorted(hits, starts)])
    return curve[:, np.unique(np.concatenate(keep))]
