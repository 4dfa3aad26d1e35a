"""When a long cell next pauses to flush its events into totals."""

from __future__ import annotations

from nbprof.capture import clock

#: The time between flushes follows the rate of events, to have about this many waiting.
EVENTS_PER_FLUSH = 40_000
#: Seconds until the first flush, and the least and most between two.
FIRST_FLUSH_S, MIN_FLUSH_S, MAX_FLUSH_S = 1.0, 0.1, 2.0
#: Each restart can cost a GPU's tracer kernels, so there are this many times fewer.
GPU_FACTOR = 5
#: How often a thread looks whether the rate has jumped.
LOOK_S = 0.05
# Kineto does not tell how many events it holds, but a call or an autograd node makes about two.
_EVENTS_PER_CALL = 2


class Schedule:
    def __init__(self) -> None:
        self._time = clock.now() + FIRST_FLUSH_S
        self._factor = 1

    def is_crowded(self, calls: int, events: int) -> bool:
        """Given the calls and autograd nodes since the last flush, and other events if known."""
        return max(calls * _EVENTS_PER_CALL, calls + events) > EVENTS_PER_FLUSH * self._factor

    def is_due(self, calls: int, events: int) -> bool:
        return self.is_crowded(calls, events) or clock.now() >= self._time

    def next_look(self) -> float:
        return min(self._time, clock.now() + LOOK_S)

    def flushed(self, events: int, seconds: float, on_gpu: bool) -> None:
        """Plan the next flush, after one that found these events from these seconds."""
        self._factor = GPU_FACTOR if on_gpu else 1
        interval = EVENTS_PER_FLUSH * seconds / (events + 1)
        self._time = clock.now() + self._factor * min(max(interval, MIN_FLUSH_S), MAX_FLUSH_S)
