"""The wrapper round every module call. It stamps, calls and appends; `CallLog` does all else."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from nbprof.capture import clock
from nbprof.capture.backend.torch_state import hidden_from_dynamo, next_seq, skipped_by_dynamo

if TYPE_CHECKING:
    from nbprof.capture.call_log import CallLog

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


def wrap(log: CallLog) -> Wrapper:
    """The function that stands in for every module call, and reports it to `log`."""
    local, now, pack = log.local, clock.now, log.main.pack_call
    before, after = hidden_from_dynamo(log.before_call), hidden_from_dynamo(log.after_call)

    @skipped_by_dynamo
    def profiled_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():
            return module._call_impl(*args, **kwargs)
        thread: Any = getattr(local, "log", None)
        row = None if thread is None else thread.top[0].callees.get(id(module))
        start = now()
        if (
            rare := row is None
            or row.ref() is not module
            or row.inputs is None
            or start > thread.due
        ):
            if (row := before(module, args, kwargs)) is None:
                return module._call_impl(*args, **kwargs)
            thread, entered, start = local.log, start, now()
            thread.meetings += (entered, start)
        assert row is not None
        if wait := thread.wait_for_device:
            wait(True)
            start = now()
        if start > thread.next_reading:
            start = thread.take_readings(start)
        outer, seq = thread.top, next_seq()
        try:
            thread.top = (row, start, seq, outer)
            output = module._call_impl(*args, **kwargs)
            if wait:
                wait(True)
        finally:
            thread.top = outer
            thread.records.extend(pack(row.code, start, end := now(), seq, next_seq()))
        if end > thread.next_reading:
            thread.take_readings(end)
        if rare:
            after(row, output)
            thread.meetings += (end, now())
        return output

    return profiled_call
