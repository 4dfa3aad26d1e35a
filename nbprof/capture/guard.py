"""Shields the profiler's own bookkeeping from signals and from the garbage collector."""

from __future__ import annotations

import _thread
import gc
import signal
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from nbprof.capture.backend.torch_state import skipped_by_dynamo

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


def when_dropped(handle: object, action: Callable[[], None]) -> weakref.ref[Any]:
    """Call `action` as `handle` dies, if the returned reference is still kept by then.

    Python drops a Ctrl-C that is raised in a finalizer. So this one resumes inside a `try`, and
    has built-ins send the signal again once none of its own code is left to run. An `action` that
    was interrupted is called again first.
    """
    signals = _finalizer(action)
    next(signals)
    # `__call__` keeps the argument alive, which is the reference, should `action` let go of it.
    return weakref.ref(handle, partial(next, map(_thread.interrupt_main, signals)).__call__)


@skipped_by_dynamo
def _finalizer(action: Callable[[], None]) -> Iterator[Any]:
    try:
        yield
        action()
    except KeyboardInterrupt:
        with suppress(KeyboardInterrupt):
            action()
        yield signal.SIGINT


def came_from_signal(error: Exception) -> bool:
    """Whether the user's signal handler raised it, so that it is no fault of nbprof's."""
    codes = [getattr(handler, "__code__", None) for handler in _handlers().values()]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
