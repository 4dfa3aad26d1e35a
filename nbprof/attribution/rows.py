"""The tree of rows that time is charged to, as live capture and trace import both build it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from nbprof.model.schema import ROOT, UNATTRIBUTED


class TensorShape(NamedTuple):
    shape: tuple[int, ...]
    itemsize: int
    is_float: bool

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


class Parameter(NamedTuple):
    #: Equal for the rows that share it.
    identity: Any
    elements: int
    bytes: int
    device_type: str


class Row:
    """One future row of the table. Only `index` is fixed: names and parents settle at the end."""

    # Defaults live on the class, so that a row costs little to make.
    #: Set for a module whose calls are compiled or scripted, so that its inside is not seen.
    sealed = False
    #: Set for a compiled function. Its name is no part of the paths below it.
    is_function = False
    #: The module's own parameters.
    params: tuple[Parameter, ...] = ()
    #: What a live row makes `params` from. Each begins with an identity and its elements.
    weights: Sequence[tuple[Any, ...]] = ()
    extra_repr: str | None = None
    source: tuple[str, int] | None = None
    #: Shapes and dtypes of the first call, as text.
    input_text: tuple[str, str] | None = None
    output_text: tuple[str, str] | None = None
    #: The same as numbers.
    input_tensors: tuple[TensorShape, ...] = ()
    output_tensors: tuple[TensorShape, ...] = ()
    #: The module's buffers and other tensors, each with the fields of `GIVEN` after `time`.
    buffers: tuple[tuple[int, ...], ...] = ()
    #: For the cell, each n for which a loss multiplied two activations into an n by n matrix.
    pairwise_sides: frozenset[int] = frozenset()
    #: For the cell, the kinds of device that held the models' inputs.
    input_devices: frozenset[str] = frozenset()
    #: The details' columns of these names.
    variable: str | None = None
    variable_scope: str | None = None
    submodule: str | None = None
    checkpoint_obstacle: str | None = None

    def __init__(self, index: int, parent: Any, name: str, type_name: str, kind: str) -> None:
        self.index = index
        self.parent = parent
        self.name = name
        self.type = type_name
        self.kind = kind
        self.children: list[Any] = []

    @property
    def elements(self) -> float:
        """About how many parameters it holds itself, while it is being recorded."""
        return sum(1 if math.isnan(weight[1]) else weight[1] for weight in self.weights)

    def lineage(self) -> Iterator[Any]:
        """This row, its parent, and so on up to the root."""
        row = self
        while row is not None:
            yield row
            row = row.parent

    def subtree(self) -> Iterator[Any]:
        """This row and all below it, in tree order."""
        pending = [self]
        while pending:
            row = pending.pop()
            yield row
            pending += row.children[::-1]


class RowTree:
    """Rows by index. Row 0 is the cell, and row 1 takes what no other row can be charged with."""

    ROOT_INDEX = 0
    UNATTRIBUTED_INDEX = 1

    def __init__(self, row_class: type[Row] = Row) -> None:
        self._row_class = row_class
        self._named: dict[tuple[int, str, str], Any] = {}
        self.root: Any = row_class(0, None, ROOT, "cell", "root")
        self.rows: list[Any] = [self.root]
        self.add(self.root, UNATTRIBUTED, "unattributed", "unattributed")

    def add(self, parent: Row, name: str, type_name: str, kind: str) -> Any:
        """Make a new last child of `parent`."""
        row = self._row_class(len(self.rows), parent, name, type_name, kind)
        self.rows.append(row)
        parent.children.append(row)
        return row

    def child(self, parent: Row, name: str, type_name: str, kind: str) -> Any:
        """The child of `parent` with this name and kind, made on first use."""
        key = parent.index, name, kind
        if key not in self._named:
            self._named[key] = self.add(parent, name, type_name, kind)
        return self._named[key]

    def range_row(self, label: str, around: list[Any], number: int = 1) -> Any:
        """The row for a `record_function` range, or `None` if it stays part of its surroundings.

        `around` holds the rows that are open, innermost first. `number` tells optimizers of one
        class apart.
        """
        name, type_name, kind = classify_range(label)
        caller = self.caller(around)
        if kind == "section":
            # By name, since a section may have outlasted the one that it began in.
            parent = caller
            for outer in reversed(list(takewhile(lambda row: row is not caller, around))):
                if outer.kind == "section":
                    parent = self.child(parent, outer.name, outer.type, kind)
            return self.child(parent, name, type_name, kind)
        # An optimizer that calls another, or its own base class, makes one step.
        if around and around[0].kind == kind:
            return None
        return self.child(caller, name if number == 1 else f"{name}#{number}", type_name, kind)

    def caller(self, around: Iterable[Any]) -> Any:
        """The row that a module called now belongs under.

        Sections and optimizers pass modules on, so that a model has one subtree wherever it runs.
        """
        return next((row for row in around if row.kind not in ("section", "optimizer")), self.root)

    def paths(self) -> dict[int, str]:
        """A unique path for every row index, in tree order."""
        paths: dict[int, str] = {}
        taken: dict[str, int] = {}
        for row in self.root.subtree():
            above = row.parent.parent if row.parent and row.parent.is_function else row.parent
            if above is None or above is self.root:
                path = row.name
            else:
                joint = "/" if row.kind == "section" else "."
                path = f"{paths[above.index]}{joint}{row.name}"
            wanted = path
            while path in taken:
                taken[wanted] += 1
                path = f"{wanted}#{taken[wanted]}"
            taken[path] = 1
            paths[row.index] = path
        return paths


@lru_cache(maxsize=1024)
def classify_range(label: str) -> tuple[str, str, str]:
    """The name, type and kind of the row for a `record_function` label."""
    if match := re.fullmatch(r"Optimizer\.(step|zero_grad)#((.*)\.\w+)", label):
        return match[2], match[3], "optimizer" if match[1] == "step" else "section"
    if label.startswith("enumerate(DataLoader)#"):
        return "DataLoader", "DataLoader", "data"
    return re.sub(r"^(ProfilerStep)#\d+$", r"\1", label) or "(unnamed)", "section", "section"
