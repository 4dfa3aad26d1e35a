"""Finds the user's names for modules, and the model that a module is part of."""

from __future__ import annotations

import inspect
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from gc import is_tracked
from itertools import dropwhile, islice
from typing import Any

from torch import nn

from nbprof.capture.backend.torch_state import sealed_kind, submodules
from nbprof.capture.classes import Lister, container_lister, per_class
from nbprof.capture.python_stack import is_ours, is_users, local_variables, outward

Named = list[tuple[str, nn.Module]]
#: A value, its key, the form of the expression for it, and the place of what holds it.
_Place = tuple[Any, Any, str, Any]

# IPython's history of inputs and outputs.
_HISTORY = re.compile(r"_+|_i*\d*|_[oid]h|In|Out|__\w+__")
# How far to look into lists, dicts and attributes.
_MAX_DEPTH = 3
_MAX_ITEMS = 256
_MAX_VISITS = 20_000
_NOT_SEARCHED = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, nn.Module)


def is_module(value: object) -> bool:
    """Like `isinstance`, but a lazy proxy is not woken."""
    return issubclass(type(value), nn.Module)


def contains(model: nn.Module, part: nn.Module) -> bool:
    """Whether `part` is `model` or is registered somewhere in it."""
    pending, seen = [model], set()
    while pending:
        module = pending.pop()
        if module is part:
            return True
        if module is not None and id(module) not in seen and not sealed_kind(type(module)):
            seen.add(id(module))
            pending += submodules(module).values()
    return False


def held_modules(variables: Iterable[tuple[str, Any]], depth: int = _MAX_DEPTH) -> Named:
    """Modules that these variables hold, by the expression that reaches them."""
    return held_values(variables, is_module, depth)


def held_values(
    variables: Iterable[tuple[str, Any]], wanted: Callable[[Any], bool], depth: int = _MAX_DEPTH
) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    level: list[_Place] = [(value, name, "{1}", None) for name, value in variables]
    budget = _MAX_VISITS
    for _ in range(depth):
        inner: list[_Place] = []
        for place in level:
            if len(inner) > budget:
                break
            if lister := _lister(type(place[0])):
                inner += _members(place, *lister)
        budget -= len(inner)
        found += [(_expression(place), place[0]) for place in inner if wanted(place[0])]
        level = inner
    return found


def _expression(place: _Place) -> str:
    _, key, form, holder = place
    return form.format(holder and _expression(holder), key)


def _members(holder: _Place, form: str, items: Lister) -> list[_Place]:
    try:
        members = list(islice(items(holder[0]), _MAX_ITEMS))
    except AttributeError:
        return []
    # What the garbage collector leaves alone, such as a tuple of numbers, leads to no module.
    return [
        (item, key, form, holder)
        for key, item in members
        if is_tracked(item) and type(key) in (str, int)
    ]


@per_class
def _lister(cls: type) -> tuple[str, Lister] | None:
    """How to write a member of this class's objects, and how to list them without user code."""
    if issubclass(cls, _NOT_SEARCHED):
        return None
    if lister := container_lister(cls):
        return "{}[{!r}]", lister
    return "{}.{}", lambda value: object.__getattribute__(value, "__dict__").items()


