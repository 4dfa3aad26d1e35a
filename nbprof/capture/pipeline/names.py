"""Gives each loader a row, named after its variable."""

from __future__ import annotations

import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from nbprof.attribution.rows import Row, RowTree
from nbprof.capture.backend import fetching
from nbprof.capture.modules.variables import Variables
from nbprof.capture.python_stack import is_ours, local_variables, outward
from nbprof.capture.weak_map import WeakMap

#: Loaders of one name get rows of their own up to this number, and then share.
MAX_NAMESAKES = 16
_NAMELESS = "DataLoader"


@dataclass(eq=False)
class _Entry:
    """A loader, and those that were made to replace it, as at each epoch."""

    #: The latest of them, or an iterator whose loader is not known.
    ref: weakref.ref[Any]
    #: The names that the first had when it was first used, the best first.
    names: list[str]
    settings: tuple[Any, ...]
    #: By the row that looped over it.
    rows: dict[Row, Any] = field(default_factory=dict)


class LoaderRows:
    def __init__(self, tree: RowTree, variables: Variables) -> None:
        self._tree, self._variables = tree, variables
        self._entries: list[_Entry] = []
        #: By loader and by iterator.
        self._known: WeakMap[Any, _Entry] = WeakMap()

    def row(self, owner: Any, caller: Row) -> Any:
        """The row for a loader, or for an iterator over one."""
        entry = self._entry(owner)
        if caller not in entry.rows:
            entry.rows[caller] = self._tree.add(caller, entry.names[0], _NAMELESS, "data")
        return entry.rows[caller]

    def made(self, loader: Any, iterator: Any) -> None:
        self._known.put(iterator, self._entry(loader))

    def settle(self) -> None:
        """A name that stood for several loaders, like a loop variable, is the last resort."""
        uses = Counter(name for entry in self._entries for name in set(entry.names))
        for entry in self._entries:
            names = entry.names
            if all(uses[name] > 1 for name in names) and (loader := entry.ref()) is not None:
                names = names + self._held_names(loader)
            best = next((name for name in names if uses[name] <= 1), names[0])
            for row in entry.rows.values():
                row.name = best

    def _entry(self, owner: Any) -> _Entry:
        if entry := self._known.get(owner):
            return entry
        loader = owner if _is_loader(owner) else self._loader_of(owner)
        if loader is not None and loader is not owner:
            return self._known.put(owner, self._entry(loader))
        names = [name for name, _ in self._variables.find(_stands_for(owner))]
        names = names or self._held_names(owner) or _library_names(owner) or [_NAMELESS]
        state = vars(owner)
        dataset = state.get("dataset")
        settings = type(dataset).__name__, state.get("num_workers"), state.get("batch_size")
        namesakes = [entry for entry in self._entries if entry.names[0] == names[0]]
        for entry in namesakes:
            old = entry.ref()
            if entry.settings == settings and (old is None or vars(old).get("dataset") is dataset):
                entry.ref = weakref.ref(owner)
                return self._known.put(owner, entry)
        if len(namesakes) < MAX_NAMESAKES:
            self._entries.append(entry := _Entry(weakref.ref(owner), names, settings))
        return self._known.put(owner, entry or namesakes[-1])

    def _loader_of(self, iterator: Any) -> Any:
        """For an iterator from before the profile."""

        def made_it(value: Any) -> bool:
            return _is_loader(value) and fetching.made(value, iterator)

        found = self._variables.find(made_it) or self._variables.find_held(made_it)
        return found[0][1] if found else None

    def _held_names(self, owner: Any) -> list[str]:
        found = self._variables.find_held(_stands_for(owner))
        # A longer way leads through a trainer's insides, where its own name is better.
        inside = re.compile(r"\._|\..*\.|\.base_dataloader$")
        return [name for name, _ in found if not inside.search(name)]


def _is_loader(value: Any) -> bool:
    return issubclass(type(value), DataLoader)


def _stands_for(owner: Any) -> Callable[[Any], bool]:
    """Accelerate's `prepare` returns a loader that wraps the one which does the work."""

    def is_it(value: Any) -> bool:
        # The wrapper only claims to be of torch's class.
        may_wrap = _is_loader(value) or type(value).__name__.startswith("DataLoader")
        return value is owner or (may_wrap and getattr(value, "base_dataloader", None) is owner)

    return is_it


def _library_names(owner: Any) -> list[str]:
    """What a trainer calls a loader that it made itself. Its outermost name says the most."""
    is_it = _stands_for(owner)
    for frame in [frame for frame in outward(sys._getframe(1)) if not is_ours(frame)][::-1]:
        names = [name for name in frame.f_code.co_varnames if "loader" in name]
        values = local_variables(frame) if names else {}
        if found := [name for name in names if is_it(values.get(name))]:
            return found[:1]
    return []
