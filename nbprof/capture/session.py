"""`nbprof.profile()`: the life of one capture, from its checks to its profile."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import TracebackType
from typing import Any

from torch import nn

from nbprof import schema
from nbprof.attribution.op_calls import OpEvent, op_calls
from nbprof.capture import torch_state
from nbprof.capture.call_log import Token
from nbprof.capture.guard import undisturbed
from nbprof.capture.kineto import control
from nbprof.capture.modules.models import GivenModels, Models
from nbprof.capture.modules.structure import Structure
from nbprof.capture.modules.variables import Variables
from nbprof.capture.recorder import Recorder
from nbprof.capture.report import report
from nbprof.data import ProfileData
from nbprof.errors import ProfileError
from nbprof.result import Profile
from nbprof.summary import Progress

__all__ = ["Capture", "OpEvent", "profile"]

# The hooks are global, so a process has one capture at a time.
_running: list[Recorder] = []
_starting = threading.Lock()


def profile(*models: nn.Module, memory: bool = True, ops: bool = False) -> Capture:
    """Profile the body of a `with` block, which receives the `Profile`.

    With no `models`, every model that runs is found. `memory=False` makes the table come sooner;
    `ops=True` adds operators and FLOPs. The profile is ready when the block ends, by an exception
    too. Raises `ProfileError` if another profiler is running.
    """
    return Capture(models, memory=memory, ops=ops)


class Capture:
    """One recording, for use in a `with` block or through `start` and `stop` on one thread.

    `models` may map names to modules. Otherwise they are named from `namespace` or, without one,
    from the caller's variables. `keep_op_calls` fills `op_calls`, at the price of keeping every
    event until the end.
    """

    def __init__(
        self,
        models: GivenModels = (),
        *,
        memory: bool = True,
        ops: bool = False,
        namespace: Mapping[str, Any] | None = None,
        keep_op_calls: bool = False,
    ) -> None:
        for model in models.values() if isinstance(models, Mapping) else models:
            if not isinstance(model, nn.Module):
                raise ProfileError(
                    f"Only a torch.nn.Module can be profiled, not a {type(model).__name__}."
                )
        self.profile = Profile()
        #: For each path, the operators of each forward call, children's included.
        self.op_calls: dict[str, list[list[OpEvent]]] = {}
        self._given: tuple[GivenModels, Mapping[str, Any] | None] | None = models, namespace
        self._options = {"memory": memory, "ops": ops, "whole": keep_op_calls}
        self._recorder: Recorder | None = None
        self._structure = Structure()
        self._compiled_before = 0.0

    def __enter__(self) -> Profile:
        self.start()
        return self.profile

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.stop(error)

    @torch_state.hidden_from_dynamo
    def start(self) -> None:
        """Begin recording."""
        with _starting:
            if self._given is None:
                raise ProfileError("A capture records once. Call nbprof.profile() again.")
            if _running:
                raise ProfileError("nbprof is already recording, and profiles cannot be nested.")
            if control.is_running():
                raise ProfileError(
                    "torch.profiler is already running. Stop it first: torch records for one "
                    "profiler at a time."
                )
            (given, namespace), self._given = self._given, None
            try:
                with undisturbed():
                    models = Models(given, Variables(namespace))
                    self._structure = models.structure
                    self._compiled_before = torch_state.compile_seconds()
                    recorder = Recorder(models, **self._options)
                    recorder.start()
                    self._recorder = recorder
                    _running.append(recorder)
            except KeyboardInterrupt as interrupt:
                self.stop(interrupt)
                raise
            except Exception as error:
                raise ProfileError(f"nbprof could not start recording: {error}") from error

    @torch_state.hidden_from_dynamo
    def stop(self, error: BaseException | None = None) -> None:
        """Finish `profile`. `error` is the exception that ended the profiled code, if any."""
        recorder = self._recorder
        if recorder is None or recorder not in _running:
            return
        if threading.current_thread() is not recorder.log.main.python_thread:
            raise ProfileError("A capture must be stopped on the thread that started it.")
        with undisturbed():
            self._recorder = None
            try:
                recorder.stop()
                compile_s = max(torch_state.compile_seconds() - self._compiled_before, 0.0)
                result = report(recorder, error, compile_s)
                if recorder.last is not None:
                    self.op_calls = op_calls(*recorder.last, recorder.totals.tree.paths())
            except Exception as fault:
                result = _nothing_measured(fault)
            finally:
                _running.clear()
                recorder.log.models.release()
            self.profile._become(result)

    def progress(self) -> Progress:
        """How far the capture has come. Any thread may ask."""
        recorder = self._recorder
        return Progress(0.0, 0, []) if recorder is None else recorder.progress()

    def open_section(self, name: str) -> Token | None:
        """Begin a `section` row, as `record_function` would. Pass the result to `close_section`."""
        return None if self._recorder is None else self._recorder.log.open_range(name)

    def close_section(self, token: Token | None) -> None:
        """End a section. One that still has another open inside it ends along with that."""
        if self._recorder is not None:
            self._recorder.log.close(token)

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Make the block a `section` row."""
        token = self.open_section(name)
        try:
            yield
        finally:
            self.close_section(token)

    def paths_of(self, module: nn.Module) -> list[str]:
        """The paths of the rows that stand for `module`."""
        paths = self._structure.paths
        return [paths[row.index] for row in self._structure.rows_of(module)]


def _nothing_measured(fault: Exception) -> ProfileData:
    """The profile when nbprof itself has failed, which must not cost the user their work."""
    root = {"path": schema.ROOT, "name": schema.ROOT, "type": "cell", "kind": "root"}
    table = {name: [value] for name, value in (root | {"depth": 0, "calls": 1}).items()}
    return ProfileData(df=table, notes=[f"nbprof failed to build this profile: {fault!r}."])


def _leave_child_alone() -> None:
    while _running:
        _running.pop().abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_child_alone)
