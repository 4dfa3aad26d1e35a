"""What a DataLoader's worker runs, and how its reports reach the cell's process.

A report travels inside its batch's own message, so a worker has no further pipe or lock to wait on.
Unpickling the message takes the report out. torch therefore receives just what its worker sent,
even after the profile has ended.

A spawned worker imports this file, which must not lead to pandas.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from nbprof.capture.backend import fetching
from nbprof.capture.pipeline.fetches import FetchHooks
from nbprof.capture.pipeline.timer import Report, Timer, running
from nbprof.faults import swallow

#: For the iterators that are being watched, by key: the reports that have arrived, each with its
#: batch's index.
inboxes: dict[int, list[tuple[int, Report]]] = {}


@dataclass
class TimedWorker:
    """Stands in for torch's worker loop while one iterator starts its workers."""

    #: That of the iterator's inbox.
    key: int
    #: A number in shared memory, which is `key` for as long as reports are wanted.
    wanted: Any
    #: torch's loop. A spawned worker finds it in its own torch.
    loop: Callable[..., None] | None

    def __reduce__(self) -> tuple[Any, ...]:
        return TimedWorker, (self.key, self.wanted, None)

    def __call__(self, *arguments: Any) -> None:
        __tracebackhide__ = True
        loop = self.loop or getattr(*fetching.WORKER_LOOP)
        setattr(*fetching.WORKER_LOOP, loop)
        with ExitStack() as undo:
            FetchHooks(undo, swallow)
            undo.callback(setattr, running, "timer", None)
            timer = running.timer = _WorkerTimer(time.perf_counter)
            fetching.run_worker_loop(
                loop, list(arguments), lambda queue: _Results(queue, self, timer, undo)
            )


class _WorkerTimer(Timer):
    """Takes its first reading for the end of the worker's start."""

    def __init__(self, now: Callable[[], float]) -> None:
        def first_reading() -> float:
            self.now = now
            self.report.ready_at = reading = now()
            return reading

        super().__init__(first_reading)


class _Results:
    """A worker's queue of results, which adds its report to each batch."""

    def __init__(self, queue: Any, worker: TimedWorker, timer: Timer, undo: ExitStack) -> None:
        self._queue, self._worker, self._timer, self._undo = queue, worker, timer, undo

    def put(self, result: tuple[Any, Any]) -> None:
        worker, timer = self._worker, self._timer
        if worker.wanted.value != worker.key:
            self._undo.close()  # A persistent worker has outlived the profile.
        if running.timer is None or type(result[0]) is not int:
            self._queue.put(result)
        else:
            report, timer.report = timer.report, Report()
            self._queue.put(_Message(worker.key, report, result))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)


@dataclass
class _Message:
    key: int
    report: Report
    result: tuple[int, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.key, self.report, self.result)


def _receive(key: int, report: Report, result: tuple[int, Any]) -> tuple[int, Any]:
    if (inbox := inboxes.get(key)) is not None:
        inbox.append((result[0], report))
        running.received = report
    return result
