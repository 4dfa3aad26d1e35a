"""Finds the callables that a dataset holds, and has each call of them timed.

No code of the user's runs in the search. An object keeps its identity and its class, since it is
the class's `__call__` or the module's call slot that is wrapped. A function has neither, so a
wrapper takes its place, for as long as a batch is being fetched.
"""

from __future__ import annotations

import functools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils.data import Dataset

from nbprof.capture.backend import fetching, torch_state
from nbprof.capture.backend.torch_state import skipped_by_dynamo
from nbprof.capture.pipeline.timer import Stage, call_as, stage_of
from nbprof.capture.python_stack import is_installed

_MAX_DEPTH = 12
_MAX_VISITS = 20_000
#: A list or dict is taken for data once this many of its members in a row have led to nothing.
_MAX_MISSES = 32
#: These only pass a sample on to the transforms that they hold.
_CHAINS = frozenset({"Compose", "Sequential", "ModuleList", "Lambda", "StandardTransform"})
#: An attribute with such a name may hold a dataset that is not of torch's class.
_INNER_DATASET = re.compile(r"data|iterable|source|(^|_)ds$")
#: A lambda is named after its attribute, unless that is one of these.
_NO_NAMES = ("", "transforms", "lambd")
_PLAIN = frozenset(map(id, (bool, int, float, str, bytes, type(None))))
_ABSENT = object()


class Swap(NamedTuple):
    """A member of a list or dict, and what stands in for it during a fetch."""

    holder: Any
    key: Any
    original: Any
    timed: Any


class Transforms:
    """Those of one dataset and one `collate_fn`. The timer's `clock` cannot be one of them."""

    def __init__(self, clock: object) -> None:
        #: The stage of each callable object, by `id`.
        self.objects: dict[int, Stage] = {}
        #: The classes that define those objects' `__call__`.
        self.classes: list[type] = []
        self._swaps: list[Swap] = []
        #: By `id`, each value that was seen and its stand-in. Held here, it keeps its `id`.
        self._seen: dict[int, tuple[Any, Any]] = {id(clock): (clock, clock)}
        self._read: set[FunctionType] = set()
        self._names: Counter[str] = Counter()
        self._kind = "transform"
        self._visits = 0

    def search(self, dataset: Any, collate_fn: Any) -> None:
        self._search_dataset(dataset, 0)
        self._kind = "collate"
        if type(collate_fn) is FunctionType:
            self._search_code(collate_fn, 0)
        else:
            self._search_object(collate_fn, 0)

    @skipped_by_dynamo
    def put_in(self) -> None:
        for holder, key, original, timed in self._swaps:
            _exchange(holder, key, original, timed)

    @skipped_by_dynamo
    def take_out(self) -> None:
        for holder, key, original, timed in self._swaps:
            _exchange(holder, key, timed, original)

    def _search_dataset(self, dataset: Any, depth: int) -> None:
        # Like transforms of the parts of a ConcatDataset share their stages.
        outer, self._names = self._names, Counter()
        if type(dataset) not in (list, tuple, dict):
            self._search_object(dataset, depth)
        self._names = outer

    def _search_object(self, value: Any, depth: int) -> None:
        attributes: dict[str, Any] = {}
        with suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
        is_module = issubclass(type(value), nn.Module)
        if is_module:
            self._search_members(torch_state.submodules(value), "", depth)
        if type(attributes) is dict:
            for key, member in list(attributes.items()):
                if not (is_module and key.startswith("_")):
                    self._visit_member(attributes, key, member, key, depth)
        for cls in type(value).__mro__[:-1]:
            for member in list(vars(cls).values()):
                if type(member) is FunctionType:
                    self._search_code(member, depth)
                elif _caller_class(type(member)) and not is_module:
                    self._visit(member, "", depth + 1)

    def _search_code(self, function: FunctionType, depth: int) -> None:
        """The objects that the user's function names. Functions that it names are its own code."""
        if function in self._read or depth > _MAX_DEPTH:
            return
        self._read.add(function)
        if type(wrapped := vars(function).get("__wrapped__")) is FunctionType:
            self._search_code(wrapped, depth)
        code, package = function.__code__, str(function.__globals__.get("__name__"))
        if is_installed(code.co_filename) or package.startswith("nbprof."):
            return
        named = [(name, function.__globals__.get(name)) for name in _names_in(code)]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is empty.
                named.append((name, cell.cell_contents))
        for name, value in named:
            if type(value) is FunctionType:
                self._search_code(value, depth + 1)
            elif type(value) is list or _caller_class(type(value)):
                self._visit(value, name, depth + 1)

    def _search_members(self, holder: Any, name: str, depth: int) -> None:
        misses = 0
        pairs = holder.items() if isinstance(holder, dict) else enumerate(holder)
        for key, member in islice(pairs, _MAX_VISITS):
            found = len(self._swaps) + len(self.objects)
            self._visit_member(holder, key, member, key if type(key) is str else name, depth)
            misses = 0 if len(self._swaps) + len(self.objects) > found else misses + 1
            if misses == _MAX_MISSES:
                return

    def _visit_member(self, holder: Any, key: Any, member: Any, name: str, depth: int) -> None:
        if (timed := self._visit(member, name, depth + 1)) is not member:
            self._swaps.append(Swap(holder, key, member, timed))

    def _visit(self, value: Any, name: str, depth: int) -> Any:
        """What must stand in for the value, which is mostly the value itself."""
        cls = type(value)
        if id(cls) in _PLAIN or depth > _MAX_DEPTH or self._visits > _MAX_VISITS:
            return value
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        self._visits += 1
        self._seen[id(value)] = value, value
        timed = value
        if cls is list or cls is dict:
            self._search_members(value, name, depth)
        elif cls is tuple and len(value) <= _MAX_MISSES:
            members = tuple(self._visit(member, name, depth + 1) for member in value)
            if any(new is not old for new, old in zip(members, value, strict=True)):
                timed = members
        elif issubclass(cls, Dataset):
            self._search_dataset(value, depth)
        elif issubclass(cls, nn.Module):
            self._add_module(value, depth)
        elif caller := _caller_class(cls):
            self._add_object(value, caller)
            self._search_object(value, depth)
        elif callable(value):
            timed = self._timed_function(value, name, depth)
        elif _INNER_DATASET.search(name):
            self._search_dataset(value, depth)
        self._seen[id(value)] = value, timed
        return timed

    def _stage(self, name: str) -> Stage:
        self._names[name] += 1
        number = self._names[name]
        return Stage(name if number == 1 else f"{name}#{number}", self._kind)

    def _add_object(self, value: Any, caller: type) -> None:
        if type(value).__name__ not in _CHAINS:
            self.objects[id(value)] = self._stage(type(value).__name__)
            self.classes.append(caller)

    def _add_module(self, module: nn.Module, depth: int) -> None:
        cls = type(module)
        if cls.__name__ in _CHAINS:
            self._search_object(module, depth)
            return
        is_sealed = torch_state.sealed_kind(cls)
        caller = _caller_class(cls)
        if caller and caller is not nn.Module and not is_sealed:
            self._add_object(module, caller)
        else:
            stage = self.objects[id(module)] = self._stage(cls.__name__)
            own = vars(module).get(fetching.CALL_SLOT, _ABSENT)
            timed = _timed_module(stage, module, own if callable(own) else None)
            self._swaps.append(Swap(vars(module), fetching.CALL_SLOT, own, timed))
        # A network is one stage. Its layers are no transforms.
        inner = (part for _, part in torch_state.named_modules(module))
        if not is_sealed and not any(map(torch_state.own_parameters, inner)):
            self._search_object(module, depth)

    def _timed_function(self, value: Any, name: str, depth: int) -> Any:
        """A stand-in of the same type, or else the value, whose time then stays its caller's."""
        cls = type(value)
        if cls is functools.partial:
            for argument in (*value.args, *value.keywords.values()):
                self._visit(argument, "", depth + 1)
            inner = self._visit(value.func, name, depth + 1)
            return value if inner is value.func else cls(inner, *value.args, **value.keywords)
        if cls is MethodType:
            return cls(self._visit(value.__func__, name, depth + 1), value.__self__)
        if cls is FunctionType:
            self._search_code(value, depth)
        elif cls is not BuiltinFunctionType:
            return value
        is_named = value.__name__ != "<lambda>" or name in _NO_NAMES
        return _timed_function(self._stage(value.__name__ if is_named else name), value)


