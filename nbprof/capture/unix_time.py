"""Matches Unix time, which Kineto's events are in, to the performance counter."""

from __future__ import annotations

import time

#: A tick counts as caught if the readings on either side of it are this close.
_CLOSE_NS = 20_000
#: On a busy machine this thread may miss every tick, so it watches only this many.
_MOST_TICKS = 32


def lead_ns() -> int:
    """How far Unix time is ahead of `time.perf_counter_ns`.

    Before Python 3.13, Windows' Unix clock ticks every 15.6 ms, and is right only just as it does.
    Any delay makes a sample too low, so the highest counts.
    """
    leads: list[int] = []
    while len(leads) < _MOST_TICKS:
        before, last = time.perf_counter_ns(), time.time_ns()
        while True:
            reading, unix = time.perf_counter_ns(), time.time_ns()
            if unix != last:
                break
            before = reading
        after = time.perf_counter_ns()
        leads.append(unix - after)
        if after - before < _CLOSE_NS:
            break
    return max(leads)
