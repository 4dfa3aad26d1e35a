"""The host's waits for room in a GPU's queue of commands."""

from __future__ import annotations

from nbprof.attribution.intervals import IntervalSet
from nbprof.attribution.recording import WAIT, Events, from_columns

#: CUPTI's name for a stretch in which the queue was full. It names no thread and no call.
QUEUE_FULL = "Command Buffer Full"


def waits(launches: Events, full: IntervalSet) -> Events:
    """Each launch call that met a full queue, cut down to the time for which it did."""
    length = full.overlap(launches["start"], launches["end"])
    met = launches[length > 0]
    return from_columns(
        WAIT, thread=met["thread"], start=met["start"], end=met["start"] + length[length > 0]
    )
