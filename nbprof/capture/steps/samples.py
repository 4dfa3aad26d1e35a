"""Counts the samples and tokens that each step gives its main model."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import nn

from nbprof.attribution.steps.main_model import MainModel, Size
from nbprof.capture.modules import shapes
from nbprof.capture.modules.structure import LiveRow

#: A count can be taken back until this many more have been made.
_MAX_UNSURE = 64
_ID_TYPES = (torch.int64, torch.int32)
#: By these names, libraries pass a model its main input.
_MAIN_INPUTS = ("input_ids", "pixel_values", "input_features", "input_values", "inputs_embeds")


class Count(NamedTuple):
    time: float
    samples: int
    tokens: int


class _Call(NamedTuple):
    row: LiveRow
    time: float
    has_gradients: bool
    in_eval_mode: bool
    tensors: shapes.Shapes
    #: How many images it was given in a list, as a detector is.
    images: int


class _Layout(NamedTuple):
    batch_dimension: int
    has_embedding: bool


class SampleCounter:
    """Is told what runs outside any module.

    In training, a backward pass counts the batch of the largest model that ran for it. Passes for a
    further optimizer of the same iteration, as in a GAN, count nothing. Otherwise each call of the
    main model counts. What later turns out not to count is taken back by a negative `Count`.
    """

    def __init__(self) -> None:
        self.counts: list[Count] = []
        self._size = MainModel().size
        self._layouts: dict[LiveRow, _Layout] = {}
        self._running: _Call | None = None
        #: The models whose batches have counted for a backward pass.
        self._trained: set[LiveRow] = set()
        #: The call that the next backward pass will count.
        self._for_backward: _Call | None = None
        #: The optimizers that have stepped in this iteration.
        self._updated: set[LiveRow] = set()
        #: What has been counted since the last batch was fetched, or the last update.
        self._unsure: deque[_Call] = deque(maxlen=_MAX_UNSURE)
        #: Before any training: the main model, and the others' calls since its last one.
        self._main: LiveRow | None = None
        self._others: dict[LiveRow, _Call] = {}

    def model_began(self, row: LiveRow, time: float, args: Any, kwargs: Any) -> None:
        self.model_ended()  # The end of a call in an optimizer's closure is not told.
        module, first = row.ref(), args[0] if args else None
        in_eval_mode = module is not None and vars(module).get("training") is False
        tensors = shapes.of(args, kwargs)
        is_images = type(first) in (list, tuple) and tensors and len(tensors[1] or ()) == 3
        images = len(first) if is_images and tensors[2].is_floating_point else 0  # type: ignore[arg-type]
        self._running = _Call(row, time, torch.is_grad_enabled(), in_eval_mode, tensors, images)

    def model_ended(self) -> None:
        call, self._running = self._running, None
        if call is None:
            return
        best = self._for_backward
        if call.has_gradients and (best is None or self._rank(call) >= self._rank(best)):
            self._for_backward = call
        if not self._trained:
            self._inferred(call)
        elif call.row in self._trained and call.in_eval_mode and not call.has_gradients:
            self._count(call)

    def backward_ended(self) -> None:
        self.model_ended()
        call, self._for_backward = self._for_backward, None
        if call is None:
            return
        while not self._trained and self._unsure:
            earlier = self._unsure.pop()
            if earlier.has_gradients or not (earlier.row is call.row and earlier.in_eval_mode):
                self._count(earlier, -1)
        self._trained.add(call.row)
        self._count(call)
        self._unsure.append(call)

    def optimizer_ended(self, optimizer: LiveRow) -> None:
        self.backward_ended()
        if self._updated and optimizer not in self._updated:
            self._take_back()
        else:
            self._updated.clear()
        self._unsure.clear()
        self._updated.add(optimizer)

    def settle(self) -> None:
        """A batch has been fetched, or a step has been said to end. All counts so far stand."""
        self.model_ended()
        self._unsure.clear()
        self._updated.clear()

    def _inferred(self, call: _Call) -> None:
        """Of two models the larger is the main one, until the other runs twice in a row."""
        calls = [call]
        if call.row is not self._main:
            is_larger = self._main is None or self._size(call.row) > self._size(self._main)
            if (earlier := self._others.get(call.row)) and self._size(call.row).parameters:
                calls.insert(0, earlier)
            elif not (is_larger and len(self._unsure) <= 1):
                self._others[call.row] = call
                return
            if len(self._unsure) <= len(calls):
                self._take_back()
            self._unsure.clear()
            self._main = call.row
        self._others.clear()
        self._unsure += calls
        for each in calls:
            self._count(each)

    def _rank(self, call: _Call) -> tuple[Size, bool]:
        return self._size(call.row), not call.in_eval_mode

    def _take_back(self) -> None:
        while self._unsure:
            self._count(self._unsure.pop(), -1)

    def _count(self, call: _Call, sign: int = 1) -> None:
        samples, tokens = call.images, 0
        if not samples and (found := _main_input(call.tensors)):
            shape, is_ids = found
            if (layout := self._layouts.get(call.row)) is None:
                layout = self._layouts[call.row] = _layout(call.row, shape)
            samples = shape[min(layout.batch_dimension, len(shape) - 1)]
            if is_ids and layout.has_embedding and len(shape) > 1:
                tokens = shape.numel()
        if samples:
            self.counts.append(Count(call.time, sign * samples, sign * tokens))


def _main_input(tensors: shapes.Shapes) -> tuple[torch.Size, bool] | None:
    """Its shape, and whether it holds ids. One vector of floats is no batch."""
    found = None
    for at in range(0, len(tensors), 3):
        label, shape, dtype = tensors[at : at + 3]
        if type(shape) is not torch.Size:
            continue
        if label in _MAIN_INPUTS and shape:
            return shape, dtype in _ID_TYPES
        is_batch = len(shape) > (dtype not in _ID_TYPES)
        if is_batch and (found is None or len(found[0]) == 1 < len(shape)):
            found = shape, dtype in _ID_TYPES
    return found


def _layout(model: LiveRow, shape: torch.Size) -> _Layout:
    """A layer that takes the sequence first tells which of the model's dimensions is the batch."""
    modules = [(row, type(row.ref())) for row in model.subtree()]
    is_second = any(
        issubclass(cls, (nn.RNNBase, nn.MultiheadAttention))
        and getattr(row.ref(), "batch_first", True) is False
        and (given := shapes.as_numbers(row.inputs))
        and len(given[0].shape) == 3
        and given[0].shape[:2] == shape[:2]
        for row, cls in modules
    )
    has_embedding = any(
        issubclass(cls, nn.Embedding) or "Embed" in row.type for row, cls in modules
    )
    # What is inside compiled code is not known yet.
    return _Layout(int(is_second), has_embedding or model.sealed or model.is_function)
