"""Tells the step counter what the cell's thread does outside any module."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from nbprof.attribution.steps.counter import StepCounter
from nbprof.capture import clock
from nbprof.capture.modules import shapes
from nbprof.capture.modules.structure import PASS, LiveRow

#: Live optimizers of one class get rows of their own up to this number, and then share.
MAX_OPTIMIZERS = 16


class StepWatch:
    def __init__(self) -> None:
        self.counter = StepCounter()
        #: Called when more is known of the running step. Its argument tells that a mark was made.
        self.on_news: Callable[[bool], None] = lambda marked: None
        self._optimizers: dict[type, list[weakref.ref[Any]]] = defaultdict(list)

    def began(self, row: LiveRow, args: Any = None, kwargs: Any = None) -> None:
        counter, text = self.counter, None
        if args is not None and counter.wants_inputs(row):
            text = shapes.as_text(shapes.of(args, kwargs))
        begun = counter.begun
        counter.began(row, text and text[0])
        if counter.begun != begun:
            self.on_news(False)

    def ended(self, row: LiveRow, tree_row: LiveRow, start: float = 0.0) -> None:
        """`row` is `tree_row`, or stands in for it."""
        counter, now = self.counter, clock.now()
        before = len(counter.marks)
        if row.code // PASS == 1:
            counter.backward_ended(now)
        elif row.kind == "optimizer":
            counter.optimizer_ended(tree_row, now)
        elif row.kind == "section":
            counter.section_ended(tree_row, start, now)
        elif row.kind != "data":
            counter.model_ended(tree_row, now)
        if len(counter.marks) > before:
            self.on_news(True)

    def end_step(self, source: str) -> None:
        before = len(self.counter.marks)
        self.counter.step_ended(clock.now(), source)
        if len(self.counter.marks) > before:
            self.on_news(True)

    def work_sent(self) -> None:
        before = len(self.counter.marks)
        self.counter.work_sent(clock.now())
        if len(self.counter.marks) > before:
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
