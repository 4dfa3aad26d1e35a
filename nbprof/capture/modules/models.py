"""Decides which row a module call belongs to, and what each model is called."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from nbprof.capture.backend import torch_state
from nbprof.capture.modules import addresses
from nbprof.capture.modules.structure import ClassFacts, LiveRow, Structure, facts_of
from nbprof.capture.modules.variables import Named, Variables, held_modules

#: Short-lived models of one class get rows of their own up to this number, and then share.
MAX_DEAD_MODELS = 16
#: Finding a module's name searches the user's variables. That is done for this many models, and for
#: this many unregistered modules of each caller. Later ones go by their class.
MAX_SEARCHES = 256
# How often a caller is searched again for a newly registered child, in vain, before giving up.
_MAX_MISSES = 8

GivenModels = Sequence[nn.Module] | Mapping[str, nn.Module]


class Models:
    """The models of one capture. Given some, it ignores all others."""

    def __init__(self, given: GivenModels, variables: Variables) -> None:
        self.structure = Structure()
        self.tree = self.structure.tree
        self.variables = variables
        self.limited = bool(given)
        #: Is given each model that is found, and the module in it that was called.
        self.on_found: Callable[[list[nn.Module]], None] = lambda modules: None
        #: The names that each model had when it was first called.
        self._first_names: dict[LiveRow, list[str]] = {}
        self._guests: Counter[LiveRow] = Counter()
        #: By parent and class, the rows of models and guests that have died, in that order.
        self._dead: dict[tuple[LiveRow, ClassFacts | None], list[LiveRow]] = defaultdict(list)
        self._watchers: dict[LiveRow, weakref.ref[nn.Module]] = {}
        self._misses: Counter[LiveRow] = Counter()
        self._replicated: dict[int, LiveRow] = {}
        pairs = given.items() if isinstance(given, Mapping) else [("", model) for model in given]
        for name, model in pairs:
            if not self.structure.rows_of(model):
                row = self.structure.add(self.tree.root, name, model)
                if not name:
                    self._first_names[row] = []
                    row.name = row.type

    def in_sight(self) -> list[nn.Module]:
        """The given models or, without any, those that variables are or hold directly."""
        if self.limited:
            return [model for row in self.tree.root.children if (model := row.ref()) is not None]
        return [model for _, model in self.variables.plain() + self.variables.held(depth=1)]

    def row_for(self, module: nn.Module, caller: LiveRow) -> LiveRow | None:
        """The row for a forward call, or `None` if the call stays part of its caller."""
        if torch_state.is_replica(module):
            return self._original_row(module, caller)
        if (
            caller.facts
            and caller.facts.sealed_kind
            and module is torch_state.unwrapped(caller.ref())
        ):
            return None  # torch.compile's wrapper and its module are one row.
        if row := self._known_row(module, caller):
            return row
        if caller.is_function:
            return self._row_in_function(module, caller)
        if self.limited and caller.kind in ("root", "data"):
            return None
        if caller is self.tree.root:
            return self._add_model(module, caller)
        return self._add_guest(module, caller)

    def _row_in_function(self, module: nn.Module, function: LiveRow) -> LiveRow | None:
        """A compiled function's modules get the paths that they would have without it."""
        root = self.tree.root
        if function.parent is not root:
            return self._known_row(module, function.parent) or self._add_guest(module, function)
        if (row := self._known_row(module, root)) is not None:
            model = list(row.lineage())[-2]
            if not model.is_function and all(inner.inputs is None for inner in model.subtree()):
                root.children.remove(model)  # It was given, and has run nowhere else.
                function.children.append(model)
                model.parent, model.guest = function, True
                return row
        elif self.limited and not self.structure.rows_of(module):
            return None
        return self._add_model(module, function)

    def _known_row(self, module: nn.Module, caller: LiveRow) -> LiveRow | None:
        ranked = []
        around = list(caller.lineage())
        function = caller if caller.is_function else None
        for row in self.structure.rows_of(module):
            if row in around:
                return row
            line = list(row.lineage())
            between = line[1 : line.index(caller)] if caller in line else None
            if between is not None and not any(
                above.guest and above.parent is not function for above in between
            ):
                # Of several places, the likeliest is reached through lists and dicts alone.
                skipped = sum(bool(r.facts and r.facts.has_forward) for r in between)
                ranked.append((row.guest, skipped, len(line), row.index, row))
        if caller is self.tree.root:
            ranked = [entry for entry in ranked if not entry[0]]
        return min(ranked)[-1] if ranked else None

    def _original_row(self, replica: nn.Module, caller: LiveRow) -> LiveRow | None:
        key = torch_state.replica_key(replica)
        if key not in self._replicated:
            alive = ((row, row.ref()) for row in self.tree.rows[::-1])
            self._replicated = {
                torch_state.replica_key(m): row for row, m in alive if m is not None
            }
        original = self._replicated[key].ref() if key in self._replicated else None
        return None if original is None else self._known_row(original, caller)

    def _add_model(self, module: nn.Module, root: LiveRow) -> LiveRow | None:
        """`root` is the cell, or a compiled function that it called."""
        # A loss that is built anew at every step needs no search for its name.
        if not (torch_state.own_parameters(module) or torch_state.submodules(module)):
            nameless = [row for row in self._dead_like(module, root) if not self._first_names[row]]
            if nameless:
                return self._reuse(nameless[0], module)
        searching = len(self._first_names) < MAX_SEARCHES
        model, names = self.variables.model_of(module) if searching else (module, [])
        first = _first_of_slice(module) if model is module and not names else None
        if first is not None and (
            self.structure.rows_of(first) or (searching and self.variables.model_of(first)[1])
        ):
            return None
        self.on_found([model, module])
        if known := self._known_row(model, root):
            self.structure.read(known, model)
        elif len(dead := self._dead_like(model, root)) >= MAX_DEAD_MODELS:
            self._reuse(dead[0], model)
        else:
            row = self._watched(self.structure.add(root, "", model))
            row.name = names[0] if names else row.type
            row.guest = root.is_function
            self._first_names[row] = names
        return self._known_row(module, root)

    def _add_guest(self, module: nn.Module, caller: LiveRow) -> LiveRow | None:
        if dead := self._dead_like(module, caller):
            return self._reuse(dead[0], module)
        if (first := _first_of_slice(module)) is not None and self._known_row(first, caller):
            return None
        host = caller.ref()
        if host is not None and self._misses[caller] < _MAX_MISSES:
            self.structure.read(caller, host)
            if row := self._known_row(module, caller):
                return row
            self._misses[caller] += 1
        self._guests[caller] += 1
        searching = self._guests[caller] <= MAX_SEARCHES
        name = self._guest_name(module, host) if searching else type(module).__name__
        row = self._watched(self.structure.add(caller, name, module))
        row.guest = True
        return row

    def _watched(self, row: LiveRow) -> LiveRow:
        """Have the row listed among the dead as soon as its module dies."""
        dead = self._dead[row.parent, row.facts]
        # The callback is made of built-ins, since Python would drop a Ctrl-C that landed in it.
        self._watchers[row] = weakref.ref(row.ref(), partial(next, map(dead.append, [row])))
        return row

    def _dead_like(self, module: nn.Module, parent: LiveRow) -> list[LiveRow]:
        """The last few rows under `parent` of dead modules of this class, the latest first."""
        latest = self._dead[parent, facts_of(type(module))][: -2 * MAX_DEAD_MODELS : -1]
        return [row for row in latest if row.parent is parent and row.ref() is None]

    def _reuse(self, row: LiveRow, module: nn.Module) -> LiveRow:
        """Give `module` the row of a dead module of its class."""
        self._dead[row.parent, facts_of(type(module))].remove(row)
        self.structure.read(row, module)
        return self._watched(row)

    def _guest_name(self, module: nn.Module, host: nn.Module | None) -> str:
        attributes = [] if host is None else list(vars(host).items())
        attributes = [pair for pair in attributes if pair[1] is not torch_state.submodules(host)]  # type: ignore[arg-type]
        names = _names(module, attributes) or _names(module, held_modules(attributes))
        names = names or [
            row.name for row in self.structure.rows_of(module) if row.name.isidentifier()
        ]
        names = names or _names(module, self.variables.plain())
        return names[0] if names else type(module).__name__

    def finish(self) -> None:
        """Settle the models' names, now that the variables have their final values."""
        self.structure.finish()
        models = {row: row.ref() for row in self._first_names if _is_model(row)}
        names: dict[LiveRow, list[str]] = {row: [] for row in models}
        # A name that stood for several models, like a loop variable, is the last resort.
        users = defaultdict(set)
        for row in models:
            for name in self._first_names[row]:
                users[name].add(row)

        def own_name(row: LiveRow, candidates: list[str]) -> str | None:
            return next((name for name in candidates if users[name] <= {row}), None)

        for search in (self.variables.plain, self.variables.held, self._submodules):
            wanting = [r for r, m in models.items() if m is not None and not own_name(r, names[r])]
            named = defaultdict(list)
            for name, module in search() if wanting else []:
                named[id(module)].append(name)
            for row in wanting:
                names[row] += named[id(models[row])] + named[id(torch_state.unwrapped(models[row]))]
        for row in models:
            candidates = names[row] + self._first_names[row]
            row.name = own_name(row, candidates) or next(iter(candidates), row.type)
        addresses.find(self.tree.rows, self.variables)

    def release(self) -> None:
        """Let go of the user's frames and namespace."""
        self.variables.release()
        self._watchers.clear()

    def _submodules(self) -> Named:
        if not self.limited:
            return []
        return [
            pair
            for name, model in self.variables.plain()
            for pair in torch_state.named_modules(model, name)
        ]


def _is_model(row: LiveRow) -> bool:
    """Whether no module is above it."""
    return bool(row.parent.is_function or row.parent.kind == "root")


def _names(module: nn.Module, named: list[tuple[str, Any]]) -> list[str]:
    return [name for name, value in named if value is module]


def _first_of_slice(module: nn.Module) -> nn.Module | None:
    """`layers[:3]` makes a Sequential for one call, which should not rename the layers."""
    if type(module) is not nn.Sequential:
        return None
    return next(iter(torch_state.submodules(module).values()), None)
