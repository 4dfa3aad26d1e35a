"""Cuts a recording's time at each mark, and where the main thread enters or leaves a section."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nbprof.attribution.intervals import Intervals, appended
from nbprof.attribution.recording import (
    MAIN_THREAD,
    NEXT_STEP,
    Bools,
    Events,
    Floats,
    Ints,
    Mark,
    Recording,
)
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


class Unnumbered(NamedTuple):
    """The numbers that a recording gives, for now, to the time that no step has yet."""

    #: What the marks with `NEXT_STEP` have closed.
    step: int = 0
    #: What follows the last mark. After such marks it is one more, as it may yet be evaluation.
    tail: int = 0


class Numbering:
    """The steps of one recording, given what the one before it left `unnumbered`."""

    def __init__(self, recording: Recording, unnumbered: Unnumbered) -> None:
        self._before = unnumbered
        marks = list(recording.marks)
        if marks:
            numbered = (mark.step for mark in reversed(marks) if mark.step != NEXT_STEP)
            following = next(numbered, unnumbered.step - 1) + 1
            unnumbered = Unnumbered(following, following + (marks[-1].step == NEXT_STEP))
        self.unnumbered = unnumbered
        #: Whether the last stretch has no mark yet.
        self.has_tail = not marks or marks[-1].time < recording.end
        marks += [Mark(recording.end, NEXT_STEP)] * self.has_tail
        times, steps, inputs, evaluates, skipped, merged, retracts = zip(*marks, strict=True)
        numbers, is_evaluation = np.array(steps), np.array(evaluates)
        #: As for `Mark`, but they apply to the earlier recordings.
        self.merged, self.retracts = sum(merged), any(retracts)
        if self.merged:
            numbers = (numbers - (self.merged - np.cumsum(merged))).clip(min=0)
        if self.retracts:
            is_evaluation[: len(marks) - retracts[::-1].index(True)] = False
        numbers = np.minimum.accumulate(numbers[::-1])[::-1]
        numbers[numbers > NEXT_STEP // 2] = unnumbered.step
        #: No earlier step is numbered higher than this any more.
        self.lowest = int(numbers[0])
        if self.has_tail:
            numbers[-1] = unnumbered.tail
        # A mark from before the recording only joins earlier steps.
        own = np.array(times) >= recording.start
        self.end: Ints = np.minimum(times, recording.end)[own]
        self.step: Ints = numbers[own]
        self.inputs: Any = np.array(inputs, dtype=object)[own]
        self.is_evaluation: Bools = is_evaluation[own]
        self.skipped_updates: Floats = np.array(skipped, dtype=np.float64)[own]

    def of_earlier(self, steps: Any) -> Ints:
        """The numbers that the steps of earlier recordings have now. Negative ones stay."""
        closed = np.minimum(np.maximum(steps - self.merged, np.minimum(steps, 0)), self.lowest)
        following = min(self.step[0], self.unnumbered.step)
        now: Ints = np.where(steps == self._before.step, following, closed)
        return np.where(steps == self._before.tail, self.step[0], now)

    def turns_to_evaluation(self, steps: Ints) -> Bools:
        """Which steps of earlier recordings, by their old numbers, have turned out to be that."""
        found: Bools = (steps == self._before.tail) & self.is_evaluation[0]
        return found


class EvaluationSpans:
    """When each evaluation so far began and ended."""

    def __init__(self) -> None:
        #: Starts and ends in turn.
        self.edges: Ints = np.zeros(0, dtype=np.int64)
        self._last_mark = 0

    def add(self, numbering: Numbering) -> None:
        if numbering.retracts:
            self.edges = self.edges[:0]
        if numbering.is_evaluation.any():
            times = np.append(self._last_mark, numbering.end)
            edges = times[np.diff(numbering.is_evaluation, prepend=False, append=False)]
            # Where one ends as the next begins, they are one.
            edges, counts = np.unique(np.append(self.edges, edges), return_counts=True)
            self.edges = edges[counts % 2 == 1]
        if len(numbering.end) > numbering.has_tail:
            self._last_mark = int(numbering.end[-1 - numbering.has_tail])

    def holds(self, time: Any) -> Bools:
        inside: Bools = self.edges.searchsorted(time, side="right") % 2 == 1
        return inside


class Segments:
    """In order of time. `evaluations` has those of the earlier recordings too."""

    def __init__(
        self,
        recording: Recording,
        numbering: Numbering,
        sections: Events,
        nestings: Nestings,
        evaluations: EvaluationSpans,
    ) -> None:
        self.numbering, self.evaluations = numbering, evaluations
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
        self.is_evaluation: Bools = numbering.is_evaluation[mark]
        self.skipped_updates: Floats = np.where(is_mark, numbering.skipped_updates[mark], 0)
        spans = Intervals(opened, closed)
        self.nesting: Ints = appended(nestings.of(sections, spans.outer), 0)[spans.at(self.start)]

    def __len__(self) -> int:
        return len(self.end)

    def at(self, time: Ints) -> Ints:
        """The index of the segment at each time."""
        return self.end[:-1].searchsorted(time, side="right")
