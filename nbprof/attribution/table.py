"""Turns totals into a profile's frames."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from nbprof.attribution.details import detail_figures, objects, row_facts
from nbprof.attribution.hierarchy import Hierarchy
from nbprof.attribution.intervals import appended
from nbprof.attribution.recording import Bools, Floats
from nbprof.attribution.rows import RowTree
from nbprof.attribution.timeline import KEPT_SPANS, SpanSample, memory_columns, span_columns
from nbprof.attribution.totals import Totals, count_steps
from nbprof.model import schema
from nbprof.model.summary import MemoryBudget, Summary
from nbprof.units import NS_PER_MS, format_ms, listed

Columns = dict[str, Any]
#: The parts whose faults cost whole columns.
_GROUPS = {
    "cuda": "CUDA times",
    "cpu_memory": "CPU memory figures",
    "cuda_memory": "CUDA memory figures",
    "flops": "operators and FLOPs",
    "steps": "steps",
}


class Table:
    """The finished rows. Groups of columns named in `summary.missing` are left missing.

    `unseen` marks rows whose memory and operators were not recorded.
    """

    def __init__(self, totals: Totals, summary: Summary) -> None:
        self._totals, self.summary = totals, summary
        for part in _GROUPS.keys() & totals.faults.keys():
            summary.missing[part] = f"The {_GROUPS[part]} are missing."
        self._shape = shape = Hierarchy(totals.tree)
        self._rows = totals.tree.rows
        paths = totals.tree.paths()
        #: By row index.
        self.paths = objects(map(paths.get, range(shape.size)))
        self.calls = self._own("calls").astype(np.int64)
        self.calls[RowTree.ROOT_INDEX] = 1

        active = self._own("calls") + self._own("nodes") + self._own("launches")
        self.ran: Bools = (
            shape.total(active + self._own("cpu_fwd_ms") + self._own("cpu_bwd_ms")) > 0
        )
        self.ran[RowTree.ROOT_INDEX] = True
        self.unseen: Bools = np.zeros(shape.size, dtype=bool)
        self._kinds = shape.kinds()
        idle = shape.is_kind("module") & (self.calls == 0)
        self._kinds[idle] = np.where(self.ran[idle], "container", "uncalled")

        # The inside of a compiled module was not seen, which is not the same as not called.
        inside = shape.inherited(np.array([row.sealed for row in self._rows]))[shape.parent]
        shown = self.ran | (shape.is_kind("module") & ~inside)
        order = np.fromiter(paths, np.int64, len(paths))
        last = RowTree.UNATTRIBUTED_INDEX
        order = appended(order[order != last], last)
        self._order = order[shown[order]]

    def _own(self, name: str) -> Floats:
        return self._totals.sums.own(name, self._shape.size)

    def total(self, name: str) -> Floats:
        """One of the sums, with children, by row index."""
        return self._shape.total(self._own(name))

    def frames(self, has_params: bool) -> dict[str, Columns]:
        """Every frame, as `ProfileData` takes it. Also completes the summary."""
        missing, totals, shape = self.summary.missing, self._totals, self._shape
        parents = self.paths[shape.parent]
        parents[RowTree.ROOT_INDEX] = None
        measured = {
            "path": self.paths,
            "parent": parents,
            "depth": shape.depth,
            "kind": self._kinds,
            "calls": self.calls,
            "flops": self._own("flops"),
            **row_facts(self._rows),
        }
        with totals.faults.contain("sizes"):
            measured |= self._parameters() if has_params else {}
        for device in schema.DEVICES:
            measured |= self._times(device) | self._memory(device)
        place = np.zeros(shape.size, dtype=np.int64)
        place[self._order] = np.arange(len(self._order))
        self._summarise()
        curves = {device: totals.memory[device].curve for device in self.summary.memory}
        frames = {"df": self._finished(schema.TABLE, measured)}
        with totals.faults.contain("details"):
            measured |= detail_figures(totals.sums, shape)
            frames["details"] = self._finished(schema.DETAILS, measured)
        with totals.faults.contain("operators"):
            has_flops, has_cuda = "flops" not in missing, "cuda" not in missing
            frames["ops"] = totals.operators.columns(self.paths, place, has_flops, has_cuda)
        with totals.faults.contain("timelines"):
            frames["timeline"] = span_columns(self._samples(), self.paths)
            frames["memory_timeline"] = memory_columns(curves, self.paths)
        with totals.faults.contain("steps"):
            frames |= (
                totals.parts.frames(self.paths, missing) if "steps" not in totals.faults else {}
            )
        for part, follower in totals.followers.items():
            with totals.faults.contain(part):
                frames |= follower.frames(self.paths)
        return frames

    def _finished(self, names: Iterable[str], measured: Columns) -> Columns:
        """Roll each row's own figures up the tree as their columns declare, in tree order."""
        shape, columns = self._shape, {}
        for name in names:
            column, values = schema.COLUMNS[name], measured.get(name)
            if values is None or not self._is_measured(name):
                values = np.full(shape.size, None if column.type is str else np.nan)
            elif column.rollup is schema.Rollup.SUM:
                values = shape.total(values)
            elif column.rollup is schema.Rollup.PEAK:
                values = np.where(self.calls > 0, values, shape.highest(values))
            if {"memory", "flops"}.intersection(column.needs):
                values = np.where(self.unseen, np.nan, values)
            # Summed as whole nanoseconds, times add up exactly.
            columns[name] = (
                values[self._order] / NS_PER_MS if column.unit == "ms" else values[self._order]
            )
        return columns

    def notes(self) -> list[str]:
        """What the figures themselves show may mislead. Call it after `frames`."""
        notes = [
            f"nbprof hit a fault of its own, so the {_GROUPS.get(part, part)} "
            f"{'are missing' if part in _GROUPS else 'may be incomplete'}: {fault}."
            for part, fault in self._totals.faults.items()
        ]
        if "flops" not in self.summary.missing:
            notes += [text.format(listed(ops, 20)) for text, ops in self._totals.operators.gaps()]
        if "cuda" not in self.summary.missing and self._own("lost").any():
            notes.append(self._lost_note())
        charged_ms = float((self._own("cpu_fwd_ms") + self._own("cpu_bwd_ms")).sum()) / NS_PER_MS
        wall_ms = self._totals.wall_ns / NS_PER_MS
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
        if self._own("cuda_fwd_ms")[RowTree.UNATTRIBUTED_INDEX]:
            notes.append(
                "Some GPU work has no launch call, most likely because it was launched before "
                "recording began. It is in the unattributed row."
            )
        routine = [*self.summary.missing.values(), self.summary.timeline_note]
        return notes + [note for note in dict.fromkeys(routine) if note]

    def _lost_note(self) -> str:
        lost = self._own("lost").astype(np.int64)
        rows = np.argsort(-lost, kind="stable")[: np.count_nonzero(lost)]
        places = [f"{lost[row]:,} in {self.paths[row]}" for row in rows[:5]]
        if len(rows) > len(places):
            places.append(f"{lost[rows[5:]].sum():,} in {len(rows) - len(places):,} other rows")
        count, reported = int(lost.sum()), int(self._own("launches").sum())
        return (
            f"{count:,} of {count + reported:,} launched kernels {'was' if count == 1 else 'were'} "
            f"never reported: {', '.join(places)}. Their time is lost, so the CUDA times of those "
            "rows are too low."
        )

    def _times(self, device: str) -> Columns:
        forward, backward = (self._own(f"{device}_{phase}_ms") for phase in ("fwd", "bwd"))
        both = forward + backward
        figures = {"": both, "_self": both, "_fwd": forward, "_bwd": backward}
        return {f"{device}{part}_ms": values for part, values in figures.items()}

    def _is_measured(self, name: str) -> bool:
        return self.summary.missing.keys().isdisjoint(schema.COLUMNS[name].needs)

    def _memory(self, device: str) -> Columns:
        shape, memory = self._shape, self._totals.memory[device]
        memory.grow(shape.size)
        figures = {"alloc": memory.alloc, "freed": memory.freed, "peak": memory.peak.copy()}
        figures["peak"][RowTree.ROOT_INDEX] = memory.peak_bytes
        if memory.has_owners:
            figures |= {"at_peak": memory.at_peak, "held": shape.highest(memory.held)}
            figures["lasting"] = memory.lasting
        return {f"{device}_{part}_bytes": values for part, values in figures.items()}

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
        summary, totals = self.summary, self._totals
        summary.wall_ms = totals.wall_ns / NS_PER_MS
        counted = summary.step_source and "steps" not in totals.faults
        summary.steps = (
            totals.parts.steps.recorded if counted else count_steps(self._shape, self.calls)
        )
        if "cuda" not in summary.missing:
            busy = sorted(totals.gpu_busy_ns.items())
            summary.gpu_busy_ms = {f"cuda:{gpu}": time / NS_PER_MS for gpu, time in busy}
        has_models = self._shape.is_kind(*schema.MODULE_KINDS).any()
        for device, memory in totals.memory.items():
            is_known = memory.has_owners and has_models
            if self._is_measured(f"{device}_peak_bytes"):
                summary.memory[device] = MemoryBudget(
                    peak_bytes=float(memory.peak_bytes),
                    peak_ms=memory.peak_time / NS_PER_MS,
                    peak_path=self.paths[memory.peak_row],
                    activation_bytes=float(memory.activation_bytes) if is_known else None,
                )
        seen, kept = sum(s.seen for s in self._samples()), sum(s.kept for s in self._samples())
        if seen > kept:
            summary.timeline_note = (
                f"The timeline keeps {kept:,} of {seen:,} spans: the first {KEPT_SPANS:,} and the "
                f"{KEPT_SPANS:,} longest others, for the host and the GPUs each. The table counts "
                "them all."
            )

    def _samples(self) -> list[SpanSample]:
        timeline = self._totals.timeline
        return [timeline[device] for device in timeline if device not in self.summary.missing]
