"""What torch.compile did during a capture: the rows of `Profile.compiles`."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nbprof.attribution.intervals import IntervalSet
from nbprof.attribution.recording import Recording
from nbprof.capture.backend.compiler.dynamo import Cause
from nbprof.capture.clock import CellClock
from nbprof.capture.modules.structure import LiveRow


@dataclass(eq=False)
class Event:
    cause: Cause
    row: LiveRow
    ms: float = math.nan

    def place(self) -> tuple[str, int]:
        """Its file and line. Dynamo puts a function of its own round a module that is torch's."""
        file, line = self.cause.file, self.cause.line
        is_dynamos = not file or f"{os.sep}_dynamo{os.sep}" in file
        return self.row.source or (file, line) if is_dynamos else (file, line)


class Compiling(NamedTuple):
    """When a compilation began and ended, as readings of the clock."""

    start: float
    end: float
    is_backward: bool


class History:
    """Every event of the cell, also in steps that the table leaves out."""

    def __init__(self) -> None:
        #: When each began, in nanoseconds of the cell.
        self.dated: dict[Event, int] = {}
        self._undated: dict[Event, float] = {}
        #: By file and line, a graph break's event for each row that has it.
        self._breaks: dict[tuple[str, int], list[Event]] = defaultdict(list)
        #: Since the last flush.
        self.compiling: list[Compiling] = []

    def log(self, event: Event, start: float) -> None:
        if event not in self.dated:
            self._undated.setdefault(event, start)

    def add_break(self, cause: Cause, row: LiveRow) -> Event:
        """Dynamo meets one break again in each frame on the way to it. The innermost has it."""
        events, above = self._breaks[cause.file, cause.line], set(row.lineage())
        for event in events:
            if event.row in above:
                event.row = row
                return event
        for event in events:
            if row in event.row.lineage():
                return event
        events.append(Event(cause, row))
        return events[-1]

    def breaks(self) -> list[Event]:
        """Each graph break that was traced, or that was next to a graph which ran."""
        return [event for events in self._breaks.values() for event in events]

    def drop_tracing(self, recording: Recording, cell: CellClock) -> None:
        """Take what tracing ran on stand-ins for tensors out of the recording."""
        if self.compiling:
            readings, is_backward = np.hsplit(np.array(self.compiling), [2])
            start, end = cell.convert(readings).T
            # A backward graph is compiled as its node begins, a little before dynamo's timer does.
            nodes = np.sort(recording.nodes["start"])
            of_node = np.append(recording.start, nodes + 1)[nodes.searchsorted(start)]
            compiling = IntervalSet(np.where(is_backward[:, 0], of_node, start), end)
            recording.nodes = recording.nodes[~compiling.holds(recording.nodes["start"])]
            recording.ops = recording.ops[~compiling.holds(recording.ops["start"])]
            self.compiling.clear()

    def date(self, cell: CellClock) -> list[Event]:
        """Move the events that were logged since the last time to `dated`, and return them."""
        new, self._undated = self._undated, {}
        if new:
            starts = cell.convert(np.array(list(new.values())))
            self.dated.update(zip(new, starts.tolist(), strict=True))
        return list(new)
