"""Rows that mirror a model's modules and parameters, holding them only weakly."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from torch import nn

from nbprof.analysis.forecast.obstacles import Obstacle
from nbprof.attribution.rows import Row, RowTree
from nbprof.capture.backend import torch_state
from nbprof.capture.classes import per_class
from nbprof.capture.modules import shapes, weights
from nbprof.checkpointing import is_checkpointed

#: Added to a row's index in the log to mark a backward pass, or a call that is not logged.
PASS, SILENT = 1 << 32, 2 << 32
_MAX_REPR = 300


def _nobody() -> None:
    return None


class ClassFacts:
    """What rows need to know of a module class. There is one for each, so it stands for it."""

    def __init__(self, cls: Any) -> None:
        self.name: str = cls.__name__
        self.sealed_kind = torch_state.sealed_kind(cls)
        self.is_reducer = issubclass(cls, nn.parallel.DistributedDataParallel)
        self.is_lazy = issubclass(cls, nn.modules.lazy.LazyModuleMixin)
        #: Whether it may hold packed weights, as torch's quantised modules and their scripts do.
        self.may_pack = bool(self.sealed_kind) or any(
            base.__module__.startswith("torch.ao.nn.") for base in cls.__mro__
        )
        self.is_special = bool(self.sealed_kind or self.is_reducer or self.is_lazy)
        # A ScriptModule's class raises when asked for `forward`.
        forward = getattr(cls, "forward", None)
        self.has_forward = forward is not nn.Module.forward
        self.source = source_of(forward if self.has_forward else cls.__init__)


facts_of = per_class(ClassFacts)


class LiveRow(Row):
    """A row, with what the capture needs to recognise its calls."""

    #: Called by its parent row, but not registered in it.
    guest = False
    #: Calls made inside this one are not followed.
    opaque = False
    #: Whether the second call's input shapes differed from the first's. Checked for models only.
    varies: bool | None = None
    #: The next row that stands for the same module, or for a dead one with the same `id`.
    twin: LiveRow | None = None
    #: What `params` are made from.
    weights: Sequence[weights.Weight] = ()
    #: What its calls have shown that rules out checkpointing it.
    obstacle: Obstacle | None = None

    def __init__(self, index: int, parent: Any, name: str, type_name: str, kind: str) -> None:
        super().__init__(index, parent, name, type_name, kind)
        #: What stands for the row in a thread's log.
        self.code = index
        #: The rows of the modules that are called from here, by `id`.
        self.callees: dict[int, LiveRow] = {}
        #: Its parameters exist only after its first call.
        self.lazy = False
        self.ref: Callable[[], Any] = _nobody
        self.module_id = 0
        self.facts: ClassFacts | None = None
        #: Of the first call. `None` until there has been one.
        self.inputs: shapes.Shapes | None = None
        self.outputs: shapes.Shapes | None = None

    def stand_in(self, mark: int, opaque: bool = False) -> LiveRow:
        """This row as the caller of a backward pass or of compiled code."""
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
        self._latest: dict[int, LiveRow] = {}
        #: Rows of DistributedDataParallel wrappers.
        self.reducers: list[LiveRow] = []
        self._ended = False

    @cached_property
    def paths(self) -> dict[int, str]:
        """Each row's path, once the capture has ended."""
        return self.tree.paths()

    def rows_of(self, module: nn.Module) -> list[LiveRow]:
        """Every row that stands for this module, oldest first."""
        return [row for row in self._rows_at(id(module)) if row.ref() is module]

    def _rows_at(self, key: int) -> list[LiveRow]:
        rows, row = [], self._latest.get(key)
        while row is not None:
            rows.append(row)
            row = row.twin
        return rows[::-1]

    def add(self, parent: LiveRow, name: str, module: nn.Module) -> LiveRow:
        """Make rows for a module and all that is registered in it."""
        row: LiveRow = self.tree.add(parent, name, "", "module")
        self.read(row, module)
        return row

    def read(self, row: LiveRow, module: nn.Module) -> None:
        """Bring `row` and its subtree up to date with `module`."""
        with torch_state.unobserved():
            self._read(row, module, {above.module_id for above in row.parent.lineage()})

    def _read(self, row: LiveRow, module: nn.Module, above: set[int]) -> None:
        key, facts = id(module), facts_of(type(module))
        if row.ref() is not module:
            if row.module_id:
                self._forget(row)
            row.ref, row.module_id = weakref.ref(module), key
            if key in self._latest:
                row.twin = self._latest[key]
            self._latest[key] = row
        if row.facts is not facts:
            row.facts, row.type = facts, facts.name
            if facts.is_special:
                self._take_role(row, module, facts)
        if facts.sealed_kind == "compiled":  # The wrapper's row stands for the module in it.
            module = torch_state.unwrapped(module)
            facts = facts_of(type(module))
        recurse = bool(facts.sealed_kind)
        row.weights = weights.of_module(module, recurse, self._ended)
        if facts.may_pack:
            row.weights += weights.of_packed(module, recurse, self._ended)
        if recurse or not (children := torch_state.submodules(module)):
            return

        above.add(key)
        known = {c.name: c for c in row.children if c.module_id and not c.guest}
        found: dict[int, LiveRow] = {}
        # The members of a ModuleList or ModuleDict are called by the module that holds it.
        listed: dict[int, LiveRow] = {}
        for name, inner in list(children.items()):
            inner_id = id(inner)
            if inner is None or inner_id in found or inner_id in above:
                continue
            child = known.get(name)
            if child is not None and (child.ref() is inner or child.facts is facts_of(type(inner))):
                del known[name]
            else:
                child = self._adopt(row, name, inner) if inner_id in self._latest else None
                child = child or self.tree.add(row, name, "", "module")
            found[inner_id] = child
            self._read(child, inner, above)
            if child.children and not facts_of(type(inner)).has_forward:
                for member in child.children:
                    if not member.guest:
                        listed.setdefault(member.module_id, member)
        row.callees = row.callees | listed | found if row.callees or listed else found
        above.discard(key)
        for replaced in known.values():
            replaced.guest = True
            for gone in replaced.subtree():
                gone.weights = gone.params = ()

    def recall(self, model: LiveRow, earlier: Structure) -> None:
        """Take over what an earlier run's first calls showed, if the model had the same inputs.

        The modules inside it are then logged as cheaply at their first call as at any other.
        """
        before = next(iter(earlier.rows_of(model.ref())), None)
        if before is None or before.inputs != model.inputs:
            return
        for row, old in zip(model.subtree(), before.subtree(), strict=False):
            if row.ref() is not old.ref():
                return
            if row is not model and old.outputs is not None and not (row.sealed or row.lazy):
                row.inputs, row.outputs, row.obstacle = old.inputs, old.outputs, old.obstacle

    def _take_role(self, row: LiveRow, module: nn.Module, facts: ClassFacts) -> None:
        row.lazy = facts.is_lazy
        if facts.is_reducer:
            self.reducers.append(row)
        if facts.sealed_kind:
            row.kind, row.sealed = facts.sealed_kind, True
            inner = torch_state.unwrapped(module)
            row.type = getattr(inner, "original_name", type(inner).__name__)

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
        others = [other for other in self._rows_at(row.module_id) if other is not row]
        del self._latest[row.module_id]
        row.twin = None
        for other in others:
            other.twin = self._latest.get(row.module_id)
            self._latest[row.module_id] = other

    def finish(self) -> None:
        """Read the models that are still alive once more, and describe their modules."""
        root, self._ended = self.tree.root, True
        for row in [row for row in self.tree.rows if row.parent is root or row.guest]:
            if (module := row.ref()) is not None:
                self.read(row, module)
        weights.settle(self.tree.rows)
        for row in self.tree.rows:
            if row.inputs is not None:
                row.input_text, row.output_text = map(shapes.as_text, (row.inputs, row.outputs))
                row.input_tensors = shapes.as_numbers(row.inputs)
                row.output_tensors = shapes.as_numbers(row.outputs)
            row.checkpoint_obstacle = (obstacle := self._obstacle(row)) and obstacle.value
            if row.facts is None:
                continue
            row.source = row.facts.source
            module = row.ref()
            if module is None:
                continue
            with torch_state.unobserved():
                row.buffers = weights.buffers_of(module, row.sealed)
            if row.sealed:
                module = torch_state.unwrapped(module)
                row.source = facts_of(type(module)).source
            try:
                row.extra_repr = module.extra_repr()[:_MAX_REPR] or None
            except Exception:  # It is the user's code, and only a label.
                row.extra_repr = None

    def _obstacle(self, row: LiveRow) -> Obstacle | None:
        if (module := row.ref()) is None or row.inputs is None:
            return row.obstacle
        if is_checkpointed(module):
            return Obstacle.CHECKPOINTED
        has_twins = row.twin or self._latest.get(row.module_id) is not row
        if has_twins and sum(twin.inputs is not None for twin in self.rows_of(module)) > 1:
            return row.obstacle or Obstacle.SHARED
        return row.obstacle

    def remarks(self) -> Iterator[tuple[str, list[str]]]:
        """Sentences on the parameters' sizes, each with a gap for these paths."""
        for sentence, rows in weights.remarks(self.tree.rows):
            yield sentence, [self.paths[row.index] for row in rows]


def source_of(function: Any) -> tuple[str, int] | None:
    """The file and first line of a function, behind any decorators."""
    for _ in range(16):
        function = getattr(function, "__wrapped__", function)
    code = getattr(function, "__code__", None)
    return code and (code.co_filename, code.co_firstlineno)
