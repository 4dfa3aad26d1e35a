"""Running the user's code from the saved state, with some changes applied."""

from __future__ import annotations

import io
import math
import random
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from nbprof.capture import preemption
from nbprof.capture.backend import accelerators, torch_state
from nbprof.capture.guard import signals_held
from nbprof.capture.measure import Series, settle
from nbprof.capture.modules.models import GivenModels
from nbprof.capture.outputs import parameters
from nbprof.capture.session import Capture
from nbprof.errors import ProfileError
from nbprof.result import Profile
from nbprof.tuning.change import Change, ModelUse, Workload
from nbprof.tuning.names import Names
from nbprof.tuning.observation import Observation
from nbprof.tuning.snapshot import Snapshot

Function = Callable[[], Any]
#: Changes that are applied together, in order. The empty plan is the original.
Plan = tuple[Change, ...]

#: A turn times short code several times over, for about this long and at most this often.
_TURN_S, _MOST_RUNS = 0.02, 20
#: Code that takes less than this is run once before it is timed, to warm the caches again.
_SHORT_S = 1.0
#: Up to so many further runs, within `_SHORT_S`, look for work that changes now and then.
_FURTHER_RUNS = 8
#: Two runs in a row may differ by this share of their module calls, as routing to experts does.
_UNEVEN_CALLS = 0.1
_REFUSAL = (
    "The code does different work on each run, so trials of it could not be compared: {}. Tune "
    "one step on a fixed batch, and make any iterator anew in each run."
)


