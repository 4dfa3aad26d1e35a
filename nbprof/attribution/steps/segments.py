"""Cuts a recording's time wherever a step ends or the main thread enters or leaves a section."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbprof.attribution.intervals import Intervals, appended
from nbprof.attribution.recording import MAIN_THREAD, Events, Ints, Recording
from nbprof.attribution.rows import RowTree

#: Sets of open sections that are told apart. Time in a later one counts for those round it.
MAX_NESTINGS = 1_000


class Nestings:
    """Numbers each set of sections that was open at once. 0 is the empty one."""

    def __init__(self, tree: RowTree) -> None:
        self._tree = tree
        #: The rows of each, outermost first.
        self.rows: list[tuple[int, ...]] = [()]
        self._numbers: dict[tuple[int, ...], int] = {(): 0}
        #: Sections with some time that is not told apart.
        self.lost: set[int] = set()

    def of(self, sections: Events, outer: Ints) -> Ints:
        """The nesting inside each span of a section, given the index of the span round it."""
        known: dict[tuple[int, int], int] = {}
        numbers: list[int] = []
        for around, row in zip(outer.tolist(), sections["row"].tolist(), strict=True):
            key = numbers[around] if around >= 0 else 0, row
            if key not in known:
                known[key] = self._number(*key)
            numbers.append(known[key])
        return np.array(numbers, dtype=np.int64)

    def _number(self, outer: int, index: int) -> int:
        line = list(self._tree.rows[index].lineage())[-2::-1]
        # Outside modules the tree knows better, since the sections of asyncio tasks overlap.
        alone = all(row.kind == "section" for row in line)
        rows = tuple(row.index for row in line) if alone else (*self.rows[outer], index)
        if rows not in self._numbers and len(self.rows) < MAX_NESTINGS:
            self._numbers[rows] = len(self.rows)
            self.rows.append(rows)
        if rows not in self._numbers:
            self.lost.update(set(rows) - set(self.rows[outer]))
        return self._numbers.get(rows, outer)


class Numbering:
    """The steps of one recording. What follows its last mark begins a step, for now.

    `open_step` is the number that the recording before gave to what followed its own last mark.
    """

    def __init__(self, recording: Recording, open_step: int) -> None:
        marks, self._was_open = list(recording.marks), open_step
        self.open_step: int = marks[-1][1] + 1 if marks else open_step
        if not marks or marks[-1][0] < recording.end:
            marks.append((recording.end, self.open_step, None))
        times, steps, inputs = zip(*marks, strict=True)
        numbers = np.minimum.accumulate(np.array(steps)[::-1])[::-1]
        #: No earlier step is numbered higher than this any more.
        self.lowest = int(numbers[0])
        # A mark from before the recording only joins earlier steps.
        own = np.array(times) >= recording.start
        self.end: Ints = np.minimum(times, recording.end)[own]
        self.step: Ints = numbers[own]
        self.inputs: Any = np.array(inputs, dtype=object)[own]

    def of_earlier(self, steps: Any) -> Ints:
        """The numbers that the steps of earlier recordings have now."""
        closed = np.minimum(steps, self.lowest)
        now: Ints = np.where(steps == self._was_open, self.step[0], closed)
        return now


class Segments:
    """In order of time."""

    def __init__(
        self, recording: Recording, numbering: Numbering, sections: Events, nestings: Nestings
    ) -> None:
        self.numbering = numbering
        sections = sections.compress(sections["thread"] == MAIN_THREAD)
        opened, closed = (
            sections[n].clip(recording.start, recording.end) for n in ("start", "end")
        )
        # An edge comes before a mark that it ties with, and so is in that mark's step.
        cuts = np.concatenate([opened, closed, numbering.end])
        order = cuts.argsort(kind="stable")
        is_mark = order >= 2 * len(sections)
        mark: Ints = np.cumsum(is_mark) - is_mark
        self.end: Ints = cuts[order]
        self.start: Ints = np.append(recording.start, self.end[:-1])
        self.step: Ints = numbering.step[mark]
        self.inputs: Any = numbering.inputs[mark]
        spans = Intervals(opened, closed)
        self.nesting: Ints = appended(nestings.of(sections, spans.outer), 0)[spans.at(self.start)]

    def __len__(self) -> int:
        return len(self.end)

    def at(self, time: Ints) -> Ints:
        """The index of the segment at each time."""
        return self.end[:-1].searchsorted(time, side="right")
