"""Shields the profiler's own bookkeeping from interrupts and from the garbage collector."""

from __future__ import annotations

# `signal` wraps this only to turn handlers into enums, by an exception that costs 0.1 ms a time.
import _signal as signal  # type: ignore[import-not-found]
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def undisturbed() -> Iterator[None]:
    """Hold back Ctrl-C until the block is done, and collect no garbage in it.

    A collection could free the user's tensors at a moment when nothing records that.
    """
    interrupts: list[Any] = []
    handler, collecting = signal.getsignal(signal.SIGINT), gc.isenabled()
    holding = callable(handler) and threading.current_thread() is threading.main_thread()
    try:
        if holding:
            signal.signal(signal.SIGINT, lambda *args: interrupts.append(args))
        gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()
        if holding:
            signal.signal(signal.SIGINT, handler)
        if interrupts:
            handler(*interrupts[0])
