"""What the system did to a run: waits for a core, and page faults."""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path

from nbprof.units import NS_PER_MS

if sys.platform != "win32":
    import resource


def page_faults() -> int | None:
    """How many pages of fresh memory the process has touched, where the system tells."""
    if sys.platform == "win32":
        return None
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class CpuWait:
    """The time that threads spend ready to run without a core, from Linux's scheduler."""

    def __init__(self) -> None:
        self._start = _waits_ns()

    def elapsed_ms(self) -> float | None:
        """The sum over threads since this was made, or None where the system does not tell."""
        waits = _waits_ns()
        if not waits:
            return None
        waited = sum(max(ns - self._start.get(thread, 0), 0) for thread, ns in waits.items())
        return waited / NS_PER_MS


def _waits_ns() -> dict[str, int]:
    waits = {}
    # A thread can end between being listed and being read.
    with suppress(OSError):
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError, ValueError, IndexError):
                waits[thread.name] = int((thread / "schedstat").read_bytes().split()[1])
    return waits
