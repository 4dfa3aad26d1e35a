"""Private facts about dynamo: its wrappers, its graphs, and its account of a compilation."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import fx, optim

from nbprof.capture.backend.compiler import guards
from nbprof.capture.backend.hooks.replace import replace
from nbprof.capture.python_stack import local_variables, outward

EVAL_FRAME = "torch._dynamo.eval_frame"
#: The methods through which a module is called.
MODULE_CALLS = ("forward", "_call_impl", "_wrapped_call_impl", "__call__")
_PASSING_ON = (EVAL_FRAME, "torch.nn.modules.module")
_OPTIMIZERS = os.path.dirname(optim.__file__) + os.sep
_RESUMED = re.compile(r"torch_dynamo_resume_in_.*_at_(?P<line>\d+)$")
_LIMIT = re.compile(r"(recompile|cache)\w* ?limit", re.IGNORECASE)
#: A frame's variables as "L", and its globals as "G".
Scopes = Mapping[str, Mapping[str, Any]]


class Cause(NamedTuple):
    """An event as dynamo tells it."""

    kind: str
    file: str
    line: int
    reason: str | None = None


class Run(NamedTuple):
    """One call of a graph."""

    module: fx.GraphModule
    #: The code that dynamo put in place of the traced function's, and that frame's variables.
    code: CodeType
    scopes: Scopes
    #: Its one autograd node, if it has a backward.
    node: object | None


def wrappers(context: str) -> set[int]:
    """The code, by id, of the wrapper that this class of dynamo's puts round a function.

    It is known by what it does: it takes any arguments, and switches dynamo on or off.
    """
    with suppress(AttributeError, KeyError):
        return _wrappers_of(getattr(sys.modules[EVAL_FRAME], context).__call__.__code__)
    return set()


@functools.cache
def _wrappers_of(maker: CodeType) -> set[int]:
    any_arguments = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    return {
        id(code)
        for code in maker.co_consts
        if isinstance(code, CodeType)
        and code.co_flags & any_arguments == any_arguments
        and "_maybe_set_eval_frame" in code.co_names
    }


def stance() -> str:
    """What `torch.compiler.set_stance` last set."""
    return str(getattr(getattr(sys.modules[EVAL_FRAME], "_stance", None), "stance", "default"))


def _graph_names(frame: FrameType) -> list[str]:
    return [name for name in frame.f_code.co_names if name.startswith("__compiled_fn")]


def _caller(frame: FrameType) -> FrameType:
    return next(f for f in outward(frame) if f.f_globals.get("__name__") not in _PASSING_ON)


def graphs_in_reach(frame: FrameType) -> list[Any]:
    """What backends made of the graphs that this frame's caller runs. Some make a module."""
    caller = _caller(frame)
    return [caller.f_globals.get(name) for name in _graph_names(caller)]


def graph_called_in(frame: FrameType) -> Any:
    """The backend's own result, if this frame of a disabling wrapper runs that."""
    for graph in graphs_in_reach(frame):
        function = getattr(getattr(graph, "forward", graph), "_torchdynamo_orig_callable", None)
        if function is frame.f_locals.get("fn"):
            return function
    return None


def _module_behind(function: Any) -> fx.GraphModule | None:
    # AOTAutograd lends its result the graph's methods, also when that comes from the disk cache.
    module = getattr(getattr(function, "zero_grad", function), "__self__", None)
    return module if isinstance(module, fx.GraphModule) else None


def running_graph(frame: FrameType) -> Run | None:
    """The call of a graph that this frame is part of."""
    module, node, disabling = None, None, wrappers("DisableContext")
    for outer in outward(frame):
        if module is None and id(outer.f_code) in disabling:
            module = _module_behind(outer.f_locals.get("fn"))
        elif module is None and outer.f_code.co_varnames[:1] == ("ctx",):
            node = local_variables(outer)["ctx"]
        elif _graph_names(outer):
            scopes = {"L": local_variables(outer), "G": outer.f_globals}
            return None if module is None else Run(module, outer.f_code, scopes, node)
    return None


