"""Profiling the same code several times, or two pieces of code in turn."""

from __future__ import annotations

import gc
import inspect
import random
import sys
import time
import uuid
from asyncio import CancelledError
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

from torch import nn

from nbprof.analysis.repeats import mean_of_runs
from nbprof.capture.guard import signals_held
from nbprof.capture.outputs import Outputs
from nbprof.capture.random_state import RandomState
from nbprof.capture.session import Capture
from nbprof.capture.tracebacks import PlainTracebacks
from nbprof.errors import ProfileError
from nbprof.faults import swallow
from nbprof.model.completeness import (
    ROUNDS,
    UNEVEN,
    UNSOUND,
    ran_modules,
    uneven_batches,
    uneven_calls,
)
from nbprof.model.notes import Note
from nbprof.model.summary import Failure
from nbprof.result import Profile
from nbprof.status_line import StatusLine
from nbprof.units import format_ms

#: Sending an update keeps other threads busy during the next run, so short runs share one.
_UPDATE_INTERVAL_S = 0.25
#: A scheduler's turns are no longer than about this.
_TIME_SLICE_S = 0.01

Result = TypeVar("Result")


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
    """Profile several calls of a function, and return their mean.

    The table gains `cpu_ms_std` and `cuda_ms_std`, and `runs` keeps each call's own figures, which
    `compare` uses to tell a change from noise.

    An error or an interrupt is raised as usual. The mean of the runs that had finished is then in
    the exception's attribute `nbprof_result`.

    Args:
        fn: The code to run, as a function without arguments, such as `lambda: model(x)`.
        *models: Limit the tree to these models. By default it has every model that runs.
        warmup: How many calls to make first, and discard.
        repeat: How many calls to profile after those.
        memory: Record memory too.
        ops: Also record operators and FLOPs.
        lines: Also split each row's own cost by line of code.
        steps: Record only these steps of each call in full.
        progress: Show which run is in progress, in the notebook or on stderr.
    """
    options = {"memory": memory, "ops": ops, "lines": lines, "steps": steps}
    return measure_in_turn({"fn": fn}, _alone, models, warmup, repeat, progress, **options)


def measure_in_turn(
    functions: Mapping[str, Callable[[], object]],
    combine: Callable[..., Result],
    models: Sequence[nn.Module],
    warmup: int,
    repeat: int,
    progress: bool,
    **options: Any,
) -> Result:
    """`measure` for each function, by its name in messages, with their runs taking turns.

    `combine` makes the result of their profiles, and `options` are `Capture`'s.
    """
    for name, function in functions.items():
        check_function(name, function)
    for name, count, least in (("warmup", warmup, 0), ("repeat", repeat, 1)):
        if isinstance(count, bool) or not isinstance(count, Integral) or count < least:
            raise ProfileError(f"{name} must be a whole number of {least} or more, not {count!r}.")
    new_capture = partial(Capture, tuple(models), **options)
    calls = list(functions.values())
    sides = {f"`{name}`": new_capture for name in functions}
    series = Series(sides, int(warmup), int(repeat), StatusLine() if progress else None)
    with PlainTracebacks():
        try:
            with closing(series):
                for side, capture in series:
                    with capture:
                        series.see_returned(calls[side]())
            return combine(*series.profiles())
        except BaseException as error:
            _keep(series, combine, error, progress)
            raise


def _alone(profile: Profile) -> Profile:
    return profile


def check_function(name: str, function: object) -> None:
    """Refuse what a call with no arguments would not run."""
    example = "such as `lambda: model(x)`"
    if not callable(function):
        kind = type(function).__name__
        raise ProfileError(f"`{name}` needs a function to call, {example}, not a {kind}.")
    code = function.forward if isinstance(function, nn.Module) else function
    lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(test(code) for test in lazy):
        raise ProfileError(
            f"`{name}` is an async function or a generator, so calling it runs none of its code. "
            "Give a function that runs it to its end."
        )
    try:
        # A decorator may supply the arguments of the function that it wraps.
        inspect.signature(code, follow_wrapped=False).bind()
    except TypeError as error:
        raise ProfileError(
            f"`{name}` is called with no arguments, but is {error}. Give a function {example}."
        ) from None
    except ValueError:
        pass  # Some built-in functions have no signature.


