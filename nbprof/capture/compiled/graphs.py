"""Matches a running graph with the rows of the modules that it stands for this time."""

from __future__ import annotations

import functools
from types import CodeType

from torch import fx

from nbprof.capture.backend.compiler import traced
from nbprof.capture.backend.compiler.dynamo import Run, Scopes
from nbprof.capture.backend.compiler.generated import Program
from nbprof.capture.backend.compiler.names import module_at
from nbprof.capture.backend.compiler.placement import Placement
from nbprof.capture.compiled.spans import Spans
from nbprof.capture.modules.models import Models
from nbprof.capture.modules.structure import LiveRow
from nbprof.capture.weak_map import WeakMap

_known: WeakMap[fx.GraphModule, Graph] = WeakMap()
# Under DistributedDataParallel, a function's graph is cut into pieces that run in turn.
_calls_begun: WeakMap[CodeType, set[str]] = WeakMap()


class Graph:
    """What is known of one of dynamo's graphs. It holds no module, so later captures reuse it."""

    def __init__(self, run: Run) -> None:
        self.traced = traced.read(run.module)
        calls = [scope.call for scope in self.traced.scopes]
        begun = _calls_begun.get(run.code) or _calls_begun.put(run.code, set())
        #: The scopes whose calls begin in this graph.
        self.begins = {number for number, call in enumerate(calls) if call not in begun}
        begun.update(calls)
        self._outermost = [scope.path for scope in self.traced.scopes[1:] if not scope.parent]
        self.placement = functools.cache(functools.partial(Placement, self.traced))
        self.backward = functools.cache(Placement.backward)

    @classmethod
    def of(cls, run: Run) -> Graph:
        return _known.get(run.module) or _known.put(run.module, cls(run))

    def modules(self, scopes: Scopes) -> tuple[int, ...]:
        """A key for the modules that it runs now. Blocks of one class share their graph."""
        return tuple(id(module_at(path, scopes)) for path in self._outermost)


class Binding:
    """A graph's forward program, as it runs for certain modules inside the row `base`."""

    def __init__(
        self, graph: Graph, program: Program, scopes: Scopes, base: LiveRow, models: Models
    ) -> None:
        self.graph, self._placement = graph, graph.placement(program)
        self.rows = [base]
        #: Whether every module was found. The work of any other is its caller's.
        self.found_all = True
        for scope in graph.traced.scopes[1:]:
            caller = self.rows[scope.parent]
            module = module_at(scope.path, scopes)
            if module is None:
                # The same code may run for other modules than it was traced with.
                traced_id = scope.call.partition("@")[0]
                same = (row for row in caller.subtree() if str(row.module_id) == traced_id)
                module = next(same, caller).ref()
                self.found_all &= module is not None and module is not caller.ref()
            row = None if module is None else models.row_for(module, caller)
            self.rows.append(row or caller)
        placed = self._placement.forward
        self.forward = Spans(graph.traced, self.rows, program, placed, graph.begins)
        self.backward: dict[Program, Spans] = {}

    def add_backward(self, program: Program) -> Spans:
        placed = self.graph.backward(self._placement, program)
        spans = Spans(self.graph.traced, self.rows, program, placed, set())
        return self.backward.setdefault(program, spans)
