"""Keeps the logs of Kineto and of torch's allocator off the user's screen."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from nbprof.capture.backend.torch_state import library

_LOG_LINE = re.compile(rb"^(STAGE|USDT|INFO|WARNING|ERROR):\d{4}-\d\d-\d\d .*\n?", re.MULTILINE)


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


@contextmanager
def silenced() -> Iterator[None]:
    """Keep Kineto's log lines out of stderr, and let any other output through.

    Kineto reads its log level once, so the variable alone fails if torch.profiler ran before.
    """
    with ExitStack() as undo:
        if "KINETO_LOG_LEVEL" not in os.environ:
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
            if other := _LOG_LINE.sub(b"", spool.read()):
                os.write(2, other)
