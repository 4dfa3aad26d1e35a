"""Shields the profiler's own bookkeeping from interrupts and from the garbage collector."""

from __future__ import annotations

import gc
import signal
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
        if interrupts and callable(handler):
            handler(*interrupts[0])
