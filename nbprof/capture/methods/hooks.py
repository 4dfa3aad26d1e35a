"""Stand-ins for the methods of models' classes, for the length of a capture.

A stand-in is a descriptor. It gives the plain method to torch, to whoever looks it up on the class,
and inside any module's call, so that tracing, scripting and compiling see what they always do.
"""

from __future__ import annotations

import functools
import inspect
import operator
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType, FunctionType, MethodType
from typing import Any, ClassVar

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as registry

from nbprof.capture.backend import torch_state
from nbprof.capture.backend.torch_state import hidden_from_dynamo, skipped_by_dynamo
from nbprof.capture.classes import per_class
from nbprof.capture.methods.rows import MethodRows
from nbprof.capture.python_stack import is_installed, is_users

#: A library's models have hundreds of methods. These are the ones that compute.
_COMPUTES = re.compile(
    r"(forward|generate|encode|decode|sample|predict|embed|transcribe)(_(?!step)\w+)?|\w+_features"
)
_OF_EVERY_MODULE = frozenset(dir(nn.Module)) - {"forward"}


class MethodHooks:
    """Watches the classes that it is shown, and those of modules that are built meanwhile."""

    #: A wrapper that the user's code has kept reports to whichever capture is running, if any.
    running: ClassVar[MethodHooks | None] = None

    def __init__(self, undo: ExitStack, rows: MethodRows) -> None:
        self.rows = rows
        self._lock = threading.RLock()
        # Weakly, since a parametrized module has a class of its own, which holds it.
        self._seen: dict[tuple[int, bool], weakref.ref[type]] = {}
        self._stand_ins: dict[tuple[type, str], _StandIn] = {}
        self._handles: list[Any] = []
        self._away = 1
        MethodHooks.running = self
        undo.callback(self._stop)
        self.vacate(-1)

    def _stop(self) -> None:
        MethodHooks.running = None
        self.vacate(1)
        self._stand_ins.clear()

    def watch_models(self, models: Iterable[nn.Module]) -> None:
        for model in models:
            model = torch_state.unwrapped(model)
            self._watch(type(model), with_forward=True)
            if not torch_state.sealed_kind(type(model)):
                for cls in set(map(type, torch_state.submodules(model).values())):
                    self._watch(cls, with_forward=False)

    def _built(self, module: nn.Module, _name: str, _member: Any) -> None:
        self._watch(type(module), with_forward=True)

    def _watch(self, cls: type, *, with_forward: bool) -> None:
        if (seen := self._seen.get(key := (id(cls), with_forward))) and seen() is cls:
            return
        with self._lock:
            self._seen[key] = weakref.ref(cls)
            for owner in () if torch_state.sealed_kind(cls) else cls.__mro__:
                names = _library_methods(owner)
                for name in list(vars(owner)) if names is None else names:
                    function: Any = vars(owner).get(name)
                    if (with_forward or name != "forward") and _is_method(name, function):
                        stand_in = self._stand_ins[owner, name] = _StandIn(owner, name, function)
                        stand_in.place(not self._away)

    def drop(self, stand_in: _StandIn) -> None:
        with self._lock:
            stand_in.place(False)
            self._stand_ins.pop((stand_in.owner, stand_in.name), None)

    def vacate(self, change: int) -> None:
        """Count one more (1) or one fewer (-1) reason to leave the classes as they were.

        Dynamo guards on methods, and must find what it finds in an unprofiled run.
        """
        with self._lock:
            was_present, self._away = not self._away, self._away + change
            if was_present == (not self._away):
                return
            for stand_in in self._stand_ins.values():
                stand_in.place(not was_present)
            while self._handles:
                self._handles.pop().remove()
            if not was_present:
                self._handles += (
                    registry.register_module_module_registration_hook(self._built),
                    registry.register_module_parameter_registration_hook(self._built),
                )


@per_class
def _library_methods(cls: type) -> tuple[str, ...] | None:
    """The names to watch in a library's class, or `None` if the class is the user's."""
    module = str(cls.__module__)
    if module.partition(".")[0] in ("torch", "builtins"):
        return ()
    if not is_installed(getattr(sys.modules.get(module), "__file__", None) or ""):
        return None
    return tuple(filter(_COMPUTES.fullmatch, vars(cls)))


def _is_method(name: str, function: Any) -> bool:
    """A generator or a coroutine does its work after its call has returned."""
    if type(function) is not FunctionType or name.startswith("_") or name in _OF_EVERY_MODULE:
        return False
    lazy = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return not code.co_flags & lazy


class _StandIn:
    def __init__(self, owner: type, name: str, function: FunctionType) -> None:
        self.owner, self.name, self._function = owner, name, function

    def place(self, wanted: bool) -> None:
        """Go into the class, or out of it, unless the user has replaced the method meanwhile."""
        old, new = (self._function, self) if wanted else (self, self._function)
        if vars(self.owner).get(self.name) is old:
            type.__setattr__(self.owner, self.name, new)

    def __reduce__(self) -> tuple[Any, ...]:
        """A class that is pickled by value, as for a worker, has the method itself."""
        return operator.getitem, ((self._function,), 0)

    @skipped_by_dynamo
    def __get__(self, module: Any, _owner: type | None = None) -> Any:
        if module is None:
            return self._function
        hooks = MethodHooks.running
        if hooks is not None and not is_dynamo_compiling():
            depth = hooks.rows.depth()
            if depth == 0 and self._is_wanted(module, sys._getframe(1)):
                return MethodType(self._wrapper, module)
            if depth > 1 and self.name == "forward":
                hooks.drop(self)  # It is a layer's class, whose calls must cost nothing more.
        return MethodType(self._function, module)

    def _is_wanted(self, module: Any, frame: FrameType) -> bool:
        while frame.f_code.co_name == "__getattr__" and frame.f_back:  # A wrapper passes it on.
            frame = frame.f_back
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "torch" or frame.f_code.co_name == "__init__":
            return False
        # A library looks `forward` up to read its signature, or to put a wrapper in its place.
        computes = self.name != "forward" and _COMPUTES.fullmatch(self.name)
        return issubclass(type(module), nn.Module) and bool(computes or is_users(frame))

    @functools.cached_property
    def _wrapper(self) -> Callable[..., Any]:
        return _wrap(self.name, self._function)


@hidden_from_dynamo
def _begin(module: nn.Module, name: str, function: Any, args: Any, kwargs: Any) -> Any:
    hooks = MethodHooks.running
    return hooks and hooks.rows.open(module, name, function, args, kwargs)


@hidden_from_dynamo
def _end(token: Any, output: Any) -> None:
    if hooks := MethodHooks.running:
        hooks.rows.close(token, output)


def _wrap(name: str, function: FunctionType) -> Callable[..., Any]:
    @functools.wraps(function)
    @skipped_by_dynamo
    def profiled_method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():
            return function(self, *args, **kwargs)
        token, output = _begin(self, name, function, args, kwargs), None
        try:
            return (output := function(self, *args, **kwargs))
        finally:
            if token:
                _end(token, output)

    return profiled_method
