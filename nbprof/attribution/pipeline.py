"""The calls and time of each loader's stages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbprof.attribution.accumulator import Accumulator, Batch
from nbprof.attribution.details import objects
from nbprof.attribution.recording import Ints, StageTime
from nbprof.attribution.steps.part_sums import PartSums
from nbprof.model.schema import STAGE_KINDS
from nbprof.model.table import Columns
from nbprof.units import NS_PER_MS

if TYPE_CHECKING:
    from nbprof.attribution.table import Table


class PartStages(PartSums):
    """Its keys are each a row, and a stage's name and kind, in order of first call."""

    def add_stages(self, part: Ints, stages: Sequence[StageTime]) -> None:
        keys = np.array([self._keys[entry.row, entry.name, entry.kind] for entry in stages])
        self.add(part, keys, np.array([(entry.calls, entry.length) for entry in stages], float))

    def columns(self, paths: Any) -> Columns:
        """Those of `Profile.part_pipeline`, with each loader's stages in the order of its work."""
        if not self._chunks:
            return {}
        part, key, amounts = self._entries()
        rows, names, kinds = zip(*self._keys, strict=True)
        places = np.array([STAGE_KINDS.index(kind) for kind in kinds])
        order = np.lexsort((key, places[key], np.array(rows)[key], part))
        part, key, amounts = part[order], key[order], amounts[order]
        return {
            "part": part,
            "path": paths[list(rows)][key],
            "stage": objects(names)[key],
            "kind": objects(kinds)[key],
            "calls": amounts[:, 0].astype(np.int64),
            "cpu_ms": amounts[:, 1] / NS_PER_MS,
        }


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
