"""`nbprof.tune`: which trials are made, and which changes are recommended."""

from __future__ import annotations

import copy
import math
import reprlib
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from numbers import Real
from typing import Any

from torch import nn

from nbprof.capture.devices import place_in_job
from nbprof.capture.measure import check_function
from nbprof.capture.modules.models import GivenModels
from nbprof.capture.tracebacks import PlainTracebacks
from nbprof.comparison import Comparison
from nbprof.comparison.intervals import WORTH_HAVING
from nbprof.errors import ProfileError
from nbprof.faults import swallow
from nbprof.status_line import StatusLine
from nbprof.tuning.change import AttributeChange, Change
from nbprof.tuning.changes import BUILT_IN
from nbprof.tuning.names import Names
from nbprof.tuning.result import GOALS, SECONDS, TOLERANCE, Tuning
from nbprof.tuning.row import Row
from nbprof.tuning.runs import Function, Plan, Runs, apply
from nbprof.tuning.snapshot import Snapshot
from nbprof.tuning.trial import LEAST_ROUNDS, Trial, failed, name_of, total_bytes

#: Combining, the last measurement and the comparison are given the time of this many trials.
_LATER_TRIALS = 4
#: A change stays in a combination if it gains at least this share there.
_LEAST_GAIN = 0.02
_COMPARED_RUNS = 10


def tune(
    fn: Callable[[], object],
    *models: nn.Module,
    goal: str = "time",
    seconds: float = SECONDS,
    tolerance: float = TOLERANCE,
    changes: Iterable[Change | type[Change] | str] | None = None,
    progress: bool = True,
) -> Tuning:
    """Try the changes that may speed up `fn()`, check their results, and combine those that help.

    Models, optimizers, schedulers, random state and torch's settings are left as they were. An
    error or an interrupt is raised as usual, and the finished trials are then in the exception's
    attribute `nbprof_result`.

    Args:
        fn: The code to tune. It is called many times, and must do the same work in each.
        *models: Limits the changes to these models.
        goal: "time", or "memory" for the lowest total.
        seconds: About how long all trials may take.
        tolerance: A change whose outputs or gradients differ by a larger share is not recommended.
        changes: The changes to try, in place of all built-in ones: the names of some of those, and
            your own subclasses of `nbprof.Change`.
        progress: Whether to show the trial in progress.
    """
    check_function("fn", fn)
    with PlainTracebacks():
        search = Search(fn, models, goal, seconds, tolerance, changes)
        try:
            return search.run(StatusLine() if progress else None)
        except BaseException as error:
            if progress and "nbprof_result" in vars(error):
                kept = "The finished trials are kept on the exception, as nbprof_result."
                print(f"{vars(error)['nbprof_result']}\n\nnbprof: {kept}", file=sys.stderr)
            raise


