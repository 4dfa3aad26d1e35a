"""Shields the profiler's own bookkeeping from interrupts and from the garbage collector."""

from __future__ import annotations

import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def undisturbed() -> Iterator[None]:
    """Hold back Ctrl-C until the block is done, and collect no garbage in it.

    A collection could free the user's tensors at a moment when nothing records that.
    """
    interrupts: list[Any] = []
    handler = signal.getsignal(signal.SIGINT)
    with ExitStack() as undo:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            undo.callback(lambda: interrupts and handler(*interrupts[0]))
            undo.callback(signal.signal, signal.SIGINT, handler)
            signal.signal(signal.SIGINT, lambda *args: interrupts.append(args))
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        yield
