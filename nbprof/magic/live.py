"""The live line of a cell that runs for long."""

from __future__ import annotations

import contextvars
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from nbprof.model.summary import Progress
from nbprof.status_line import StatusLine
from nbprof.units import format_ms

if TYPE_CHECKING:
    from nbprof.capture.measure import Series

DELAY_S = 2.0
INTERVAL_S = 1.0


class LiveLine:
    """Shows the elapsed time, steps and hottest modules of whichever run is in progress."""

    def __init__(self, series: Series, line: StatusLine) -> None:
        self._series, self._line = series, line
        self._stopped = threading.Event()
        # The kernel tells from context variables which cell an output belongs to.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._watch,), name="nbprof", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._stopped.wait(INTERVAL_S):
            # A run may end while it is being read. The line then waits for the next tick.
            with suppress(Exception):
                capture = self._series.capture
                if capture and (progress := capture.progress()).elapsed_s >= DELAY_S:
                    self._line.show(describe(progress, self._series.label))


def describe(progress: Progress, label: str) -> str:
    minutes, seconds = divmod(int(progress.elapsed_s), 60)
    parts = [
        label,
        f"{minutes} min {seconds} s elapsed" if minutes else f"{seconds} s elapsed",
        f"{progress.steps:,} step{'' if progress.steps == 1 else 's'}",
    ]
    if hottest := [f"{path} {format_ms(ms)}" for path, ms in progress.hottest[:3]]:
        parts.append(f"hottest: {', '.join(hottest)}")
    return "nbprof: " + " · ".join(filter(None, parts))
