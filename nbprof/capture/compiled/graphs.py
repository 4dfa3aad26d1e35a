"""Matches a running graph with the rows of the modules that it stands for this time."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from typing import Any

from torch import fx

from nbprof.capture.compiled import traced
from nbprof.capture.compiled.generated import Program
from nbprof.capture.compiled.names import module_at
from nbprof.capture.compiled.placement import Placement
from nbprof.capture.compiled.spans import Spans
from nbprof.capture.modules.models import Models
from nbprof.capture.modules.structure import LiveRow

Scopes = Mapping[str, Mapping[str, Any]]
_known: weakref.WeakKeyDictionary[fx.GraphModule, Graph] = weakref.WeakKeyDictionary()


class Graph:
    """What is known of one of dynamo's graphs. It holds no module, so later captures reuse it."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.traced = traced.read(module)
        self._outermost = [scope.path for scope in self.traced.scopes[1:] if not scope.parent]
        self.placement = functools.cache(functools.partial(Placement, self.traced))
        self.backward = functools.cache(Placement.backward)

    @classmethod
    def of(cls, module: fx.GraphModule) -> Graph:
        if module not in _known:
            _known[module] = cls(module)
        return _known[module]

    def modules(self, scopes: Scopes) -> tuple[int, ...]:
        """A key for the modules that it runs now. Blocks of one class share their graph."""
        return tuple(id(module_at(path, scopes)) for path in self._outermost)


class Binding:
    """A graph's forward program, as it runs for certain modules inside the row `base`."""

    def __init__(
        self, graph: Graph, program: Program, scopes: Scopes, base: LiveRow, models: Models
    ) -> None:
        self._graph, self._placement = graph, graph.placement(program)
        self.rows = [base]
        #: Whether every module was found. The work of any other is its caller's.
        self.is_whole = True
        for scope in graph.traced.scopes[1:]:
            caller = self.rows[scope.parent]
            module = module_at(scope.path, scopes)
            if module is None:
                same = (row for row in caller.subtree() if str(row.module_id) == scope.identity)
                module = next(same, caller).ref() if scope.identity else None
                self.is_whole &= module is not None and module is not caller.ref()
            row = None if module is None else models.row_for(module, caller)
            self.rows.append(row or caller)
        placed = self._placement.forward
        self.forward = Spans(graph.traced, self.rows, program, placed, is_backward=False)
        self.backward: dict[Program, Spans] = {}

    def add_backward(self, program: Program) -> Spans:
        placed = self._graph.backward(self._placement, program)
        spans = Spans(self._graph.traced, self.rows, program, placed, is_backward=True)
        return self.backward.setdefault(program, spans)