def breaks_round(graph: Any, frame: FrameType) -> Iterator[Cause]:
    """The graph breaks that a backend's result, called in `frame`, follows and ends in."""
    code = _caller(frame).f_code
    if (resumed := _RESUMED.match(code.co_name)) and (
        cause := _break_at(code.co_filename, int(resumed["line"]), len(_break_reasons()))
    ):
        yield cause
    reason = getattr(_module_behind(graph), "compile_subgraph_reason", None)
    if reason and reason.graph_break and (cause := _break(reason.reason, reason.user_stack)):
        yield cause


def _break_reasons() -> list[Any]:
    return getattr(sys.modules.get("torch._dynamo.utils"), "graph_break_reasons", [])


@functools.lru_cache(maxsize=1024)
def _break_at(file: str, line: int, count: int) -> Cause | None:
    """The break on this line, among the first `count` that dynamo has met."""
    causes = (_break(entry.reason, entry.user_stack) for entry in _break_reasons()[:count][::-1])
    return next((c for c in causes if c and (c.file, c.line) == (file, line)), None)


def _break(reason: str, stack: Sequence[Any]) -> Cause | None:
    """Torch's optimizers break the graph on purpose, which is nothing for a user to mend."""
    if not stack or stack[-1].filename.startswith(_OPTIMIZERS):
        return None
    return Cause("graph_break", stack[-1].filename, stack[-1].lineno, break_text(reason))


def backward_compile_times() -> list[float]:
    """The seconds that Inductor has spent on each backward graph in this process."""
    metrics = getattr(sys.modules.get("torch._dynamo.utils"), "compilation_time_metrics", {})
    return list(metrics.get("compile_fx.<locals>.bw_compiler", ()))


def watch_compiles(
    undo: ExitStack, begin: Callable[[], Callable[[Callable[[], list[Cause]]], None]]
) -> bool:
    """Call `begin` as dynamo starts on a frame, and its result afterwards with what happened.

    Returns whether that is possible on this torch.
    """
    convert: Any = sys.modules.get("torch._dynamo.convert_frame")
    if not hasattr(convert, "_compile"):
        return False
    compile_frame, breaks = convert._compile, _break_reasons()
    # Dynamo asks for them only if it has compiled the frame before. It compiles under a lock.
    asked: list[guards.Asked] = []

    def watch_guards(name: str) -> None:
        ask = getattr(convert, name)

        def profiled_ask(cache: Any, *args: Any, **kwargs: Any) -> Any:
            reasons = ask(cache, *args, **kwargs)
            asked.append(guards.Asked(cache, reasons))
            return reasons

        replace(undo, convert, name, profiled_ask)

    @functools.wraps(compile_frame)
    def profiled_compile(code: CodeType, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        known, end = len(breaks), begin()
        raised: list[BaseException] = []
        result = None
        try:
            return (result := compile_frame(code, *args, **kwargs))
        except Exception as error:
            raised.append(error)
            raise
        finally:
            end(lambda: _causes(code, asked, result, breaks[known:], raised))
            asked.clear()
            raised.clear()

    for name in list(vars(convert)):
        if name.startswith("get_and_maybe_log_recompilation_reason"):
            watch_guards(name)
    replace(undo, convert, "_compile", profiled_compile)
    return True


def _causes(
    code: CodeType,
    asked: list[guards.Asked],
    result: Any,
    breaks: list[Any],
    raised: list[BaseException],
) -> list[Cause]:
    """The compilation itself, and then its graph breaks."""
    kind = "recompile" if asked else "compile"
    reason = guards.nearest_failure(asked[0], result) if asked else None
    found = [_break(entry.reason, entry.user_stack) for entry in breaks]
    for error in raised:
        if _LIMIT.search(f"{type(error).__name__} {break_text(str(error))}"):
            kind = "fallback"
        elif hasattr(error, "real_stack") and hasattr(error, "msg"):
            # Dynamo cannot resume after a break in a loop, and then leaves the frame to Python.
            while hasattr(error.__cause__, "real_stack"):
                error = error.__cause__  # type: ignore[assignment]
            found.append(_break(str(error), error.real_stack))
    return [Cause(kind, code.co_filename, code.co_firstlineno, reason), *filter(None, found)]


def break_text(reason: str) -> str:
    """The heading of dynamo's account of a graph break."""
    if reason.startswith("generic_jump"):
        return "Data-dependent branching"
    return reason.strip().partition("\n")[0]
