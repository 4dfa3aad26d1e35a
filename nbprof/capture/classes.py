"""Questions about the user's classes, asked without running their code or keeping them alive."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
#: Lists an object's members, each with its key.
Lister = Callable[[Any], Iterable[tuple[Any, Any]]]


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Like `functools.cache`. A parametrized module has a class of its own, which holds it."""
    cache: dict[int, T] = {}
    refs: dict[int, weakref.ref[type]] = {}

    @functools.wraps(function)
    def cached(cls: type) -> T:
        try:
            return cache[id(cls)]
        except KeyError:
            # A callback written in Python would swallow a Ctrl-C that arrived while it ran.
            refs[id(cls)] = weakref.ref(cls, functools.partial(cache.pop, id(cls)))
            return cache.setdefault(id(cls), function(cls))

    return cached


def container_lister(cls: type) -> Lister | None:
    """For a dict, list or tuple, the built-in way to list it, which no subclass can override."""
    if issubclass(cls, dict):
        return dict.items
    if issubclass(cls, list | tuple):
        items: Any = (list if issubclass(cls, list) else tuple).__iter__
        return lambda value: enumerate(items(value))
    return None
