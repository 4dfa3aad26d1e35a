"""The wrapper round every module call: in C where that was built and can run, else in Python."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from nbprof.capture import torch_state
from nbprof.capture.call_log import CallLog, Lane
from nbprof.capture.clock import now
from nbprof.capture.modules.shapes import sketch
from nbprof.capture.modules.structure import LiveRow
from nbprof.capture.torch_state import hidden_from_dynamo, next_seq, skipped_by_dynamo

Wrapper = Callable[..., Any]


class Probe(nn.Module):
    """A module that does nothing, and that no hook of the user's sees."""

    def forward(self) -> bool:
        return False

    _call_impl = forward

    def _compiled_call_impl(self) -> bool:
        return True


@functools.cache
def has_call_slot() -> bool:
    """Whether `Module.__call__` still defers to the class attribute that holds the wrapper."""
    return hasattr(nn.Module, "_call_impl") and Probe()() is True


@functools.cache
def native_class() -> Any:
    """The class of the wrapper in C, or `None` if it was not built or cannot reach this torch."""
    try:
        native = importlib.import_module("nbprof.capture.hooks._native")
    except ImportError:
        return None
    return native.Wrapper if torch_state.next_seq_address() else None


def _rare_paths(log: CallLog) -> list[Callable[..., Any]]:
    """The methods to which both wrappers leave all that is not the common case."""
    methods: list[Callable[..., Any]] = [log.meet_thread, log.resolve, log.reread, log.overdue]
    return [hidden_from_dynamo(method) for method in methods]


def native_wrapper(log: CallLog) -> Wrapper:
    """The quicker wrapper. Dynamo cannot trace through it, so it must never meet it."""
    meet_thread, resolve, reread, overdue = _rare_paths(log)
    wrapper: Wrapper = native_class()(
        local=log.local,
        meet_thread=meet_thread,
        resolve=resolve,
        reread=reread,
        overdue=overdue,
        sketch=sketch,
        next_seq_address=torch_state.next_seq_address(),
        tensor=Tensor,
        has_torch_function=has_torch_function_unary,
        jit_tracing=torch_state.jit_tracing,
        lane_class=Lane,
        row_class=LiveRow,
    )
    return wrapper


def python_wrapper(log: CallLog) -> Wrapper:
    """The wrapper that works everywhere, written out flat for speed. _native.c mirrors it."""
    local, pack = log.local, log.pack
    meet_thread, resolve, reread, overdue = _rare_paths(log)

    @skipped_by_dynamo
    def profiled_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():
            return module._call_impl(*args, **kwargs)
        try:
            lane = local.lane
        except AttributeError:
            lane = None
        if lane is None and (lane := meet_thread()) is None:
            return module._call_impl(*args, **kwargs)
        outer = lane.top
        caller = outer[0]
        row = caller.callees.get(id(module))
        if row is None or row.ref() is not module:
            row = None if caller.opaque else resolve(module, args, kwargs)
            if row is None:
                return module._call_impl(*args, **kwargs)
        if first := row.given is None:
            row.given = sketch(args, kwargs)
        start = now()
        if start > lane.due:
            start = overdue()
        seq = next_seq()
        try:
            lane.top = (row, start, seq, outer)
            output = module._call_impl(*args, **kwargs)
        finally:
            lane.log += pack(row.code, start, now(), seq, next_seq())
            lane.top = outer
        if first:
            row.returned = sketch(output)
            if row.lazy:
                reread(row)
        return output

    return profiled_call
