"""The hook on calls into compiled code."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import TYPE_CHECKING, Any

from nbprof.capture import clock
from nbprof.capture.backend.compiler import dynamo
from nbprof.capture.backend.compiler.dynamo import EVAL_FRAME, Cause
from nbprof.capture.backend.compiler.eager import EagerCalls
from nbprof.capture.backend.compiler.inductor import Inductor, why_not_reached
from nbprof.capture.backend.hooks.replace import replace
from nbprof.capture.backend.torch_state import hidden_from_dynamo, skipped_by_dynamo
from nbprof.capture.python_stack import local_variables

if TYPE_CHECKING:
    from nbprof.capture.call_log import Token
    from nbprof.capture.compiled.log import CompiledLog, Region

# The wrapper round a graph asks this as it begins. It may then leave the switch alone, as it does
# under `fullgraph=True`. A torch without stances always switches.
_FROM_STANCE = "_callback_from_stance"


def is_recognised() -> bool:
    """Whether calls into compiled code can be seen, as far as can be told before dynamo loads."""
    return EVAL_FRAME not in sys.modules or bool(_entries())


def _entries() -> set[int]:
    """The code, by id, of the wrapper through which dynamo runs every compiled function."""
    return dynamo.wrappers("_TorchDynamoContext")


def _unnamed() -> None:
    """Stands for a compiled function that cannot be found in dynamo's wrapper."""


def watch(undo: ExitStack, log: CompiledLog, vacate: Callable[[int], None]) -> None:
    """Log each call into compiled code, with `vacate(1)` before it and `vacate(-1)` after."""
    calls, state = _Calls(undo, log, vacate), log.compiler
    switched, disabling = hidden_from_dynamo(calls.switched), hidden_from_dynamo(calls.disabling)

    def hook(eval_frame: Any) -> None:
        switch, from_stance = eval_frame._maybe_set_eval_frame, vars(eval_frame).get(_FROM_STANCE)

        @skipped_by_dynamo
        def profiled_switch(callback: Any) -> Any:
            if from_stance is None and callback is None and state.region:
                disabling(sys._getframe(1), None)
            switched(sys._getframe(1), callback)
            return switch(callback)

        @skipped_by_dynamo
        def profiled_from_stance(callback: Any) -> Any:
            wanted = from_stance(callback)
            if callback is None and state.region:
                disabling(sys._getframe(1), wanted)
            return wanted

        replace(undo, eval_frame, "_maybe_set_eval_frame", profiled_switch)
        if from_stance:
            replace(undo, eval_frame, _FROM_STANCE, profiled_from_stance)

    _when_dynamo_loads(undo, hook)


class _Thread(threading.local):
    eager: EagerCalls | None = None
    #: Whether the next switch is one that a graph's wrapper makes as it begins.
    is_entering = False


class _Calls:
    """Tells the calls from where dynamo is switched on and off."""

    def __init__(self, undo: ExitStack, log: CompiledLog, vacate: Callable[[int], None]) -> None:
        self._undo, self._log, self._vacate = undo, log, vacate
        self._thread = thread = _Thread()
        self._inductor = Inductor(undo, log)
        #: By the id of the wrapper's frame. A call inside a region is part of it, and is not here.
        self._open: dict[int, Token | None] = {}
        self._sees_compiles: bool | None = None
        undo.callback(lambda: thread.eager and thread.eager.stop())

    def switched(self, frame: FrameType, callback: Any) -> None:
        region, thread = self._log.compiler.region, self._thread
        if thread.is_entering:
            thread.is_entering = False
        elif id(frame) in self._open:
            self._leave(self._open.pop(id(frame)), region)
        elif region:
            if callback is not None and thread.eager:
                thread.eager.resume(frame)
        elif id(frame.f_code) in _entries() and (
            callback is not None or dynamo.stance() == "force_eager"
        ):
            self._enter(frame, forced=callback is None)

    def disabling(self, frame: FrameType, callback: Any) -> None:
        """A graph begins, or other code that dynamo is kept out of, which runs with `callback`."""
        if id(frame.f_code) not in dynamo.wrappers("DisableContext"):
            return
        self._thread.is_entering = callback is not None
        region = self._log.compiler.region
        if region and (graph := dynamo.graph_called_in(frame)) is not None:
            region.ran_graph = True
            for cause in dynamo.breaks_round(graph, frame) if region.row else ():
                self._log.broke(cause)

    def _enter(self, frame: FrameType, forced: bool) -> None:
        log, thread = self._log, self._thread
        variables = local_variables(frame)
        arguments = inspect.getargs(frame.f_code)
        args, kwargs = (variables.get(str(n)) for n in (arguments.varargs, arguments.varkw))
        token = log.open_compiled(variables.get("fn", _unnamed), args, kwargs, forced)
        self._open[id(frame)] = token
        if forced:
            return
        log.enter_region(token, dynamo.stance())
        self._vacate(1)
        with log.lock:
            if self._sees_compiles is None and not log.ended:
                self._sees_compiles = dynamo.watch_compiles(self._undo, self._compiling)
        self._hook_inductor()
        if self._sees_compiles and token:
            thread.eager = thread.eager or EagerCalls(log)
            thread.eager.start()

    def _hook_inductor(self) -> None:
        with self._log.lock:
            if not self._log.ended:
                self._inductor.hook()

    def _leave(self, token: Token | None, region: Region | None) -> None:
        if region:
            if eager := self._thread.eager:
                eager.stop()
                eager.forget()
            self._log.compiler.region = None
            self._vacate(-1)
            if region.ran_graph and not (region.met_inductor or region.obstacles):
                region.obstacles.add(why_not_reached())
        self._log.close_compiled(token, region)

    def _compiling(self) -> Callable[[Callable[[], list[Cause]]], None]:
        """Begin a compilation, and return what ends it."""
        eager, thread = self._thread.eager, self._log.compiler
        was_on, is_nested = eager and eager.stop(), thread.is_compiling
        thread.is_compiling, start = True, clock.now()

        def end(causes: Callable[[], list[Cause]]) -> None:
            thread.is_compiling = is_nested
            if not is_nested:
                with self._log.faults.contain("compiles"):
                    self._log.compiled(causes(), start)
                self._inductor.counted()
                self._hook_inductor()
            if eager and was_on:
                eager.start()

        return end


class _DynamoWatcher:
    """An import hook that finds nothing, and acts once dynamo's `eval_frame` is there."""

    def __init__(self, action: Callable[[Any], None]) -> None:
        self._action = action
        self.done = False

    def find_spec(self, *_: Any, **__: Any) -> None:
        eval_frame = sys.modules.get(EVAL_FRAME)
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
