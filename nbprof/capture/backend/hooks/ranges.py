"""Hooks on named ranges, backward passes and waits for other ranks."""

from __future__ import annotations

import functools
import sys
import threading
from contextlib import ExitStack
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling

from nbprof.capture import clock
from nbprof.capture.backend import graph
from nbprof.capture.backend.hooks.replace import replace
from nbprof.capture.backend.torch_state import hidden_from_dynamo, skipped_by_dynamo
from nbprof.capture.python_stack import local_variables

if TYPE_CHECKING:
    from nbprof.capture.call_log import CallLog


def watch_ranges(undo: ExitStack, log: CallLog) -> None:
    # Kineto could report these, but a range that is open while it restarts is cut short, and then
    # writes its end into a freed buffer.
    ranges = torch.autograd.profiler.record_function
    enter, leave = ranges.__enter__, ranges.__exit__
    # As a decorator, one range can be open several times over, and on several threads.
    tokens: dict[tuple[int, int], list[Any]] = {}

    @hidden_from_dynamo
    def begin(opened: Any, caller: FrameType) -> None:
        label = str(opened.name)
        has_owner = label.startswith(("Optimizer.step#", "enumerate(DataLoader)#"))
        token = log.open_range(label, local_variables(caller).get("self") if has_owner else None)
        tokens.setdefault((id(opened), threading.get_ident()), []).append(token)

    @hidden_from_dynamo
    def end(opened: Any, is_call: bool) -> None:
        key = id(opened), threading.get_ident()
        if key in tokens:
            log.close(tokens[key].pop(), is_call)
            if not tokens[key]:
                del tokens[key]

    # `wraps` also lets TorchScript find the real source when it compiles this class.
    @functools.wraps(enter)
    @skipped_by_dynamo
    def profiled_enter(self: Any) -> Any:
        if not is_dynamo_compiling():
            begin(self, sys._getframe(1))
        return enter(self)

    @functools.wraps(leave)
    @skipped_by_dynamo
    def profiled_exit(self: Any, exc_type: Any, exc_value: Any, traceback: Any) -> Any:
        try:
            return leave(self, exc_type, exc_value, traceback)
        finally:
            if not is_dynamo_compiling():
                end(self, exc_type is not StopIteration)

    replace(undo, ranges, "__enter__", profiled_enter)
    replace(undo, ranges, "__exit__", profiled_exit)


def watch_backward(undo: ExitStack, log: CallLog) -> None:
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
    begin, close = hidden_from_dynamo(log.open_pass), hidden_from_dynamo(log.close)
    see_loss, unhook = hidden_from_dynamo(log.see_loss), hidden_from_dynamo(graph.remove_hooks)

    @functools.wraps(run)
    @skipped_by_dynamo
    def profiled_backward(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():
            return run(*args, **kwargs)
        hooks: list[Any] = []
        token = begin()
        row = token and token.row  # noqa: F841  (`pass_of_frame` reads it)
        try:
            if token and args:
                see_loss(args[0], hooks)
            return run(*args, **kwargs)
        finally:
            unhook(hooks)
            close(token)

    replace(undo, torch.autograd, "_engine_run_backward", profiled_backward)


def watch_collectives(undo: ExitStack, log: CallLog) -> None:
    if not torch.distributed.is_available():
        return
    waited = hidden_from_dynamo(log.waited)

    def watch(owner: Any, name: str) -> None:
        wait = getattr(owner, name)

        @skipped_by_dynamo
        def profiled_wait(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if is_dynamo_compiling():
                return wait(*args, **kwargs)
            start = clock.now()
            try:
                return wait(*args, **kwargs)
            finally:
                waited(start)

        replace(undo, owner, name, profiled_wait)

    watch(torch.distributed.Work, "wait")
    watch(torch.distributed, "_broadcast_coalesced")


def pass_of_frame(frame: FrameType) -> Any:
    """The row that stands for the backward pass that this frame began, or `None`."""
    return local_variables(frame).get("row") if frame.f_globals is globals() else None
