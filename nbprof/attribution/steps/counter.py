"""Finds where steps and evaluations end, from what runs outside any module.

Each mark closes the stretch since the one before, and gives it to a step. Later evidence only ever
joins steps, so a mark also renumbers every earlier stretch that has a higher number. That is why
the steps are the same wherever a long cell is cut into recordings.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from nbprof.attribution.recording import NEXT_STEP, Mark
from nbprof.attribution.rows import Row
from nbprof.attribution.steps.evaluation import EvaluationFinder, Pass
from nbprof.attribution.steps.main_model import MAX_EARLY_STEPS, MainModel
from nbprof.attribution.steps.optimizers import Optimizers

#: What ends a step. Each overrides those before it.
BY_MODEL, BY_OPTIMIZER, BY_TRAINER, BY_HAND = "model", "optimizer", "trainer", "hand"
#: This many calls may all turn out to be in step 0, as micro-batches or a transform's samples.
MAX_EARLY_CALLS = 64
#: The kinds of row that only surround the calls that count.
SURROUNDING_KINDS = ("section", "method")


class _Inputs(NamedTuple):
    #: Whether the call trained, and its model's size. The first of the highest speaks for a step.
    rank: tuple[float, ...]
    text: str | None


_NO_INPUTS = _Inputs((-1,), None)


class StepCounter:
    """Is told of each call as it begins and ends. Times may be in any unit.

    `source` is given where it is known beforehand that nothing less will end a step.
    """

    def __init__(self, source: str | None = None) -> None:
        self.source = source
        #: The step that ended last.
        self.step = 0
        self.marks: list[Mark] = []
        self._main, self._optimizers = MainModel(), Optimizers()
        self._evaluation = EvaluationFinder(self._evaluation_ended, self._retract)
        self._has_step = False
        # When that step ended, when the last mark was, and when the last recording ended.
        self._step_end, self._latest, self._cut = 0.0, -math.inf, -math.inf
        # The last mark that gave a step's number.
        self._numbered = Mark(0, 0)
        self._any_evaluation = False
        # Since that step: whether a model has been called, whether one has trained, the loaders
        # that gave a batch, and the updates that were skipped.
        self._begun = self._has_worked = False
        self._loaders: set[Row] = set()
        self._skipped = 0.0
        self._inputs = self._step_inputs = _NO_INPUTS
        # The outermost open section or method in which no model or loader has run yet.
        self._opened: tuple[Row, float] | None = None
        self._is_fetching = self._call_counts = False
        self._being_read: set[Row] = set()
        self._call_end = 0.0

    @property
    def count(self) -> int:
        return self.step + 1 if self._has_step else 0

    @property
    def state(self) -> tuple[bool, ...]:
        """Without a new mark, `candidates` changes only if this does."""
        return self._begun, self._has_worked, self._evaluation.is_running

    def candidates(self) -> set[int]:
        """The steps that what runs now may turn out to belong to."""
        if not self._has_step:
            return {0}
        told, evaluation = self.source in (BY_TRAINER, BY_HAND), self._evaluation
        steps = {min(self._evaluation_step() if evaluation.is_running else NEXT_STEP, self.count)}
        is_next = self._has_worked if evaluation.has_trained else self._begun
        if not (is_next and (told or (self.step and self._optimizers.all_stepped))):
            steps.add(self.step)
        if self._optimizers.is_in_doubt:
            steps.add(self.step - 1)
        main = self._main.row if self.source == BY_MODEL else None
        if main:
            steps |= self._main.other_steps(self.step)
        unsure = main and (evaluation.has_trained or not self._main.size(main).parameters)
        if not told and self.step + 1 < (MAX_EARLY_CALLS if unsure else MAX_EARLY_STEPS):
            steps.add(0)
        return steps

    def has_parameters(self, row: Row) -> bool:
        return self._main.size(row).parameters > 0

    def section_began(self, row: Row, time: float) -> None:
        """A section or a method begins."""
        self._main.see(row)
        self._opened = self._opened or (row, time)

    def fetch_began(self, loader: Row, time: float) -> None:
        self._evaluation.fetch(loader, self._edge(time))
        self._is_fetching = True

    def fetch_ended(self, loader: Row, gave_batch: bool) -> None:
        """One that gives no batch is starting its workers, or else is used up."""
        if gave_batch:
            self._being_read.add(loader)
            if not self._evaluation.is_running:
                self._loaders.add(loader)
        elif loader in self._being_read:
            self._being_read.remove(loader)
            self._evaluation.exhausted(loader)

    def model_began(
        self,
        row: Row,
        time: float,
        how: Pass | None,
        inputs: Callable[[], str | None] = lambda: None,
    ) -> None:
        """`how` is `None` for a module without parameters. `inputs` gives the shapes as text."""
        self._main.see(row)
        evaluation = self._evaluation
        trains = how is not None and evaluation.call(row, how, self._edge(time))
        self._begun, self._has_worked = True, self._has_worked or trains
        is_aside = evaluation.is_running or (how is not None and not how.has_grad)
        self._call_counts = not (evaluation.has_trained and is_aside)
        if (rank := (trains, *self._main.size(row))) > self._inputs.rank:
            self._inputs = _Inputs(rank, inputs())

    def _edge(self, time: float) -> float:
        """Where evaluation begins or ends for a call at `time`: with the section round it."""
        opened, self._opened = self._opened, None
        return time if opened is None else opened[1]

    def model_ended(self, row: Row, time: float) -> None:
        self._call_end = time
        if self.source not in (None, BY_MODEL) or not self._call_counts:
            return
        self.source = BY_MODEL
        last_step, merged, begins_step = self._main.ended(row, self.step)
        self._rejoin(last_step, merged)
        self._mark(time, begins_step)

    def backward_ended(self, time: float) -> None:
        self._learned()
        self._has_worked = True
        if self.source == BY_MODEL:
            self._mark(time, False)

    def _learned(self) -> None:
        evaluation = self._evaluation
        is_first = not evaluation.has_trained
        evaluation.learned(self._call_end)
        if is_first and evaluation.came_first and self.source == BY_MODEL:
            self._main.restart()
            self._rejoin(0)

    def section_ended(self, row: Row, start: float, time: float) -> None:
        """A step lasts until the end of a section that it ended in, or that trails its model."""
        if self._opened and self._opened[0] is row:
            self._opened = None
        if self.source in (BY_MODEL, BY_OPTIMIZER) and not (self._begun or self._is_fetching):
            trails = self.source == BY_MODEL and not self._main.leads(row)
            if trails or start < self._step_end:
                self._mark(time, False)

    def last_end(self) -> float | None:
        """When the last step ended, if no model has been called since."""
        return self._step_end if self._has_step and not self._begun else None

    def work_sent(self, time: float) -> None:
        """A step lasts until its graph has been sent to a device that runs whole graphs."""
        if self.source in (BY_MODEL, BY_OPTIMIZER) and not (self._begun or self._is_fetching):
            self._mark(time, False)

    def optimizer_ended(self, row: Row, time: float, skipped: float = 0) -> None:
        """`skipped` is 1 for an update that a gradient scaler left out, or NaN if it may have."""
        self._learned()
        self._skipped += skipped
        if self.source in (BY_TRAINER, BY_HAND):
            self._has_worked = True
            return
        if self.source != BY_OPTIMIZER:
            self.source = BY_OPTIMIZER
            self._rejoin(0)
        joins_last, begins_step = self._optimizers.stepped(row, self._loaders, self._has_worked)
        self._loaders = set()
        self._rejoin(self.step - joins_last)
        self._mark(time, begins_step)

    def step_ended(self, time: float, source: str) -> None:
        """A trainer, or the user, says so."""
        if source == BY_TRAINER and self.source == BY_HAND:
            return
        first = self.source != source or not self._has_step
        self.source = source
        self._optimizers.settle()
        self._loaders.clear()
        if first:
            self._rejoin(0)
        self._mark(time, not first)
        if self._evaluation.has_trained and self._evaluation.is_running:
            self._evaluation.end(time)

    def finish(self, time: float, *, apart: bool = False) -> None:
        """Give what followed the last step to it or, if `apart`, make it a step of its own."""
        self._evaluation.finish()
        self._rejoin(self.step - self._optimizers.settle())
        if self.source == BY_MODEL:
            self._rejoin(self._main.last_step(self.step))
        inputs = None if self._has_step else self._inputs.text
        self._close(time, self.step + apart, inputs, self._skipped)

    def postpone(self, time: float) -> None:
        """Move the last mark to a later time."""
        last = self.marks[-1] = self.marks[-1]._replace(time=time)
        self._latest = time
        if last.step != NEXT_STEP:
            self._numbered, self._step_end = last, time

    def cut(self, time: float) -> None:
        """A recording ends, after which no mark can be made in it."""
        if not self._evaluation.is_running:
            self._mark_evaluation_start()
        elif time > self._latest:
            self._close(time, self._evaluation_step())
        self._cut = time

    def drain(self) -> list[Mark]:
        marks, self.marks = self.marks, []
        return marks

    def _evaluation_step(self, *, has_ended: bool = False) -> int:
        """The step that it follows, or else the one in progress. The user may make it a step."""
        follows = self._evaluation.has_trained and self._has_step and not self._has_worked
        return self.step if follows and (has_ended or self.source != BY_HAND) else NEXT_STEP

    def _evaluation_ended(self, time: float) -> None:
        self._close(time, self._evaluation_step(has_ended=True))
        self._loaders.clear()

    def _retract(self) -> None:
        if self._any_evaluation:
            self.marks.append(Mark(self._latest, NEXT_STEP, retracts=True))
            self._numbered = self._numbered._replace(is_evaluation=False)
            self._any_evaluation = False

    def _rejoin(self, step: int, merged: int = 0) -> None:
        """Join later steps to this one, and then the first `merged` steps to the next."""
        if step < self.step or merged:
            self.step, place = step - merged, len(self.marks)
            while place and self.marks[place - 1].step == NEXT_STEP:
                place -= 1
            time, is_evaluation = self._numbered.time, self._numbered.is_evaluation
            self.marks.insert(place, Mark(time, self.step, None, is_evaluation, merged=merged))

    def _mark(self, time: float, begins_step: bool) -> None:
        """End a step here, or have the last one last until here."""
        if begins_step or self._inputs.rank > self._step_inputs.rank:
            self._step_inputs = self._inputs
        self.step += begins_step
        self._close(time, self.step, self._step_inputs.text, self._skipped)
        self._step_end, self._inputs, self._has_step = time, _NO_INPUTS, True
        self._begun = self._has_worked = self._is_fetching = False
        self._opened, self._skipped = None, 0.0

    def _close(self, time: float, step: int, inputs: str | None = None, skipped: float = 0) -> None:
        if is_evaluation := self._evaluation.is_running:
            self._mark_evaluation_start()
            self._any_evaluation = True
        self._latest = max(time, self._latest, self._cut)
        self.marks.append(mark := Mark(self._latest, step, inputs, is_evaluation, skipped))
        if step != NEXT_STEP:
            self._numbered = mark

    def _mark_evaluation_start(self) -> None:
        since = self._evaluation.since
        if since is not None and since > self._latest:
            self._latest = max(since, self._cut)
            inputs = self._inputs.text if self._has_worked else None
            self.marks.append(Mark(self._latest, NEXT_STEP, inputs))
