"""Starting and stopping Kineto, torch's event recorder."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from nbprof.capture.backend import accelerators
from nbprof.capture.backend.hooks.replace import replace
from nbprof.capture.backend.kineto.quiet import silenced

_autograd: Any = torch._C._autograd
_profiler: Any = torch._C._profiler

#: The classes of Kineto's event tree.
TreeEvent = _profiler._ProfilerEvent
Allocation = _profiler._ExtraFields_Allocation
Operator = _profiler._ExtraFields_TorchOp
TensorMetadata = _profiler._TensorMetadata

#: The name of the operator that `Kineto.mark` records.
MARK = "nbprof: is a range open?"


# Has an entry while a capture runs. torch does not take the native recorder for a profiler.
_giving_way: list[Callable[[], None]] = []


def is_running() -> bool:
    """Whether some profiler is recording: nbprof, torch.profiler, or any other on this thread."""
    is_theirs = _autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled
    return bool(is_theirs or _giving_way)


def gave_up() -> bool:
    """Whether Kineto stopped early because its GPU buffers were full. Older torch cannot tell."""
    return bool(getattr(_autograd, "_is_kineto_stopped", bool)())


class Throwaways(NamedTuple):
    """A session's first kernels, which nbprof launched."""

    number: int = 0
    #: The reading of `time.perf_counter_ns` by which it had launched them.
    ready_ns: int = 0


class Kineto:
    """Records kernels and, with `host`, backward nodes and any allocations and operators."""

    def __init__(self, *, host: bool = True, memory: bool = False, ops: bool = False) -> None:
        self.running = False
        #: Those of the last session.
        self.throwaways = Throwaways()
        self._config = _profiler.ProfilerConfig(
            _profiler.ProfilerState.KINETO,
            ops,  # input shapes
            memory,
            False,  # Python stacks
            False,  # its own FLOP counts
            False,  # TorchScript module names
            _profiler._ExperimentalConfig(),
        )
        scope = _profiler.RecordScope
        self._activities = accelerators.kineto_activities()
        if host:
            self._activities.add(_profiler.ProfilerActivity.CPU)
        #: Whether there is anything for it to record.
        self.has_work = bool(self._activities)
        self._scopes = {scope.BACKWARD_FUNCTION, *([scope.FUNCTION] if ops else [])}

    def start(self, throwaways: int = 0) -> None:
        """Start, and launch this many kernels on each GPU, to be lost instead of the user's."""
        with silenced():
            _autograd._prepare_profiler(self._config, self._activities)
            _autograd._enable_profiler(self._config, self._activities, self._scopes)
        self.running = True
        launched = accelerators.launch_throwaways(throwaways)
        self.throwaways = Throwaways(launched, time.perf_counter_ns())

    def mark(self) -> None:
        """Record an empty operator. Whatever the result shows round it is still open."""
        with _profiler._RecordFunctionFast(MARK):
            pass

    def stop(self) -> Any:
        """Returns torch's `_ProfilerResult`."""
        return self.stop_with(_autograd._disable_profiler)

    def stop_with(self, disable: Callable[[], Any]) -> Any:
        """Stop by a call that does what torch's `_disable_profiler` does, and give its result."""
        self.running = False
        with silenced():
            return disable()

    def take_over(self) -> None:
        """End a session whose thread has ended. Its events went with the thread.

        Kineto still counts it as running, and some versions cannot cancel it for a new one.
        """
        if self.running:
            with silenced():
                _autograd._enable_profiler(self._config, self._activities, self._scopes)
            self.stop()

    def abandon(self) -> None:
        """Stop recording in a forked child, without calling into the parent's GPU tracer."""
        if self.running and _autograd._profiler_enabled():
            _autograd._disable_profiler_legacy(_autograd._ProfilerDisableOptions(True, False))
        self.running = False


def give_way(undo: ExitStack, step_aside: Callable[[], None]) -> None:
    """Call `step_aside` before torch.profiler takes Kineto, which serves one user at a time."""
    profiler: Any = torch.autograd.profiler
    prepare, enable = profiler._prepare_profiler, profiler._enable_profiler
    prepared = False

    def prepare_alone(*args: Any, **kwargs: Any) -> None:
        nonlocal prepared
        step_aside()
        prepared = True
        prepare(*args, **kwargs)

    def enable_alone(config: Any, activities: Any, *args: Any) -> None:
        # A scheduled profiler may have been prepared before the capture, which undid that.
        if not prepared:
            prepare_alone(config, activities)
        enable(config, activities, *args)

    _giving_way.append(step_aside)
    undo.callback(_giving_way.remove, step_aside)
    replace(undo, profiler, "_prepare_profiler", prepare_alone)
    replace(undo, profiler, "_enable_profiler", enable_alone)
