"""The life of one capture, from its checks to its profile, however it ends."""

from __future__ import annotations

import gc
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from nbprof.attribution.ops.calls import OpEvent, op_calls
from nbprof.attribution.steps.counter import BY_HAND
from nbprof.capture.backend import torch_state
from nbprof.capture.backend.kineto import control
from nbprof.capture.backend.native import build
from nbprof.capture.finalizer import when_dropped
from nbprof.capture.guard import undisturbed
from nbprof.capture.modules.models import GivenModels, Models
from nbprof.capture.modules.structure import Structure
from nbprof.capture.modules.variables import Variables
from nbprof.capture.options import Options
from nbprof.capture.recorder import Recorder
from nbprof.capture.report import report
from nbprof.errors import ProfileError
from nbprof.faults import swallow
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.notes import Note
from nbprof.result import Profile

# The hooks are global, so a process has one capture at a time.
_running: list[Run] = []
_starting = threading.RLock()


class Run:
    """What a `Capture` is the handle of. It outlives the handle, and can still be stopped."""

    def __init__(self) -> None:
        self.profile = Profile()
        self.op_calls: dict[str, list[list[OpEvent]]] = {}
        self.structure = Structure()
        #: That of an earlier run of the same code.
        self.earlier: Structure | None = None
        #: Whether a repeat can do without first calls, at which lines and some devices are found.
        self.can_be_recalled = False
        self.recorder: Recorder | None = None
        self._abandoned = False
        self._finalizers: list[weakref.ref[Any]] = []

    def end_with(self, handle: object) -> None:
        """Abandon the run if `handle` is dropped while it records."""
        self._finalizers.append(when_dropped(handle, self.abandon))

    def start(
        self, given: GivenModels, namespace: Mapping[str, Any] | None, options: Options
    ) -> None:
        build.finished_library()  # Ctrl-C can end the wait for it here, and not below.
        with _starting:
            for other in _running[:]:
                other._make_way()
            if control.is_running():
                raise ProfileError(
                    "torch.profiler is already running. Stop it first: torch records for one "
                    "profiler at a time."
                )
            try:
                with undisturbed():
                    self._record(given, namespace, options)
            except BaseException as error:  # Also a signal that was held back.
                self.stop(error)
                raise

    def _record(
        self, given: GivenModels, namespace: Mapping[str, Any] | None, options: Options
    ) -> None:
        try:
            models = Models(given, Variables(namespace))
            recorder = Recorder(models, options)
            recorder.log.earlier, self.earlier = self.earlier, None
            recorder.start()
        except Exception as error:
            raise ProfileError(f"nbprof could not start recording: {error}") from error
        self.structure, self.recorder = models.structure, recorder
        _running.append(self)

    def _make_way(self) -> None:
        """End this run for a new one if nobody else can, or else refuse the new one."""
        assert self.recorder is not None
        if self._abandoned or not self.recorder.thread.is_alive():
            self.abandon()
        if self in _running and self._abandoned:
            raise ProfileError(
                f"An abandoned profile is still recording on {self.recorder.thread.name}. Only "
                "that thread can stop it, which it does at its next module call, or by ending."
            )
        if self in _running:
            raise ProfileError(
                "nbprof is already recording, and profiles cannot be nested. If an earlier capture "
                "was started and never stopped, call its stop() or delete it."
            )

    @torch_state.hidden_from_dynamo
    def abandon(self) -> None:
        """Stop a run that will not be stopped otherwise: now if possible, or at the next chance."""
        if (recorder := self.recorder) is None:
            return
        self._abandoned = True
        if recorder.can_pause() or not recorder.thread.is_alive():
            self.stop(None)
        else:
            recorder.at_next_chance(self.abandon)

    def stop(self, error: BaseException | None) -> None:
        """Finish `profile`. `error` is the exception that ended the profiled code, if any."""
        if (recorder := self.recorder) is None:
            return
        if threading.current_thread() is not recorder.thread and recorder.thread.is_alive():
            raise ProfileError("A capture must be stopped on the thread that started it.")
        may_collect = gc.isenabled()
        with undisturbed():
            self.recorder = None
            self._finalizers.clear()
            try:
                recorder.stop()
                self.can_be_recalled = not (recorder.options.lines or recorder.log.devices.met())
                result = report(recorder, error, may_collect=may_collect)
                if recorder.only_batch is not None:
                    self.op_calls = op_calls(*recorder.only_batch, recorder.totals.tree.paths())
            except Exception as fault:
                result = _nothing_measured(swallow(fault))
            finally:
                _running.clear()
                recorder.log.models.release()
                recorder.channels.each(lambda source: source.release())
                recorder.channels.process.spare.close()
            if self._abandoned:
                result.notes.append(
                    "The capture was interrupted as it ended, or was never stopped. nbprof stopped "
                    "it at the first chance, and the figures cover what ran until then."
                )
            self.profile._become(result)


@torch_state.hidden_from_dynamo
def end_step() -> None:
    """End a step of the running capture, if there is one."""
    for run in _running:
        if recorder := run.recorder:
            recorder.log.end_step(BY_HAND)


def _nothing_measured(fault: str) -> ProfileData:
    """The profile when nbprof itself has failed, which must not cost the user their work."""
    root = {"path": schema.ROOT, "name": schema.ROOT, "type": "cell", "kind": "root"}
    table = {name: [value] for name, value in (root | {"depth": 0, "calls": 1}).items()}
    note = Note(f"nbprof failed to build this profile: {fault}.", "fault")
    return ProfileData(df=table, notes=[note])


def _leave_child_alone() -> None:
    while _running:
        run = _running.pop()
        recorder, run.recorder = run.recorder, None
        if recorder is not None:
            recorder.leave_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_child_alone)
