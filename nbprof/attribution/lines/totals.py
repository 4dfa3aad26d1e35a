"""Time, kernels and memory, totalled by the row and the line that they belong to."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nbprof.attribution.accumulator import Accumulator, Batch
from nbprof.attribution.backward_owners import BackwardOwners
from nbprof.attribution.hierarchy import Hierarchy, Sums
from nbprof.attribution.lines.owners import NO_LINE, LineOwners, Sites, last_of_thread, learn_makers
from nbprof.attribution.memory.blocks import Blocks
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import UNKNOWN, Bools, Floats, Ints, Names, Recording
from nbprof.units import NS_PER_MS

_SITES = 2**32


class LineTotals(Accumulator):
    """Running totals for `Profile.lines`. An entry is a row, a site, and whether it claims."""

    name = "lines"

    def __init__(self) -> None:
        self.sites = Sites()
        self._makers = BackwardOwners()
        self._entries = Names()
        # By column name and entry. Times are nanoseconds.
        self._sums = Sums()
        # By device, the entries of the blocks that are live.
        self._live: dict[str, Ints] = {}

    def add(self, batch: Batch) -> None:
        recording, owners = batch.recording, batch.owners
        found = self._add_hits(recording, owners, batch.shape)
        self._add_host_time(found, batch.idles)
        kernels = recording.kernels.compress(recording.kernels["thread"] != UNKNOWN)
        launches = owners.position(kernels["thread"], kernels["launch"])
        self._add_time("cuda", found, launches, kernels["end"] - kernels["start"])
        for device, of_device in batch.blocks.items():
            self._add_memory(device, of_device, found)

    def add_early(self, batch: Batch, threads: list[int], again: Ownership) -> None:
        recording, now, shape, idles = batch.recording, batch.owners, batch.shape, batch.idles
        lines = recording.lines
        theirs = np.isin(lines["thread"], threads)
        self._add_hits(replace(recording, lines=lines[theirs]), now, shape)
        self._add_host_time(LineOwners(recording, now, shape, self._makers), idles)
        kept = replace(recording, lines=lines[~theirs | last_of_thread(lines)])
        self._add_host_time(LineOwners(kept, again, shape, self._makers), idles, -1)

    def _add_hits(self, recording: Recording, owners: Ownership, shape: Hierarchy) -> LineOwners:
        learn_makers(self._makers, recording.lines)
        found = LineOwners(recording, owners, shape, self._makers)
        self._sums.add("hits", self._entries_of(*found.hits(), claimed=True))
        return found

    def _add_host_time(self, found: LineOwners, idles: Bools, sign: int = 1) -> None:
        start, _, length = found.rows.host_pieces(idles, found.changes)
        self._add_time("cpu", found, start, sign * length)

    def _add_time(self, device: str, found: LineOwners, positions: Ints, time: Ints) -> None:
        rows, phases, sites, claimed = found.running_at(positions)
        entries = self._entries_of(rows, sites, claimed)
        self._sums.add(f"{device}_fwd_ms", entries, time * (1 - phases))
        self._sums.add(f"{device}_bwd_ms", entries, time * phases)

    def _add_memory(self, device: str, blocks: Blocks, found: LineOwners) -> None:
        new, size = slice(blocks.older, None), blocks.size
        positions = found.rows.position(blocks.thread[new], blocks.time[new])
        rows, _, sites, claimed = found.running_at(positions)
        made = self._entries_of(rows, np.where(size[new] > 0, sites, NO_LINE), claimed)
        entries = np.concatenate([self._live.get(device, made[:0]), made])
        self._live[device] = entries[blocks.survives]
        self._sums.add(f"{device}_alloc_bytes", made, np.maximum(size[new], 0))

        if blocks.peak_moment is not None:
            live = blocks.live_at(blocks.peak_moment + 1)
            everywhere = np.ones(len(self._entries), dtype=bool)
            self._replace(f"{device}_at_peak_bytes", everywhere, entries[live], size[live])
        if blocks.fullest_pass is not None:
            # Each row's lines are taken at the backward pass that gave the row its own figure.
            renewed = blocks.fullest_pass >= 0
            moment = blocks.backward_moments[blocks.fullest_pass[blocks.row]]
            held = blocks.forward & renewed[blocks.row] & blocks.live_at(moment)
            outdated = renewed[self.entries()[0]]
            self._replace(f"{device}_held_bytes", outdated, entries[held], size[held])

    def _replace(self, name: str, outdated: Bools, entries: Ints, amounts: Ints) -> None:
        gone = np.flatnonzero(outdated)
        self._sums.add(name, gone, -self._sums.own(name, len(outdated))[gone].astype(np.int64))
        self._sums.add(name, entries, amounts)

    def _entries_of(self, rows: Ints, sites: Ints, claimed: Bools | bool) -> Ints:
        keys, group = np.unique(2 * (rows * _SITES + sites) + claimed, return_inverse=True)
        numbers = np.array([self._entries[key] for key in keys.tolist()], dtype=np.int64)
        return numbers[group]

    def entries(self) -> tuple[Ints, Ints, Bools]:
        """The row and the site of each entry, and whether that site claims it."""
        keys = np.fromiter(self._entries, np.int64, len(self._entries))
        rows, sites = np.divmod(keys // 2, _SITES)
        return rows, sites, (keys % 2 == 1) & (sites != NO_LINE)

    def figure(self, column: str) -> Floats:
        """One of the columns of `Profile.lines`, by entry."""
        sums = self._sums.own(column, len(self._entries))
        return sums / NS_PER_MS if column.endswith("_ms") else sums
