"""Finds the objects that a function can reach, before it has run."""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from nbprof.capture.classes import container_lister
from nbprof.capture.python_stack import is_installed

#: The search is breadth first, so these limits cut off data sets and not the models beside them.
_MAX_OBJECTS, _MAX_MEMBERS = 500_000, 10_000
_ENDS = {str, bytes, int, float, bool, type(None), CodeType, FrameType}


def reachable(roots: Iterable[Any]) -> list[Any]:
    """The roots, what they hold, and the variables that the user's functions among those name."""
    pending = deque(roots)
    found: dict[int, Any] = {}
    while pending and len(found) < _MAX_OBJECTS:
        if id(value := pending.popleft()) not in found:
            found[id(value)] = value
            members = islice(_members(value), _MAX_MEMBERS)
            pending += [member for member in members if type(member) not in _ENDS]
    return list(found.values())


def named_in(code: CodeType, variables: Mapping[str, Any]) -> list[Any]:
    """The values of the variables that the code names, also as attributes of a Python module."""
    names = list(dict.fromkeys(_names(code)))
    values = [variables[name] for name in names if name in variables]
    spaces = [vars(value) for value in values if issubclass(type(value), ModuleType)]
    return values + [space[name] for space in spaces for name in names if name in space]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _members(value: Any) -> Iterable[Any]:
    """None of the user's code is run to list them."""
    cls = type(value)
    if issubclass(cls, ModuleType) or (cls is dict and "__builtins__" in value):
        return ()
    if issubclass(cls, type):
        return [*vars(value).values(), *value.__bases__] if _is_users(value) else ()
    if cls is FunctionType:
        held = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        code = value.__code__
        return held if is_installed(code.co_filename) else held + named_in(code, value.__globals__)
    if cls in (dict, list, tuple) and (lister := container_lister(cls)):
        return (member for _, member in lister(value))
    return gc.get_referents(value)


def _is_users(cls: type) -> bool:
    file = getattr(sys.modules.get(str(cls.__module__)), "__dict__", {}).get("__file__")
    return not is_installed(file) if file else cls.__module__ not in sys.stdlib_module_names