class Search:
    """One use of `tune`. A cell gives its `namespace`, and the values that it names as `roots`."""

    def __init__(
        self,
        fn: Function,
        models: GivenModels,
        goal: str,
        seconds: float,
        tolerance: float,
        changes: Iterable[Change | type[Change] | str] | None = None,
        namespace: Mapping[str, Any] | None = None,
        roots: Iterable[Any] | None = None,
    ) -> None:
        given = list(models.values() if isinstance(models, Mapping) else models)
        _check(given, goal, seconds, tolerance)
        self._changes = _instances(changes)
        self._goal, self._tolerance = goal, float(tolerance)
        self._deadline = time.perf_counter() + seconds
        self._line: StatusLine | None = None
        snapshot = Snapshot([*given, *([fn] if roots is None else roots)])
        self._runs = Runs(fn, models, snapshot, namespace)
        self._names: Names | None = None
        self._rows: dict[int, Row] = {}
        #: The best plan that has been measured against the original, and its figures.
        self._best: tuple[Plan, Row] | None = None
        self._comparison: Comparison | None = None
        self._notes: list[str] = []

    def run(self, line: StatusLine | None) -> Tuning:
        self._line = line
        try:
            try:
                self._show("profiling the original")
                self._names = self._runs.study(self._goal, self._tolerance)
                self._try_each()
                self._combine()
                self._compare()
                self._runs.finish(self._tolerance)
                return self._result()
            finally:
                self._runs.restore()
        except BaseException as error:
            # A second Ctrl-C can arrive before the first restoring has begun to hold them back.
            self._runs.restore()
            self._keep(error)
            raise
        finally:
            if line:
                line.close()

    def _keep(self, error: BaseException) -> None:
        if self._names is None or isinstance(error, ProfileError):
            return
        cause = "An interrupt" if isinstance(error, KeyboardInterrupt) else type(error).__name__
        self._notes.insert(0, f"{cause} ended the trials early.")
        try:
            vars(error)["nbprof_result"] = self._result(f"{cause} came first.")
        except Exception as fault:
            swallow(fault)
        finally:
            self._runs.restore()

    @property
    def _left(self) -> float:
        return self._deadline - time.perf_counter()

    @property
    def _spare(self) -> float:
        """The time that is left, less what it takes to confirm and compare the best so far."""
        return self._left - (2 * self._least_seconds() if self._best else 0)

    def _show(self, doing: str) -> None:
        if self._line:
            best = ""
            if self._best and self._goal == "time":
                best = f" · best so far {self._best[1].speedup:.2f}×"
            self._line.show(f"nbprof: {doing}{best} · at most {max(self._left, 0):.0f} s left")

    def _try_each(self) -> None:
        work, waiting = self._runs.work, []
        for number, change in enumerate(self._changes):
            try:
                if reason := change.why_not(work):
                    self._rows[number] = Row(name_of(change), reason=str(reason))
                else:
                    waiting.append(number)
            except Exception as error:
                self._rows[number] = failed(name_of(change), error)
        for done, number in enumerate(waiting):
            change = self._changes[number]
            needed = change.set_up_seconds(work) + self._least_seconds()
            if needed > self._spare:
                reason = f"It needs about {math.ceil(needed)} s. Give the trials more seconds."
                self._rows[number] = Row(name_of(change), reason=reason)
                continue
            self._show(f"trying {name_of(change)} ({done + 1} of {len(waiting)})")
            self._try(number, self._left / (len(waiting) - done + _LATER_TRIALS))
        for number in waiting:
            row = self._rows[number]
            is_open = row.status in ("same", "smaller") and row.speedup > 1 + 2 * WORTH_HAVING
            if is_open and self._goal == "time" and self._spare > 2 * self._least_seconds():
                self._show(f"trying {row.change} again, for longer")
                self._try(number, self._spare / 2)
                self._rows[number].compile_ms = max(self._rows[number].compile_ms, row.compile_ms)

    def _try(self, number: int, seconds: float) -> None:
        plan = _fresh((self._changes[number],))
        self._rows[number] = self._trial(plan, (), seconds)
        self._offer(plan, self._rows[number])

    def _least_seconds(self) -> float:
        """What a trial takes at the least, if the change makes no difference."""
        return self._runs.seconds * (3 + 2 * LEAST_ROUNDS * self._runs.runs_in_a_turn)

    def _trial(self, plan: Plan, base: Plan, seconds: float, precise: bool = False) -> Row:
        row = Trial(self._runs, self._tolerance, plan, base).run(seconds, self._deadline, precise)
        self._runs.restore()
        return row

    def _helps(self, row: Row) -> bool:
        return row.status == ("faster" if self._goal == "time" else "smaller")

    def _cost(self, row: Row) -> float:
        return 1 / row.speedup if self._goal == "time" else row.total_bytes

    def _offer(self, plan: Plan, row: Row) -> None:
        if self._helps(row) and (not self._best or self._cost(row) < self._cost(self._best[1])):
            self._best = plan, row

    def _combine(self) -> None:
        """Add each change that helped alone to those before it, and keep it if it still helps."""
        helpers = [number for number, row in self._rows.items() if self._helps(row)]
        by_group: dict[object, int] = {}
        for number in sorted(helpers, key=lambda number: self._cost(self._rows[number])):
            first = by_group.setdefault(self._changes[number].group or number, number)
            if first != number:
                self._rows[number].reason = f"{self._rows[first].change} does the same, better."
        # Those that compile come last, since any change after them would compile them again.
        order = sorted(by_group.values(), key=lambda number: self._rows[number].compile_ms > 0)
        if not order:
            return
        chosen, best = order[:1], self._rows[order[0]]
        plan = _fresh((self._changes[order[0]],)) if order[1:] or not self._best else self._best[0]
        for done, number in enumerate(order[1:]):
            alone = self._rows[number]
            if alone.compile_ms / 1e3 + self._least_seconds() > self._spare:
                alone.reason = "There was no time left to combine it with the others."
                continue
            self._show(f"adding {alone.change}")
            more = _fresh(tuple(self._changes[each] for each in sorted([*chosen, number])))
            row = self._trial(more, plan, self._left / (len(order) - done + 1))
            gain = row.speedup if self._goal == "time" else best.total_bytes / row.total_bytes
            if row.status in ("failed", "differs", "skipped"):
                alone.reason = f"It was left out after a trial with {best.change}. {row.reason}"
            elif not gain > 1 + _LEAST_GAIN:
                alone.reason = f"It adds nothing to {best.change}."
            else:
                chosen, plan, best = [*chosen, number], more, row
        self._confirm(plan, best)

    def _confirm(self, plan: Plan, earlier: Row) -> None:
        """Measure the choice anew, since the best of several noisy figures is likely too good."""
        assert self._best is not None
        self._show(f"measuring {earlier.change}")
        row = self._trial(plan, (), max(self._left / 2, self._least_seconds()), precise=True)
        if row.status == "skipped":
            return
        # Its parts were each shown to be faster, so this need only bear that out.
        least = 1 + WORTH_HAVING * (1 if row.speedup_low > 1 else 2)
        if self._goal == "time" and row.status in ("same", "smaller") and row.speedup > least:
            row.status = "faster"
        # By now the compiled code is cached.
        alone = [r.compile_ms for r in self._rows.values() if r.change in map(name_of, plan)]
        row.compile_ms = max(row.compile_ms, earlier.compile_ms, *alone)
        if row.change == self._best[1].change:
            self._best = None
        self._offer(plan, row)
        if not self._helps(row):
            self._notes.append(f"A second measurement of {row.change} did not bear out the first.")

    def _compare(self) -> None:
        if not self._best:
            return
        self._show("comparing the modules before and after")
        plan, row = self._best
        profiled_s = 2 * (self._runs.seconds + (self._runs.work.profile.summary.wall_ms or 0) / 1e3)
        repeat = max(min(int(self._left / 2 / profiled_s), _COMPARED_RUNS), 2)
        before, after = self._runs.compare(plan, repeat)
        before.summary.output_error = after.summary.output_error = row.max_error
        self._comparison = Comparison(before, after)

    def _result(self, unfinished: str = "") -> Tuning:
        work = self._runs.work
        plan, best = self._best or ((), None)
        rows = [
            self._rows.get(number) or Row(name_of(change), reason=unfinished)
            for number, change in enumerate(self._changes)
        ]
        for row in rows:
            row.chosen = row.change in map(name_of, plan)
            if row.chosen:
                row.reason = ""
            elif best and self._helps(row) and not (row.reason or unfinished):
                row.reason = f"It adds nothing to {best.change}."
        if not work.models:
            self._notes.append("Only models that exist before the code runs can be changed.")
        original = Row("original", total_bytes=total_bytes(work.profile))
        original.ms_before = original.ms_after = self._runs.seconds * 1e3
        return Tuning(
            self._goal,
            rows,
            original,
            best,
            self._code(plan),
            self._comparison,
            self._notes,
            _applier(plan, self._runs),
        )

    def _code(self, plan: Plan) -> str:
        """Each change writes its code with those before it applied, as when that runs."""
        assert self._names is not None
        self._names.remarks.clear()
        lines: list[str] = []
        for count, change in enumerate(plan):
            with self._runs.applied(plan[:count]):
                try:
                    lines += change.code(self._runs.work).splitlines()
                except NotImplementedError:
                    lines.append(f"# {name_of(change)!r} has no code. Use the result's apply().")
        imports = dict.fromkeys(line for line in lines if line.startswith("import "))
        rest = [line for line in lines if line not in imports]
        used = [line for line in imports if line != "import torch" or "torch" in "".join(rest)]
        return "\n".join([*used, *self._names.remarks, *rest])


