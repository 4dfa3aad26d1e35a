"""The kernels that Inductor generated, as operators, and the rows that each one fuses."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from nbprof.attribution.details import objects
from nbprof.attribution.ops.operators import PHASES
from nbprof.attribution.ops.work.single import NO_FORMULA
from nbprof.attribution.recording import OP, Floats, Names, Recording, join
from nbprof.capture.clock import CellClock
from nbprof.capture.compiled.spans import Spans
from nbprof.capture.modules.structure import LiveRow


class Kernels:
    def __init__(self) -> None:
        #: The thread and stamps of each run of a graph since the last flush, by phase.
        self._runs: dict[tuple[Spans, bool], list[tuple[int, Floats]]] = defaultdict(list)
        #: By the row that has a kernel, its name and its phase, the rows whose work it does.
        self._fuses: dict[tuple[LiveRow, str, str], set[LiveRow]] = defaultdict(set)
        #: The seconds of the kernels that each row has a share in, by the row that has them.
        self._shared: dict[LiveRow, dict[LiveRow, float]] = defaultdict(lambda: defaultdict(float))

    def ran(self, thread: int, spans: Spans, stamps: Floats, in_backward: bool) -> None:
        self._runs[spans, in_backward].append((thread, stamps))

    def flush(self, recording: Recording, cell: CellClock) -> None:
        """Add the kernels to the recording's operators. Those of a GPU are in it already."""
        runs, self._runs = self._runs, defaultdict(list)
        names = Names((name, number) for number, name in enumerate(recording.names))
        reported = set(recording.names)
        for (spans, in_backward), listed in runs.items():
            kernels, phase = spans.kernels, PHASES[int(in_backward)]
            # A run that raised has too few stamps, and its last launches did not happen.
            stamps = np.array([s.take(range(len(kernels) + 1), mode="clip") for _, s in listed])
            for kernel, seconds in zip(kernels, np.diff(stamps).sum(axis=0), strict=True):
                self._fuses[kernel.owner, kernel.name, phase].update(kernel.rows)
                below = {row for fused in kernel.rows for row in fused.lineage()}
                for row in below.difference(kernel.owner.lineage()):
                    self._shared[row][kernel.owner] += seconds
            wanted = [n for n, k in enumerate(kernels) if k.is_listed and k.name not in reported]
            times = cell.convert(stamps.ravel()).reshape(stamps.shape)
            ops = np.zeros((len(listed), len(wanted)), OP)
            ops["thread"] = [[thread] for thread, _ in listed]
            ops["start"], ops["end"] = times[:, :-1][:, wanted], times[:, 1:][:, wanted]
            ops["name"] = [names[kernels[number].name] for number in wanted]
            ops["bytes"], ops["type"], ops["device"] = NO_FORMULA, names[""], names[""]
            recording.ops = join(recording.ops, ops[ops["end"] > ops["start"]])
        recording.names = list(names)

    def fused_into(self) -> dict[LiveRow, LiveRow]:
        """For each row with work in kernels of rows above it, the one with most of that time."""
        return {row: max(time, key=time.__getitem__) for row, time in self._shared.items()}

    def describe(self, ops: dict[str, Any], paths: dict[int, str]) -> None:
        """Complete the columns of a frame of operators. `paths` are in the order of the tree."""
        place = {index: number for number, index in enumerate(paths)}
        texts = {}
        for (owner, name, phase), rows in self._fuses.items():
            fused = [paths[index] for index in sorted((row.index for row in rows), key=place.get)]  # type: ignore[arg-type]
            texts[paths[owner.index], name, phase] = ", ".join(fused) if fused[1:] else None
        keys = list(zip(ops["path"], ops["op"], ops["phase"], strict=True))
        ops["fuses"] = objects(map(texts.get, keys))
        ops["flops"] = np.where([key in texts for key in keys], np.nan, ops["flops"])