class Runs:
    """Every run begins from the snapshot, or follows one that did."""

    work: Workload

    def __init__(
        self,
        fn: Function,
        given: GivenModels,
        snapshot: Snapshot,
        namespace: Mapping[str, Any] | None,
    ) -> None:
        self.fn, self._given, self._snapshot, self._namespace = fn, given, snapshot, namespace
        self._pauses = random.Random(0)
        self._devices = snapshot.devices
        #: The original's results, and those with dropout off.
        self._reference: dict[bool, Observation] = {}
        #: Whether the original draws random numbers while a model is in training.
        self.may_drop_out = False
        #: How long the original takes.
        self.seconds = 0.0
        self._has_run = False
        #: What is yet to be undone, the latest last.
        self._open: list[ExitStack] = []

    def study(self, goal: str, tolerance: float) -> Names:
        """Run the original until its work is known. Raises `ProfileError` if that varies."""
        first = self.observe(())
        seen = self._reference[False] = self.observe(())
        self._require_same(first, seen, tolerance)
        if not (seen.results or seen.gradients):
            raise ProfileError(
                "The code called no model and returned no tensor, so a change to it could not be "
                "checked. If it calls a compiled function, tune the plain one."
            )
        with self.applied(()) as fn:
            drawn = self._random_state()
            self.seconds = self._timed(fn)[0] / 1e3
            is_training = any(use.model.training for use in seen.uses.values())
            self.may_drop_out = is_training and drawn != self._random_state()
            profile, modules_by_path = self._profiled(fn, seen)
            if self.seconds < _SHORT_S:
                self._require_steady(fn, seen, profile)
                self.seconds = min(self.seconds, self._timed(fn)[0] / 1e3)
        uses = self._uses([use for key, use in seen.uses.items() if key in first.uses])
        places = [p.device.type for use in seen.uses.values() for p in parameters(use.model)]
        names = Names(self.fn, self._namespace)
        self.work = Workload(
            goal=goal,
            profile=profile,
            uses=uses,
            optimizers=[found for key, found in seen.optimizers.items() if key in first.optimizers],
            device=next((place for place in places if place != "cpu"), "cpu"),
            modules_by_path=modules_by_path,
            name=names,
            unused_name=names.unused,
        )
        return names

    def _uses(self, called: list[ModelUse]) -> list[ModelUse]:
        """Those of the given models, which may lie inside or round the ones that were called."""
        called = [use for use in called if parameters(use.model)]
        given = list(self._given.values() if isinstance(self._given, Mapping) else self._given)
        uses = [u for u in called if not given or any(_holds(m, u.model) for m in given)]
        for model in given:
            around = [u for u in called if u.model is not model and _holds(u.model, model)]
            for use in around[:1]:
                flags = use.has_graph, use.has_backward, use.under_autocast
                uses.append(ModelUse(model, *flags, returns_float32=False))
        if given and not uses:
            raise ProfileError("The code calls none of the given models.")
        return uses

    def _require_same(self, first: Observation, second: Observation, tolerance: float) -> None:
        _require_same_work(first, second)
        # A model that was first met while it ran has other keys for its gradients in later runs.
        first.gradients = second.gradients | {
            key: found for key, found in first.gradients.items() if key in second.gradients
        }
        error, what = first.difference_to(second)
        if error > tolerance:
            cause = f"from the same weights and random state, its {what} differ by {error:.2g}"
            raise ProfileError(_REFUSAL.format(cause))

    def _require_steady(self, fn: Function, seen: Observation, profile: Profile) -> None:
        """Runs that follow each other must do the same work too."""
        was, now = (found.df["calls"].sum() for found in (profile, self._profiled(fn, seen)[0]))
        if abs(now - was) > _UNEVEN_CALLS * was:
            raise ProfileError(_REFUSAL.format(f"it made {was:,.0f} calls, and then {now:,.0f}"))
        end = time.perf_counter() + _SHORT_S
        for _ in range(_FURTHER_RUNS):
            _require_same_work(seen, self._observed(fn))
            if time.perf_counter() > end:
                break

    def finish(self, tolerance: float) -> None:
        """Run the original once more, so that the cell's variables are left as it sets them."""
        self._require_same(self.observe(()), self._reference[False], tolerance)

    def _random_state(self) -> list[bytes]:
        gpus = [kind.module.get_rng_state(index) for kind, index in accelerators.in_use()]
        return [state.numpy().tobytes() for state in (torch.get_rng_state(), *gpus)]

    @contextmanager
    def applied(self, plan: Plan, thorough: bool = True) -> Iterator[Function]:
        """The function to call under these changes. Only the first run prints and warns."""
        with self._undoing() as undo:
            undo.callback(self._snapshot.restore, thorough)
            if self._has_run:
                undo.enter_context(redirect_stdout(io.StringIO()))
                undo.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore")
            self._has_run = True
            yield apply(plan, self.work, self.fn, undo) if plan else self.fn

    @contextmanager
    def _undoing(self) -> Iterator[ExitStack]:
        """An `ExitStack` that Ctrl-C cannot stop half way. `restore` closes any left open."""
        self._open.append(undo := ExitStack())
        try:
            yield undo
        finally:
            with signals_held():
                self._open = [other for other in self._open if other is not undo]
                undo.close()

    def restore(self) -> None:
        """Take back every change and hook, and all that the runs did."""
        with signals_held():
            try:
                while self._open:
                    self._open.pop().close()
            finally:
                self._snapshot.restore()

    def reference(self, no_dropout: bool = False) -> Observation:
        if no_dropout not in self._reference:
            self._reference[no_dropout] = self.observe((), no_dropout)
        return self._reference[no_dropout]

    def observe(self, plan: Plan, no_dropout: bool = False) -> Observation:
        with self.applied(plan) as fn:
            return self._observed(fn, no_dropout)

    def _observed(self, fn: Function, no_dropout: bool = False) -> Observation:
        # What the search before the first run missed is saved just before it is used.
        on_use = (lambda _: None) if self._reference else self._snapshot.add
        seen = Observation(self._snapshot.trainable, on_use, no_dropout)
        self._snapshot.rewind()
        with self._undoing() as undo:
            with signals_held():
                undo.enter_context(seen.watching())
            seen.see_returned(fn())
        return seen

    def profile(self, plan: Plan) -> tuple[float, Profile]:
        """The seconds of one run, and the profile of the next."""
        with self.applied(plan) as fn:
            return self._timed(fn)[0] / 1e3, self._profiled(fn, self.reference())[0]

    def _profiled(self, fn: Function, seen: Observation) -> tuple[Profile, dict[str, nn.Module]]:
        self._snapshot.rewind()
        with (capture := Capture(namespace=self._namespace)):
            fn()
        modules = (m for u in seen.uses.values() for _, m in torch_state.named_modules(u.model))
        return capture.profile, {path: m for m in modules for path in capture.paths_of(m)}

    def turn(self, plan: Plan, with_waits: bool) -> float:
        """The milliseconds of an unprofiled run, with or without its waits for a core."""
        with self.applied(plan, thorough=False) as fn:
            settle(self._pauses)
            if self.seconds < _SHORT_S:
                fn()
            count = self.runs_in_a_turn - (self.seconds < _SHORT_S)
            runs = [self._timed(fn) for _ in range(count)]
        return sum(ms - (0 if with_waits else min(waited, ms)) for ms, waited in runs) / count

    @property
    def runs_in_a_turn(self) -> int:
        return min(math.ceil(_TURN_S / self.seconds), _MOST_RUNS) + (self.seconds < _SHORT_S)

    def _timed(self, fn: Function) -> tuple[float, float]:
        """The milliseconds of one run, and how many of them it waited for a core."""
        self._snapshot.rewind()
        devices = list({*self._devices, *accelerators.in_use()})
        accelerators.synchronise(devices)
        start, waited = time.perf_counter(), preemption.waited_ms()
        # Reading the waits takes time, and a wait can fall on either side of it.
        reading = time.perf_counter() - start
        fn()
        accelerators.synchronise(devices)
        end = time.perf_counter()
        return (end - start - reading) * 1e3, preemption.waited_ms() - waited

    def compare(self, plan: Plan, repeat: int) -> list[Profile]:
        """The profiles of the original and of `plan`, from runs that take turns."""
        new_capture = partial(Capture, self._given, namespace=self._namespace)
        series = Series({"original": new_capture, "tuned": new_capture}, 0, repeat, None)
        for side, capture in series:
            with self.applied(plan if side else ()) as fn:
                fn()
                self._snapshot.rewind()
                with capture:
                    fn()
        return series.profiles()


def apply(plan: Sequence[Change], work: Workload, fn: Function, undo: ExitStack) -> Function:
    """Make the changes until `undo` closes, and return the function to call."""
    for change in plan:
        with signals_held():
            try:
                change.apply(work)
            except BaseException:
                with suppress(Exception):  # It may have got half way, or nowhere.
                    change.undo(work)
                raise
            undo.callback(_undo, change, work)
        fn = change.wrap(fn)
    return fn


def _undo(change: Change, work: Workload) -> None:
    with signals_held():
        change.undo(work)


def _holds(model: nn.Module, part: nn.Module) -> bool:
    return any(module is part for _, module in torch_state.named_modules(model))


def _require_same_work(first: Observation, second: Observation) -> None:
    for was, now in zip([*first.work, "nothing"], [*second.work, "nothing"], strict=False):
        if was != now:
            raise ProfileError(_REFUSAL.format(f"where one run had {was}, another had {now}"))