def _applier(plan: Plan, runs: Runs) -> Callable[[ExitStack], Function]:
    """It holds the models, but not the snapshot."""
    work, fn = runs.work, runs.fn
    return lambda undo: apply(plan, work, fn, undo)


def _fresh(plan: Plan) -> Plan:
    """What an `AttributeChange` remembers holds only beside the same other changes."""
    return tuple(copy.copy(c) if isinstance(c, AttributeChange) else c for c in plan)


def _check(models: list[nn.Module], goal: object, seconds: Any, tolerance: Any) -> None:
    for model in models:
        if not isinstance(model, nn.Module):
            raise ProfileError(
                f"Only a torch.nn.Module can be tuned, not a {type(model).__name__}."
            )
    if goal not in GOALS:
        raise ProfileError(f'goal must be "time" or "memory", not {reprlib.repr(goal)}.')
    if not (_is_number(seconds) and 0 < seconds < math.inf):
        raise ProfileError(f"seconds must be a number above 0, not {reprlib.repr(seconds)}.")
    if not (_is_number(tolerance) and 0 <= tolerance < math.inf):
        raise ProfileError(
            f"tolerance must be a share of 0 or more, such as 0.01, not {reprlib.repr(tolerance)}."
        )
    if (place_in_job() or (0, 1))[1] > 1:
        raise ProfileError(
            "The ranks of a job would make different trials, and wait for each other for ever. "
            "Tune the step in one process."
        )


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _instances(changes: Iterable[Change | type[Change] | str] | None) -> list[Change]:
    known = {kind.name: kind for kind in BUILT_IN}
    given: Any = BUILT_IN if changes is None else changes
    found = []
    for entry in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        change = known.get(entry, entry) if isinstance(entry, str) else entry
        change = change() if isinstance(change, type) and issubclass(change, Change) else change
        if not isinstance(change, Change):
            raise ProfileError(
                f"{reprlib.repr(entry)} is not a subclass of nbprof.Change, nor one of "
                f"{', '.join(known)}."
            )
        found.append(change)
    if len(set(map(name_of, found))) < len(found):
        raise ProfileError("Two of the changes have the same name.")
    # Built-in changes depend on their order. The user's own go before those that compile.
    place = {kind: number for number, kind in enumerate(BUILT_IN)}
    return sorted(found, key=lambda change: place.get(type(change), len(BUILT_IN) - 2.5))
