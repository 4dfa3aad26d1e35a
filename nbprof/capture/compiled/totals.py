"""Sums what compiled code did, over the recordings that the table covers."""

from __future__ import annotations

import numpy as np

from nbprof.attribution.accumulator import Accumulator, Batch
from nbprof.attribution.ops.operators import OperatorTotals
from nbprof.attribution.recording import Recording
from nbprof.attribution.table import Table
from nbprof.capture.compiled.activity import Activity


class CompiledTotals(Accumulator):
    name = "compiles"

    def __init__(self, operators: OperatorTotals) -> None:
        self._operators = operators
        self.activity = Activity()
        # By a recording's start. With `steps=`, it is told only later whether that one counts.
        self._expected: dict[int, Activity] = {}

    def expect(self, recording: Recording, activity: Activity) -> None:
        """Hold what compiled code did in this recording, until it is added or skipped."""
        self._expected.setdefault(recording.start, Activity()).add(activity)

    def add(self, batch: Batch) -> None:
        activity = self._expected.pop(batch.recording.start, Activity())
        self.activity.add(activity)
        for (owner, name, phase), rows in activity.fuses.items():
            self._operators.fuses[owner.index, phase, name].update(row.index for row in rows)

    def skip(self, recording: Recording) -> None:
        self._expected.pop(recording.start, None)

    def summarise(self, table: Table) -> None:
        table.summary.compile_ms = float(np.nansum([event.ms for event in self.activity.events]))
