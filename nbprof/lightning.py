"""A Lightning `Profiler` that runs one capture for each stage."""

from __future__ import annotations

import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

from nbprof.analysis.roofline import attempt
from nbprof.capture.options import wanted_steps
from nbprof.capture.session import Capture
from nbprof.errors import ProfileError
from nbprof.formats.redaction import is_verbatim
from nbprof.result import Profile

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.profilers import Profiler
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "nbprof.lightning needs Lightning: install it with `pip install lightning`.",
        name=error.name,
    ) from error

#: Actions that get a section of their own name. Lightning reports dozens of others, mostly empty
#: hooks, which are pooled.
_NAMED = re.compile(
    r"(training|validation|test|predict|optimizer)_step|backward|\w+_next"
    r"|optimizer_zero_grad|configure_gradient_clipping|batch_to_device|save_checkpoint"
)
_POOLS = ("hooks", "callbacks")
#: Whichever of these comes first after a batch begins the next batch's iteration.
_OPENERS = ("_epoch_start", "_next", "batch_to_device", "_batch_start")


class ModuleProfiler(Profiler):
    """Profiles the LightningModule's modules, with the trainer's actions as sections beside them.

    A step is one batch of the stage, with any validation that follows it. At the end of a stage,
    the trainer's loggers get `Profile.metrics`.

    Args:
        dirpath: A local folder, in which each stage and rank writes
            `{stage}-{filename}-rank{N}.nbprof` and `.csv`.
        filename: A part of those files' names. Without `dirpath`, they go to the trainer's log
            folder.
        memory: Record memory too.
        ops: Also record operators and FLOPs.
        lines: Also split each row's own cost by line of code.
        steps: Record only these steps of each stage in full.
        verbatim: Keep private text in the files and in the printed report.
    """

    # For a profiler that was pickled without them.
    _lines = _verbatim = False
    _steps: slice | int | None = None

    def __init__(
        self,
        dirpath: str | Path | None = None,
        filename: str | None = None,
        *,
        memory: bool = True,
        ops: bool = False,
        lines: bool = False,
        steps: slice | int | None = None,
        verbatim: bool = False,
    ) -> None:
        super().__init__(dirpath=dirpath, filename=filename)
        #: The last stage's profile in this process, also after an exception.
        self.result: Profile | None = None
        self._writes = bool(dirpath or filename)
        self._memory, self._ops, self._lines = memory, ops, lines
        wanted_steps(steps)  # A fault in them is raised now, and not once the trainer is running.
        self._steps, self._verbatim = steps, is_verbatim(verbatim)
        self._capture: Capture | None = None
        self._trainer: Trainer | None = None
        self._open: dict[str, list[Any]] = defaultdict(list)

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        self._finish()
        super().setup(getattr(stage, "value", stage), local_rank, log_dir)
        self.result = None
        self._batch_began = self._batch_ended = False
        capture = Capture(
            memory=self._memory, ops=self._ops, lines=self._lines, steps=self._steps, own_steps=True
        )
        try:
            capture.start()
        except ProfileError as error:
            warnings.warn(f"ModuleProfiler is off for this stage. {error}", stacklevel=2)
            return
        self._capture = capture
        # Only callbacks are told of an exception, and of the end while the loggers are open.
        if (module := getattr(self, "_lightning_module", None)) is not None:
            self._trainer = trainer = module.trainer
            trainer.callbacks = [_StopOnException(self), *trainer.callbacks]

    def start(self, action_name: str) -> None:
        if action_name.endswith(".on_exception"):
            self._finish(sys.exc_info()[1])
        if self._capture:
            self._follow_batches(self._capture, action_name)
        section = _section(action_name)
        # A hook that runs inside another action is part of that action's time.
        if self._capture and section and not (section in _POOLS and any(self._open.values())):
            self._open[action_name].append(self._capture.open_section(section))

    def stop(self, action_name: str) -> None:
        if self._capture and (tokens := self._open.get(action_name)):
            self._capture.close_section(tokens.pop())

    def describe(self) -> None:
        self._finish()
        super().describe()

    def summary(self) -> str:
        """The text tree of the last stage, which Lightning prints when the stage ends."""
        if self.result is None:
            return ""
        tree = self.result.to_text(verbatim=self._verbatim)
        return f"{(self._stage or '').upper()} Profiler Report\n{tree}\n"

    def teardown(self, stage: str | None) -> None:
        self._finish()
        super().teardown(stage)

    def __getstate__(self) -> dict[str, Any]:
        # A copy, such as one inside a pickled trainer, takes no part in the running capture.
        idle: dict[str, Any] = {"_capture": None, "_trainer": None, "_open": defaultdict(list)}
        return {**vars(self), **idle, "_lightning_module": None}

    def _follow_batches(self, capture: Capture, action: str) -> None:
        """End a step as the next iteration begins: only then is it known that nothing follows."""
        if self._stage == "fit" and self._trainer and not self._trainer.training:
            return
        if self._batch_ended and action.endswith(_OPENERS):
            capture.step()
            self._batch_began = self._batch_ended = False
        self._batch_began |= action.endswith("_batch_start")
        self._batch_ended |= action.endswith("_batch_end")

    def _finish(self, error: BaseException | None = None) -> None:
        # Lightning's __del__ calls teardown, also when __init__ has failed.
        capture, self._capture = getattr(self, "_capture", None), None
        if capture is None:
            return
        if self._batch_began:
            capture.step()
        capture.stop(error)
        self.result = capture.profile
        self._open.clear()
        trainer: Any = self._trainer
        self._trainer = None
        if trainer is not None:
            trainer.callbacks = [c for c in trainer.callbacks if type(c) is not _StopOnException]
        if self._writes and self.dirpath:
            self._write(self.result, Path(self.dirpath), trainer.global_rank if trainer else 0)

    def _write(self, profile: Profile, folder: Path, rank: int) -> None:
        name = "-".join(filter(None, (self._stage, self.filename, f"rank{rank}")))
        if self._ops:
            attempt(profile._data())  # The roofline's limits cannot be measured anywhere else.
        try:
            folder.mkdir(parents=True, exist_ok=True)
            profile.save(folder / f"{name}.nbprof", verbatim=self._verbatim)
            profile.to_csv(folder / f"{name}.csv")
        except (OSError, ProfileError) as error:
            warnings.warn(f"The profile is in `.result`, but not on disk. {error}", stacklevel=2)


class _StopOnException(Callback):
    def __init__(self, profiler: ModuleProfiler) -> None:
        self._profiler = profiler

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._profiler._finish(exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._profiler._finish()
        if trainer.loggers and (profile := self._profiler.result) is not None:
            _log(profile, trainer)


def _log(profile: Profile, trainer: Trainer) -> None:
    metrics = profile.metrics()
    for logger in trainer.loggers:
        try:
            logger.log_metrics(metrics, step=trainer.global_step)
        except Exception as error:
            warnings.warn(f"The profile is in `.result`, but was not logged. {error}", stacklevel=2)


def _section(action: str) -> str | None:
    """The section for an action such as "[Strategy]SingleDeviceStrategy.training_step"."""
    if not action.startswith("["):
        # These two span the others, and would only collect the loop's own time.
        return None if action in ("run_training_epoch", "run_training_batch") else action
    if action.startswith("[Callback]"):
        return None if _StopOnException.__name__ in action else "callbacks"
    hook = action.rpartition(".")[2]
    return hook if _NAMED.fullmatch(hook) else "hooks"
