"""One trial: a plan is checked against the original, and timed in turn with another."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

from nbprof.capture.backend import torch_state
from nbprof.capture.guard import came_from_signal
from nbprof.comparison import intervals
from nbprof.result import Profile
from nbprof.tuning.observation import Difference
from nbprof.tuning.row import Row
from nbprof.tuning.runs import Plan, Runs
from nbprof.units import format_error

#: Rounds go on until there is a verdict or the trial's time is up, within these bounds.
LEAST_ROUNDS, _ROUNDS, _MOST_ROUNDS = 4, 8, 30
#: The figure that is promised is measured until its interval is within this factor of it.
_PRECISE = 1.04
_MESSAGE_LENGTH = 200


class _ChangeFailed(Exception):
    """An error under a change. One in the original is the user's, and is raised as it is."""


class Trial:
    """Fills a `Row` for `plan`. Its times are set against those of `base`."""

    def __init__(self, runs: Runs, tolerance: float, plan: Plan, base: Plan = ()) -> None:
        self._runs, self._tolerance, self._plan, self._base = runs, tolerance, plan, base
        self._row = Row(" + ".join(map(name_of, plan)))

    def run(self, seconds: float, deadline: float, precise: bool = False) -> Row:
        """Time it for about `seconds`, and do not begin what would run far past `deadline`."""
        try:
            self._measure(seconds, deadline, precise)
        except _ChangeFailed as failure:
            return failed(self._row.change, failure.__cause__)
        return self._row

    def _measure(self, seconds: float, deadline: float, precise: bool) -> None:
        runs, row = self._runs, self._row
        compiled = torch_state.compile_seconds()
        with _as_the_changes_fault():
            difference = runs.reference().difference_to(runs.observe(self._plan))
            run_seconds, profile = runs.profile(self._plan)
        row.compile_ms = (torch_state.compile_seconds() - compiled) * 1e3
        row.total_bytes = total_bytes(profile)
        redraws = runs.may_drop_out and any(change.redraws for change in self._plan)
        if difference.error > self._tolerance and redraws:
            difference = self._without_dropout() or difference
        row.max_error = difference.error

        round_seconds = runs.runs_in_a_turn * (run_seconds + runs.seconds)
        if time.perf_counter() + LEAST_ROUNDS * round_seconds > deadline + seconds:
            row.reason = "There was no time left to time it."
            if run_seconds > 2 * runs.seconds:
                row.status, row.speedup = "slower", runs.seconds / run_seconds
                row.reason = "One run showed that, and there was no time for more."
        else:
            self._time(time.perf_counter() + seconds, precise)
        self._judge(difference)

    def _without_dropout(self) -> Difference | None:
        """`None` for a model that cannot run so."""
        with suppress(_ChangeFailed), _as_the_changes_fault():
            reference = self._runs.reference(no_dropout=True)
            difference = reference.difference_to(self._runs.observe(self._plan, no_dropout=True))
            self._row.checked_without_dropout = True
            return difference
        return None

    def _time(self, end: float, precise: bool) -> None:
        runs, row = self._runs, self._row
        threads = []
        for plan in (self._base, self._plan):
            with _as_the_changes_fault(), runs.applied(plan, thorough=False):
                threads.append(torch.get_num_threads())
        # As in a comparison, waits stay in beside a GPU, and where the threads may cause them.
        with_waits = runs.work.device != "cpu" or threads[0] != threads[1]
        times: tuple[list[float], list[float]] = [], []
        for number in range(1, _MOST_ROUNDS * (1 + precise) + 1):
            for side in (0, 1)[:: 1 if number % 2 else -1]:
                plan = self._plan if side else self._base
                with _as_the_changes_fault(bool(plan)):
                    times[side].append(runs.turn(plan, with_waits))
            if number < LEAST_ROUNDS:
                continue
            before, after = (np.array(side)[:, None] for side in times)
            ends = intervals.interval(before, after)
            (verdict,) = intervals.statuses(ends, intervals.bounds(before, after), 1.0)
            (low,), (high,) = ends
            is_settled = high <= low * _PRECISE**2 if precise else verdict != "unknown"
            if time.perf_counter() > end or (is_settled and number >= _ROUNDS):
                break
        row.ms_before, row.ms_after = float(before.mean()), float(after.mean())
        row.speedup = float(1 / intervals.ratio(before, after)[0])
        row.speedup_low, row.speedup_high = float(1 / high), float(1 / low) if low else math.inf
        row.status = "same" if verdict == "unknown" else str(verdict)
        if verdict == "unknown":
            row.reason = f"{number} rounds could not tell it from a change of 5% or less."

    def _judge(self, difference: Difference) -> None:
        row, work = self._row, self._runs.work
        was = total_bytes(work.profile)
        is_smaller = row.total_bytes < was * (1 - intervals.WORTH_HAVING)
        if not difference.error <= self._tolerance:
            row.status = "differs"
            row.reason = f"The {difference.what} differ"
            if math.isfinite(difference.error):
                row.reason += f" by {format_error(difference.error)}"
                row.reason += f", and the tolerance is {self._tolerance:g}"
            row.reason += "."
        elif is_smaller and (row.status == "same" or work.goal == "memory"):
            row.status, row.reason = "smaller", ""


def name_of(change: object) -> str:
    return str(getattr(change, "name", "") or type(change).__name__)


def failed(change: str, error: BaseException | None) -> Row:
    lines = str(error).strip().splitlines()
    message = lines[0][:_MESSAGE_LENGTH] if lines else ""
    return Row(change, "failed", f"It raised {type(error).__name__}.", message=message)


def total_bytes(profile: Profile) -> float:
    """The total on the device that does the work, without what others hold there."""
    memory = profile.summary.memory
    on_device = "cuda" in memory and memory["cuda"].peak_bytes > 0
    budget = memory.get("cuda" if on_device else "cpu")
    return math.nan if budget is None or budget.own_total_bytes is None else budget.own_total_bytes


@contextmanager
def _as_the_changes_fault(is_changed: bool = True) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_changed or came_from_signal(error):
            raise
        raise _ChangeFailed from error
