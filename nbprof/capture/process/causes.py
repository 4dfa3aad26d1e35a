"""Looks, at the end of a cell whose memory grew, for what took it and what keeps it."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from nbprof.attribution.lines.owners import NO_LINE, Site
from nbprof.attribution.memory.survivors import Live
from nbprof.attribution.recording import Floats
from nbprof.attribution.table import Table
from nbprof.capture.carried_code import CarriedCode
from nbprof.capture.modules.variables import Variables
from nbprof.capture.options import Options
from nbprof.capture.process import system
from nbprof.capture.process.search import Found, Search, holders
from nbprof.capture.process.source import ProcessSource
from nbprof.model.memory import Garbage, Holder, MemoryCauses, Untracked
from nbprof.model.summary import BY_KERNELS
from nbprof.model.table import Columns
from nbprof.units import NS_PER_MS

#: Tensors that pile up count from this size, and memory outside torch from this.
LEAK_BYTES, UNTRACKED_BYTES = 2**20, 64 * 2**20
#: Garbage counts from this share of the peak.
GARBAGE_SHARE = 0.25
#: malloc ordinarily keeps up to this many times the tensors' peak.
_SLACK_FACTOR = 2
#: A holder is named from this share of a leak.
_HOLDER_SHARE = 0.2


class Inquiry:
    """`steps` has the columns of `Profile.steps`, and `sites` the lines that ran, by number."""

    def __init__(
        self,
        source: ProcessSource,
        table: Table,
        steps: Columns,
        variables: Variables,
        options: Options,
        code: CarriedCode,
        sites: dict[int, Site],
    ) -> None:
        self.source, self.table, self.variables, self.code = source, table, variables, code
        self._steps, self._options, self._sites = steps, options, sites

    def causes(self, may_collect: bool) -> MemoryCauses:
        """It searches the user's objects only if memory grew."""
        causes = MemoryCauses(untracked=self._untracked())
        collected = dict(self.source.survivors.collected)
        leaks = {x: live for x in self.table.summary.memory if (live := self._leaked(x))}
        if leaks or (causes.untracked and causes.untracked.is_kept):
            search = Search()
            found = search.follow(self.variables.named()) + search.follow(self.variables.history())
            is_cut_short = search.is_cut_short
            del search
            for device, live in leaks.items():
                kept = _among(found, live)
                known = sum(one.block.size for one in kept)
                least = _HOLDER_SHARE * (known if is_cut_short else live.size.sum())
                causes.holders += [holder for holder in holders(kept) if holder.bytes >= least]
                if known < live.size.sum() / 2 and not is_cut_short and may_collect:
                    waiting = _waiting_garbage(live, kept, self.table.shape.size)
                    collected[device] = max(waiting, collected.get(device, waiting), key=np.sum)
            if untracked := causes.untracked:
                untracked.holder = _holder_of_arrays(found, untracked.bytes)
        for device, by_row in collected.items():
            budget, size = self.table.summary.memory.get(device), float(by_row.sum())
            if budget and size >= max(LEAK_BYTES, GARBAGE_SHARE * budget.peak_bytes):
                causes.garbage = Garbage(device, size, self.table.paths[by_row.argmax()])
        return causes

    def growth(self, device: str) -> float:
        """How far the tensors' level rose over the steps, if it went on rising, and else 0."""
        live = self._steps.get(f"{device}_live_bytes", ())
        # The last step has the end of the cell, and a first one makes the optimizer's state.
        if len(live) < 3 or len(live := live[:-1][~np.isnan(live[:-1])]) < 2:
            return 0.0
        middle = live[len(live) // 2 - (len(live) == 2)]
        is_rising = live[-1] - middle >= (live[-1] - live[0]) / 8
        return float(live[-1] - live[0]) if is_rising and live[-1] - live[0] >= LEAK_BYTES else 0.0

    def _leaked(self, device: str) -> Live | None:
        """If the level kept rising, the blocks that are left of the steps between the outer two."""
        if not self.growth(device):
            return None
        live, starts = self.source.survivors.live(device), self._steps["start_ms"] * NS_PER_MS
        wanted = (live.time >= starts[1]) & (live.time < starts[-1])
        return Live(*(column[wanted] for column in live)) if wanted.any() else None

    @property
    def last_step_start(self) -> float:
        """In nanoseconds."""
        return float(self._steps["start_ms"][-1]) * NS_PER_MS if self._steps else 0.0

    def _sees_all_tensors(self) -> bool:
        """Whether every tensor in the host's memory was counted, and no event was kept beside."""
        table, options = self.table, self._options
        if options.steps is not None or options.keep_events or "cpu" not in table.summary.memory:
            return False
        # Devices without a tracer may keep their tensors in the process.
        return table.summary.device_timing == BY_KERNELS and not table.has_unseen_rows("memory")

    def _untracked(self) -> Untracked | None:
        totals = self.source.totals
        if totals.peak_growth < UNTRACKED_BYTES or not self._sees_all_tensors():
            return None
        tensors, loaded = self.table.totals.memory["cpu"], 0
        if self.source.allocator.devices():
            # A device's runtime takes hundreds of MiB of the host for the kernels of a first step.
            first = totals.first_step_growth
            loaded = totals.peak_growth if first is None else first
        least = max(UNTRACKED_BYTES, tensors.peak_bytes / 2)
        slack = _SLACK_FACTOR * tensors.peak_bytes
        kept = totals.growth - loaded - max(tensors.level, 0)
        free = malloc.free_bytes if kept >= least and (malloc := system.malloc()) else None
        passing = totals.peak_growth - loaded - tensors.peak_bytes
        if kept - (slack if free is None else min(slack, free)) >= least:
            found, takers = Untracked(float(kept), is_kept=True), totals.takers
        elif passing - slack >= least:
            found, takers = Untracked(float(passing), is_kept=False), totals.peak_takers
        else:
            return None

        if count := takers.clearest():
            self._place(found, count)
        found.is_fragmented = found.is_kept and (free or 0) >= 0.8 * kept
        return found

    def _place(self, found: Untracked, count: Counter[tuple[int, int]]) -> None:
        """Name the deepest row that took most of it, and that row's own line if one did.

        What was released elsewhere may have been theirs, so it is held against them.
        """
        shape, growth = self.table.shape, count.total()
        own = np.bincount([row for row, _ in count], list(count.values()), shape.size)
        taken, released = shape.total(own), shape.total(own.clip(max=0))
        kept = taken + released[0] - released
        kept[0] = own[0] + released[0] - min(own[0], 0)
        took_most = (kept > growth / 2) & (taken <= 2 * growth)
        if not took_most.any():
            return
        row = int(np.where(took_most, shape.depth, -1).argmax())
        found.path = self.table.paths[row]
        lines = Counter({site: size for (other, site), size in count.items() if other == row})
        for site, size in lines.most_common(1):
            if site != NO_LINE and taken[row] / 4 < size - (-lines).total() and size <= 2 * growth:
                file, found.line = self._sites[site].file, self._sites[site].line
                found.file = self.code.name(file)


def _among(found: Iterable[Found], live: Live) -> list[Found]:
    addresses = set(live.address.tolist())
    return [one for one in found if one.block.key in addresses and not one.is_array]


def _holder_of_arrays(found: list[Found], size: float) -> Holder | None:
    """Which arrays are new cannot be told, so it is the holder of about as much."""
    candidates = holders(one for one in found if one.is_array)
    near = [holder for holder in candidates if size / 2 <= holder.bytes <= 2 * size]
    return min(near, key=lambda holder: abs(holder.bytes - size), default=None)


def _waiting_garbage(live: Live, kept: list[Found], rows: int) -> Floats:
    """By row, the blocks that no variable keeps and that a young collection frees. It runs one."""
    tensors = [x for age in (0, 1) for x in gc.get_objects(age) if issubclass(type(x), Tensor)]
    found = Search().follow((weakref.ref(tensor), tensor) for tensor in tensors)
    del tensors
    gc.collect(1)
    gone = {one.block.key for one in found if one.place.key() is None}  # type: ignore[operator]
    wanted = np.isin(live.address, list(gone - {one.block.key for one in kept}))
    return np.bincount(live.row[wanted], live.size[wanted], rows).astype(np.float64)
