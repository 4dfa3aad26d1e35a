"""Recording only some steps: when to record, and which recordings to keep."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Flag, auto

import numpy as np

from nbprof.attribution.recording import Recording
from nbprof.attribution.steps.counter import StepCounter
from nbprof.attribution.steps.segments import Numbering, Unnumbered

#: Recordings wait until they have this many events between them. Until then, steps can still be
#: joined, as when the first optimizer step shows that the calls so far were micro-batches.
MAX_HELD = 200_000


class Need(Flag):
    """What is wanted of the code that runs next."""

    TIME_ONLY = auto()
    RECORD = auto()
    #: It is not known yet which step it belongs to, so it is recorded and may be thrown away.
    UNSURE = TIME_ONLY | RECORD


@dataclass
class _Held:
    recording: Recording
    recorded: bool
    first: int
    last: int


class StepGate:
    """What runs next is recorded if it may belong to a wanted step, and kept if it does."""

    def __init__(self, wanted: range, counter: StepCounter) -> None:
        self._wanted, self._counter = wanted, counter
        self._held: list[_Held] = []
        self._events = 0
        self._unnumbered = Unnumbered()
        self._last_skipped = -1

    def need(self) -> Need:
        wanted = [step in self._wanted for step in self._counter.candidates()]
        return Need.RECORD if all(wanted) else Need.UNSURE if any(wanted) else Need.TIME_ONLY

    def put(
        self, recording: Recording, recorded: bool, final: bool
    ) -> list[tuple[Recording, bool]]:
        """Hold one more. Returns those that are settled, in order, and whether to keep each."""
        numbering = Numbering(recording, self._unnumbered)
        self._unnumbered = numbering.unnumbered
        for held in self._held:
            held.first, held.last = numbering.of_earlier(np.array([held.first, held.last])).tolist()
        self._last_skipped = int(numbering.of_earlier(self._last_skipped))
        if not recorded:
            kept = {name: getattr(recording, name) for name in ("marks", "preemptions", "readings")}
            recording = Recording(recording.start, recording.end, **kept)
        self._held.append(
            _Held(recording, recorded, int(numbering.step[0]), int(numbering.step[-1]))
        )
        self._events += _size(recording)
        return list(self._settled(final))

    def _settled(self, final: bool) -> Iterator[tuple[Recording, bool]]:
        while self._held and (final or self._events > MAX_HELD):
            held = self._held.pop(0)
            self._events -= _size(held.recording)
            held.last = min(held.last, self._unnumbered.step)
            # A step of which some was missed would look cheaper than it is.
            missed = held.last == self._last_skipped or any(
                not later.recorded and later.first == held.last for later in self._held
            )
            if not held.recorded:
                self._last_skipped = held.last
            yield held.recording, held.recorded and held.last in self._wanted and not missed


def _size(recording: Recording) -> int:
    # Each counts for some events more, so that not too many small ones are held either.
    return sum(recording.counts().values()) + MAX_HELD // 100