def _keep(series: Series, combine: Callable[..., object], error: BaseException, say: bool) -> None:
    """Put what was measured before `error` on it, since the call will return nothing."""
    try:
        with signals_held():
            if not (profiles := series.profiles(error)):
                return
            result = combine(*profiles) if profiles[1:] else profiles[0]
            vars(error)["nbprof_result"] = result
    except Exception as fault:
        swallow(fault)
        return
    if say:
        name = "sys.last_value" if "IPython" in sys.modules or hasattr(sys, "ps1") else "error"
        shown = f"{result}\n\n" if series.finished else ""
        print(
            f"{shown}nbprof: {series.outcome(error)} What was measured is kept on the exception, "
            f"as {name}.nbprof_result.",
            file=sys.stderr,
        )


class Series:
    """The runs of one measurement. Iterate over it, and run each side's code inside its capture.

    `sides` has each side's way to make a capture, by its name in messages. Warm-up runs are
    captured too, and thrown away, so that they warm the profiler as well. With `repeat=None`, a
    side's result is one plain profile rather than a mean. Two sides begin their first warm-up from
    the same random state, and what they compute in it is compared.
    """

    def __init__(
        self,
        sides: Mapping[str, Callable[[], Capture]],
        warmup: int,
        repeat: int | None,
        line: StatusLine | None,
    ) -> None:
        self._names, self._sides = list(sides), list(sides.values())
        self._warmup, self._repeat = warmup, repeat or 1
        self._averaged = repeat is not None
        self._line = line
        self._started = time.perf_counter()
        #: Each finished round's profiles, by side.
        self._rounds: list[dict[int, Profile]] = []
        #: The sides in whose warm-up a module ran.
        self._warmed: set[int] = set()
        self._side = 0
        #: What each side computed in its first warm-up, and the hook that is collecting that.
        self._outputs: dict[int, Outputs] = {}
        self._watch = ExitStack()
        self._output_error: float | None = None
        #: The run in progress, and its name if there are several.
        self.capture: Capture | None = None
        self.label = ""

    def __iter__(self) -> Iterator[tuple[int, Capture]]:
        shown, pauses = -_UPDATE_INTERVAL_S, random.Random(0)
        earlier: dict[int, Capture] = {}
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
            is_compared = len(order) == 2 and number == -self._warmup < 0
            random_state = RandomState() if is_compared else None
            for side in order:
                if self._averaged:
                    settle(pauses)
                self._side, self.capture = side, self._sides[side]()
                if side in earlier:
                    self.capture.repeat(earlier[side])
                earlier[side] = self.capture
                if random_state:
                    random_state.restore()
                    self._outputs[side] = Outputs()
                    self._watch.enter_context(self._outputs[side].watching())
                with self._watch:
                    yield side, self.capture
                profiles[side], self.capture = self.capture.profile, None
            if is_compared:
                self._output_error = self._outputs.pop(0).error_to(self._outputs.pop(1))
            if number >= 0:
                self._rounds.append(profiles)
            else:
                self._warmed |= {side for side in order if ran_modules(profiles[side].df).any()}

    def see_returned(self, value: object) -> None:
        """Take what the code of the run in progress returned."""
        if outputs := self._outputs.get(self._side):
            outputs.see_returned(value)

    @property
    def finished(self) -> int:
        """How many of the rounds that count every side has finished."""
        return len(self._rounds)

    def outcome(self, error: BaseException | None) -> str:
        """Sentences on how many runs finished before `error`, and on where it came."""
        count = f"Only {self.finished:,} of {self._repeat:,} runs finished"
        if self.finished == self._repeat:
            return "Every run finished."
        count += " on both sides" * (len(self._sides) > 1)
        stopped = error is None or isinstance(error, KeyboardInterrupt | CancelledError)
        cause = "An interrupt" if stopped else type(error).__name__
        if self.capture is None:
            return f"{count}. {cause} came between two runs."
        side = f" of {self._names[self._side]}" * (len(self._sides) > 1)
        return f"{count}. {cause} ended {self.label or 'the run'}{side}."

    def close(self) -> None:
        """End the line of progress, and the watch on a run that was cut short."""
        self._watch.close()
        if self._line:
            took = format_ms((time.perf_counter() - self._started) * 1e3)
            done = len(self._rounds) == self._repeat
            self._line.close(f"nbprof: {self.label} done, {took}" if done and self.label else "")

    def profiles(self, error: BaseException | None = None) -> list[Profile]:
        """Each side's mean of the finished rounds or, without any, only the run that was cut short.

        `error` is what ended the series early, which it may have done between two runs.
        """
        cut_short = self.capture.profile if self.capture and _is_ready(self.capture) else None
        failure = cut_short.summary.failure if cut_short else None
        if error and not failure:
            failure = Failure(type(error).__name__, "")
        if not self._rounds:
            if cut_short and (self.label or len(self._sides) > 1):
                whose = f" of {self._names[self._side]}" * (len(self._sides) > 1)
                cut_short.notes.insert(
                    0, f"This is {self.label or 'the run'}{whose} alone, which did not finish."
                )
                cut_short.summary.failure = failure
            return [cut_short] if cut_short else []
        if not self._averaged:
            for side, profile in self._rounds[0].items():
                profile.notes[:0] = self._uneven_work(side, profile)
            return list(self._rounds[0].values())

        pairing = uuid.uuid4().hex if len(self._sides) > 1 else None
        means = [self._mean(side, failure, error) for side in range(len(self._sides))]
        for mean in means:
            mean.summary.pairing, mean.summary.output_error = pairing, self._output_error
        return means

    def _mean(self, side: int, failure: Failure | None, error: BaseException | None) -> Profile:
        profile = Profile._of(mean_of_runs([runs[side]._data() for runs in self._rounds]))
        profile.notes[:0] = self._uneven_work(side, profile)
        if failure and len(self._rounds) < self._repeat:
            is_here = side == self._side and failure.path in set(profile.df["path"])
            profile.summary.failure = replace(failure, path=failure.path if is_here else None)
            text = f"{self.outcome(error)} The table is the mean of those that finished."
            profile.notes.insert(0, Note(text, ROUNDS))
        return profile

    def _uneven_work(self, side: int, mean: Profile) -> list[Note]:
        """A note if the side's runs did different work."""
        data = mean._data()
        if side in self._warmed and not ran_modules(data.df).any():
            text = (
                "Modules ran in the warm-up and in no run after it. If the warm-up used up an "
                "iterator, make it anew in each run."
            )
            return [Note(text, UNSOUND)]
        if uneven := uneven_batches(data):
            return [Note(uneven, UNSOUND)]
        if uneven := uneven_calls(data, data.df["path"].tolist()):
            return [Note(uneven, UNEVEN)]
        first, *later = (
            dict(zip(df["path"], df["input_shapes"].fillna(""), strict=True))
            for df in (runs[side].df for runs in self._rounds)
        )
        for number, shapes in enumerate(later, 2):
            for path, text in shapes.items():
                if text and first.get(path) not in (None, "", text):
                    text = (
                        f"The runs did different work: {path} took {first[path]} in run 1 and "
                        f"{text} in run {number}, and the table is the mean."
                    )
                    return [Note(text, UNEVEN)]
        return []


def settle(pauses: random.Random) -> None:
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
