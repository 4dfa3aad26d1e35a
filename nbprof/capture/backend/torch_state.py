"""Private facts about modules, autograd and the compiler."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn

from nbprof.capture.classes import per_class
from nbprof.capture.python_stack import local_variables

F = TypeVar("F", bound=Callable[..., Any])

_native: Any = torch._C
_eval_frame = _native._dynamo.eval_frame
set_eval_frame = _eval_frame.set_eval_frame
#: The number that this thread's next autograd node will get.
next_seq: Callable[[], int] = torch._C._autograd._get_sequence_nr
#: A context in which tensor subclasses and modes do not see attribute reads.
without_torch_function: Any = torch._C.DisableTorchFunction
#: Truthy while `torch.jit.trace` runs, when reading a shape would add to the graph.
jit_tracing: Callable[[], Any] = torch._C._get_tracing_state


def library(name: str) -> ctypes.CDLL:
    """One of torch's shared libraries, such as "c10". Raises `OSError` if it is not there."""
    form = {"darwin": "lib{}.dylib", "win32": "{}.dll"}.get(sys.platform, "lib{}.so")
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / form.format(name)))


def skipped_by_dynamo(function: F) -> F:
    """Keep torch.compile from compiling the function's own frame. What it calls still is."""
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        action = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    else:
        _eval_frame.skip_code(function.__code__)
    return function


def hidden_from_dynamo(function: F) -> F:
    """Keep torch.compile away from the function and from all that it calls."""

    @functools.wraps(function)
    @skipped_by_dynamo
    def hidden(*args: Any, **kwargs: Any) -> Any:
        callback = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(callback)

    return hidden  # type: ignore[return-value]


def unobserved() -> AbstractContextManager[Any]:
    """Hide reads of tensors' sizes from subclasses, from modes and from `torch.jit.trace`."""
    tracing = jit_tracing()
    return _untraced(tracing) if tracing else without_torch_function()


@contextmanager
def _untraced(tracing: Any) -> Iterator[None]:
    _native._set_tracing_state(None)
    try:
        with without_torch_function():
            yield
    finally:
        _native._set_tracing_state(tracing)


def in_backward() -> bool:
    """Whether the autograd engine is running on this thread."""
    return bool(torch._C._current_graph_task_id() != -1)


def inside_operator() -> bool:
    """Whether this thread's Python code may be inside an operator or an autograd function."""
    # In newer torch `Function.apply` leaves no frame, but it switches forward-mode autograd off.
    # So does inference mode, where the sign is a `forward` that is not a method.
    suspect = not _native._is_fwd_grad_enabled()
    if suspect and not torch.is_inference_mode_enabled():
        return True
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if suspect and code.co_name == "forward" and code.co_varnames[:1] != ("self",):
            return True
        module = frame.f_globals.get("__name__")
        if module in ("torch._ops", "torch.autograd.function"):
            return True
        if code.co_name == "__torch_dispatch__" or "_RecordFunctionFast" in code.co_names:
            return True
        frame = frame.f_back
    return False


def compile_seconds() -> float:
    """How long torch.compile has spent compiling in this process."""
    metrics = getattr(sys.modules.get("torch._dynamo.utils"), "compilation_time_metrics", {})
    stages = ("_compile.compile_inner", "compile_fx.<locals>.bw_compiler")
    return float(sum(sum(metrics.get(stage, ())) for stage in stages))


def module_of_frame(frame: FrameType) -> nn.Module | None:
    """The module that was called, if this is a frame of `Module.__call__`."""
    is_call = frame.f_code.co_name == "_wrapped_call_impl"
    return local_variables(frame).get("self") if is_call else None


def submodules(module: nn.Module) -> Any:
    """The module's children by name. Values may be `None`."""
    return module.__dict__.get("_modules", {})


def named_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `Module.named_modules`, which fails on a module that cannot be hashed."""
    pending, seen = [(path, module)], set()
    while pending:
        path, module = pending.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield path, module
            children: list[Any] = list(
                module._modules.items()
            )  # A traced module has them by proxy.
            pending += [(f"{path}.{name}", child) for name, child in reversed(children)]


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    """The module's own dict of them."""
    return module._forward_hooks


def has_eager_attention(module: nn.Module) -> bool:
    """Whether it is a transformers model that could switch to fused attention, and has not."""
    can_switch = hasattr(type(module), "set_attn_implementation")
    if not (can_switch and getattr(module, "_supports_sdpa", False)):
        return False
    return getattr(module.config, "_attn_implementation", None) == "eager"


def own_parameters(module: nn.Module) -> list[Any]:
    """The parameters that the module holds itself."""
    return [p for p in list(module._parameters.values()) if p is not None]


@per_class
def sealed_kind(cls: type) -> str | None:
    """ "compiled" or "scripted" for classes whose children are never called from Python."""
    if issubclass(cls, torch.jit.ScriptModule):
        return "scripted"
    wrapper = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", None)
    return "compiled" if wrapper and issubclass(cls, wrapper) else None


def unwrapped(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` was given, or `module` itself."""
    return submodules(module)["_orig_mod"] if sealed_kind(type(module)) == "compiled" else module


def replica_key(module: nn.Module) -> int:
    """A value that a module shares with the copies that DataParallel makes of it."""
    return id(module.__dict__.get("_forward_hooks"))


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel made this module for one call."""
    return "_is_replica" in module.__dict__
