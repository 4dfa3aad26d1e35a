"""The stages of each loader, as a `Source`."""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import IterableDataset

from nbprof.attribution.pipeline import PipelineTotals
from nbprof.attribution.recording import Recording, StageTime
from nbprof.attribution.table import Table
from nbprof.attribution.totals import Totals
from nbprof.capture import clock
from nbprof.capture.backend import fetching
from nbprof.capture.backend.hooks.replace import replace
from nbprof.capture.backend.torch_state import hidden_from_dynamo, skipped_by_dynamo
from nbprof.capture.guard import came_from_signal
from nbprof.capture.pipeline.fetches import FetchHooks, wrap
from nbprof.capture.pipeline.names import LoaderRows
from nbprof.capture.pipeline.timer import DATASET, START, Report, Timer, call_as, running
from nbprof.capture.pipeline.worker import TimedWorker, inboxes
from nbprof.capture.source import Flush, Source
from nbprof.capture.weak_map import WeakMap
from nbprof.model.notes import Note
from nbprof.units import listed

if TYPE_CHECKING:
    from nbprof.capture.call_log import CallLog

_keys = itertools.count(1)


@dataclass
class _Workers:
    """Those of one iterator."""

    key: int = field(default_factory=lambda: next(_keys))
    #: The `time.perf_counter` up to which their start has been counted.
    starting_until: float = field(default_factory=time.perf_counter)
    #: See `TimedWorker.wanted`.
    wanted: Any = None

    def dismiss(self) -> None:
        """Have them stop reporting."""
        inboxes.pop(self.key, None)
        self.wanted.value = 0


