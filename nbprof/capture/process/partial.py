"""Keeps what a running capture has so far on disk, for the case that the process is killed."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

from nbprof.attribution.backward_owners import BackwardOwners
from nbprof.attribution.hierarchy import Hierarchy, grown
from nbprof.attribution.memory.levels import thinned
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import Ints, Recording
from nbprof.attribution.rows import RowTree
from nbprof.attribution.totals import Totals
from nbprof.capture.call_log import CallLog
from nbprof.capture.process import system
from nbprof.formats.journal import Journal, Moment, Snapshot
from nbprof.model import schema
from nbprof.units import NS_PER_MS

#: The rows are written anew no more often than this, and in no more than this share of the time.
_INTERVAL_S, _SHARE = 1.0, 0.005


class PartialProfile:
    """It runs on the watcher's thread. `so_far` is `ProcessSource._so_far`."""

    def __init__(
        self, log: CallLog, totals: Totals, so_far: Callable[[], tuple[Recording, Ints]]
    ) -> None:
        self._log, self._totals, self._so_far = log, totals, so_far
        self._journal = Journal()
        self._due = self._origin = 0.0
        self._rows = 0

    def update(self, resident: int) -> None:
        """Add this moment, after the rows if those are due or lack the one that is running."""
        log, now = self._log, time.monotonic()
        row = log.main.top[0].index
        # While the cell's thread has the lock, it is changing the rows or summing them.
        if (now >= self._due or row >= self._rows) and log.lock.acquire(blocking=False):
            began = time.thread_time()
            try:
                snapshot = None if log.ended else self._snapshot()
            finally:
                log.lock.release()
            if snapshot:
                self._journal.replace(snapshot)
                self._origin, self._rows = now - snapshot.wall_ms / 1e3, len(snapshot.parents)
                self._due = now + max(_INTERVAL_S, (time.thread_time() - began) / _SHARE)
        if row < self._rows:
            self._journal.append(Moment((now - self._origin) * 1e3, resident, row))

    def remove(self) -> None:
        self._journal.remove()

    def _snapshot(self) -> Snapshot:
        totals, (recording, resident) = self._totals, self._so_far()
        shape, owners = Hierarchy(totals.tree), Ownership(recording, BackwardOwners())
        _, spans, length = owners.host_pieces(shape.is_kind("root"))
        rows, phases = owners.owner_of_span(spans)
        calls = owners.spans[owners.is_call & (owners.spans["start"] >= recording.start)]
        unflushed = {
            "calls": np.bincount(calls["row"], minlength=shape.size),
            "cpu_fwd_ms": np.bincount(rows, length * (1 - phases), shape.size),
            "cpu_bwd_ms": np.bincount(rows, length * phases, shape.size),
        }
        own = {name: totals.sums.own(name, shape.size) + more for name, more in unflushed.items()}
        own["calls"][RowTree.ROOT_INDEX] = 1
        for name in ("cpu_fwd_ms", "cpu_bwd_ms"):
            own[name] /= NS_PER_MS
        curves = {}
        for device in schema.DEVICES:
            if (memory := totals.memory[device]).events:
                curves[device] = memory.curve.tolist()
                for name in ("alloc", "freed", "peak", *["at_peak"] * memory.has_owners):
                    own[f"{device}_{name}_bytes"] = grown(getattr(memory, name), shape.size).copy()
                own[f"{device}_peak_bytes"][RowTree.ROOT_INDEX] = memory.peak_bytes
        paths = totals.tree.paths()
        return Snapshot(
            wall_ms=recording.end / NS_PER_MS,
            summed_ms=recording.start / NS_PER_MS,
            steps=self._log.steps.counter.count,
            limit=system.limit(),
            order=list(paths),
            parents=shape.parent.tolist(),
            labels=[(paths.get(x.index, ""), x.name, x.type, x.kind) for x in totals.tree.rows],
            own={name: values.tolist() for name, values in own.items()},
            resident=thinned(np.vstack([resident, resident[:1]]))[:2].tolist(),
            tensors=curves,
        )