@skipped_by_dynamo
def _exchange(holder: Any, key: Any, old: Any, new: Any) -> None:
    """Put in the new value, unless the user's code has changed the old one."""
    if type(holder) is list:
        if key < len(holder) and holder[key] is old:
            holder[key] = new
    elif holder.get(key, _ABSENT) is old:
        if new is _ABSENT:
            del holder[key]
        else:
            holder[key] = new


def _caller_class(cls: type) -> type | None:
    """The class that gives this one's objects a `__call__` that is written in Python.

    Python's own classes, such as those of `typing`, are no transforms.
    """
    for base in () if issubclass(cls, type) else cls.__mro__:
        if "__call__" in vars(base):
            if type(call := vars(base)["__call__"]) is not FunctionType:
                return None
            is_pythons = str(base.__module__).partition(".")[0] in sys.stdlib_module_names
            return None if is_pythons and is_installed(call.__code__.co_filename) else base
    return None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


def _timed_function(stage: Stage, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    @skipped_by_dynamo
    def timed(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        return call_as(stage, function, args, kwargs)

    return timed


def _timed_module(
    stage: Stage, module: nn.Module, compiled: Callable[..., Any] | None
) -> Callable[..., Any]:
    @skipped_by_dynamo
    def timed(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        call = compiled or fetching.unslotted_call(module)
        if is_dynamo_compiling():
            return call(*args, **kwargs)
        return call_as(stage, call, args, kwargs)

    return timed


def timed_call(call: Callable[..., Any]) -> Callable[..., Any]:
    """A stand-in for a class's `__call__`, which times the objects that are stages."""

    @functools.wraps(call)
    @skipped_by_dynamo
    def timed(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():
            return call(*args, **kwargs)
        return call_as(stage_of(args[0]), call, args, kwargs)

    return timed
