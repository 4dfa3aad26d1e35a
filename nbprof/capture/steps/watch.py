"""Tells the step counter what the cell's thread does outside any module."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nbprof.attribution.steps.counter import SURROUNDING_KINDS, StepCounter
from nbprof.attribution.steps.evaluation import Pass
from nbprof.capture import clock
from nbprof.capture.backend import torch_state
from nbprof.capture.modules import shapes
from nbprof.capture.modules.structure import PASS, LiveRow
from nbprof.capture.steps.samples import SampleCounter

#: Live optimizers of one class get rows of their own up to this number, and then share.
MAX_OPTIMIZERS = 16


class StepWatch:
    def __init__(self) -> None:
        self.counter = StepCounter()
        self.samples = SampleCounter()
        #: Called when more is known of the running step. Its argument tells that a mark was made.
        self.on_news: Callable[[bool], None] = lambda marked: None
        #: How many optimizer steps have ended.
        self.updates = 0
        #: Set while an optimizer may skip its update on the device, which the host does not see.
        self.may_skip_unseen = False
        self._passes: dict[tuple[LiveRow, bool, bool], Pass] = {}
        self._optimizers: dict[type, list[weakref.ref[Any]]] = defaultdict(list)

    def began(self, row: LiveRow, args: Any = None, kwargs: Any = None) -> None:
        counter, now = self.counter, clock.now()
        if row.kind in SURROUNDING_KINDS:
            counter.section_began(row, now)
            return
        marks, state = len(counter.marks), counter.state
        if row.kind == "data":
            self.samples.settle()
            counter.fetch_began(row, now)
        else:
            how = self._pass(row, args, kwargs) if counter.has_parameters(row) else None
            self.samples.model_began(row, now, args, kwargs)
            counter.model_began(row, now, how, partial(_shapes_text, args, kwargs))
        if len(counter.marks) > marks or counter.state != state:
            self.on_news(len(counter.marks) > marks)

    def _pass(self, row: LiveRow, args: Any, kwargs: Any) -> Pass:
        module = torch_state.unwrapped(row.ref())
        in_eval_mode = module is not None and vars(module).get("training") is False
        key = row, torch.is_grad_enabled(), in_eval_mode
        if key not in self._passes:
            tensors = shapes.as_numbers(shapes.of(args, kwargs))
            samples = tensors[0].shape[0] if tensors and len(tensors[0].shape) > 1 else 0
            self._passes[key] = Pass(*key[1:], samples)
        return self._passes[key]

    def ended(
        self, row: LiveRow, tree_row: LiveRow, start: float = 0.0, *, is_call: bool = True
    ) -> None:
        """`row` is `tree_row`, or stands in for it. A loader that is used up makes no call."""
        counter, now = self.counter, clock.now()
        before = len(counter.marks)
        if row.code // PASS == 1:
            self.samples.backward_ended()
            counter.backward_ended(now)
        elif row.kind == "optimizer":
            self.updates += 1
            self.samples.optimizer_ended(tree_row)
            counter.optimizer_ended(tree_row, now, math.nan if self.may_skip_unseen else 0)
        elif row.kind in SURROUNDING_KINDS:
            counter.section_ended(tree_row, start, now)
        elif row.kind == "data":
            counter.fetch_ended(tree_row, is_call)
        else:
            self.samples.model_ended()
            counter.model_ended(tree_row, now)
        self._tell(before)

    def update_skipped(self, optimizer: LiveRow) -> None:
        before = len(self.counter.marks)
        self.samples.optimizer_ended(optimizer)
        self.counter.optimizer_ended(optimizer, clock.now(), skipped=1)
        self._tell(before)

    def end_step(self, source: str) -> None:
        before = len(self.counter.marks)
        self.samples.settle()
        self.counter.step_ended(clock.now(), source)
        self._tell(before)

    def work_sent(self) -> None:
        before = len(self.counter.marks)
        self.counter.work_sent(clock.now())
        self._tell(before)

    def _tell(self, marks_before: int) -> None:
        if len(self.counter.marks) > marks_before:
            self.on_news(True)

    def number_of(self, optimizer: Any) -> int:
        """Which of its class this optimizer is, from 1. A dead one gives its number up."""
        if optimizer is None:
            return 1
        known = self._optimizers[type(optimizer)]
        for wanted in (optimizer, None):
            for number, ref in enumerate(known):
                if ref() is wanted:
                    known[number] = weakref.ref(optimizer)
                    return number + 1
        if len(known) < MAX_OPTIMIZERS:
            known.append(weakref.ref(optimizer))
        return len(known)


def _shapes_text(args: Any, kwargs: Any) -> str | None:
    text = shapes.as_text(shapes.of(args, kwargs))
    return text and text[0]
