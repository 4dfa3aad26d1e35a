"""Shields the profiler's own bookkeeping from signals and from the garbage collector."""

from __future__ import annotations

import gc
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

# Those whose handlers raise to end the work: Ctrl-C, a time limit, and a scheduler's warning.
_NAMES = ("SIGINT", "SIGALRM", "SIGVTALRM", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


def _handlers() -> dict[int, Callable[..., Any]]:
    return {n: handler for n in _SIGNALS if callable(handler := signal.getsignal(n))}


@contextmanager
def signals_held() -> Iterator[None]:
    """Hold back signals until the block is done. Python drops one that arrives in a finalizer."""
    arrived: dict[int, Any] = {}
    handlers = _handlers() if threading.current_thread() is threading.main_thread() else {}
    try:
        with ExitStack() as undo:
            for number, handler in handlers.items():
                undo.callback(signal.signal, number, handler)
                signal.signal(number, arrived.setdefault)
            yield
    finally:
        while arrived:
            number, frame = arrived.popitem()
            handlers[number](number, frame)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Hold back signals until the block is done, and collect no garbage in it.

    A collection could free the user's tensors at a moment when nothing records that.
    """
    with signals_held(), ExitStack() as undo:
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        yield


def came_from_signal(error: Exception) -> bool:
    """Whether the user's signal handler raised it, so that it is no fault of nbprof's."""
    codes = [getattr(handler, "__code__", None) for handler in _handlers().values()]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
