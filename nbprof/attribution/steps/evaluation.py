"""Tells evaluation from the passes without gradients that are part of a training step."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from nbprof.attribution.rows import Row


class Pass(NamedTuple):
    """How a model with parameters is called."""

    has_grad: bool
    in_eval_mode: bool = False
    #: The first dimension of its first input, or 0 where that is not known.
    samples: int = 0


class _Use(NamedTuple):
    model: Row
    in_eval_mode: bool


class EvaluationFinder:
    """Follows the passes between one training pass, with its backward, and the next.

    They are evaluation if they go through a loader's batches with no training in between.
    Without a loader, they are if the model is in eval mode, or if the loop's steps have no passes
    without gradients of their own. A pass that has been seen to feed a training step, as a
    generator's, a teacher's or an agent's does, is no sign of evaluation.

    Before the first training pass there is nothing to judge by, so all such passes are taken for
    evaluation until then. `on_end` is called with the time at which an evaluation ends, while
    `is_running` still holds, and `on_retract` if all that was taken for evaluation was none.
    """

    def __init__(self, on_end: Callable[[float], None], on_retract: Callable[[], None]) -> None:
        self._on_end, self._on_retract = on_end, on_retract
        #: The start of what is running, if that is evaluation or may turn out to be.
        self.since: float | None = None
        #: Whether it is.
        self.is_running = False
        #: Whether there has been a backward pass or an optimizer step.
        self.has_trained = False
        #: Whether an evaluation came before that.
        self.came_first = False
        # What has run since `since`.
        self._loader: Row | None = None
        self._uses: set[_Use] = set()
        # If set, it was evaluation if a model in it is the next to be trained.
        self._next_call_tells = False
        # What training has shown.
        self._trained: set[Row] = set()
        self._trained_in_train_mode: set[Row] = set()
        self._training_loaders: set[Row] = set()
        self._feeders: set[_Use] = set()
        self._previous_uses: set[_Use] = set()
        self._training_passes = 0
        self._awaits_backward = False
        # The passes before the first training pass, each with its samples. Then `None`.
        self._early: dict[_Use, int] | None = {}
        self._early_calls = 0
        self._passed_batches = False

    def fetch(self, loader: Row, time: float) -> None:
        """A loader is asked for a batch."""
        if self._awaits_backward:
            return
        if loader is not self._loader:
            self.end(time)
            self.since, self._loader = time, loader
        elif self._uses:
            self.is_running = self._passed_batches = True

    def exhausted(self, loader: Row) -> None:
        """It had none left. The next pass over it may be for either purpose."""
        self._training_loaders.discard(loader)
        self._loader = None
        if not self._uses:
            self.since = None

    def call(self, model: Row, how: Pass, time: float) -> bool:
        """A model is called. Returns whether that is surely training."""
        use = _Use(model, how.in_eval_mode)
        was_switched = how.in_eval_mode and model in self._trained_in_train_mode
        if how.has_grad and not was_switched:
            self._training_call(model, how, time)
            return True
        if self._awaits_backward:
            if not was_switched:
                self._feeders.add(use)
            return False
        if self.is_running and self._loader is None and use in self._feeders:
            self.end(time)
        if self.since is None:
            self.since = time
        self._uses.add(use)
        # A backward pass may yet come. And after one pass of a GAN, its generator may be feeding.
        is_early_subset = self._training_passes == 1 and self._trained > self._models()
        if how.has_grad or (was_switched and is_early_subset):
            self._next_call_tells = True
        elif self._early is not None:
            self.is_running |= not self._passed_batches or use in self._early
            if self.is_running:
                self._early.setdefault(use, how.samples)
                self._early_calls += 1
        elif not self.is_running and self._is_sign(use, was_switched):
            if self._loader in self._training_loaders:
                self.since = time
            self.is_running = True
        return False

    def _is_sign(self, use: _Use, was_switched: bool) -> bool:
        if use in self._feeders:
            return False
        if self._loader is not None:  # Otherwise the batch may yet be trained on.
            return was_switched
        if use.in_eval_mode:
            # An untrained model that comes before every training pass is a teacher.
            return use.model in self._trained or use not in self._previous_uses
        return not self._feeders and self._trained <= self._models()

    def _models(self) -> set[Row]:
        return {use.model for use in self._uses}

    def _training_call(self, model: Row, how: Pass, time: float) -> None:
        self.is_running |= self._next_call_tells and _Use(model, True) in self._uses
        if self._early:
            # An agent also acts in eval mode before it learns, but on fewer samples.
            samples = self._early.get(_Use(model, True), -1)
            is_baseline = not how.in_eval_mode and samples >= how.samples
            is_one_batch = self._loader is not None and self._early_calls == len(self._early)
            self._judge_early(is_baseline and not is_one_batch)
        if not self._awaits_backward:
            self._previous_uses = self._uses.copy()
            self._training_passes += 1
        self._resume_training(time)
        self._trained.add(model)
        if not how.in_eval_mode:
            self._trained_in_train_mode.add(model)
        self._awaits_backward = True

    def learned(self, time: float) -> None:
        """A backward pass or an optimizer's step has ended, which began no earlier than `time`."""
        if self._early:
            self._judge_early(False)
        self._resume_training(time)
        self.has_trained, self._awaits_backward = True, False

    def _judge_early(self, is_baseline: bool) -> None:
        if is_baseline or self._passed_batches:
            self.came_first = True
        else:
            self._feeders.update(self._early or ())
            self.is_running = False
            self._on_retract()

    def _resume_training(self, time: float) -> None:
        self._early = None
        if self.since is None:
            return
        if not self.is_running:
            self._feeders |= self._uses
            if self._loader is not None:
                self._training_loaders.add(self._loader)
        self.end(time)

    def end(self, time: float) -> None:
        """End what has run since `since`, whether or not it was evaluation."""
        if self.is_running:
            self._on_end(time)
        self.since = self._loader = None
        self.is_running = self._next_call_tells = False
        self._uses = set()

    def finish(self) -> None:
        """The cell has ended. Without training there is nothing that evaluation is apart from."""
        self.is_running |= self._next_call_tells
        if not self.has_trained:
            self.is_running = False
            self._on_retract()
