"""Turns a ledger's totals into the frames of a `Profile`."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from nbprof import schema
from nbprof.analysis.details import detail_columns, objects, parts
from nbprof.analysis.hierarchy import Hierarchy
from nbprof.analysis.intervals import appended
from nbprof.analysis.ledger import Ledger
from nbprof.analysis.timeline import KEPT_SPANS, SpanSample, memory_columns, span_columns
from nbprof.recording import Bools, Floats
from nbprof.rows import RowTree
from nbprof.summary import MemoryBudget, Summary
from nbprof.units import NS_PER_MS, format_ms

Columns = dict[str, Any]
_ROW_FIELDS = ("name", "type", "sealed", "uncounted", "inputs", "outputs", "source", "extra_repr")


class Table:
    """The finished rows. Groups of columns named in `summary.missing` are left missing.

    `unseen` marks rows whose memory and operators were not recorded.
    """

    def __init__(self, ledger: Ledger, summary: Summary) -> None:
        self._ledger, self.summary = ledger, summary
        self._shape = shape = Hierarchy(ledger.tree)
        self._rows = ledger.tree.rows[: shape.size]
        paths = ledger.tree.paths()
        #: By row index.
        self.paths = objects(map(paths.get, range(shape.size)))
        self.calls = self._own("calls").astype(np.int64)
        # One pass reads every row's fields: on a large model, each pass waits for memory.
        fields = zip(*map(attrgetter(*_ROW_FIELDS), self._rows), strict=True)
        self._of = dict(zip(_ROW_FIELDS, fields, strict=True), path=self.paths)
        self.calls -= np.array(self._of["uncounted"])
        self.calls[RowTree.ROOT_INDEX] = 1

        active = self._own("calls") + self._own("nodes") + self._own("launches")
        self.ran: Bools = shape.total(active + self._own("cpu_fwd") + self._own("cpu_bwd")) > 0
        self.ran[RowTree.ROOT_INDEX] = True
        self.unseen: Bools = np.zeros(shape.size, dtype=bool)
        self._absent = np.full(shape.size, np.nan)
        self._kinds = shape.kinds()
        idle = shape.is_kind("module") & (self.calls == 0)
        self._kinds[idle] = np.where(self.ran[idle], "container", "uncalled")

        # The inside of a compiled module was not seen, which is not the same as not called.
        inside = shape.inherited(np.array(self._of["sealed"]))[shape.parent]
        shown = self.ran | (shape.is_kind("module") & ~inside)
        order = np.fromiter(paths, np.int64, len(paths))
        last = RowTree.UNATTRIBUTED_INDEX
        order = appended(order[(order < shape.size) & (order != last)], last)
        self._order = order[shown[order]]

    def _own(self, name: str) -> Floats:
        return self._ledger.sums.own(name, self._shape.size)

    def total(self, name: str) -> Floats:
        """One of the ledger's sums, with children, by row index."""
        return self._shape.total(self._own(name))

    def frames(self, has_params: bool) -> dict[str, Any]:
        """Every frame, as `Profile` takes it. Also completes the summary."""
        missing, ledger = self.summary.missing, self._ledger
        rows, order, has_cuda = self._rows, self._order, "cuda" not in missing
        figures = self._parameters() if has_params else {}
        for device in schema.DEVICES:
            if device not in missing:
                figures |= self._times(device)
            if self._has_memory(device):
                figures |= self._memory(device)
        if "flops" not in missing:
            figures["flops"] = self._seen(self.total("flops"))
        parents = self.paths[self._shape.parent]
        parents[RowTree.ROOT_INDEX] = None
        table = {
            "path": self.paths,
            "parent": parents,
            "name": objects(self._of["name"]),
            "depth": self._shape.depth,
            "type": objects(self._of["type"]),
            "kind": self._kinds,
            "calls": self.calls,
            "input_shapes": parts(self._of["inputs"], 0),
            "output_shapes": parts(self._of["outputs"], 0),
            **figures,
        }
        place = np.zeros(len(rows), dtype=np.int64)
        place[order] = np.arange(len(order))
        self._summarise()
        curves = {device: ledger.memory[device].curve for device in self.summary.memory}
        return {
            "df": {name: table.get(name, self._absent)[order] for name in schema.TABLE},
            "details": partial(detail_columns, ledger.sums, self._shape, self._of, order, has_cuda),
            "ops": partial(
                ledger.operators.columns, self.paths, place, "flops" not in missing, has_cuda
            ),
            "timeline": partial(span_columns, self._samples(), self.paths),
            "memory_timeline": partial(memory_columns, curves, self.paths),
        }

    def notes(self) -> list[str]:
        """What the figures themselves show may mislead. Call it after `frames`."""
        notes = []
        charged_ms = float((self._own("cpu_fwd") + self._own("cpu_bwd")).sum()) / NS_PER_MS
        wall_ms = self._ledger.wall_ns / NS_PER_MS
        if charged_ms > wall_ms * 1.001:
            notes.append(
                f"Threads overlapped, so the rows add up to {format_ms(charged_ms)} of host "
                f"time, more than the {format_ms(wall_ms)} of wall time."
            )
        if self._own("nodes")[RowTree.UNATTRIBUTED_INDEX]:
            notes.append(
                "Some backward work belongs to a forward pass that was not recorded, such as one "
                "made before profiling began. It is in the unattributed row."
            )
        if self._own("cuda_fwd")[RowTree.UNATTRIBUTED_INDEX]:
            notes.append(
                "Some GPU work has no launch call, most likely because it was launched before "
                "recording began. It is in the unattributed row."
            )
        routine = [*self.summary.missing.values(), self.summary.timeline_note]
        return notes + [note for note in dict.fromkeys(routine) if note]

    def _seen(self, values: Floats) -> Floats:
        return np.where(self.unseen, np.nan, values)

    def _times(self, device: str) -> Columns:
        own = [self._own(f"{device}_{phase}") for phase in ("fwd", "bwd")]
        forward, backward = map(self._shape.total, own)
        figures = {"": forward + backward, "_self": sum(own), "_fwd": forward, "_bwd": backward}
        return {f"{device}{part}_ms": values / NS_PER_MS for part, values in figures.items()}

    def _has_memory(self, device: str) -> bool:
        return not {"memory", f"{device}_memory"} & self.summary.missing.keys()

    def _memory(self, device: str) -> Columns:
        shape, memory = self._shape, self._ledger.memory[device]
        memory.grow(shape.size)
        peak = np.where(self.calls > 0, memory.peak, shape.highest(memory.peak))
        peak[RowTree.ROOT_INDEX] = memory.peak_bytes
        figures = {"alloc": shape.total(memory.alloc), "freed": shape.total(memory.freed)}
        figures["peak"] = peak
        if memory.has_owners:
            figures |= {"at_peak": shape.total(memory.at_peak), "held": shape.highest(memory.held)}
        return {f"{device}_{part}_bytes": self._seen(values) for part, values in figures.items()}

    def _parameters(self) -> Columns:
        held = [(param, row) for row in self._rows for param in row.params]
        holders = Counter(param[0] for param, _ in held)
        tied: dict[Any, set[int]] = defaultdict(set)
        if len(holders) < len(held):
            for param, row in held:
                if holders[param[0]] > 1:
                    tied[param].update(above.index for above in row.lineage())
            held = [pair for pair in held if pair[0] not in tied]
        rows = np.array([row.index for _, row in held], dtype=np.int64)
        columns = {}
        for name, field in (("params", 1), ("param_bytes", 2)):
            own = np.bincount(rows, [param[field] for param, _ in held], self._shape.size)
            columns[name] = self._shape.total(own.astype(np.float64))
            for param, above in tied.items():
                columns[name][list(above)] += param[field]
        return columns

    def _summarise(self) -> None:
        summary, ledger = self.summary, self._ledger
        summary.wall_ms = ledger.wall_ns / NS_PER_MS
        summary.steps = count_steps(self._shape, self.calls)
        if "cuda" not in summary.missing:
            busy = sorted(ledger.gpu_busy_ns.items())
            summary.gpu_busy_ms = {f"cuda:{gpu}": time / NS_PER_MS for gpu, time in busy}
        for device, memory in ledger.memory.items():
            if self._has_memory(device):
                summary.memory[device] = MemoryBudget(
                    peak_bytes=float(memory.peak_bytes),
                    peak_ms=memory.peak_time / NS_PER_MS,
                    peak_path=self.paths[memory.peak_row],
                    activation_bytes=float(memory.activation_bytes) if memory.has_owners else None,
                )
        seen, kept = sum(s.seen for s in self._samples()), sum(s.kept for s in self._samples())
        if seen > kept:
            summary.timeline_note = (
                f"The timeline keeps {kept:,} of {seen:,} spans: the first {KEPT_SPANS:,} and the "
                f"{KEPT_SPANS:,} longest others, for the host and the GPUs each. The table counts "
                "them all."
            )

    def _samples(self) -> list[SpanSample]:
        timeline = self._ledger.timeline
        return [timeline[device] for device in timeline if device not in self.summary.missing]


def count_steps(shape: Hierarchy, calls: Any) -> int:
    """Optimizer steps or, without any, the calls of the most-called outermost module."""
    optimizers = shape.is_kind("optimizer")
    if optimizers.any():
        return int(calls[optimizers].max())
    called = (calls > 0) & shape.is_kind(*schema.MODULE_KINDS)
    return int(calls[shape.outermost(called)].max(initial=0))
