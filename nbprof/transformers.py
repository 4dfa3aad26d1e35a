"""A callback that profiles the training of transformers' `Trainer`."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from nbprof.capture.options import Options, wanted_steps
from nbprof.capture.python_stack import local_variables, outward
from nbprof.capture.session import Capture
from nbprof.capture.tracebacks import drop_own_frames
from nbprof.errors import ProfileError
from nbprof.result import Profile

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "nbprof.transformers needs transformers: install it with `pip install transformers`.",
        name=error.name,
    ) from error

#: The trainer tells callbacks nothing of an exception, so those of these methods that it has are
#: watched for one.
_WORK = ("_run_epoch", "training_step", "get_batch_samples", "evaluate")


class ProfilerCallback(TrainerCallback):
    """Profiles each call of `Trainer.train`, and logs `Profile.metrics` at its end.

    A step is one of the trainer's, counted from 0, with its micro-batches and with any evaluation
    that follows it.

    Args:
        steps: The steps to record in full, such as `slice(10, 20)`. The others are only timed.
        memory: Whether to record tensors' memory.
        ops: Whether to record operators and FLOPs.
        lines: Whether to record source lines.
    """

    def __init__(
        self,
        steps: slice | int | None = None,
        *,
        memory: bool = True,
        ops: bool = False,
        lines: bool = False,
    ) -> None:
        Options(memory, ops, lines, wanted_steps(steps))  # A fault in them is raised now.
        #: The profile of the last training in this process, also after an exception.
        self.result: Profile | None = None
        self._options: dict[str, Any] = {"memory": memory, "ops": ops, "lines": lines}
        self._options["steps"] = steps
        self._capture: Capture | None = None
        self._trainer: Trainer | None = None
        self._undo = ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish()
        self.result, trainer = None, _running_trainer()
        capture = Capture(**self._options)
        try:
            capture.start()
        except ProfileError as error:
            warnings.warn(f"ProfilerCallback is off for this training. {error}", stacklevel=2)
            return
        self._capture, self._trainer = capture, trainer
        for name in _WORK:
            if hasattr(trainer, name):
                own = vars(trainer)
                if name in own:
                    self._undo.callback(own.__setitem__, name, own[name])
                else:
                    self._undo.callback(own.pop, name, None)
                own[name] = self._watched(getattr(trainer, name))

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # This is the trainer's last log. At `on_train_end` the trackers have closed their runs.
        if "train_runtime" in (kwargs.get("logs") or ()):
            self._finish_and_log(state)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish_and_log(state)

    def __getstate__(self) -> dict[str, Any]:
        # A copy takes no part in the running capture.
        return {**vars(self), "_capture": None, "_trainer": None, "_undo": ExitStack()}

    def _watched(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def watched(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            try:
                return method(*args, **kwargs)
            except BaseException as error:
                self._finish(error)
                drop_own_frames(error)
                raise

        return watched

    def _finish(self, error: BaseException | None = None) -> None:
        capture, self._capture, self._trainer = self._capture, None, None
        if capture is not None:
            with self._undo:
                capture.stop(error)
            self.result = capture.profile

    def _finish_and_log(self, state: Any) -> None:
        trainer = self._trainer
        self._finish()
        if trainer is None or self.result is None:
            return
        last = len(state.log_history) - 1
        try:
            trainer.log(self.result.metrics())
        except Exception as error:
            warnings.warn(f"The profile is in `.result`, but was not logged. {error}", stacklevel=2)
        if 0 <= last < len(state.log_history) - 1:
            # Programs read the training's summary as the last entry.
            state.log_history.append(state.log_history.pop(last))


def _running_trainer() -> Any:
    """The trainer that called back, which is not among a callback's arguments."""
    for frame in outward(sys._getframe(1)):
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := local_variables(frame).get("self"), Trainer):
            return owner
    return None
