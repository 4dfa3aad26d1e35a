"""A finalizer that does not swallow a Ctrl-C."""

from __future__ import annotations

import _thread
import signal
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from nbprof.capture.backend.torch_state import skipped_by_dynamo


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
