"""Totals by part: the training or the evaluation of one step in which one set of sections was open.

Any steps, section or phase is a sum of parts, which is what `Profile.select` adds up.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import numpy as np

from nbprof.attribution.accumulator import Accumulator, Amounts, Batch
from nbprof.attribution.hierarchy import Hierarchy
from nbprof.attribution.recording import Bools, Events, Ints, Recording
from nbprof.attribution.rows import RowTree
from nbprof.attribution.steps.part_ops import PartOperators
from nbprof.attribution.steps.part_rows import FIGURES, Entries, Levels, combined, gathered
from nbprof.attribution.steps.part_stages import PartStages
from nbprof.attribution.steps.segments import (
    MAX_NESTINGS,
    EvaluationSpans,
    Nestings,
    Numbering,
    Segments,
    Unnumbered,
)
from nbprof.attribution.steps.table import MAX_LISTED, StepTable, joined, published
from nbprof.model import schema
from nbprof.model.table import Columns
from nbprof.units import NS_PER_MS

if TYPE_CHECKING:
    from nbprof.attribution.table import Table

#: Steps keep their own parts as far as those have this many rows and operators between them, but
#: no fewer and no more steps than the other two say. The rest are summed under `OTHER_STEPS`.
MAX_ENTRIES, FEWEST_STEPS, MOST_STEPS = 200_000, 16, 1_000
OTHER_STEPS = -1
_MAX_PENDING = 64
_MEASURED = (*schema.PART_FIGURES, "duration_ms", "busy_ms", "unrecorded_ms")
_DATA, _FORWARD, _BACKWARD, _OPTIMIZER, _OTHER = range(len(schema.TRAINING_PHASES))


class PartTotals(Accumulator):
    name = "steps"

    def __init__(self, tree: RowTree) -> None:
        self.steps = StepTable()
        self._nestings = Nestings(tree)
        self._unnumbered, self._evaluations = Unnumbered(), EvaluationSpans()
        # A part that goes on in the next recording is listed again, until `_compact`.
        self._parts: list[Columns] = []
        self._lines: list[Columns] = []
        self._operators, self._stages = PartOperators(), PartStages()
        self._kept = np.zeros(0, dtype=np.int64)
        self._cost = 1.0

    def cut(self, recording: Recording, sections: Events) -> Segments:
        """The segments of the next recording, given its spans of sections."""
        numbering = Numbering(recording, self._unnumbered)
        self._unnumbered = numbering.unnumbered
        self._evaluations.add(numbering)
        return Segments(recording, numbering, sections, self._nestings, self._evaluations)

    def skip(self, recording: Recording) -> None:
        """Take in a recording of which only the steps' ends were recorded."""
        segments = self.cut(recording, recording.calls[:0])
        figures, waits = _figures(segments, "unrecorded_ms"), recording.preemptions
        middle = (waits["start"] + waits["end"]) // 2
        np.add.at(figures["preempted_ms"], segments.at(middle), waits["waited"])
        self._add_steps(figures, segments)
        self._kept = self.steps.keep(self._most(), self._kept)

    def add(self, batch: Batch) -> None:
        segments, shape, amounts = batch.segments, batch.shape, batch.amounts
        assert segments is not None
        places = [segments.at(entry.time) for entry in amounts]
        levels = {device: Levels(found, segments) for device, found in batch.blocks.items()}
        figures = _measured(segments, shape, amounts, places, levels)
        self._add_steps(figures, segments)

        keys = segments.step * MAX_NESTINGS + segments.nesting
        steps = np.unique(segments.step)
        kinds = [self._operators.keys_of(runs) for runs in batch.runs]
        rows = shape.size * len(np.unique(keys)) / len(steps)
        self._cost = max(self._cost, rows + self._operators.kinds + self._stages.kinds)
        self._kept = self.steps.keep(self._most(), np.append(self._kept, steps))
        figures = figures | {"step": self._kept_or_other(segments.step)}
        figures |= {"nesting": segments.nesting, "is_evaluation": segments.is_evaluation}
        part = _numbered(figures)

        entries: list[Entries] = [
            (entry.column, part[place], entry.row, entry.amount)
            for entry, place in zip(amounts, places, strict=True)
            if entry.column in FIGURES
        ]
        for device, found in levels.items():
            entries += found.entries(device, part, shape)
        lines = gathered(entries, shape.size)
        before = sum(len(parts["step"]) for parts in self._parts)
        lines["part"] += before
        self._parts.append(joined(figures, part))
        self._lines.append(lines)
        for runs, kind in zip(batch.runs, kinds, strict=True):
            self._operators.add(before + part[segments.at(runs.start)], kind, runs.amounts)
        if stages := batch.recording.stages:
            times = np.array([entry.time for entry in stages])
            self._stages.add_stages(before + part[segments.at(times)], stages)
        pending = sum(len(lines["row"]) for lines in self._lines) + self._operators.size
        if pending > 1.5 * MAX_ENTRIES or len(self._parts) > _MAX_PENDING:
            self._compact()

    def _most(self) -> int:
        return int(np.clip(MAX_ENTRIES // self._cost, FEWEST_STEPS, MOST_STEPS))

    def _add_steps(self, figures: Columns, segments: Segments) -> None:
        numbering = segments.numbering
        self.steps.add(figures, segments.is_evaluation, numbering)
        self._kept = numbering.of_earlier(self._kept)
        for parts in self._parts:
            parts["is_evaluation"] &= not numbering.retracts
            parts["is_evaluation"] |= numbering.turns_to_evaluation(parts["step"])
            parts["step"] = numbering.of_earlier(parts["step"])
            # Only when all steps so far become the first are any joined that were not kept.
            if numbering.lowest == 0:
                parts["step"] = parts["step"].clip(min=0)

    def _kept_or_other(self, step: Ints) -> Ints:
        return np.where(np.isin(step, self._kept), step, OTHER_STEPS)

    def _compact(self) -> None:
        """List each part once, and sum the steps that are no longer kept."""
        if len(self._parts) < 2:
            return
        parts, lines = _stacked(self._parts), _stacked(self._lines)
        parts["step"] = self._kept_or_other(parts["step"])
        target = _numbered(parts)
        self._parts, self._lines = [joined(parts, target)], [combined(lines, parts, target)]
        self._operators.combine(target)
        self._stages.combine(target)

    def summarise(self, table: Table) -> None:
        if table.summary.step_source and self.name not in table.totals.faults:
            table.summary.steps = self.steps.recorded
        else:  # As when all ran on worker threads: the calls of the most-called model.
            called = (table.calls > 0) & table.shape.is_kind(*schema.MODULE_KINDS)
            table.summary.steps = int(table.calls[table.shape.outermost(called)].max(initial=0))

    def frames(self, table: Table) -> dict[str, Columns]:
        """`steps` and the parts. A run that is one part needs none: the table is that part."""
        if self.name in table.totals.faults:
            return {}
        paths, missing = table.paths, table.summary.missing
        self._compact()
        frames = {"steps": self.steps.columns(missing)}
        edges = self._evaluations.edges[: 2 * MAX_LISTED] / NS_PER_MS
        if len(edges):
            frames["evaluations"] = {"start_ms": edges[::2], "duration_ms": np.diff(edges)[::2]}
        is_one_part = len(frames["steps"]["step"]) == 1 == len(self._nestings.rows)
        if not self._parts or (is_one_part and not len(edges)):
            return frames
        (parts,), (lines,) = self._parts, self._lines
        count, lost = len(parts["step"]), self._nestings.lost
        sections = [[paths[row] for row in rows if row not in lost] for rows in self._nestings.rows]
        texts = np.array(
            [json.dumps(found, ensure_ascii=False) for found in sections], dtype=object
        )
        known = parts | {"part": np.arange(count), "sections": texts[parts["nesting"]]}
        known["loop_phase"] = loop_phases(parts["is_evaluation"])
        known["run"] = known["rank"] = np.zeros(count, dtype=np.int64)
        frames["parts"] = published(known, schema.PARTS, missing)
        known = lines | {"path": paths[lines["row"]]}
        frames["part_ops"] = self._operators.columns(paths)
        frames["part_pipeline"] = self._stages.columns(paths)
        return frames | {"part_rows": published(known, schema.PART_ROWS, missing)}


def loop_phases(is_evaluation: Bools) -> Any:
    """The column `loop_phase`."""
    return np.array(schema.LOOP_PHASES, dtype=object)[is_evaluation.astype(np.int64)]


def _figures(segments: Segments, time_column: str) -> Columns:
    figures: Columns = {name: np.zeros(len(segments)) for name in _MEASURED}
    figures[time_column] += segments.end - segments.start
    return figures | {
        "step": segments.step,
        "start_ms": segments.start,
        "input_shapes": segments.inputs,
        "skipped_updates": segments.skipped_updates,
    }


def _measured(
    segments: Segments,
    shape: Hierarchy,
    amounts: list[Amounts],
    places: list[Ints],
    levels: dict[str, Levels],
) -> Columns:
    """Each segment's figures, as a step has them."""
    figures, size = _figures(segments, "duration_ms"), len(segments)
    phase_of_row = np.select(
        [
            shape.inherited(shape.is_kind(*kinds))
            for kinds in (["data"], ["optimizer"], schema.MODULE_KINDS)
        ],
        [_DATA, _OPTIMIZER, _FORWARD],
        _OTHER,
    )
    for (column, _, row, amount), place in zip(amounts, places, strict=True):
        if column.endswith(("_fwd_ms", "_bwd_ms")):
            device = column.partition("_")[0]
            phase = phase_of_row[row] if "_fwd_" in column else _BACKWARD
            split = np.bincount(phase * size + place, amount, len(schema.TRAINING_PHASES) * size)
            names = schema.training_columns(device)
            for name, time in zip(names, split.reshape(-1, size), strict=True):
                figures[name] += time
                figures[f"{device}_ms"] += time
        elif (name := "sync_ms" if column == "own_sync_ms" else column) in figures:
            figures[name] += np.bincount(place, amount, size)
    for device, found in levels.items():
        figures[f"{device}_peak_bytes"] += found.peak
        figures[f"{device}_live_bytes"] += found.live
    return figures


def _numbered(parts: Columns) -> Ints:
    keys = (2 * parts["step"] + parts["is_evaluation"]) * MAX_NESTINGS + parts["nesting"]
    return np.unique(keys, return_inverse=True)[1]


def _stacked(tables: list[Columns]) -> Columns:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
