"""What dry runs and meta models share: their blocks go into recordings, and their times do not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from nbprof.attribution.recording import MEMORY, Events, Recording, from_columns
from nbprof.capture.backend.dry.ledger import Ledger
from nbprof.capture.source import Flush
from nbprof.capture.threads import Threads
from nbprof.model import schema
from nbprof.model.summary import Summary
from nbprof.model.table import Columns

#: These times only put blocks, calls and steps in order.
_ORDERING = ("blocks", "step_calls", "memory_timeline", "evaluations")
#: These tell of nothing but time, or of the real process.
_DROPPED = ("timeline", "process_timeline", "pipeline", "part_pipeline")
_ORDERING_COLUMNS = {
    "parts": ("start_ms", "duration_ms"),
    "part_rows": ("cpu_peak_at_ms", "cuda_peak_at_ms"),
}


def drained(entries: list[Any]) -> list[Any]:
    """Empty a list to which other threads may be appending."""
    taken = entries[:]
    del entries[: len(taken)]
    return taken


def times(readings: Any, recording: Recording, flush: Flush) -> Any:
    return flush.clock.convert(np.array(readings, float)).clip(recording.start, recording.end)


def blocks(ledger: Ledger, threads: Threads, recording: Recording, flush: Flush) -> Events:
    """The allocations and releases since the last time."""
    changes = drained(ledger.changes)
    thread, time, size, address, device = zip(*changes, strict=True) if changes else [()] * 5
    return from_columns(
        MEMORY,
        thread=threads.numbers(np.array(thread, np.int64)),
        time=times(time, recording, flush),
        size=size,
        address=address,
        device=device,
    )


def mark(summary: Summary) -> None:
    """Say that the run was dry, and take out the figures that tell of its speed."""
    summary.dry, summary.page_faults = True, ()
    summary.overhead_ms = summary.pause_ms = summary.worker_preempted_share = None
    summary.process_memory = None


def without_times(frames: Mapping[str, Columns]) -> dict[str, Columns]:
    """The frames, with every duration missing."""

    def is_duration(frame: str, column: str) -> bool:
        is_ordering = frame in _ORDERING or column in _ORDERING_COLUMNS.get(frame, ())
        return schema.describe(column).unit == "ms" and not is_ordering

    return {
        frame: {
            name: np.full(len(values), np.nan) if is_duration(frame, name) else values
            for name, values in columns.items()
        }
        for frame, columns in frames.items()
    } | {frame: {} for frame in _DROPPED}
