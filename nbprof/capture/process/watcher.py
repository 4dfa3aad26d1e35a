"""Looks at the process by the clock, from another thread, and so also inside a long call."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from nbprof.capture.process import system
from nbprof.capture.process.partial import PartialProfile
from nbprof.faults import swallow

TICK_S, _LINGER_S = 0.05, 1.0
#: A partial profile is kept once the cell has run this long, or the process has grown this much.
PARTIAL_AFTER_S, PARTIAL_AFTER_BYTES = 2.0, 128 * 2**20
#: The share of the time for counting the workers' pages, and that once they have grown this much.
_STEADY_SHARE, _GROWING_SHARE, _WORKERS_STEP_BYTES = 0.01, 0.1, 16 * 2**20


class _Ticker:
    """Calls `action` at every tick. Its thread ends once it has had none for a second.

    Waiting for a thread to start or end takes a busy machine milliseconds. So nobody waits for its
    end, and captures that follow one another share it.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Begin anew, as a forked child must, which lacks the thread."""
        # A collection during a tick can end a capture that was dropped, and so take it again.
        self._lock = threading.RLock()
        self._action: Callable[[], None] | None = None
        self._is_running, self._set_at = False, 0.0

    def set(self, action: Callable[[], None] | None) -> None:
        """Once this returns, the earlier action is not running and will not run again."""
        with self._lock:
            self._action, self._set_at = action, time.monotonic()
            if action and not self._is_running:
                with suppress(RuntimeError):  # The process may be too near its limit for a thread.
                    threading.Thread(target=self._run, name="nbprof memory", daemon=True).start()
                    self._is_running = True

    def _run(self) -> None:
        never = threading.Event()  # Users' tests replace `time.sleep`.
        while not never.wait(TICK_S):
            with self._lock:
                if self._action is None:
                    if time.monotonic() < self._set_at + _LINGER_S:
                        continue
                    self._is_running = False
                    return
                try:
                    with suppress(MemoryError):
                        self._action()
                except Exception as fault:
                    self._action = None
                    swallow(fault)


_ticker = _Ticker()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ticker.forget)


class Watcher:
    """`read` logs a reading, and returns the resident bytes."""

    #: A little more than the last capture had. A repeat that climbs as far is in no danger.
    _survived_bytes = 0

    def __init__(self, read: Callable[[], int], partial: PartialProfile, start_bytes: int) -> None:
        self._read, self._partial = read, partial
        self._most_bytes, self._started, self._pid = start_bytes, time.monotonic(), os.getpid()
        self._danger_bytes = max(start_bytes + PARTIAL_AFTER_BYTES, Watcher._survived_bytes)
        #: As `ProcessMemory.workers_bytes`.
        self.workers_bytes: int | None = None
        # When they were last counted, what that cost, and their resident bytes then.
        self._counted = 0.0, 0.0, 0

    def start(self, undo: ExitStack) -> None:
        undo.callback(self._stop)
        _ticker.set(self._tick)

    def _stop(self) -> None:
        if os.getpid() == self._pid:  # A forked child must leave its parent's file.
            _ticker.set(None)
            self._partial.remove()
            Watcher._survived_bytes = self._most_bytes + PARTIAL_AFTER_BYTES // 2

    def _tick(self) -> None:
        resident, now = self._read(), time.monotonic()
        self._most_bytes = max(self._most_bytes, resident)
        if now - self._started >= PARTIAL_AFTER_S or self._most_bytes >= self._danger_bytes:
            self._partial.update(resident)
        self._count_workers(now)

    def _count_workers(self, now: float) -> None:
        workers = system.workers()
        resident, (then, cost_s, resident_then) = sum(workers.values()), self._counted
        share = _GROWING_SHARE if resident > resident_then + _WORKERS_STEP_BYTES else _STEADY_SHARE
        if workers and now >= then + cost_s / share:
            began = time.thread_time()
            size = max(sum(map(system.unshared_bytes, workers)), self.workers_bytes or 0)
            self.workers_bytes = size or None
            self._counted = now, time.thread_time() - began, resident
