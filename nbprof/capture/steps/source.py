"""The ends of steps, and the garbage collections in them, as a `Source`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np

from nbprof.attribution.recording import SAMPLES, Mark, Recording, from_columns
from nbprof.attribution.steps.counter import BY_TRAINER, StepCounter
from nbprof.attribution.steps.samples import SampleTotals
from nbprof.attribution.steps.table import MAX_LISTED
from nbprof.attribution.table import Table
from nbprof.attribution.totals import Totals
from nbprof.capture.backend.hooks import scaler
from nbprof.capture.options import Options
from nbprof.capture.source import Flush, Source
from nbprof.capture.steps.collections import Collections
from nbprof.model.notes import Note
from nbprof.model.summary import Summary
from nbprof.units import format_ms, format_steps

if TYPE_CHECKING:
    from nbprof.capture.call_log import CallLog

#: `--steps` is suggested from this many steps, when recording them cost this much and this share.
MANY_STEPS, COST_MS, COST_LIMIT = 10, 500.0, 0.20


class StepSource(Source):
    def __init__(self, log: CallLog, totals: Totals, options: Options) -> None:
        self._log, watch = log, log.steps
        if options.own_steps:
            watch.counter = StepCounter(BY_TRAINER)
        self._counter, self._totals, self._wanted = watch.counter, totals, options.steps
        self._collections, self._counts = Collections(), watch.samples.counts
        totals.include(SampleTotals())
        self._in_full = True

    def start(self, undo: ExitStack) -> None:
        self._collections.watch(undo)
        scaler.watch(undo, self._log)

    def resume(self, in_full: bool) -> None:
        self._in_full = in_full

    def fill(self, recording: Recording, flush: Flush) -> None:
        counter = self._counter
        if flush.final:
            # Joined to a recorded step, work that was not recorded would cost it its figures.
            last_is_wanted = self._wanted is None or counter.step in self._wanted
            counter.finish(flush.end, apart=last_is_wanted and not self._in_full)
        else:
            counter.cut(flush.end)
        recording.collections = self._collections.drain(flush.clock)
        if self._counts:
            time, samples, tokens = np.array(self._counts).T
            self._counts.clear()
            recording.samples = from_columns(
                SAMPLES, time=flush.clock.convert(time), samples=samples, tokens=tokens
            )
        if marks := counter.drain():
            times = flush.clock.convert(np.array([mark.time for mark in marks])).tolist()
            recording.marks = [Mark(t, *m[1:]) for t, m in zip(times, marks, strict=True)]

    def missing(self) -> dict[str, str]:
        if self._wanted is None or self._totals.wall_ns:
            return {}
        groups = ("cpu", "cuda", "memory", "cuda_memory", "flops")
        return dict.fromkeys(groups, "No step was recorded in full.")

    def summarise(self, table: Table) -> None:
        steps = self._totals.parts.steps
        if "steps" not in table.summary.missing and steps.recorded < steps.count:
            table.summary.covers = f"{format_steps(steps.recorded_numbers)} of {steps.count:,}"

    def notes(self, table: Table) -> Iterator[str]:
        steps, summary = self._totals.parts.steps, table.summary
        if "steps" in summary.missing:
            return
        if steps.count > steps.listed:
            yield (
                f"Past the first {MAX_LISTED:,} steps, one row of `steps` may stand for several. "
                "Its column `steps` says how many."
            )
        if self._wanted is None:
            yield from _cost_note(steps.count, summary)
            return
        recorded = steps.recorded_numbers
        if not recorded:
            yield f"No wanted step was recorded: the code ran {format_steps(range(steps.count))}."
        elif summary.covers:
            others = "The others have only their wall time, in `steps`."
            yield Note(f"The table covers {summary.covers}. {others}", "coverage")
        if steps.partly_recorded:
            partly = format_steps(steps.partly_recorded)
            yield f"The table also has some of {partly}, whose end showed only later."
        elif 0 in self._wanted and 0 not in recorded:
            yield "Step 0 was not recorded: only at its end did it show that it held several calls."


def _cost_note(count: int, summary: Summary) -> Iterator[str]:
    cost = (summary.pause_ms or 0) + (summary.overhead_ms or 0)
    if count >= MANY_STEPS and cost > max(COST_MS, COST_LIMIT * (summary.wall_ms or 0)):
        yield (
            f"Recording all {count:,} steps kept the code waiting for {format_ms(cost)}. "
            f"--steps ::{MANY_STEPS}, or steps=slice(None, None, {MANY_STEPS}), records every "
            "tenth and only times the others."
        )
