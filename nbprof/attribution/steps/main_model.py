"""Which model's calls are the steps of a loop that has no optimizer."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from nbprof.attribution.rows import Row

#: Up to this many steps may all turn out to be in step 0, as a text encoder's calls before a
#: sampler's, or steps of any kind before one that the user ends by hand.
MAX_EARLY_STEPS = 4


class Size(NamedTuple):
    parameters: float
    rows: int


class Renumbering(NamedTuple):
    """What the end of a call means, in the order in which it is to be done."""

    #: All steps after this one are joined to it.
    last_step: int
    #: So many steps at the start are joined to the one after them, which becomes step 0.
    merged: int
    begins_step: bool


class MainModel:
    """It is the largest of the models with parameters that are called more than once.

    A model that first runs after the main model's last call takes its place, whatever its size,
    once it has been called more often. Until then its steps may yet be joined.
    """

    def __init__(self) -> None:
        self.row: Row | None = None
        #: Whether it has been called in this step.
        self._has_run = False
        self._sizes: dict[Row, Size] = {}
        self._order: dict[Row, int] = {}
        self._calls: Counter[Row] = Counter()
        # When each model's first and last calls ended, counted in calls.
        self._first: dict[Row, int] = {}
        self._last: dict[Row, int] = {}
        self._clock = 0
        # The model whose place `row` has taken for now, and the step in which its loop began.
        self._former: Row | None = None
        self._former_start = 0
        #: The step in which the loop over `row` began.
        self._start = 0
        self._retired: set[Row] = set()

    def size(self, row: Row) -> Size:
        """A compiled function is taken to have some parameters."""
        if row not in self._sizes:
            rows = list(row.subtree())
            elements = sum(inner.elements for inner in rows if inner.weights)
            self._sizes[row] = Size(max(elements, row.kind == "compiled"), len(rows))
        return self._sizes[row]

    def see(self, row: Row) -> None:
        """A model, or anything else that may lead or trail one, begins."""
        self._order.setdefault(row, len(self._order))

    def leads(self, row: Row) -> bool:
        """What first ran before the main model leads its steps, and all else trails them."""
        return self.row is None or self._order[row] <= self._order[self.row]

    def ended(self, row: Row, step: int) -> Renumbering:
        """A call of a model has ended, after the last one did in `step`."""
        self._clock += 1
        self._calls[row] += 1
        self._first.setdefault(row, self._clock)
        if row is not self.row and row not in self._retired:
            step = self._choose(row, step)
        self._last[row] = self._clock
        begins_step = self._has_run and self.leads(row)
        self._has_run = row is self.row or (self._has_run and not begins_step)
        merged = 0
        if self._former and step + begins_step - self._start > self._start - self._former_start:
            until = self._last[self._former]
            self._retired |= {model for model, last in self._last.items() if last <= until}
            self._former = None
            if self._start < MAX_EARLY_STEPS:
                merged, self._start = self._start, 0
        return Renumbering(step, merged, begins_step)

    def _choose(self, row: Row, step: int) -> int:
        """Make `row` the main model if it should be. Returns the step that the last call is in."""
        main, former, again = self.row, self._former, self._calls[row] > 1
        if main is None:
            self.row = row
            return step
        rank, main_rank = self._rank(row), self._rank(main)
        if (
            former
            and self._first[row] <= self._last[former]
            and (row is former or rank > main_rank)
        ):
            step, self._start = self._start, self._former_start
            self.row, self._former, self._has_run = former, None, True
            return step if row is former else self._choose(row, step)
        if again and rank[:2] == main_rank[:2] and self._first[row] > self._last[main]:
            if former is None:
                self._former, self._former_start, self._start = main, self._start, step
            self.row, self._has_run = row, True
            return self._start
        if rank > main_rank:
            # The model that it replaces may have begun the second step already.
            has_begun = again and step == self._start + 1 and self._order[main] <= self._order[row]
            self.row, self._has_run = row, again and not has_begun
            return step if has_begun else self._start
        return step

    def other_steps(self, step: int) -> set[int]:
        """The steps that the call after `step` may come to be in, if the main model changes."""
        steps = {1} if step < MAX_EARLY_STEPS - 1 else set()
        if self._former:
            steps.add(self._start)
            if self._start < MAX_EARLY_STEPS:
                steps |= {step - self._start, step + 1 - self._start}
        return steps

    def last_step(self, step: int) -> int:
        """The loop's last step, given that of the cell's last call."""
        return self._start if self._former else step - (not self._has_run)

    def restart(self) -> None:
        """All steps so far have been joined."""
        self._former, self._start = None, 0

    def _rank(self, row: Row) -> tuple[float, ...]:
        size = self.size(row)
        return size.parameters > 0, self._calls[row] > 1, *size