class PipelineSource(Source):
    name = "pipeline"

    def __init__(self, log: CallLog, totals: Totals) -> None:
        self._log = log
        totals.include(PipelineTotals())
        self._rows = LoaderRows(log.tree, log.models.variables)
        #: Each batch's time, row and report.
        self._reports: list[tuple[float, int, Report]] = []
        self._workers: WeakMap[Any, _Workers] = WeakMap()
        self._started: list[_Workers] = []
        self._starting = threading.RLock()
        #: The rows of loaders whose workers were running already.
        self._unseen: set[int] = set()
        self._in_full = True
        self._paused_at = 0.0
        self._calls_here = 0
        log.loader_row = self._row

    def start(self, undo: ExitStack) -> None:
        undo.callback(self._dismiss_workers)
        FetchHooks(undo, functools.partial(self._log.faults.record, "pipeline"))
        wrap(undo, fetching.START, self._start_iterator)
        for place in fetching.NEXT_BATCH:
            wrap(undo, place, self._next_batch)

    def leave_child(self) -> None:
        self._started.clear()  # Their memory is shared with the parent, which still wants them.

    def _dismiss_workers(self) -> None:
        while self._started:
            self._started.pop().dismiss()

    def _row(self, owner: Any, caller: Any) -> Any:
        row = self._rows.row(owner, caller)
        if self._in_full and fetching.workers_of(owner) and self._workers.get(owner) is None:
            self._unseen.add(row.index)
        return row

    @skipped_by_dynamo
    def _start_iterator(self, start: Callable[[Any], Any], loader: Any) -> Any:
        __tracebackhide__ = True
        if running.timer is not None:
            return start(loader)
        takes_time = loader.num_workers or issubclass(type(loader.dataset), IterableDataset)
        token = self._open(loader) if takes_time else None
        workers, report = None, Report()
        try:
            if token and loader.num_workers:
                with self._starting, ExitStack() as undo:
                    workers = self._contained(self._watch_workers, undo)
                    iterator = start(loader)
                if workers:
                    report.calls[START], report.ready_at = loader.num_workers, time.perf_counter()
                    self._contained(self._add, token.row.index, report, workers)
            else:
                iterator = self._timed(start, loader)
        finally:
            self._close(token)
        self._contained(self._made, loader, iterator, workers)
        return iterator

    @hidden_from_dynamo
    def _open(self, loader: Any) -> Any:
        return self._log.open_range(fetching.RANGE_LABEL, loader)

    @hidden_from_dynamo
    def _close(self, token: Any) -> None:
        self._log.close(token, is_call=False)

    @hidden_from_dynamo
    def _contained(self, action: Callable[..., Any], *args: Any) -> Any:
        """Do some bookkeeping, in which a fault must not reach the user's loop."""
        try:
            with self._log.aside(), self._log.lock:
                return None if self._log.ended else action(*args)
        except Exception as error:
            if came_from_signal(error):
                raise
            self._log.faults.record("pipeline", error)
            return None

    def _watch_workers(self, undo: ExitStack) -> _Workers | None:
        """Have the workers that start before `undo` closes send reports."""
        loop = getattr(*fetching.WORKER_LOOP)
        if not fetching.is_torchs_worker_loop(loop):
            return None
        living = [self._workers.get(iterator) for iterator in self._workers.living()]
        for ended in [workers for workers in self._started if workers not in living]:
            self._started.remove(ended)
            ended.dismiss()
        workers = _Workers()
        workers.wanted = multiprocessing.RawValue("q", workers.key)
        self._started.append(workers)
        inboxes[workers.key] = []
        # A spawned worker is given this path, and would die if it could not import nbprof.
        if (home := str(Path(__file__).parents[3])) not in sys.path:
            sys.path.append(home)
            undo.callback(sys.path.remove, home)
        replace(undo, *fetching.WORKER_LOOP, TimedWorker(workers.key, workers.wanted, loop))
        workers.starting_until = time.perf_counter()
        return workers

    def _made(self, loader: Any, iterator: Any, workers: _Workers | None) -> None:
        self._rows.made(loader, iterator)
        if workers:
            self._workers.put(iterator, workers)

    @skipped_by_dynamo
    def _next_batch(self, next_batch: Callable[[Any], Any], iterator: Any) -> Any:
        __tracebackhide__ = True
        if (workers := self._workers.get(iterator)) is None:
            return self._timed(next_batch, iterator)
        try:
            return next_batch(iterator)
        finally:
            self._contained(self._take_reports, iterator, workers)

    @skipped_by_dynamo
    def _timed(self, run: Callable[[Any], Any], argument: Any) -> Any:
        """Run it with a timer on this thread, if the thread is in a loader's row."""
        __tracebackhide__ = True
        thread = getattr(self._log.local, "log", None)
        if running.timer or not (self._in_full and thread and thread.top[0].kind == "data"):
            return run(argument)
        row, timer = thread.top[0].index, Timer(clock.now, thread.meetings)
        try:
            running.timer = timer
            return run(argument)
        finally:
            running.timer = None
            if calls := timer.report.calls:
                self._reports.append((clock.now(), row, timer.report))
                self._calls_here += sum(calls.values()) - calls.get(DATASET, 0)

    def _take_reports(self, iterator: Any, workers: _Workers) -> None:
        """A batch counts when the loop receives it, however long before that it was made."""
        inbox, thread = inboxes.get(workers.key, []), getattr(self._log.local, "log", None)
        arrived = inbox[:]  # The pinning thread may be adding to it.
        inbox[: len(arrived)] = [x for x in arrived if fetching.is_awaited(iterator, x[0])]
        if thread and (row := thread.top[0]).kind == "data":
            for index, report in arrived:
                if not fetching.is_awaited(iterator, index):
                    self._add(row.index, report, workers)

    def _add(self, row: int, report: Report, workers: _Workers) -> None:
        """Workers start side by side, so their start lasts until the last of them is ready."""
        if report.ready_at is not None and report.ready_at > workers.starting_until:
            report.calls.setdefault(START, 0)
            report.seconds[START] = report.ready_at - workers.starting_until
            workers.starting_until = report.ready_at
        self._reports.append((clock.now(), row, report))

    def fill(self, recording: Recording, flush: Flush) -> None:
        self._paused_at = flush.end
        if not (reports := self._reports[:]):
            return
        del self._reports[: len(reports)]
        times = flush.clock.convert(np.minimum([at for at, _, _ in reports], flush.end)).tolist()
        for at, (_, row, report) in zip(times, reports, strict=True):
            for stage, calls in report.calls.items():
                core_s = max(report.core_s, 0.0) if stage == DATASET else 0.0
                ns = round(report.seconds.get(stage, 0.0) * 1e9), round(core_s * 1e9)
                recording.stages.append(StageTime(at, row, *stage, calls, *ns))

    def resume(self, in_full: bool) -> None:
        self._in_full = in_full
        if running.timer is not None and self._paused_at:
            running.timer.leave_out(clock.now() - self._paused_at)

    def settle(self) -> None:
        self._rows.settle()

    def overhead_ns(self) -> float:
        return self._calls_here and self._calls_here * _call_cost_ns()

    def notes(self, table: Table) -> Iterator[str]:
        if paths := [table.paths[row] for row in sorted(self._unseen) if table.ran[row]]:
            yield Note(
                f"The workers of {listed(paths)} were started before the cell, or not by torch's "
                "own code, so their stages are unseen. To see them, make the loader anew.",
                "unseen_workers",
            )


@functools.cache
def _call_cost_ns() -> float:
    """What timing adds to one call of a transform."""
    outer, running.timer = running.timer, Timer(time.perf_counter)
    running.timer.switch(DATASET)
    costs = []
    for _ in range(20):
        start = time.perf_counter_ns()
        call_as(START, int, (), {})
        costs.append(time.perf_counter_ns() - start)
    running.timer = outer
    return float(np.median(costs))
