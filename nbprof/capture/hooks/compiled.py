"""The hook on calls into compiled code."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import CodeType, FrameType
from typing import Any

from nbprof.capture.call_log import CallLog, Token
from nbprof.capture.hooks.replace import replace
from nbprof.capture.python_stack import local_variables, outward
from nbprof.capture.torch_state import hidden_from_dynamo, skipped_by_dynamo

_EVAL_FRAME = "torch._dynamo.eval_frame"


def is_recognised() -> bool:
    """Whether calls into compiled code can be seen, as far as can be told before dynamo loads."""
    return _EVAL_FRAME not in sys.modules or bool(_entries())


def is_running() -> bool:
    """Whether this thread is inside a compiled function."""
    entries = _entries()
    return any(id(frame.f_code) in entries for frame in outward(sys._getframe()))


def _entries() -> set[int]:
    """The code, by id, of the wrapper through which dynamo runs every compiled function.

    It is known by what it does: it is made by dynamo's context, takes any arguments, and switches
    dynamo on.
    """
    with suppress(AttributeError, KeyError):
        return _entries_of(sys.modules[_EVAL_FRAME]._TorchDynamoContext.__call__.__code__)
    return set()


@functools.cache
def _entries_of(maker: CodeType) -> set[int]:
    any_arguments = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    return {
        id(code)
        for code in maker.co_consts
        if isinstance(code, CodeType)
        and code.co_flags & any_arguments == any_arguments
        and "_maybe_set_eval_frame" in code.co_names
    }


def _unnamed() -> None:
    """Stands for a compiled function that cannot be found in dynamo's wrapper."""


def watch(undo: ExitStack, log: CallLog, vacate: Callable[[int], None]) -> None:
    """Log each call into compiled code, with `vacate(1)` before it and `vacate(-1)` after."""
    # By thread, the outermost wrapper's frame and its token. Inner ones are part of it.
    running: dict[int, tuple[int, Token | None]] = {}

    @hidden_from_dynamo
    def switched(frame: FrameType, callback: Any) -> None:
        if id(frame.f_code) not in _entries():
            return  # `torch.compiler.disable` switches too.
        thread = threading.get_ident()
        if thread not in running and callback is not None:
            variables = local_variables(frame)
            arguments = inspect.getargs(frame.f_code)
            args, kwargs = (variables.get(str(n)) for n in (arguments.varargs, arguments.varkw))
            token = log.open_compiled(variables.get("fn", _unnamed), args, kwargs)
            running[thread] = id(frame), token
            vacate(1)
        elif thread in running and running[thread][0] == id(frame):
            vacate(-1)
            log.close(running.pop(thread)[1])

    def hook(eval_frame: Any) -> None:
        switch = eval_frame._maybe_set_eval_frame

        @skipped_by_dynamo
        def profiled_switch(callback: Any) -> Any:
            switched(sys._getframe(1), callback)
            return switch(callback)

        replace(undo, eval_frame, "_maybe_set_eval_frame", profiled_switch)

    _when_dynamo_loads(undo, hook)


class _DynamoWatcher:
    """An import hook that finds nothing, and acts once dynamo's `eval_frame` is there."""

    def __init__(self, action: Callable[[Any], None]) -> None:
        self._action = action
        self.done = False

    def find_spec(self, *_: Any, **__: Any) -> None:
        eval_frame = sys.modules.get(_EVAL_FRAME)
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
