"""The hook on the graphs that Inductor compiled, which times their launches."""

from __future__ import annotations

import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from nbprof.capture import clock
from nbprof.capture.backend.compiler import dynamo, generated
from nbprof.capture.backend.compiler.generated import Program, UnreadableError
from nbprof.capture.backend.hooks.replace import replace
from nbprof.capture.backend.torch_state import hidden_from_dynamo, skipped_by_dynamo
from nbprof.capture.guard import came_from_signal
from nbprof.capture.weak_map import WeakMap

if TYPE_CHECKING:
    from nbprof.capture.compiled.log import CompiledLog
    from nbprof.capture.compiled.spans import Spans

_OUTPUT_CODE = "torch._inductor.output_code"
_UNKNOWN = "nbprof does not know how this torch runs Inductor's code"


class _Stamps(threading.local):
    """Generated code calls `take`, which does nothing unless this thread is timing a graph."""

    take: Callable[[], object] = staticmethod(tuple)


class _Read(NamedTuple):
    program: Program
    plain: CodeType
    stamped: CodeType


_stamps = _Stamps()
# Reading takes milliseconds, so it is done once for as long as the function lives.
_read: WeakMap[FunctionType, _Read] = WeakMap()


def why_not_reached() -> str:
    """Why a graph ran without coming to this hook."""
    is_other = "torch._inductor.compile_fx" in sys.modules and _graph_class() is None
    return _UNKNOWN if is_other else "its backend is not Inductor"


def _graph_class() -> Any:
    return getattr(sys.modules.get(_OUTPUT_CODE), "CompiledFxGraph", None)


def _generated_call(graph: Any) -> FunctionType:
    """The function `call` in the graph's generated file."""
    options = graph.fx_kwargs
    if options.get("cudagraphs") and not graph.disabled_cudagraphs_reason:
        raise UnreadableError("it replays a CUDA graph")
    function = graph.current_callable
    while isinstance(function := getattr(function, "__func__", function), FunctionType):
        if function.__name__ == "call" and graph.cache_key in function.__code__.co_filename:
            return function
        # Inductor may put a function round it that aligns the inputs.
        function = inspect.getclosurevars(function).nonlocals.get("model")
    is_cpp = options.get("cpp_wrapper") or "CppWrapperCodeCache" in graph.source_code
    raise UnreadableError("its kernels are launched by a C++ wrapper" if is_cpp else _UNKNOWN)


@hidden_from_dynamo
def _stamp_after(wait: Callable[[bool], None], stamps: list[float]) -> None:
    """For a device that is waited for at each change of row."""
    wait(True)
    stamps.append(clock.now())


class Inductor:
    def __init__(self, undo: ExitStack, log: CompiledLog) -> None:
        self._undo, self._log = undo, log
        self._is_hooked = False
        self._backwards_compiled = len(dynamo.backward_compile_times())

    def hook(self) -> None:
        """Put the hook in place if Inductor has been imported, which it is when first used."""
        if self._is_hooked or (graph_class := _graph_class()) is None:
            return
        self._is_hooked = True
        run = graph_class.__call__
        prepare, finish = hidden_from_dynamo(self._prepare), hidden_from_dynamo(self._finish)
        now = clock.now

        @skipped_by_dynamo
        def profiled_graph(graph: Any, inputs: Any) -> Any:
            __tracebackhide__ = True
            if (spans := prepare(graph, sys._getframe(1))) is None:
                return run(graph, inputs)
            stamps: list[float] = []
            outer, _stamps.take = _stamps.take, lambda: stamps.append(now())
            if wait := self._log.local.log.wait_for_device:
                _stamps.take = partial(_stamp_after, wait, stamps)
            try:
                return run(graph, inputs)
            finally:
                _stamps.take = outer
                finish(spans, stamps)

        replace(self._undo, graph_class, "__call__", profiled_graph)

    def _prepare(self, graph: Any, frame: FrameType) -> Spans | None:
        began, region = clock.now(), self._log.compiler.region
        try:
            if graph.fx_kwargs.get("is_backward"):
                return self._backward(graph, began)
            if region is None or region.row is None or self._log.compiler.is_compiling:
                return None
            region.met_inductor = True
            if (run := dynamo.running_graph(frame)) is None:
                raise UnreadableError(_UNKNOWN)
            return self._log.forward_spans(run, self._program(graph), region, began)
        except Exception as error:
            if came_from_signal(error):
                raise
            if region and region.row:
                why = str(error) if isinstance(error, UnreadableError) else _UNKNOWN
                region.obstacles.add(why)
            if not isinstance(error, UnreadableError | AttributeError):
                self._log.faults.record("rows", error)
            return None
        finally:
            self._log.slow_s += clock.now() - began

    def _backward(self, graph: Any, began: float) -> Spans | None:
        if (node := torch._C._current_autograd_node()) is None:
            return None
        times = dynamo.backward_compile_times()
        if seconds := sum(times[self._backwards_compiled :]):
            self._log.compiled_backward(node, seconds)
        self.counted()
        return self._log.backward_spans(node, self._program(graph), began)

    def counted(self) -> None:
        """Take note that every backward graph compiled so far is in an event."""
        self._backwards_compiled = len(dynamo.backward_compile_times())

    def _program(self, graph: Any) -> Program:
        """Also has the generated code take stamps, until the hook is removed."""
        call = _generated_call(graph)
        if (known := _read.get(call)) is None:
            program, code = generated.read(graph.source_code, call.__code__.co_filename, _stamps)
            known = _read.put(call, _Read(program, call.__code__, code))
        program, plain, stamped = known
        with self._log.lock:
            if call.__code__ is plain and not self._log.ended:
                call.__code__ = stamped
                self._undo.callback(_restore, weakref.ref(call), plain)
        return program

    def _finish(self, spans: Spans, stamps: list[float]) -> None:
        if len(stamps) <= len(spans.kernels):  # A launch raised, or there are none.
            stamps.append(clock.now())
        self._log.ran(spans, np.array(stamps))
        self._log.slow_s += clock.now() - stamps[-1]


def _restore(ref: weakref.ref[FunctionType], code: CodeType) -> None:
    if (call := ref()) is not None:
        call.__code__ = code
