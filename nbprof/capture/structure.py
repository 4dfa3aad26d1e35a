"""Rows that mirror a model's modules and parameters, holding them only weakly."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from torch import nn

from nbprof.capture._torch import state
from nbprof.rows import Row, RowTree

#: Added to a row's index in the log to mark a backward pass, or a frame that is not logged.
PASS, SILENT = 1 << 32, 2 << 32
_MAX_REPR = 300


def _nobody() -> None:
    return None


class LiveRow(Row):
    """A row, with what the capture needs to recognise its calls."""

    ref: Callable[[], Any] = staticmethod(_nobody)
    module_id = 0
    cls: type | None = None
    #: Called by its parent row, but not registered in it.
    guest = False
    #: Calls made inside this frame are not followed.
    opaque = False
    #: Set at the first forward call.
    called = False
    #: Whether the second call's input shapes differed from the first's. Checked for models only.
    varies: bool | None = None

    def __init__(self, index: int, parent: Any, name: str, type_name: str, kind: str) -> None:
        # Written out, since a large model makes thousands of these while the cell runs.
        self.index = self.code = index
        self.parent = parent
        self.name = name
        self.type = type_name
        self.kind = kind
        self.children = []
        #: The rows of the modules that were called from here, by `id`.
        self.callees: dict[int, LiveRow] = {}

    def stand_in(self, mark: int, opaque: bool = False) -> LiveRow:
        """This row as the frame of a backward pass or of compiled code."""
        made: dict[tuple[int, bool], LiveRow] = self.__dict__.setdefault("_stand_ins", {})
        if (mark, opaque) not in made:
            row = made[mark, opaque] = LiveRow(self.index, self.parent, self.name, "", self.kind)
            row.code += mark
            row.opaque = opaque
        return made[mark, opaque]


class Structure:
    """Keeps rows in step with modules.

    A model is read when it is first called, since it may be gone before the cell ends.
    """

    def __init__(self) -> None:
        self.tree = RowTree(LiveRow)
        self._rows: dict[int, list[LiveRow]] = {}

    @cached_property
    def paths(self) -> dict[int, str]:
        """Each row's path, once the capture has ended."""
        return self.tree.paths()

    def rows_of(self, module: nn.Module) -> list[LiveRow]:
        """Every row that stands for this module."""
        return [row for row in self._rows.get(id(module), ()) if row.ref() is module]

    def add(self, parent: LiveRow, name: str, module: nn.Module) -> LiveRow:
        """Make rows for a module and all that is registered in it."""
        row: LiveRow = self.tree.add(parent, name, "", "module")
        self.read(row, module)
        return row

    def read(self, row: LiveRow, module: nn.Module) -> None:
        """Bring `row` and its subtree up to date with `module`."""
        with state.unobserved():
            self._read(row, module, {above.module_id for above in row.parent.lineage()})

    def _read(self, row: LiveRow, module: nn.Module, above: set[int]) -> None:
        key, cls = id(module), type(module)
        if row.ref() is not module:
            if row.module_id:
                self._forget(row)
            row.ref, row.module_id = weakref.ref(module), key
            self._rows.setdefault(key, []).append(row)
        if row.cls is not cls:
            row.cls, row.type = cls, cls.__name__
        if kind := state.sealed_kind(cls):
            row.kind, row.sealed = kind, True
            inner = state.unwrapped(module)
            row.type = getattr(inner, "original_name", type(inner).__name__)
            row.params = tuple(map(_sizes, module.parameters()))
            return
        if parameters := state.own_parameters(module):
            row.params = tuple({_sizes(p) for p in parameters.values() if p is not None})
        if children := state.submodules(module):
            above.add(key)
            self._read_children(row, children, above)
            above.discard(key)

    def _read_children(self, row: LiveRow, children: dict[str, Any], above: set[int]) -> None:
        known = {c.name: c for c in row.children if c.module_id and not c.guest}
        seen = set()
        for name, module in list(children.items()):
            key = id(module)
            if module is None or key in seen or key in above:
                continue
            seen.add(key)
            child = known.get(name)
            if child is not None and (child.cls is type(module) or child.ref() is module):
                del known[name]
            else:
                child = self._adopt(row, name, module) if key in self._rows else None
                child = child or self.tree.add(row, name, "", "module")
            self._read(child, module, above)
        for replaced in known.values():
            replaced.guest = True
            for gone in replaced.subtree():
                gone.params = ()

    def _adopt(self, parent: LiveRow, name: str, module: nn.Module) -> LiveRow | None:
        """Move a module that was taken for a model of its own into the model that has it."""
        root = self.tree.root
        row = next((row for row in self.rows_of(module) if row.parent is root), None)
        if row is None or any(above.guest for above in parent.lineage()):
            return None
        root.children.remove(row)
        row.parent, row.name = parent, name
        parent.children.append(row)
        return row

    def _forget(self, row: LiveRow) -> None:
        rows = self._rows[row.module_id]
        rows.remove(row)
        if not rows:
            del self._rows[row.module_id]

    def finish(self) -> None:
        """Read the models that are still alive once more, and describe their modules."""
        for row in self.tree.rows[:]:
            is_top = row.guest or row.parent is self.tree.root
            if is_top and (module := row.ref()) is not None:
                self.read(row, module)
        for row in self.tree.rows:
            if row.cls is None:
                continue
            module = row.ref()
            if module is None:
                # Later parameters may have been given the ids of these.
                model = list(row.lineage())[-2].index
                row.params = tuple(((model, param[0]), *param[1:]) for param in row.params)
                row.source = _source(row.cls)
                continue
            module = state.unwrapped(module) if row.sealed else module
            row.source = _source(type(module))
            try:
                row.extra_repr = module.extra_repr()[:_MAX_REPR] or None
            except Exception:  # It is the user's code, and only a label.
                row.extra_repr = None


def _sizes(parameter: Any) -> tuple[int, int, int, str]:
    count = parameter.numel()
    device = "cpu" if parameter.is_cpu else parameter.device.type
    return id(parameter), count, count * parameter.element_size(), device


@lru_cache(maxsize=256)
def _source(cls: Any) -> tuple[str, int] | None:
    with suppress(AttributeError):
        return source_of(cls.__init__ if cls.forward is nn.Module.forward else cls.forward)
    return None


def source_of(function: Any) -> tuple[str, int] | None:
    """The file and first line of a function, behind any decorators."""
    for _ in range(16):
        function = getattr(function, "__wrapped__", function)
    code = getattr(function, "__code__", None)
    return code and (code.co_filename, code.co_firstlineno)
