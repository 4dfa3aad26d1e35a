"""The calls and time of each loader's stages."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nbprof.attribution.accumulator import Accumulator, Batch
from nbprof.attribution.steps.part_stages import PartStages
from nbprof.model.table import Columns

if TYPE_CHECKING:
    from nbprof.attribution.table import Table


class PipelineTotals(Accumulator):
    """Sums the whole run as one part."""

    name = "pipeline"

    def __init__(self) -> None:
        self._sums = PartStages()

    def add(self, batch: Batch) -> None:
        if not (stages := batch.recording.stages):
            return
        time, row, on_core = np.array([(x.time, x.row, x.on_core) for x in stages]).T
        batch.count("fetch_core_ms", time, row, on_core)
        self._sums.add_stages(np.zeros(len(stages), np.int64), stages)
        self._sums.combine(np.zeros(1, np.int64))

    def frames(self, table: Table) -> dict[str, Columns]:
        columns = self._sums.columns(table.paths)
        columns.pop("part", None)
        return {"pipeline": columns}
