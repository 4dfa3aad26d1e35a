"""Finds where steps end, from what runs outside any module.

Each mark closes the stretch since the one before, and gives it to a step. Later evidence only ever
joins steps, so a mark also renumbers every earlier stretch that has a higher number. That is why
the steps are the same wherever a long cell is cut into recordings.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from nbprof.attribution.rows import Row

#: What ends a step. Each overrides those before it.
BY_MODEL, BY_OPTIMIZER, BY_TRAINER, BY_HAND = "model", "optimizer", "trainer", "hand"
#: This many calls may all turn out to be in step 0, as micro-batches or a transform's samples.
MAX_EARLY_CALLS = 64
#: So may this many steps of any kind, if the user then ends one by hand.
MAX_EARLY_STEPS = 4


# The size of a model, and the shapes that it was given.
_NO_INPUTS: tuple[tuple[float, int], str | None] = (-1, 0), None


class Mark(NamedTuple):
    time: float
    step: int
    #: Of the first call of the step's largest model, as text.
    inputs: str | None


class StepCounter:
    """Is told of each call as it begins and ends. Times may be in any unit.

    `source` is given where it is known beforehand that nothing less will end a step.
    """

    def __init__(self, source: str | None = None) -> None:
        self.source = source
        self._marked = False
        #: The step of the last mark.
        self.step = 0
        self.marks: list[Mark] = []
        #: Whether a model has been called since the last mark, which makes another step likely.
        self.begun = False
        self._loaded = False
        self._trained = False
        self._last = 0.0
        self._sizes: dict[Row, tuple[float, int]] = {}
        self._order: dict[Row, int] = {}
        self._calls: Counter[Row] = Counter()
        self._main: Row | None = None
        # The main model or the optimizers, once they have run in this step.
        self._done: set[Row] = set()
        self._optimizers: set[Row] = set()
        # After an optimizer's first step: what was done before it. Only the next optimizer tells
        # whether it joined that iteration, or began a new phase of training.
        self._doubt: set[Row] | None = None
        self._inputs = self._step_inputs = _NO_INPUTS

    @property
    def count(self) -> int:
        return self.step + 1 if self._marked else 0

    def candidates(self) -> set[int]:
        """The steps that what runs now may turn out to belong to."""
        if not self._marked:
            return {0}
        told = self.source in (BY_TRAINER, BY_HAND)
        steps = {self.step + 1}
        all_stepped = self.step and self._optimizers and self._done == self._optimizers
        if not (self.begun and (told or all_stepped)):
            steps.add(self.step)
        if self._doubt is not None:
            steps.add(self.step - 1)
        main = self._main if self.source == BY_MODEL else None
        unsure = main and (self._trained or not self._size(main)[0])
        if not told and self.step + 1 < (MAX_EARLY_CALLS if unsure else MAX_EARLY_STEPS):
            steps.add(0)
        return steps

    def wants_inputs(self, row: Row) -> bool:
        """Whether a call of this model would give the step its input shapes."""
        return self._size(row) > self._inputs[0]

    def began(self, row: Row, inputs: str | None = None) -> None:
        """A model, a loader or a section begins."""
        self._order.setdefault(row, len(self._order))
        self._loaded |= row.kind == "data"
        self.begun |= row.kind not in ("section", "data")
        if inputs is not None and self.wants_inputs(row):
            self._inputs = self._size(row), inputs

    def model_ended(self, row: Row, time: float) -> None:
        """Models that first ran before the main one lead its steps, and the others trail them."""
        if self.source not in (None, BY_MODEL):
            return
        self.source = BY_MODEL
        self._calls[row] += 1
        if self._main is None or (
            row is not self._main and self._rank(row) > self._rank(self._main)
        ):
            again = self._calls[row] > 1
            self._done = set()
            if not (again and self.step == 1 and self._main and self._leads(self._main, row)):
                self._rejoin(0)
                self._done = {row} if again else set()
            self._main = row
        self._mark(time, bool(self._done) and self._leads(row, self._main))
        if row is self._main:
            self._done = {row}

    def backward_ended(self, time: float) -> None:
        self._trained = True
        if self.source == BY_MODEL:
            self._mark(time, False)

    def section_ended(self, row: Row, start: float, time: float) -> None:
        """A step lasts until the end of a section that it ended in, or that trails its model."""
        if self.source in (BY_MODEL, BY_OPTIMIZER) and not (self.begun or self._loaded):
            trails = self.source == BY_MODEL and self._main and not self._leads(row, self._main)
            if trails or start < self._last:
                self._mark(time, False)

    def last_end(self) -> float | None:
        """When the last step ended, if no model has been called since."""
        return self._last if self._marked and not self.begun else None

    def work_sent(self, time: float) -> None:
        """A step lasts until its graph has been sent to a device that runs whole graphs."""
        if self.source in (BY_MODEL, BY_OPTIMIZER) and not (self.begun or self._loaded):
            self._mark(time, False)

    def optimizer_ended(self, row: Row, time: float) -> None:
        """An iteration lasts until one of its optimizers steps again."""
        if self.source in (BY_TRAINER, BY_HAND):
            return
        if self.source != BY_OPTIMIZER:
            self.source, self._done = BY_OPTIMIZER, set()
            self._rejoin(0)
        if row not in self._done:
            self._settle()
        is_new = row not in self._optimizers
        self._doubt = self._done if is_new and self._done else None
        self._optimizers.add(row)
        self._mark(time, row in self._done or self._doubt is not None)
        self._done.add(row)

    def step_ended(self, time: float, source: str) -> None:
        """A trainer, or the user, says so."""
        if source == BY_TRAINER and self.source == BY_HAND:
            return
        first = self.source != source or not self._marked
        self.source, self._doubt = source, None
        if first:
            self._rejoin(0)
        self._mark(time, not first)

    def finish(self, time: float, *, apart: bool = False) -> None:
        """Give what followed the last step to it or, if `apart`, make it a step of its own."""
        self._settle()
        if self.source == BY_MODEL and not self._done:
            self._rejoin(self.step - 1)
        self.marks.append(Mark(time, self.step + apart, None if self._marked else self._inputs[1]))

    def postpone(self, time: float) -> None:
        """Move the last mark to a later time."""
        self.marks[-1], self._last = self.marks[-1]._replace(time=time), time

    def drain(self) -> list[Mark]:
        marks, self.marks = self.marks, []
        return marks

    def _settle(self) -> None:
        if self._doubt is not None:
            self._done, self._doubt = self._done | self._doubt, None
            self._rejoin(self.step - 1)

    def _rejoin(self, step: int) -> None:
        if step < self.step:
            self.step = step
            self.marks.append(Mark(self._last, step, None))

    def _mark(self, time: float, begins_step: bool) -> None:
        if begins_step:
            self.step += 1
            self._done = set()
        if begins_step or self._inputs[0] > self._step_inputs[0]:
            self._step_inputs = self._inputs
        self.marks.append(Mark(time, self.step, self._step_inputs[1]))
        self._last, self._inputs, self._marked = time, _NO_INPUTS, True
        self.begun = self._loaded = False

    def _leads(self, row: Row, main: Row) -> bool:
        return self._order[row] <= self._order[main]

    def _size(self, row: Row) -> tuple[float, int]:
        """Its parameters and its rows. A compiled function is taken to have some of the first."""
        if row not in self._sizes:
            rows = list(row.subtree())
            elements = sum(inner.elements for inner in rows if inner.weights)
            self._sizes[row] = max(elements, row.kind == "compiled"), len(rows)
        return self._sizes[row]

    def _rank(self, row: Row) -> tuple[float, ...]:
        """The main model is the largest of those with parameters that ran more than once."""
        size = self._size(row)
        return size[0] > 0, self._calls[row] > 1, *size
