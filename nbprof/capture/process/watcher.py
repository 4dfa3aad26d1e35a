"""The thread that looks at the process by the clock, and so also inside a long call."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from nbprof.capture.process import system
from nbprof.capture.process.partial import PartialProfile
from nbprof.faults import swallow

TICK_S = 0.05
#: A partial profile is kept once the cell has run this long, or the process has grown this much.
PARTIAL_AFTER_S, PARTIAL_AFTER_BYTES = 2.0, 128 * 2**20
#: The share of the time for counting the workers' pages, and that once they have grown this much.
_STEADY_SHARE, _GROWING_SHARE, _WORKERS_STEP_BYTES = 0.01, 0.1, 16 * 2**20


class Watcher:
    """`read` logs a reading, and returns the resident bytes."""

    #: The most that the last capture had. A repeat that climbs as far is in no danger.
    _survived_bytes = 0

    def __init__(self, read: Callable[[], int], partial: PartialProfile, start_bytes: int) -> None:
        self._read, self._partial = read, partial
        self._most_bytes = start_bytes
        self._danger_bytes = max(start_bytes + PARTIAL_AFTER_BYTES, Watcher._survived_bytes)
        #: As `ProcessMemory.workers_bytes`.
        self.workers_bytes: int | None = None
        # When they were last counted, what that cost, and their resident bytes then.
        self._counted = 0.0, 0.0, 0
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, undo: ExitStack) -> None:
        thread = threading.Thread(target=self._watch, name="nbprof memory", daemon=True)
        with suppress(RuntimeError):  # The process may be too near its limit for one more thread.
            thread.start()
            self._thread = thread
        undo.callback(self._stop)

    def leave_child(self) -> None:
        """The thread and the file are the parent's."""
        self._thread = None

    def _stop(self) -> None:
        if self._thread:
            self._stopped.set()
            # A collection on that very thread can end a capture that was dropped.
            if self._thread is not threading.current_thread():
                self._thread.join()
            Watcher._survived_bytes = self._most_bytes + PARTIAL_AFTER_BYTES // 2

    def _watch(self) -> None:
        started = time.monotonic()
        try:
            while not self._stopped.wait(TICK_S):
                with suppress(MemoryError):
                    resident, now = self._read(), time.monotonic()
                    self._most_bytes = max(self._most_bytes, resident)
                    if now - started >= PARTIAL_AFTER_S or self._most_bytes >= self._danger_bytes:
                        self._partial.update(resident)
                    self._count_workers(now)
        except Exception as fault:
            swallow(fault)
        finally:
            self._partial.remove()

    def _count_workers(self, now: float) -> None:
        workers = system.workers()
        resident, (then, cost_s, resident_then) = sum(workers.values()), self._counted
        share = _GROWING_SHARE if resident > resident_then + _WORKERS_STEP_BYTES else _STEADY_SHARE
        if workers and now >= then + cost_s / share:
            began = time.thread_time()
            size = max(sum(map(system.unshared_bytes, workers)), self.workers_bytes or 0)
            self.workers_bytes = size or None
            self._counted = now, time.thread_time() - began, resident
