"""Operators and kernels, totalled by part and row."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbprof.attribution.details import objects
from nbprof.attribution.ops.operators import Runs
from nbprof.attribution.recording import PHASES, Ints
from nbprof.attribution.steps.part_sums import PartSums
from nbprof.model.table import Columns
from nbprof.units import NS_PER_MS


class PartOperators(PartSums):
    """Its keys are each a row, a phase, a name and whether that is a kernel's."""

    def keys_of(self, runs: Runs) -> Ints:
        count = len(runs.names)
        codes = (runs.rows * 2 + runs.phases) * count + runs.labels[:, 0]
        distinct, group = np.unique(codes, return_inverse=True)
        keys = [
            self._keys[(*divmod(code // count, 2), runs.names[code % count], runs.is_kernel)]
            for code in distinct.tolist()
        ]
        return np.array(keys, dtype=np.int64)[group]

    def columns(self, paths: Any) -> Columns:
        """Those of `Profile.part_ops`."""
        if not self._chunks:
            return {}
        part, key, amounts = self._entries()
        rows, phases, names, of_kernel = zip(*self._keys, strict=True)
        calls, time, flops, size, kernel_time = amounts.T
        is_kernel = np.array(of_kernel)[key]
        return {
            "part": part,
            "path": paths[list(rows)][key],
            "op": objects(names)[key],
            "phase": PHASES[list(phases)][key],
            "calls": calls.astype(np.int64),
            "cpu_self_ms": np.where(is_kernel, np.nan, time / NS_PER_MS),
            "cuda_ms": np.where(is_kernel, time / NS_PER_MS, np.nan),
            "flops": flops,
            "bytes": size,
            "kernel_ms": kernel_time / NS_PER_MS,
        }
