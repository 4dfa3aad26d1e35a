"""Each step's device time and compilations under torch_xla, from its own metrics."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack

import numpy as np

from nbprof.attribution.details import objects
from nbprof.attribution.recording import Floats, Ints, Recording
from nbprof.attribution.table import Table
from nbprof.capture import clock
from nbprof.capture.backend import accelerators
from nbprof.capture.backend.accelerators.untraced import Untraced
from nbprof.capture.backend.accelerators.xla import COMPILATIONS, EXECUTIONS, Sample
from nbprof.capture.call_log import CallLog, guarded
from nbprof.capture.source import Flush, Source
from nbprof.model import schema
from nbprof.model.notes import Note
from nbprof.model.summary import BY_GRAPHS, Summary
from nbprof.model.table import Columns
from nbprof.units import NS_PER_MS

_XLA = accelerators.XLA
#: Samples are read at least this often, since torch_xla keeps only the last 1,024.
_READ_EVERY = 256
#: The first steps differ from later ones, as by making the optimizer's state.
_FIRST_STEPS = 2


class _Series:
    """Executions or compilations. A counter tells at once of each, and its sample comes later."""

    def __init__(self, count: Callable[[], int], metrics: tuple[str, ...]) -> None:
        self._count, self._metrics = count, metrics
        self._counted = self._sampled = 0
        self._samples: list[Sample] = []
        self._readings: list[float] = []
        # For each, a moment of the cell in the step that it belongs to.
        self._times: list[int] = []

    def skip_earlier(self) -> None:
        self._counted, self._sampled = self._count(), _XLA.samples(self._metrics)[0]

    def look(self, reading: float) -> bool:
        """Date the new ones at this reading, and return whether there are any."""
        before, self._counted = self._counted, self._count()
        self._readings += [reading] * (self._counted - before)
        if self._counted // _READ_EVERY != before // _READ_EVERY:
            self.read_samples()
        return self._counted > before

    def read_samples(self) -> None:
        before, (self._sampled, latest) = self._sampled, _XLA.samples(self._metrics)
        self._samples += latest[max(len(latest) - (self._sampled - before), 0) :]

    def flush(self, cell: clock.CellClock) -> None:
        # A step's end is the first moment of the next.
        self._times += (cell.convert(np.array(self._readings)) - 1).tolist()
        self._readings = []

    def finished(self) -> tuple[Floats, Floats] | None:
        """Each one's moment and duration in milliseconds, if the counter and the samples agree."""
        if len(self._samples) != len(self._times):
            return None
        end, duration = np.reshape(self._samples, (-1, 2)).T
        # A graph's time includes any wait for the one before it.
        duration = np.minimum(duration, np.diff(end, prepend=-np.inf))
        return np.array(self._times) / NS_PER_MS, duration * 1e3


class XlaSource(Source):
    """It waits for the device only before and after the cell."""

    name = "XLA figures"

    def __init__(self, log: CallLog) -> None:
        self._log = log
        self._executions = _Series(_XLA.graphs_sent, EXECUTIONS)
        self._compilations = _Series(_XLA.graphs_compiled, COMPILATIONS)

    @property
    def _is_active(self) -> bool:
        return self._log.devices.accelerator is _XLA

    def start(self, undo: ExitStack) -> None:
        if _XLA.indexes_in_use():
            _XLA.synchronize(0)
            self._executions.skip_earlier()
            self._compilations.skip_earlier()

        def hook_in(kind: Untraced, index: int) -> None:
            if kind is _XLA and len(self._log.devices.indexes) == 1:
                self._log.devices.on_outermost = self._look
                _XLA.after_each_sync(undo, lambda: after_sync(self._log))
                self._look()

        after_sync = guarded(lambda log: self._after_sync())
        self._log.devices.on_device.append(hook_in)

    def _look(self) -> bool:
        """A graph that is sent between steps holds the work of the step before."""
        ended = self._log.steps.counter.last_end()
        reading = clock.now() if ended is None else ended
        self._compilations.look(reading)
        return self._executions.look(reading)

    def _after_sync(self) -> None:
        if self._look() and threading.current_thread() is self._log.main.python_thread:
            self._log.steps.work_sent()

    def catch_up(self, final: bool) -> None:
        if self._is_active and final:
            self._look()
            _XLA.synchronize(0)
            self._executions.read_samples()
            self._compilations.read_samples()

    def fill(self, recording: Recording, flush: Flush) -> None:
        if self._is_active:
            self._executions.flush(flush.clock)
            self._compilations.flush(flush.clock)

    def missing(self) -> dict[str, str]:
        if not self._is_active:
            return {}
        return {
            "cuda": "XLA runs a step as one graph, so rows have no XLA time. Each step's is in "
            "p.steps.cuda_ms, and in the CPU view's Steps chart.",
            "cuda_memory": "XLA's memory is not measured. A dry run (--dry) gives the tensors'.",
        }

    def describe(self, summary: Summary) -> None:
        if self._is_active:
            summary.accelerator, summary.device_timing = _XLA.type, BY_GRAPHS

    def frames(self, table: Table, finished: Mapping[str, Columns]) -> dict[str, Columns]:
        """`steps` and `compiles` again, with XLA's figures."""
        if not self._is_active or "steps" not in finished:
            return {}
        steps, frames = finished["steps"], {}
        if (ran := self._executions.finished()) is not None and len(ran[0]):
            times = np.bincount(_place(steps, ran[0]), ran[1], len(steps["step"]))
            frames["steps"] = steps | {"cuda_ms": times}
            recorded = ~np.isnan(steps["other_ms"])
            table.summary.gpu_busy_ms = {_XLA.type: float(times[recorded].sum())}
        if (compiled := self._compilations.finished()) is not None and len(compiled[0]):
            own, others = _compiles(steps, *compiled), finished.get("compiles") or {}
            frames["compiles"] = {
                name: np.concatenate([others.get(name, values[:0]), values])
                for name, values in own.items()
            }
            recorded = ~np.isnan(steps["other_ms"][_place(steps, compiled[0])])
            table.summary.compile_ms += float(compiled[1][recorded].sum())
        return frames

    def notes(self, table: Table) -> Iterator[str]:
        if not self._is_active:
            return
        if (ran := self._executions.finished()) is None:
            yield Note(
                "torch_xla's metrics do not list every graph that ran, as when the code clears "
                "them, so the steps' XLA times are missing.",
                "missing",
            )
        elif not len(ran[0]):
            yield Note(
                "No graph ran on XLA, so the steps have no XLA time. End each step with "
                "torch_xla.sync().",
                "missing",
            )


def _place(steps: Columns, moments: Floats) -> Ints:
    """The row of `steps` that each moment is in."""
    return (np.searchsorted(steps["start_ms"], moments, side="right") - 1).clip(min=0)


def _compiles(steps: Columns, moments: Floats, durations: Floats) -> Columns:
    kinds, reasons, shapes = [], [], list(steps["input_shapes"])
    for place in _place(steps, moments).tolist():
        step, is_new = int(steps["step"][place]), shapes[place] not in shapes[:place]
        reason = f"step {step} has a new graph"
        if place and is_new:
            reason = f"step {step} has new input shapes, {shapes[place]}"
        kinds.append("recompile" if step >= _FIRST_STEPS or (place and is_new) else "compile")
        reasons.append(reason)
    count = len(kinds)
    return {
        "kind": objects(kinds),
        "path": objects([schema.ROOT] * count),
        "file": objects([None] * count),
        "line": np.full(count, np.nan),
        "reason": objects(reasons),
        "ms": durations,
        "start_ms": moments,
    }
