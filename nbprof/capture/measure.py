"""Profiling the same code several times, or two pieces of code in turn."""

from __future__ import annotations

import gc
import random
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from torch import nn

from nbprof.analysis.repeats import mean_of_runs
from nbprof.capture.guard import signals_held
from nbprof.capture.session import Capture
from nbprof.capture.tracebacks import PlainTracebacks
from nbprof.errors import ProfileError
from nbprof.model.summary import Failure
from nbprof.result import Profile
from nbprof.status_line import StatusLine
from nbprof.units import format_ms

#: Sending an update keeps other threads busy during the next run, so short runs share one.
_UPDATE_INTERVAL_S = 0.25
#: A scheduler's turns are no longer than about this.
_TIME_SLICE_S = 0.01


def measure(
    fn: Callable[[], object],
    *models: nn.Module,
    warmup: int = 1,
    repeat: int = 10,
    memory: bool = True,
    ops: bool = False,
    lines: bool = False,
    steps: slice | int | None = None,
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
    options = {"memory": memory, "ops": ops, "lines": lines, "steps": steps}
    return measure_in_turn([fn], models, warmup, repeat, progress=progress, **options)[0]


def measure_in_turn(
    functions: Sequence[Callable[[], object]],
    models: Sequence[nn.Module],
    warmup: int,
    repeat: int,
    *,
    progress: bool,
    **options: Any,
) -> list[Profile]:
    """`measure` for each function, with their runs taking turns. `options` are `Capture`'s."""
    for name, count, least in (("warmup", warmup, 0), ("repeat", repeat, 1)):
        if not isinstance(count, Integral) or count < least:
            raise ProfileError(f"{name} must be a whole number of {least} or more, not {count!r}.")
    new_capture = partial(Capture, tuple(models), **options)
    series = Series(
        [new_capture] * len(functions), warmup, repeat, StatusLine() if progress else None
    )
    with PlainTracebacks(), closing(series):
        for side, capture in series:
            with capture:
                functions[side]()
    return series.profiles()


class Series:
    """The runs of one measurement. Iterate over it, and run each side's code inside its capture.

    Each side has its own way to make a capture. Warm-up runs are captured too, and thrown away, so
    that they warm the profiler as well. With `repeat=None`, a side's result is one plain profile
    rather than a mean.
    """

    def __init__(
        self,
        sides: Sequence[Callable[[], Capture]],
        warmup: int,
        repeat: int | None,
        line: StatusLine | None,
    ) -> None:
        self._sides = sides
        self._warmup, self._repeat = warmup, repeat or 1
        self._averaged = repeat is not None
        self._line = line
        self._started = time.perf_counter()
        #: Each finished round's profiles, by side.
        self._rounds: list[dict[int, Profile]] = []
        self._side = 0
        #: The run in progress, and its name if there are several.
        self.capture: Capture | None = None
        self.label = ""

    def __iter__(self) -> Iterator[tuple[int, Capture]]:
        shown, pauses = -_UPDATE_INTERVAL_S, random.Random(0)
        for number in range(-self._warmup, self._repeat):
            if number < 0:
                self.label = f"warm-up {number + self._warmup + 1} of {self._warmup}"
            elif self._warmup or self._repeat > 1:
                self.label = f"run {number + 1} of {self._repeat}"
            if self._line and self.label and time.perf_counter() - shown >= _UPDATE_INTERVAL_S:
                self._line.show(f"nbprof: {self.label}")
                shown = time.perf_counter()

            # The order depends on the round alone, so that ranks that run collectives agree on it.
            # The last side runs last, and so leaves its variables.
            order = range(len(self._sides))[:: 1 if (self._repeat - number) % 2 else -1]
            profiles = {}
            for side in order:
                if self._averaged:
                    _settle(pauses)
                self._side, self.capture = side, self._sides[side]()
                yield side, self.capture
                profiles[side], self.capture = self.capture.profile, None
            if number >= 0:
                self._rounds.append(profiles)

    def close(self) -> None:
        """End the line of progress."""
        if self._line:
            took = format_ms((time.perf_counter() - self._started) * 1e3)
            done = len(self._rounds) == self._repeat
            self._line.close(f"nbprof: {self.label} done, {took}" if done and self.label else "")

    def profiles(self, error: BaseException | None = None) -> list[Profile]:
        """Each side's mean of the whole rounds or, without any, only the run that was cut short.

        `error` is what ended the series early, which it may have done between two runs.
        """
        cut_short = self.capture.profile if self.capture and _is_ready(self.capture) else None
        failure = cut_short.summary.failure if cut_short else None
        if error and not failure:
            failure = Failure(type(error).__name__, "")
        if not self._rounds:
            if cut_short and self.label:
                cut_short.notes.insert(0, f"This is {self.label} alone, which did not finish.")
                cut_short.summary.failure = failure
            return [cut_short] if cut_short else []
        if not self._averaged:
            return list(self._rounds[0].values())

        pairing = uuid.uuid4().hex if len(self._sides) > 1 else None
        means = [self._mean(side, failure) for side in range(len(self._sides))]
        for mean in means:
            mean.summary.pairing = pairing
        return means

    def _mean(self, side: int, failure: Failure | None) -> Profile:
        profile = Profile._of(mean_of_runs([runs[side]._data() for runs in self._rounds]))
        if failure and len(self._rounds) < self._repeat:
            is_here = side == self._side and failure.path in set(profile.df["path"])
            profile.summary.failure = replace(failure, path=failure.path if is_here else None)
            finished = f"{len(self._rounds)} of {self._repeat}"
            profile.notes.insert(0, f"Only {finished} runs finished; the table is their mean.")
        return profile


def _settle(pauses: random.Random) -> None:
    """Keep the last run from having a say in the next."""
    if gc.isenabled():
        with signals_held():
            # Or a run would pay, in one row or another, for clearing up after the last table.
            gc.collect(1)
            # That can make a full collection due. Enough new objects have Python make it now.
            _ = [[] for _ in range(2 * gc.get_threshold()[0])]
    # On a busy machine, equal runs fall into step with the scheduler, which then stalls the same
    # rows every time. Sleeping would not help, as it ends on one of the scheduler's turns.
    end = time.thread_time() + pauses.uniform(0, _TIME_SLICE_S)
    while time.thread_time() < end:
        pass


def _is_ready(capture: Capture) -> bool:
    try:
        return len(capture.profile.df) > 0
    except ProfileError:
        return False
