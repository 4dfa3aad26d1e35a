"""What forecasts need to know of calls, and that no allocation tells.

That is which tensors a model is given, and what would make a module unsafe to run twice. All but a
model's inputs is read at a row's first call alone.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbprof.analysis.forecast.obstacles import Obstacle
from nbprof.attribution.recording import GIVEN, Events, events
from nbprof.capture import clock
from nbprof.capture.backend import graph, storage, torch_state
from nbprof.capture.modules import shapes
from nbprof.capture.modules.structure import LiveRow

#: The losses of this many backward passes are looked into. A step may have several.
_MAX_LOSSES = 3


class CallWatch:
    """Is told of every call of a model, and of at least the first call of every other row."""

    def __init__(self, root: LiveRow) -> None:
        self._root = root
        self._times: list[float] = []
        self._given: list[storage.Placement] = []
        self._losses = 0
        #: The inputs, with their versions, of the calls whose callers may yet change them.
        self._inputs: dict[LiveRow, list[tuple[weakref.ref[Tensor], int]]] = {}
        #: The buffers, with their versions, of the calls that are running.
        self._buffers: dict[LiveRow, list[tuple[int, int]]] = {}
        #: The rows in `_inputs` whose calls have ended, by their callers.
        self._ended: dict[LiveRow, list[LiveRow]] = {}
        self._callers: dict[LiveRow, LiveRow] = {}
        #: Whether each row that has been called has run with gradients on.
        self._trained: dict[LiveRow, bool] = {}

    def before(self, row: LiveRow, caller: LiveRow, args: Any, kwargs: Any) -> None:
        if torch_state.in_backward():
            row.obstacle = Obstacle.CHECKPOINTED
            return
        is_model = caller.kind in ("root", "optimizer") and caller is not self._root
        is_first = torch.is_grad_enabled() and not self._trained.get(row)
        if is_first and is_model and row in self._trained:
            # It was evaluated first. Forgotten, its modules are reported once more.
            for inner in row.subtree():
                inner.callees = {}
        self._trained[row] = is_first or self._trained.get(row, False)
        if not (is_model or is_first):
            return
        with torch_state.unobserved():
            tensors = shapes.given_tensors(args, kwargs)
            for placement in filter(None, map(storage.placement, tensors if is_model else ())):
                self._times.append(clock.now())
                self._given.append(placement)
            if is_model:
                self._root.input_devices |= set(map(storage.device_type, tensors))
            if is_first:
                self._buffers[row] = _buffer_versions(row.ref())
                self._check(self._ended.get(caller, [])[-1:])
                self._inputs[row] = [(weakref.ref(t), graph.version(t)) for t in tensors]
                self._callers[row] = caller

    def after(self, row: LiveRow) -> None:
        if (caller := self._callers.pop(row, None)) is None:
            return
        callees = self._ended.pop(row, [])
        with torch_state.unobserved():
            self._check([row, *callees])
            if _keeps_activation(row.ref()):
                row.obstacle = Obstacle.KEEPS_ACTIVATION
            if self._buffers.pop(row) != _buffer_versions(row.ref()):
                row.obstacle = Obstacle.CHANGES_BUFFER
        for callee in callees:
            self._inputs.pop(callee, None)
        if caller.kind in ("root", "optimizer"):
            del self._inputs[row]
        else:
            self._ended.setdefault(caller, []).append(row)

    def before_backward(self, roots: Iterable[Any]) -> None:
        if self._losses < _MAX_LOSSES:
            self._losses += 1
            with torch_state.unobserved():
                self._root.pairwise_sides |= graph.pairwise_sides(roots)

    def drain(self, cell: clock.CellClock) -> Events:
        """The tensors that models were given since the last time."""
        if not self._given:
            return events(GIVEN)
        found = np.column_stack([cell.convert(np.array(self._times)), self._given])
        self._times, self._given = [], []
        return events(GIVEN, found)

    def _check(self, rows: list[LiveRow]) -> None:
        for row in rows:
            for ref, version in self._inputs.get(row, ()):
                if (tensor := ref()) is not None and graph.version(tensor) != version:
                    row.obstacle = row.obstacle or Obstacle.INPUT_OVERWRITTEN


def _keeps_activation(module: nn.Module) -> bool:
    """A weight that is made at each call, as from `weight_g` and `weight_v`, is no activation."""
    in_graph = {
        name
        for name, value in shapes.own_attributes(module)
        if any(tensor.grad_fn is not None for tensor in shapes.tensors_in(value, 2))
    }
    parameters = nn.Module.named_parameters(module, recurse=False) if in_graph else ()
    return bool(in_graph.difference(name.rpartition("_")[0] for name, _ in parameters))


def _buffer_versions(module: nn.Module) -> list[tuple[int, int]]:
    """Without a batch norm's statistics, which `nbprof.checkpoint` has updated only once."""
    buffers = () if vars(module).get("track_running_stats") else storage.own_buffers(module)
    return [(id(buffer), graph.version(buffer)) for buffer in buffers]
