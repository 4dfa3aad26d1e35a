"""The time in which the cell's thread was ready to run, but had no core.

Linux sums that time for each thread. Sleeping, I/O and waiting for a device are no part of it.
macOS and Windows have no such sum for a thread, so there it is missing.
"""

from __future__ import annotations

import errno
import math
import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import torch

from nbprof.attribution.preemption import PreemptionTotals
from nbprof.attribution.recording import MAIN_THREAD, PREEMPTION, Recording, from_columns
from nbprof.attribution.table import Table
from nbprof.attribution.totals import Totals
from nbprof.capture import clock
from nbprof.capture.source import Flush, Source
from nbprof.capture.thread_log import READING_INTERVAL_S, ThreadLog

#: The folder that has one for each of the process's threads.
THREADS = Path("/proc/self/task")

NOT_REPORTED = "The system did not report how long the thread waited for a core."


def _waited_ns(schedstat: bytes) -> int:
    """A thread's `schedstat` has its time on a core, its time waiting for one, and its turns."""
    return int(schedstat.split()[1])


class PreemptionSource(Source):
    name = "preemption"

    def __init__(self, thread: ThreadLog, totals: Totals) -> None:
        self._thread = thread
        #: The thread's `schedstat`, unless it cannot be read.
        self._file: int | None = None
        self._read_at, self._waited_ns = 0.0, 0
        #: For each wait, the readings of the clock between which it fell, and its nanoseconds.
        self._waits: list[tuple[float, float, int]] = []
        self._workers_before: dict[str, int] = {}
        #: The longest that any of torch's worker threads waited. The cell's thread spins or sleeps
        #: meanwhile if it needs that worker, but whether it did cannot be known.
        self._worker_ns = self._watched_ns = 0
        totals.include(PreemptionTotals())

    def start(self, undo: ExitStack) -> None:
        self._file = _open_schedstat()
        if self._file is not None:
            undo.callback(self._close)
            self._thread.readers.append(self._read)

    def _close(self) -> None:
        self._thread.next_reading = math.inf
        self._thread.readers.remove(self._read)
        if self._file is not None:
            with suppress(OSError):
                os.close(self._file)

    def resume(self, in_full: bool) -> None:
        if self._file is not None:
            self._workers_before = _workers()
            self._read()
            self._waits.clear()

    def _read(self, _changed_at: float = 0.0) -> None:
        """Log the wait since the last reading."""
        if self._file is None:
            return
        # The reading may itself be interrupted, on either side of the system's answer.
        began = clock.now()
        try:
            waited_ns = _waited_ns(os.pread(self._file, 64, 0))
        except OSError as error:
            # The thread has ended, or the user's code closed the file.
            if error.errno != errno.EBADF:
                os.close(self._file)
            self._file = None
            return
        now = clock.now()
        if ns := waited_ns - self._waited_ns:
            # A call that had begun or ended after the reading fell due would have made it.
            start = min(self._thread.next_reading, now - ns / 1e9)
            self._waits.append((max(start, self._read_at), now, ns))
        self._read_at, self._waited_ns = began, waited_ns
        self._thread.next_reading = began + READING_INTERVAL_S

    def fill(self, recording: Recording, flush: Flush) -> None:
        if self._file is None:
            return
        self._read()
        self._thread.next_reading = math.inf
        if self._waits:
            waits = np.array(self._waits)
            start, end = flush.clock.convert(waits[:, :2]).T
            recording.preemptions = from_columns(
                PREEMPTION, thread=MAIN_THREAD, start=start, end=end, waited=waits[:, 2]
            )
        rises = (ns - self._workers_before.get(name, 0) for name, ns in _workers().items())
        self._worker_ns += max(rises, default=0)
        self._watched_ns += recording.end - recording.start

    def missing(self) -> Mapping[str, str]:
        return {"preemption": NOT_REPORTED} if self._file is None else {}

    def summarise(self, table: Table) -> None:
        if self._file is not None:
            table.summary.worker_preempted_share = min(self._worker_ns / (self._watched_ns or 1), 1)


def waited_ms() -> float:
    """How long this thread has waited for a core so far. It stays 0 where that is not known."""
    with suppress(OSError):
        path = THREADS / str(threading.get_native_id()) / "schedstat"
        return _waited_ns(path.read_bytes()) / 1e6
    return 0.0


def _open_schedstat() -> int | None:
    path = THREADS / str(threading.get_native_id()) / "schedstat"
    with suppress(OSError):
        # A kernel that keeps no such sums says that this running thread has had no turn.
        if int(path.read_bytes().split()[2]):
            return os.open(path, os.O_RDONLY)
    return None


def _workers() -> dict[str, int]:
    """How long each thread that Python did not start has waited, if torch uses several."""
    waited: dict[str, int] = {}
    if torch.get_num_threads() > 1:
        pythons = {str(thread.native_id) for thread in threading.enumerate()}
        for name in set(os.listdir(THREADS)) - pythons:
            with suppress(OSError):  # It has just ended.
                waited[name] = _waited_ns((THREADS / name / "schedstat").read_bytes())
    return waited
