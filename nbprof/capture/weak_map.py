"""A mapping that lets its keys die."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakMap(Generic[K, V]):
    """Keys are told apart by identity.

    Unlike in the containers of `weakref`, no Python code runs when one dies. Python would drop a
    Ctrl-C that landed there.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[K], V]] = {}

    def get(self, key: K) -> V | None:
        ref, value = self._entries.get(id(key), (None, None))
        return value if ref and ref() is key else None

    def put(self, key: K, value: V) -> V:
        self._entries[id(key)] = weakref.ref(key, partial(self._entries.pop, id(key))), value
        return value

    def clear(self) -> None:
        self._entries.clear()

    def living(self) -> list[K]:
        """The keys, in the order in which they came."""
        return [key for ref, _ in self._entries.copy().values() if (key := ref()) is not None]
