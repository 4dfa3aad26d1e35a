"""When to ask malloc what it has handed out, which can take longer than a row or a line.

An array that takes the place of a freed tensor brings no fresh pages, so only this count shows it.
It tells whose a change is only if it was read at both ends of a span: the time between two changes
of row or line. Steps repeat, so the spans of one step tell where to ask in the next.
"""

from __future__ import annotations

from nbprof.attribution.recording import UNKNOWN
from nbprof.capture import clock
from nbprof.capture.process import system

#: Asking takes no more than this share of the time.
_SHARE = 1 / 3


class MallocSample:
    def __init__(self) -> None:
        #: The seconds of each span since the step began, and of each in the steps before.
        self._spans: list[float] = []
        self._expected: list[float] = []
        #: The spans of this step at whose start malloc is asked.
        self._chosen: set[int] = set()
        self._began = clock.now()
        self._spent_s = self._cost_s = 0.0
        #: Whether a step that cannot be read whole is to be read in part.
        self._wants_part = False

    def begin_step(self, begins_burst: bool) -> int:
        """Choose among the spans, longest first, and return malloc's count or `UNKNOWN`."""
        count = self._ask() if begins_burst else UNKNOWN
        self._wants_part |= begins_burst
        # Readings may have stopped in the middle of the last step.
        spans = self._expected = self._spans + self._expected[len(self._spans) :]
        self._spans, self._chosen = [], set()
        affordable = self._seconds_left() / self._cost_s
        if spans and (affordable >= len(spans) + 1 or self._wants_part):
            self._wants_part = False
            for span in sorted(range(len(spans)), key=spans.__getitem__, reverse=True):
                if len(ends := {span, span + 1} - self._chosen) > affordable:
                    break
                self._chosen |= ends
                affordable -= len(ends)
        return count if begins_burst else self._read()

    def end_span(self, seconds: float) -> int:
        """Return malloc's count or `UNKNOWN`."""
        self._spans.append(seconds)
        return self._read()

    def _seconds_left(self) -> float:
        return _SHARE * (clock.now() - self._began) - self._spent_s

    def _read(self) -> int:
        is_due = len(self._spans) in self._chosen and self._seconds_left() > 0
        return self._ask() if is_due else UNKNOWN

    def _ask(self) -> int:
        began, found = clock.now(), system.malloc()
        seconds = clock.now() - began
        self._spent_s += seconds
        # One interrupted answer says little of the next.
        self._cost_s = max(min(seconds, 2 * self._cost_s or seconds), 1e-9)
        return found.handed_out_bytes if found else UNKNOWN
