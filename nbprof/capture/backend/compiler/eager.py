"""Follows the modules and optimizers that compiled code calls in Python, as round a graph break.

The wrapper cannot, since dynamo's guards would see it. They do not see a profile function, which is
set only between graphs and not while dynamo compiles.
"""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import nn, optim

from nbprof.capture.backend import torch_state
from nbprof.capture.backend.compiler import dynamo
from nbprof.capture.backend.torch_state import hidden_from_dynamo, skipped_by_dynamo
from nbprof.capture.python_stack import outward

if TYPE_CHECKING:
    from nbprof.capture.call_log import Token
    from nbprof.capture.compiled.log import CompiledLog

_CALL = inspect.unwrap(nn.Module._call_impl).__code__
_STEP = optim.Optimizer.profile_hook_step(print).__code__


class EagerCalls:
    """Serves one thread. It stays out of the way of another profile function, such as cProfile."""

    def __init__(self, log: CompiledLog) -> None:
        self._log = log
        self._tokens: dict[int, Token | None] = {}
        #: The frame, by id, that it was switched off for.
        self._away_for: int | None = None
        self._disabling = disabling = dynamo.wrappers("DisableContext")
        begin, end = hidden_from_dynamo(self._begin), hidden_from_dynamo(self._end)
        begin_step = hidden_from_dynamo(self._begin_step)
        end_step = hidden_from_dynamo(self._end_step)
        disabled = hidden_from_dynamo(self._disabled)

        @skipped_by_dynamo
        def on_event(frame: FrameType, event: str, value: Any) -> None:
            if frame.f_code is _CALL:
                if event == "call":
                    begin(frame)
                elif event == "return":
                    end(frame, value)
            elif event == "call" and id(frame.f_code) in disabling:
                disabled(frame)
            # Dynamo runs a copy of this code, from which it has dropped `record_function`.
            elif frame.f_code.co_name == _STEP.co_name:
                if event == "call" and frame.f_code.co_filename == _STEP.co_filename:
                    begin_step(frame)
                elif event == "return":
                    end_step(frame)

        self._on_event = on_event

    def start(self) -> None:
        if sys.getprofile() is None:
            sys.setprofile(self._on_event)

    def stop(self) -> bool:
        """Returns whether it was on."""
        if was_on := sys.getprofile() is self._on_event:
            sys.setprofile(None)
        return was_on

    def forget(self) -> None:
        self._tokens.clear()
        self._away_for = None

    def resume(self, frame: FrameType) -> None:
        """Dynamo is switched on in `frame`. Go on if the call that this stopped for is over."""
        if self._away_for is not None and not any(
            id(outer) == self._away_for and id(outer.f_code) in self._disabling
            for outer in outward(frame.f_back)
        ):
            self._away_for = None
            self.start()

    def _begin(self, frame: FrameType) -> None:
        # Python writes this dict back into the frame. Held here, `local_variables` keeps it whole.
        given = frame.f_locals
        module, args, kwargs = given["self"], given["args"], given["kwargs"]
        if not any(module is graph for graph in dynamo.graphs_in_reach(frame)):
            self._tokens[id(frame)] = self._log.open_eager(module, args, kwargs)

    def _end(self, frame: FrameType, output: Any) -> None:
        if token := self._tokens.pop(id(frame), None):
            self._log.close_eager(token, output)

    def _begin_step(self, frame: FrameType) -> None:
        given = frame.f_locals
        if given.get("args") and isinstance(optimizer := given["args"][0], optim.Optimizer):
            self._tokens[id(frame)] = self._log.open_optimizer(optimizer)

    def _end_step(self, frame: FrameType) -> None:
        if token := self._tokens.pop(id(frame), None):
            self._log.close(token)

    def _disabled(self, frame: FrameType) -> None:
        if torch_state.in_backward() or dynamo.graph_called_in(frame) is not None:
            self._away_for = id(frame)
            self.stop()
