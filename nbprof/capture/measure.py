"""Profiling the same code several times."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING

from nbprof.analysis.repeats import mean_of_runs
from nbprof.capture.contention import CpuWait
from nbprof.capture.session import Capture
from nbprof.errors import ProfileError
from nbprof.result import Profile
from nbprof.status_line import StatusLine
from nbprof.units import format_ms

if TYPE_CHECKING:
    from torch import nn

#: Sending an update keeps other threads busy during the next run, so short runs share one.
_UPDATE_INTERVAL_S = 0.25


def measure(
    fn: Callable[[], object],
    *models: nn.Module,
    warmup: int = 1,
    repeat: int = 10,
    memory: bool = True,
    ops: bool = False,
    progress: bool = True,
) -> Profile:
    """Call `fn()` `warmup` times, then profile `repeat` more calls, and return their mean.

    The table gains `cpu_ms_std` and `cuda_ms_std`, and `runs` keeps each call's own figures,
    which `compare` uses to tell a change from noise. `models` limits the tree to those models.
    """
    if not callable(fn):
        raise ProfileError(
            f"measure needs a function to call, such as `lambda: model(x)`, "
            f"not a {type(fn).__name__}."
        )
    for name, count, least in (("warmup", warmup, 0), ("repeat", repeat, 1)):
        if not isinstance(count, Integral) or count < least:
            raise ProfileError(f"{name} must be a whole number of {least} or more, not {count!r}.")
    line = StatusLine() if progress else None
    series = Series(partial(Capture, models, memory=memory, ops=ops), warmup, repeat, line)
    try:
        for capture in series:
            with capture:
                fn()
    finally:
        profile = series.finish()
    assert profile is not None
    return profile


class Series:
    """The runs of one measurement. Iterate over it, and run the code inside each capture.

    Warm-up runs are captured too, and thrown away, so that they warm the profiler as well. With
    `repeat=None`, the result is one plain profile rather than a mean.
    """

    def __init__(
        self,
        new_capture: Callable[[], Capture],
        warmup: int,
        repeat: int | None,
        line: StatusLine | None,
    ) -> None:
        self._new_capture = new_capture
        self._warmup, self._repeat = warmup, repeat or 1
        self._averaged = repeat is not None
        self._line = line
        self._started = time.perf_counter()
        self._runs: list[Profile] = []
        self._waits_ms: list[float] = []
        #: The run in progress, and its name if there are several.
        self.capture: Capture | None = None
        self.label = ""

    def __iter__(self) -> Iterator[Capture]:
        shown = -_UPDATE_INTERVAL_S
        for number in range(-self._warmup, self._repeat):
            if number < 0:
                self.label = f"warm-up {number + self._warmup + 1} of {self._warmup}"
            elif self._warmup or self._repeat > 1:
                self.label = f"run {number + 1} of {self._repeat}"
            if self._line and self.label and time.perf_counter() - shown >= _UPDATE_INTERVAL_S:
                self._line.show(f"nbprof: {self.label}")
                shown = time.perf_counter()

            if self._averaged and gc.isenabled():
                # Or a run would pay, in one row or another, for clearing up after the last table.
                gc.collect(1)
            wait, start = CpuWait() if self._averaged else None, time.perf_counter()
            self.capture = self._new_capture()
            yield self.capture
            profile, self.capture = self.capture.profile, None
            if number < 0:
                continue
            self._runs.append(profile)
            if wait and (waited_ms := wait.elapsed_ms()) is not None:
                # The wait also covers building the table, so the run gets its share of it.
                share = (profile.summary.wall_ms or 0) / 1e3 / (time.perf_counter() - start)
                self._waits_ms.append(waited_ms * share)

    def finish(self) -> Profile | None:
        """The profile so far: the mean of the whole runs or, without any, the one cut short."""
        done = len(self._runs) == self._repeat
        if self._line:
            took = format_ms((time.perf_counter() - self._started) * 1e3)
            self._line.close(f"nbprof: {self.label} done, {took}" if done and self.label else "")
        cut_short = self.capture.profile if self.capture and _is_ready(self.capture) else None
        if not self._runs:
            if cut_short and self.label:
                cut_short.notes.insert(0, f"This is {self.label} alone, which did not finish.")
            return cut_short
        if not self._averaged:
            return self._runs[0]

        profile = Profile._of(mean_of_runs([run._data() for run in self._runs]))
        profile.summary.cpu_wait_ms = self._waits_ms
        if not done:
            failure = cut_short.summary.failure if cut_short else None
            if failure and failure.path not in set(profile.df["path"]):
                failure.path = None
            profile.summary.failure = failure
            profile.notes.insert(
                0,
                f"Only {len(self._runs)} of {self._repeat} runs finished; the table is their mean.",
            )
        return profile


def _is_ready(capture: Capture) -> bool:
    try:
        return len(capture.profile.df) > 0
    except ProfileError:
        return False
