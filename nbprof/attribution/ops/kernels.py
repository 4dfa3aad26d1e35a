"""The GPUs' time, by the row that launched each kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from nbprof.attribution.accumulator import Accumulator, Batch
from nbprof.attribution.ops.operators import OperatorTotals, kernel_runs
from nbprof.attribution.recording import COMMUNICATION_KERNEL, UNKNOWN
from nbprof.attribution.rows import RowTree
from nbprof.attribution.timeline import SpanSample
from nbprof.units import NS_PER_MS

if TYPE_CHECKING:
    from nbprof.attribution.table import Table


class KernelTotals(Accumulator):
    """`operators` lists the kernels beside the operators."""

    name = "cuda"

    def __init__(self, operators: OperatorTotals, timeline: SpanSample) -> None:
        self._operators, self._timeline = operators, timeline
        self._busy_ns: Counter[int] = Counter()

    def add(self, batch: Batch) -> None:
        recording, owners = batch.recording, batch.owners
        batch.sums.add("lost", owners.owner(recording.lost["thread"], recording.lost["launch"])[0])
        if not len(kernels := recording.kernels):
            return
        start, end, device = kernels["start"], kernels["end"], kernels["device"]
        launched = kernels["thread"] != UNKNOWN
        rows, phases = owners.owner(kernels["thread"], kernels["launch"])
        rows, phases = np.where(launched, rows, RowTree.UNATTRIBUTED_INDEX), phases * launched
        when = np.where(launched, kernels["launch"], start)
        batch.count_time("cuda", when, rows, phases, end - start)
        batch.count("launches", when, rows)
        talks = np.array([bool(COMMUNICATION_KERNEL.search(name)) for name in recording.names])
        batch.count("cuda_comm_ms", when, rows, (end - start) * talks[kernels["name"]])
        self._operators.add_runs(batch, kernel_runs(recording, rows, phases)._replace(start=when))
        self._timeline.add(start, end, rows, phases, device, kernels["stream"])
        for gpu in np.unique(device).tolist():
            on = np.flatnonzero(device == gpu)
            on = on[start[on].argsort(kind="stable")]
            # What each kernel adds to the time that those before it cover.
            reach = np.maximum.accumulate(end[on])
            busy = reach - np.maximum(start[on], np.append(start[on][0], reach[:-1]))
            self._busy_ns[gpu] += int(busy.sum())
            batch.count("busy_ms", when[on], rows[on], busy)

    def summarise(self, table: Table) -> None:
        if "cuda" not in table.summary.missing:
            busy = sorted(self._busy_ns.items())
            kind = table.summary.accelerator
            table.summary.gpu_busy_ms = {f"{kind}:{gpu}": time / NS_PER_MS for gpu, time in busy}

    def notes(self, table: Table) -> Iterator[str]:
        if "cuda" not in table.summary.missing and table.own("lost").any():
            yield _lost_note(table)
        if table.own("cuda_fwd_ms")[RowTree.UNATTRIBUTED_INDEX]:
            yield (
                "Some GPU work has no launch call, most likely because it was launched before "
                "recording began. It is in the unattributed row."
            )


def _lost_note(table: Table) -> str:
    lost = table.own("lost").astype(np.int64)
    rows = np.argsort(-lost, kind="stable")[: np.count_nonzero(lost)]
    places = [f"{lost[row]:,} in {table.paths[row]}" for row in rows[:5]]
    if len(rows) > len(places):
        places.append(f"{lost[rows[5:]].sum():,} in {len(rows) - len(places):,} other rows")
    count, reported = int(lost.sum()), int(table.own("launches").sum())
    return (
        f"{count:,} of {count + reported:,} launched kernels {'was' if count == 1 else 'were'} "
        f"never reported: {', '.join(places)}. Their time is lost, so the "
        f"{table.summary.device_name()} times of those rows are too low."
    )
