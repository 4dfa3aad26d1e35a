"""The points at which nbprof enters torch for the length of a capture. All are undone after it."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from nbprof.capture.call_log import CallLog
from nbprof.capture.clock import now
from nbprof.capture.hooks import wrapper
from nbprof.capture.hooks.replace import replace
from nbprof.capture.python_stack import local_variables, outward
from nbprof.capture.torch_state import hidden_from_dynamo, skipped_by_dynamo

_SLOT = "_compiled_call_impl"


def choose_wrapper() -> Callable[[CallLog], wrapper.Wrapper] | None:
    """What makes the best wrapper for a capture that starts now. `None` if there is no slot."""
    if not wrapper.has_call_slot():
        return None
    native = wrapper.native_class() and _can_avoid_dynamo()
    return wrapper.native_wrapper if native else wrapper.python_wrapper


def _can_avoid_dynamo() -> bool:
    """Whether `_watch_compiled` will empty the slot before dynamo next traces."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    if eval_frame is None:
        return True
    switchers = _switchers(eval_frame)
    return bool(switchers) and not any(id(f.f_code) in switchers for f in outward(sys._getframe()))


@functools.cache
def _switchers(eval_frame: Any) -> set[int]:
    """The code of dynamo's wrappers round compiled functions, by id, if it is as expected."""
    with suppress(AttributeError):
        return {
            id(code)
            for code in eval_frame._TorchDynamoContext.__call__.__code__.co_consts
            if isinstance(code, CodeType)
            and "cleanups" in code.co_varnames
            and "_maybe_set_eval_frame" in code.co_names
        }
    return set()


def install(undo: ExitStack, log: CallLog, module_call: wrapper.Wrapper | None) -> None:
    """Report module calls, named ranges, backward passes and collectives to `log`."""
    slot = _Slot(undo, module_call) if module_call else None
    if slot is None:
        _install_global_hooks(undo, log)
    _watch_ranges(undo, log)
    _watch_backward(undo, log)
    _watch_collectives(undo, log)
    _when_dynamo_loads(undo, lambda eval_frame: _watch_compiled(undo, log, slot, eval_frame))


class _Slot:
    """Keeps the wrapper in `Module`'s call slot, except while compiled code runs.

    Dynamo guards on the slot for modules that override `__call__`, as transformers' layers do. It
    must find what it finds in an unprofiled run, or it compiles again.
    """

    def __init__(self, undo: ExitStack, module_call: wrapper.Wrapper) -> None:
        self._empty, self._wrapper = vars(nn.Module).get(_SLOT), module_call
        self._lock = threading.RLock()
        self._away = 0
        replace(undo, nn.Module, _SLOT, module_call)
        undo.callback(self.vacate, 1)

    def vacate(self, change: int) -> None:
        """Count one more (1) or one fewer (-1) reason to stay out."""
        with self._lock:
            self._away += change
            wanted = self._empty if self._away else self._wrapper
            if vars(nn.Module)[_SLOT] is not wanted:
                setattr(nn.Module, _SLOT, wanted)


def pass_of_frame(frame: FrameType) -> Any:
    """The row that stands for the backward pass that this frame began, or `None`."""
    return local_variables(frame).get("row") if frame.f_globals is globals() else None


def _install_global_hooks(undo: ExitStack, log: CallLog) -> None:
    enter, leave = hidden_from_dynamo(log.enter_module), hidden_from_dynamo(log.leave_module)

    @skipped_by_dynamo
    def before(module: nn.Module, args: Any) -> None:
        if not is_dynamo_compiling():
            enter(module, args)

    @skipped_by_dynamo
    def after(module: nn.Module, _args: Any, output: Any) -> None:
        if not is_dynamo_compiling():
            leave(module, output)

    registry = nn.modules.module
    undo.callback(registry.register_module_forward_pre_hook(before).remove)
    undo.callback(registry.register_module_forward_hook(after, always_call=True).remove)


def _watch_ranges(undo: ExitStack, log: CallLog) -> None:
    # Kineto could report these, but a range that is open while it restarts is cut short, and then
    # writes its end into a freed buffer.
    ranges = torch.autograd.profiler.record_function
    enter, leave = ranges.__enter__, ranges.__exit__
    # As a decorator, one range can be open several times over, and on several threads.
    tokens: dict[tuple[int, int], list[Any]] = {}

    @hidden_from_dynamo
    def begin(opened: Any, caller: FrameType) -> None:
        label = str(opened.name)
        stepping = label.startswith("Optimizer.step#")
        token = log.open_range(label, local_variables(caller).get("self") if stepping else None)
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


def _watch_backward(undo: ExitStack, log: CallLog) -> None:
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
    begin, close = hidden_from_dynamo(log.open_pass), hidden_from_dynamo(log.close)

    @functools.wraps(run)
    @skipped_by_dynamo
    def profiled_backward(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():
            return run(*args, **kwargs)
        token = begin()
        row = token and token[1][0]  # noqa: F841  (`pass_of_frame` reads it)
        try:
            return run(*args, **kwargs)
        finally:
            close(token)

    replace(undo, torch.autograd, "_engine_run_backward", profiled_backward)


def _watch_collectives(undo: ExitStack, log: CallLog) -> None:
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
            start = now()
            try:
                return wait(*args, **kwargs)
            finally:
                waited(start)

        replace(undo, owner, name, profiled_wait)

    watch(torch.distributed.Work, "wait")
    watch(torch.distributed, "_broadcast_coalesced")


def _watch_compiled(undo: ExitStack, log: CallLog, slot: _Slot | None, eval_frame: Any) -> None:
    # Every compiled module and function switches dynamo on and off through this one function.
    switch = eval_frame._maybe_set_eval_frame
    running: dict[int, Any] = {}

    @hidden_from_dynamo
    def switched(frame: FrameType, callback: Any) -> None:
        if id(frame) in running:
            if slot:
                slot.vacate(-1)
            log.close(running.pop(id(frame)))
        # A wrapper that returns early switches off without ever having made its clean-ups.
        elif callback is not None and "cleanups" in (variables := local_variables(frame)):
            call = (variables.get(name) for name in ("fn", "args", "kwargs"))
            running[id(frame)] = log.open_compiled(*call)
            if slot:
                slot.vacate(1)

    @skipped_by_dynamo
    def profiled_switch(callback: Any) -> Any:
        frame = sys._getframe(1)
        # `torch.compiler.disable` uses it too, from a wrapper that has no clean-ups.
        if "cleanups" in frame.f_code.co_varnames:
            switched(frame, callback)
        return switch(callback)

    replace(undo, eval_frame, "_maybe_set_eval_frame", profiled_switch)


class _DynamoWatcher:
    """An import hook that finds nothing, and acts once dynamo's `eval_frame` is there."""

    def __init__(self, action: Callable[[Any], None]) -> None:
        self._action = action
        self.done = False

    def find_spec(self, *_: Any, **__: Any) -> None:
        eval_frame = sys.modules.get("torch._dynamo.eval_frame")
        if not self.done and hasattr(eval_frame, "_maybe_set_eval_frame"):
            self.done = True
            self._action(eval_frame)

    def remove(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)


def _when_dynamo_loads(undo: ExitStack, action: Callable[[Any], None]) -> None:
    """Importing dynamo takes seconds, so wait for the profiled code to do it."""
    watcher = _DynamoWatcher(action)
    watcher.find_spec()
    if not watcher.done:
        sys.meta_path.insert(0, watcher)
        undo.callback(watcher.remove)
