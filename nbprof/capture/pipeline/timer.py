"""Splits the time of making one batch between its stages."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbprof.capture.backend.torch_state import skipped_by_dynamo


class Stage(NamedTuple):
    name: str
    #: One of `schema.STAGE_KINDS`.
    kind: str


START = Stage("start workers", "start")
DATASET = Stage("dataset", "dataset")
COLLATE = Stage("collate", "collate")
PIN = Stage("pin memory", "pin")


@dataclass
class Report:
    """What one batch cost. A worker sends it along with the batch."""

    calls: dict[Stage, int] = field(default_factory=dict)
    #: Each stage's wall time, without the stages that it called.
    seconds: dict[Stage, float] = field(default_factory=dict)
    #: For how long the fetching thread was on a core.
    core_s: float = 0.0
    #: With a worker's first batch, the `time.perf_counter` at which it had started up.
    ready_at: float | None = None


class Timer:
    """One thread's running stage.

    `meetings` are the starts and ends of nbprof's looks at modules' first calls, as the thread's
    log gains them. They count for no stage.
    """

    def __init__(self, now: Callable[[], float], meetings: Sequence[float] = ()) -> None:
        self.report = Report()
        self.stage: Stage | None = None
        #: The stages of the batch's callable objects, by `id`.
        self.objects: Mapping[int, Stage] = {}
        self.now, self._since = now, 0.0
        self._meetings, self._met = meetings, len(meetings)

    @skipped_by_dynamo
    def switch(self, stage: Stage | None, calls: int = 0) -> Stage | None:
        """Count this many calls of `stage`, and give it the time from now. Returns the last one."""
        now, last, report = self.now(), self.stage, self.report
        if len(self._meetings) != self._met:
            new, self._met = self._meetings[self._met :], len(self._meetings)
            self._since += sum(new[1::2]) - sum(new[::2])
        if last is not None:
            report.seconds[last] = report.seconds.get(last, 0.0) + max(now - self._since, 0.0)
        if stage is not None:
            report.calls[stage] = report.calls.get(stage, 0) + calls
        self.stage, self._since = stage, now
        return last

    def leave_out(self, seconds: float) -> None:
        """The cell has stood still for this long, and its log has been emptied."""
        self._since += seconds
        self.report.core_s -= seconds
        self._met = len(self._meetings)


class _Running(threading.local):
    #: Set while this thread makes a batch that is timed.
    timer: Timer | None = None
    #: The report of the batch that this thread last received from a worker, and may now pin.
    received: Report | None = None


running = _Running()


@skipped_by_dynamo
def call_as(stage: Stage | None, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call the function as this stage, if the thread is fetching a timed batch."""
    __tracebackhide__ = True
    timer = running.timer
    # A stage that calls itself, or its base class, is called once.
    if timer is None or stage is None or timer.stage is None or timer.stage is stage:
        return function(*args, **kwargs)
    outer = timer.switch(stage, 1)
    try:
        return function(*args, **kwargs)
    finally:
        timer.switch(outer)


@skipped_by_dynamo
def stage_of(transform: object) -> Stage | None:
    """The stage that a callable object is in the batch that this thread is fetching."""
    return None if running.timer is None else running.timer.objects.get(id(transform))
