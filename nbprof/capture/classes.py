"""Caching by class, without keeping the class alive."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Like `functools.cache`. A parametrized module has a class of its own, which holds it."""
    cache: dict[int, T] = {}

    @functools.wraps(function)
    def cached(cls: type) -> T:
        try:
            return cache[id(cls)]
        except KeyError:
            weakref.finalize(cls, cache.pop, id(cls), None).atexit = False
            return cache.setdefault(id(cls), function(cls))

    return cached
