"""Puts the counts of samples and tokens into their steps."""

from __future__ import annotations

import numpy as np

from nbprof.attribution.accumulator import Accumulator, Batch


class SampleTotals(Accumulator):
    name = "steps"

    def add(self, batch: Batch) -> None:
        if len(counts := batch.recording.samples):
            root = np.zeros(len(counts), np.int64)
            for column in ("samples", "tokens"):
                batch.count(column, counts["time"], root, counts[column])
