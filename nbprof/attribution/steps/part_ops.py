"""Operators and kernels, totalled by part and row."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbprof.attribution.details import objects
from nbprof.attribution.ops.operators import Runs
from nbprof.attribution.recording import PHASES, Floats, Ints, Names
from nbprof.model.table import Columns
from nbprof.units import NS_PER_MS


class PartOperators:
    def __init__(self) -> None:
        # Numbers each row, phase, name and whether it is a kernel's.
        self._keys = Names()
        # Parts, keys and the sums of `Runs.amounts`.
        self._chunks: list[tuple[Ints, Ints, Floats]] = []

    @property
    def kinds(self) -> int:
        """How many entries one part can have."""
        return len(self._keys)

    @property
    def size(self) -> int:
        return sum(len(part) for part, _, _ in self._chunks)

    def keys_of(self, runs: Runs) -> Ints:
        count = len(runs.names)
        codes = (runs.rows * 2 + runs.phases) * count + runs.labels[:, 0]
        distinct, group = np.unique(codes, return_inverse=True)
        keys = [
            self._keys[(*divmod(code // count, 2), runs.names[code % count], runs.is_kernel)]
            for code in distinct.tolist()
        ]
        return np.array(keys, dtype=np.int64)[group]

    def add(self, part: Ints, key: Ints, amounts: Floats) -> None:
        cells, group = np.unique(part * self.kinds + key, return_inverse=True)
        sums: Any = np.stack([np.bincount(group, amount) for amount in amounts.T], axis=1)
        self._chunks.append((cells // self.kinds, cells % self.kinds, sums))

    def combine(self, target: Ints) -> None:
        """Move each part's entries to the part that it goes to."""
        if self._chunks:
            part, key, amounts = map(np.concatenate, zip(*self._chunks, strict=True))
            self._chunks = []
            self.add(target[part], key, amounts)

    def columns(self, paths: Any) -> Columns:
        """Those of `Profile.part_ops`."""
        if not self._chunks:
            return {}
        part, key, amounts = map(np.concatenate, zip(*self._chunks, strict=True))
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
