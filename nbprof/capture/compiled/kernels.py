"""The kernels that Inductor generated, as operators, and the rows that each one fuses."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from nbprof.attribution.ops.work.single import NO_FORMULA
from nbprof.attribution.recording import OP, Floats, Names, Recording, join
from nbprof.capture.clock import CellClock
from nbprof.capture.compiled.activity import Activity, KernelKey
from nbprof.capture.compiled.spans import Spans


class Kernels:
    def __init__(self) -> None:
        #: The thread and stamps of each run of a graph since the last flush, by phase.
        self._runs: dict[tuple[Spans, bool], list[tuple[int, Floats]]] = defaultdict(list)

    def ran(self, thread: int, spans: Spans, stamps: Floats, in_backward: bool) -> None:
        self._runs[spans, in_backward].append((thread, stamps))

    def flush(self, recording: Recording, cell: CellClock, activity: Activity) -> None:
        """Add the kernels to the recording's operators. Those of a GPU are in it already."""
        runs, self._runs = self._runs, defaultdict(list)
        names = Names((name, number) for number, name in enumerate(recording.names))
        reported = set(recording.names)
        for (spans, in_backward), listed in runs.items():
            kernels, phase = spans.kernels, int(in_backward)
            # A run that raised has too few stamps, and its last launches did not happen.
            stamps = np.array([s.take(range(len(kernels) + 1), mode="clip") for _, s in listed])
            for kernel, seconds in zip(kernels, np.diff(stamps).sum(axis=0), strict=True):
                activity.fuses[KernelKey(kernel.owner, kernel.name, phase)].update(kernel.rows)
                below = {row for fused in kernel.rows for row in fused.lineage()}
                for row in below.difference(kernel.owner.lineage()):
                    activity.shared[row][kernel.owner] += seconds
            wanted = [n for n, k in enumerate(kernels) if k.is_listed and k.name not in reported]
            times = cell.convert(stamps.ravel()).reshape(stamps.shape)
            ops = np.zeros((len(listed), len(wanted)), OP)
            ops["thread"] = [[thread] for thread, _ in listed]
            ops["start"], ops["end"] = times[:, :-1][:, wanted], times[:, 1:][:, wanted]
            ops["name"] = [names[kernels[number].name] for number in wanted]
            ops["bytes"], ops["type"], ops["device"] = NO_FORMULA, names[""], names[""]
            recording.ops = join(recording.ops, ops[ops["end"] > ops["start"]])
        recording.names = list(names)
        launched = [names[key.name] for key in activity.fuses if key.name in names]
        recording.ops["flops"][np.isin(recording.ops["name"], launched)] = NO_FORMULA