class Variables:
    """The variables that are in sight of the profiled code."""

    def __init__(self, namespace: Mapping[str, Any] | None) -> None:
        self._namespace = namespace
        # nbprof's own frames end before the profiled code starts. Kept, they would keep its models.
        self._callers = list(dropwhile(is_ours, outward(sys._getframe(1))))
        self._users = [] if namespace is not None else list(filter(is_users, self._callers))

    def release(self) -> None:
        """Hold no frame or namespace any longer, so that their values can be freed."""
        self._namespace, self._callers, self._users = None, [], []

    def _inner_frames(self) -> list[types.FrameType]:
        """Frames that the profiled code has entered on this thread, outermost first."""
        callers = set(map(id, self._callers))
        # A list that held the frame that holds it would be a cycle, and keep the call's tensors.
        frames = dropwhile(is_ours, outward(sys._getframe()))
        return [frame for frame in frames if id(frame) not in callers][::-1]

    def _scopes(self, widest_first: bool) -> Iterator[Mapping[str, Any]]:
        inner = list(filter(is_users, self._inner_frames()))
        if self._namespace is not None:
            yield self._namespace
        spaces = {id(frame.f_globals): frame.f_globals for frame in self._users + inner}
        spaces.pop(id(self._namespace), None)
        if widest_first:
            yield from spaces.values()
        for frame in (self._users[::-1] if widest_first else self._users) + inner:
            if (
                frame.f_code.co_flags & inspect.CO_OPTIMIZED
                or frame.f_locals is not frame.f_globals
            ):
                yield local_variables(frame)
            if not widest_first:
                yield spaces.pop(id(frame.f_globals), {})

    def _all(self, widest_first: bool = False) -> Iterator[tuple[str, Any]]:
        for scope in self._scopes(widest_first):
            yield from list(scope.items())

    def named(self) -> list[tuple[str, Any]]:
        """Every variable of the user's, the nearest to the capture first."""
        found = [pair for pair in self._all() if is_name(pair[0])]
        return sorted(found, key=lambda pair: pair[0] in ("self", "cls"))

    def history(self) -> list[tuple[str, Any]]:
        """Where IPython keeps the values of earlier cells."""
        return [pair for pair in self._all() if pair[0] == "Out"]

    def plain(self, widest_first: bool = False) -> Named:
        """Variables that are modules: the nearest to the capture first, or else the globals."""
        return [
            (name, value)
            for name, value in self._all(widest_first)
            if issubclass(type(value), nn.Module) and name != "self" and is_name(name)
        ]

    def held(self, depth: int = _MAX_DEPTH) -> Named:
        """Modules inside the variables' lists, dicts and attributes."""
        return held_modules(
            (pair for pair in self._all() if _lister(type(pair[1])) and is_name(pair[0])), depth
        )

    def find(self, wanted: Callable[[Any], bool]) -> list[tuple[str, Any]]:
        """The variables with a wanted value, the globals first."""
        found = ((name, value) for name, value in self._all(widest_first=True) if wanted(value))
        return [(name, value) for name, value in found if name != "self" and is_name(name)]

    def find_held(self, wanted: Callable[[Any], bool]) -> list[tuple[str, Any]]:
        """The wanted values inside the variables' lists, dicts and attributes."""
        holders = self.find(lambda value: _lister(type(value)) is not None)
        return held_values(holders, wanted)

    def reaching(self) -> Iterator[tuple[str, Named]]:
        """The modules that variables are or hold, for the "global" scope and then the "local"."""
        spaces = [frame.f_globals for frame in self._users]
        spaces = spaces if self._namespace is None else [self._namespace]  # type: ignore[list-item]
        distinct = {id(space): space for space in spaces}.values()
        found = [pair for space in distinct for pair in list(space.items()) if is_name(pair[0])]
        yield "global", [pair for pair in found if is_module(pair[1])]
        yield "global", held_modules(pair for pair in found if _lister(type(pair[1])))
        yield "local", self.plain()
        yield "local", self.held()

    def model_of(self, module: nn.Module) -> tuple[nn.Module, list[str]]:
        """The model that a module called from outside any other is part of, and its names.

        Of two variables the older wins. A part taken out of a model is newer than the model, while
        a model is older than a wrapper that was put round it.
        """
        for frame in self._inner_frames():
            if frame.f_code.co_varnames[:1] == ("self",):
                owner: Any = local_variables(frame).get("self")
                # A Sequential that runs outside any row is a slice of the real model.
                if (
                    is_module(owner)
                    and type(owner) is not nn.Sequential
                    and contains(owner, module)
                ):
                    module = owner
                    break
        for search in (lambda: self.plain(widest_first=True), self.held):
            named = search()
            for model in {id(model): model for _, model in named}.values():
                if contains(model, module):
                    return model, [name for name, value in named if value is model]
        return module, []


def is_name(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not _HISTORY.fullmatch(name)
