"""Reading Python frames without keeping their values alive."""

from __future__ import annotations

import ctypes
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType
from typing import Any


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def local_variables(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's variables."""
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13 the frame keeps that snapshot, which would hold on to its tensors. Three
    # references are the frame's, ours and the argument; a fourth is the user's own `locals()`.
    code = frame.f_code
    is_copy = type(snapshot) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(snapshot) <= 3 and not _is_debugged(frame):
        if sys.version_info[:2] == (3, 11):
            # Until it is written back, the snapshot is filled again if a line is traced.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            snapshot.pop(name, None)
    return variables


def _is_debugged(frame: FrameType) -> bool:
    tracer = frame.f_trace
    return tracer is not None and not str(getattr(tracer, "__module__", "")).startswith("nbprof.")


def is_users(frame: FrameType) -> bool:
    """Whether the frame runs code that is not nbprof's, a package's or Python's own."""
    return not is_ours(frame) and not is_installed(frame.f_code.co_filename)


def is_ours(frame: FrameType) -> bool:
    """Whether the frame runs nbprof's code."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "nbprof"


@functools.lru_cache(maxsize=1024)
def is_installed(file: str) -> bool:
    """Whether the file is a package's or Python's own."""
    """Whether the file is a package's or Python's own."""
    in_python = file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return in_python or "site-packages" in file or "dist-packages" in file
