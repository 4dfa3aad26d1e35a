"""Times Python's garbage collections, without running any Python code in them."""

from __future__ import annotations

import gc
from bisect import bisect_left
from contextlib import ExitStack
from functools import partial

import numpy as np

from nbprof.attribution.recording import MAIN_THREAD, WAIT, Events, from_columns
from nbprof.capture import clock


class Collections:
    def __init__(self) -> None:
        self._readings: dict[str, list[float]] = {"start": [], "stop": []}

    def watch(self, undo: ExitStack) -> None:
        # Python handles a Ctrl-C at the next bytecode, and drops an exception that is raised in
        # a collector's callback. So the callback is made of built-ins alone: it is called with
        # the phase, and reads the property of that name, which logs the time.
        stamps = {
            phase: property(partial(next, map(readings.append, iter(clock.now, None))))
            for phase, readings in self._readings.items()
        }
        callback = partial(getattr, type("Stamps", (), stamps)())
        gc.callbacks.append(callback)
        undo.callback(gc.callbacks.remove, callback)

    def drain(self, cell: clock.CellClock) -> Events:
        """The collections that have ended since the last drain."""
        starts, stops = self._readings.values()
        # Another thread may have been collecting when the callback was added.
        del stops[: bisect_left(stops, starts[0]) if starts else len(stops)]
        count = len(stops)
        start, end = (cell.convert(np.array(readings[:count])) for readings in (starts, stops))
        del starts[:count], stops[:count]
        return from_columns(WAIT, thread=MAIN_THREAD, start=start, end=end)
