"""The calls and time of each loader's stages, by part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbprof.attribution.details import objects
from nbprof.attribution.recording import Ints, StageTime
from nbprof.attribution.steps.part_sums import PartSums
from nbprof.model.schema import STAGE_KINDS
from nbprof.model.table import Columns
from nbprof.units import NS_PER_MS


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
