"""`nbprof.profile()`, and the `Capture` that it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import TracebackType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from nbprof.attribution.ops.calls import OpEvent
from nbprof.attribution.steps.counter import BY_TRAINER
from nbprof.capture.backend import torch_state
from nbprof.capture.call_log import Token
from nbprof.capture.lifecycle import Run, end_step
from nbprof.capture.modules.models import GivenModels
from nbprof.capture.options import Options, wanted_dry, wanted_steps
from nbprof.capture.tracebacks import PlainTracebacks, drop_own_frames
from nbprof.errors import ProfileError
from nbprof.model.summary import Progress
from nbprof.result import Profile


def profile(
    *models: nn.Module,
    memory: bool = True,
    ops: bool = False,
    lines: bool = False,
    steps: slice | int | None = None,
    dry: bool = False,
    device: str | float | None = None,
) -> Capture:
    """Profile the body of a `with` block, as in `with nbprof.profile() as p:`.

    The `Profile` is ready when the block ends, even if it ends in an exception.

    Args:
        *models: Limit the tree to these models. By default it has every model that runs.
        memory: Record memory too. Without it, the table comes sooner.
        ops: Also record operators, in `p.ops`, and count FLOPs.
        lines: Also split each row's own cost by line of code, in `p.lines`.
        steps: Record only these steps in full, such as `17` or `slice(100, 110)`. The others are
            only timed.
        dry: Run the block without computing or allocating, and without changing any model. The
            profile then has memory and FLOPs, but no times.
        device: The GPU that a dry run is for: a card's name such as "A100-40GB", or a size such as
            "24 GiB".

    Raises:
        ProfileError: If another profiler is running.
    """
    return Capture(models, memory=memory, ops=ops, lines=lines, steps=steps, dry=dry, device=device)


@torch_state.skipped_by_dynamo
def step() -> None:
    """End a step here. Once this is called, nothing else ends one.

    It does nothing when no profile is recording, or inside compiled code.
    """
    if not is_dynamo_compiling():
        end_step()


class CertainExit:
    """An `__exit__` that ends the capture even if it never gets to run.

    A Ctrl-C during a block's last operator is raised as `__exit__` is entered, before any `try` in
    it. But `with` holds the bound method from before the block until then, and no longer.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, manager: Any, _owner: type | None = None) -> Callable[..., None]:
        if manager is None:
            return self._method
        bound = partial(self._method, manager)
        manager._end_with(bound)
        return bound


class Capture:
    """One recording, for use in a `with` block or through `start` and `stop` on one thread.

    `models` may map names to modules. Otherwise they are named from `namespace` or, without one,
    from the caller's variables. `keep_op_calls` fills `op_calls`, at the price of keeping every
    event until the end. With `own_steps`, steps end at `step` and not with an optimizer or a model.
    A capture that is dropped while it runs is stopped.
    """

    def __init__(
        self,
        models: GivenModels = (),
        *,
        memory: bool = True,
        ops: bool = False,
        lines: bool = False,
        steps: slice | int | None = None,
        namespace: Mapping[str, Any] | None = None,
        keep_op_calls: bool = False,
        own_steps: bool = False,
        dry: bool = False,
        device: str | float | None = None,
    ) -> None:
        for model in models.values() if isinstance(models, Mapping) else models:
            if not isinstance(model, nn.Module):
                raise ProfileError(
                    f"Only a torch.nn.Module can be profiled, not a {type(model).__name__}."
                )
        self._run = Run()
        self.profile = self._run.profile
        self._given: tuple[GivenModels, Mapping[str, Any] | None] | None = models, namespace
        self._options = Options(
            memory,
            ops,
            lines,
            wanted_steps(steps),
            own_steps,
            keep_op_calls,
            dry=wanted_dry(dry, device, namespace),
        )
        self._run.end_with(self)

    @property
    def op_calls(self) -> dict[str, list[list[OpEvent]]]:
        """For each path, the operators of each forward call, children's included."""
        return self._run.op_calls

    def repeat(self, earlier: Capture) -> None:
        """Say that this capture will see the same code as one that has ended."""
        if earlier._run.can_be_recalled:
            self._run.earlier = earlier._run.structure

    def _end_with(self, handle: object) -> None:
        if self._given is not None:
            self._run.end_with(handle)

    def __enter__(self) -> Profile:
        self.start()
        return self.profile

    @CertainExit
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with PlainTracebacks():
            self.stop(error)
        drop_own_frames(error)

    @torch_state.hidden_from_dynamo
    def start(self) -> None:
        """Begin recording."""
        if self._given is None:
            raise ProfileError("A capture records once. Call nbprof.profile() again.")
        self._run.start(*self._given, self._options)
        self._given = None

    @torch_state.hidden_from_dynamo
    def stop(self, error: BaseException | None = None) -> None:
        """Finish `profile`. `error` is the exception that ended the profiled code, if any."""
        self._run.stop(error)

    def flush(self) -> None:
        """Pause now, as a long cell does by itself, if that is safe here."""
        if (recorder := self._run.recorder) and recorder.can_pause():
            recorder.pause()

    def step(self) -> None:
        """End a step, as a trainer does. The user's own `nbprof.step()` overrides this."""
        if recorder := self._run.recorder:
            recorder.log.end_step(BY_TRAINER)

    def progress(self) -> Progress:
        """How far the capture has come. Any thread may ask."""
        recorder = self._run.recorder
        return Progress(0.0, 0, []) if recorder is None else recorder.progress()

    def open_section(self, name: str) -> Token | None:
        """Begin a `section` row, as `record_function` would. Pass the result to `close_section`."""
        recorder = self._run.recorder
        return None if recorder is None else recorder.log.open_range(name)

    def close_section(self, token: Token | None) -> None:
        """End a section."""
        if recorder := self._run.recorder:
            recorder.log.close(token)

    def paths_of(self, module: nn.Module) -> list[str]:
        """The paths of the rows that stand for `module`."""
        structure = self._run.structure
        return [structure.paths[row.index] for row in structure.rows_of(module)]
