"""Starting and stopping Kineto, torch's event recorder."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from nbprof.capture.hooks.replace import replace
from nbprof.capture.torch_state import library

_autograd: Any = torch._C._autograd
_profiler: Any = torch._C._profiler

#: The classes of Kineto's event tree.
TreeEvent = _profiler._ProfilerEvent
Allocation = _profiler._ExtraFields_Allocation
Operator = _profiler._ExtraFields_TorchOp

#: The name of the operator that `Kineto.mark` records.
MARK = "nbprof: is a range open?"

_LOG_LINE = re.compile(rb"^(STAGE|USDT|INFO|WARNING|ERROR):\d{4}-\d\d-\d\d .*\n?", re.MULTILINE)


def is_running() -> bool:
    """Whether some profiler is recording, on this thread or through torch.profiler on another."""
    return bool(_autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled)


def can_time_kernels() -> bool:
    """Whether there is a CUDA or ROCm device that Kineto can trace."""
    cuda = _profiler.ProfilerActivity.CUDA
    return torch.cuda.is_available() and cuda in _autograd._supported_activities()


def gave_up() -> bool:
    """Whether Kineto stopped early because its GPU buffers were full. Older torch cannot tell."""
    return bool(getattr(_autograd, "_is_kineto_stopped", bool)())


class Kineto:
    """Records backward nodes and, on request, allocations, operators and kernels."""

    def __init__(self, *, memory: bool, ops: bool, gpu: bool) -> None:
        self.running = False
        self._config = _profiler.ProfilerConfig(
            _profiler.ProfilerState.KINETO,
            ops,  # input shapes
            memory,
            False,  # Python stacks
            False,  # its own FLOP counts
            False,  # TorchScript module names
            _profiler._ExperimentalConfig(),
        )
        activity, scope = _profiler.ProfilerActivity, _profiler.RecordScope
        self._activities = {activity.CPU, activity.CUDA} if gpu else {activity.CPU}
        self._scopes = {scope.BACKWARD_FUNCTION, *([scope.FUNCTION] if ops else [])}

    def start(self) -> None:
        with _quiet():
            _autograd._prepare_profiler(self._config, self._activities)
            _autograd._enable_profiler(self._config, self._activities, self._scopes)
        self.running = True

    def mark(self) -> None:
        """Record an empty operator. Whatever the result shows round it is still open."""
        with _profiler._RecordFunctionFast(MARK):
            pass

    def stop(self) -> Any:
        """Stop, and return the raw result."""
        self.running = False
        with _quiet():
            return _autograd._disable_profiler()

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

    replace(undo, profiler, "_prepare_profiler", prepare_alone)
    replace(undo, profiler, "_enable_profiler", enable_alone)


def mute_allocator(undo: ExitStack) -> None:
    """Hide the warning that torch's C++ log gives when a tensor older than the capture is freed."""
    if (level := _log_level()) is not None:
        undo.callback(setattr, level, "value", level.value)
        level.value = max(level.value, 2)


@functools.cache
def _log_level() -> ctypes.c_int | None:
    with suppress(OSError, ValueError):
        return ctypes.c_int.in_dll(library("c10"), "FLAGS_caffe2_log_level")
    return None


class _Log:
    """Whether Kineto's log is on, as far as its first start and stop have shown."""

    silent_calls = 0
    has_spoken = False

    @property
    def may_speak(self) -> bool:
        return self.has_spoken or self.silent_calls < 2


_log = _Log()


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep Kineto's log lines out of stderr, and let any other output through.

    Kineto reads its log level once, so the variable alone fails if torch.profiler ran before.
    """
    with ExitStack() as undo:
        if "KINETO_LOG_LEVEL" not in os.environ and _log.may_speak:
            os.environ["KINETO_LOG_LEVEL"] = "6"
            undo.callback(os.environ.pop, "KINETO_LOG_LEVEL")
            with suppress(OSError):
                undo.enter_context(_filtered_stderr())
        yield


@contextmanager
def _filtered_stderr() -> Iterator[None]:
    with tempfile.TemporaryFile(buffering=0) as spool:
        stderr = os.dup(2)
        try:
            os.dup2(spool.fileno(), 2)
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            spool.seek(0)
            other, lines = _LOG_LINE.subn(b"", spool.read())
            _log.has_spoken |= lines > 0
            _log.silent_calls += lines == 0
            if other:
                os.write(2, other)
