"""A call log that also follows calls into compiled code, and the kernels that they launch."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn, optim

from nbprof.attribution.recording import UNCOUNTED, Events, Floats, Recording
from nbprof.capture import clock
from nbprof.capture.backend import torch_state
from nbprof.capture.backend.compiler.dynamo import MODULE_CALLS, Cause, Run
from nbprof.capture.backend.compiler.generated import Program
from nbprof.capture.call_log import CallLog, Token, guarded
from nbprof.capture.compiled.activity import Activity
from nbprof.capture.compiled.events import Compiling, Event, History
from nbprof.capture.compiled.graphs import Binding, Graph
from nbprof.capture.compiled.kernels import Kernels
from nbprof.capture.compiled.spans import Spans
from nbprof.capture.modules import shapes
from nbprof.capture.modules.models import Models
from nbprof.capture.modules.structure import SILENT, LiveRow, source_of
from nbprof.capture.thread_log import ThreadLog
from nbprof.capture.weak_map import WeakMap
from nbprof.faults import Faults

#: For how many sets of modules a graph's rows are remembered.
MAX_BINDINGS = 4096


@dataclass
class Region:
    """A thread's outermost call into compiled code."""

    row: LiveRow | None
    stance: str
    #: Whether a graph has run in it, and whether any of those was Inductor's.
    ran_graph: bool = False
    met_inductor: bool = False
    #: Why graphs could not be timed by module.
    obstacles: set[str] = field(default_factory=set)
    #: The rows of the optimizers that have stepped in it.
    optimizers: list[LiveRow] = field(default_factory=list)


class CompilerState(threading.local):
    """What torch.compile is doing on this thread."""

    region: Region | None = None
    is_compiling = False


class CompiledLog(CallLog):
    def __init__(self, models: Models, faults: Faults, on_due: Callable[[ThreadLog], None]) -> None:
        super().__init__(models, faults, on_due)
        #: Since the last flush.
        self._activity = Activity()
        #: For each compiled row that has been called, why graphs could not be timed by module.
        self.obstacles: dict[LiveRow, set[str]] = {}
        #: Those with a graph that could be.
        self._opened: set[LiveRow] = set()
        self.compiler = CompilerState()
        self.events = History()
        self.kernels = Kernels()
        self._functions: dict[tuple[Any, ...], LiveRow] = {}
        self._bindings: dict[tuple[Any, ...], Binding] = {}
        #: The forward graphs that have run, by their autograd node.
        self._pending: WeakMap[object, Binding] = WeakMap()
        #: A graph runs straight after it is compiled, which tells whose compilation that was.
        self._compilations: dict[Graph, Event] = {}
        self._just_compiled: Event | None = None

    def enter_region(self, token: Token | None, stance: str) -> None:
        """Take note that this thread is in compiled code, for which `open_compiled` gave this."""
        self.compiler.region = Region(token and self.tree.rows[token.row.index], stance)

    @guarded
    def open_compiled(self, function: Any, args: Any, kwargs: Any, forced: bool) -> Token | None:
        """Begin a call into a compiled module or function. If `forced`, it will run eagerly."""
        thread = self._thread()
        top = thread.top[0]
        if top.opaque:
            return None
        function = inspect.unwrap(function, stop=_is_module_or_method)
        name = getattr(function, "__name__", type(function).__name__)
        module = getattr(function, "__self__", args[0] if args and name == "forward" else function)
        running = top.ref()
        row: LiveRow | None
        if running is not None and (
            torch_state.sealed_kind(type(running)) or (running is module and name in MODULE_CALLS)
        ):
            row, mark = top, SILENT
        elif isinstance(module, nn.Module) and (name in MODULE_CALLS or module is function):
            row, mark = self._resolve(thread, module, args, kwargs), 0
        else:
            row, mark = None if forced else self._function_row(thread, name, function), 0
        if row is None:
            return None
        if row.inputs is None:
            row.inputs = shapes.of(args, kwargs)
        self.obstacles.setdefault(row, set())
        if forced:
            self._activity.usage[row].eager["force_eager"] += 1
        if forced and mark:
            return None
        if not forced:
            row.kind, row.sealed = "compiled", True
        self.on_call()
        self.tell_steps(thread, row, args, kwargs)
        return self._open(thread, row.stand_in(mark, opaque=not forced))

    @guarded
    def close_compiled(self, token: Token | None, region: Region | None) -> None:
        """End what `open_compiled` began."""
        if region and region.row:
            usage = self._activity.usage[region.row]
            if region.ran_graph:
                usage.compiled += 1
            else:
                usage.eager[region.stance] += 1
            self.obstacles[region.row] |= region.obstacles
        self.close(token)
        # The recording cannot be cut inside compiled code, so a step ends only here.
        for row in region.optimizers if region else ():
            self._ended(self._thread(), row)

    @guarded
    def open_optimizer(self, optimizer: optim.Optimizer) -> Token | None:
        """Begin an optimizer's step inside compiled code."""
        token = self.open_range(f"Optimizer.step#{type(optimizer).__name__}.step", optimizer)
        region = self.compiler.region
        if token and region and (row := self.tree.rows[token.row.index]) not in region.optimizers:
            region.optimizers.append(row)
        return token

    def open_pass(self) -> Token | None:
        """AOTAutograd runs the engine to trace a backward graph, which is no pass of the user's."""
        return None if self.compiler.is_compiling else super().open_pass()

    def _function_row(self, thread: ThreadLog, name: str, function: Any) -> LiveRow | None:
        source = source_of(function)
        if torch_state.in_backward():
            return next((row for row in self._functions.values() if row.source == source), None)
        caller = self.tree.caller(self._around(thread))
        key = caller, name, source, getattr(function, "__code__", None)
        if key not in self._functions:
            row = self._functions[key] = self.tree.add(caller, name, "function", "compiled")
            row.source, row.is_function = source, True
        return self._functions[key]

    @guarded
    def open_eager(self, module: nn.Module, args: Any, kwargs: Any) -> Token | None:
        """Begin a module call that compiled code makes in Python, as round a graph break."""
        thread = self._thread()
        top = thread.top[0]
        if module is torch_state.unwrapped(self.tree.rows[top.index].ref()):
            return None
        row = top.callees.get(id(module))
        if row is None or row.ref() is not module:
            row = self._resolve(thread, module, args, kwargs)
        if row is None or row.index == top.index:
            return None
        if row.inputs is None:
            row.inputs = shapes.of(args, kwargs)
        row = row.stand_in(0, opaque=True)
        return Token(thread, row, thread.push(row))

    @guarded
    def close_eager(self, token: Token, output: Any) -> None:
        self.close(token)
        if (row := self.tree.rows[token.row.index]).outputs is None:
            self.after_call(row, output)

    def _running(self) -> LiveRow:
        row: LiveRow = self.tree.rows[self._thread().top[0].index]
        return row

    @guarded
    def compiled(self, causes: Sequence[Cause], start: float) -> None:
        """Take note of a compilation that has just ended, and of the graph breaks that it met."""
        row = self._running()
        self._just_compiled = Event(causes[0], row, (clock.now() - start) * 1e3)
        self.events.log(self._just_compiled, start)
        self.events.compiling.append(Compiling(start, clock.now(), is_backward=False))
        for cause in causes[1:]:
            self.events.log(self.events.add_break(cause, row), start)

    @guarded
    def broke(self, cause: Cause) -> None:
        """Take note that a graph which is about to run follows or ends in a graph break."""
        self.events.add_break(cause, self._running())

    @guarded
    def forward_spans(self, run: Run, program: Program, region: Region, began: float) -> Spans:
        """The spans of a graph that is about to run, which nbprof has worked on since `began`."""
        graph, base = Graph.of(run), self._running()
        key = graph, program, base, graph.modules(run.scopes)
        if (binding := self._bindings.get(key)) is None:
            if len(self._bindings) >= MAX_BINDINGS:
                self._bindings.clear()
            binding = self._bindings[key] = Binding(graph, program, run.scopes, base, self.models)
            self._own_time(began)
        self._activity.traced.update(binding.rows)
        if region.row:
            self._opened.add(region.row)
            self._activity.usage[region.row].has_unknown_modules |= not binding.found_all
        if run.node is not None:
            self._pending.put(run.node, binding)
        if self._just_compiled:
            self._compilations[graph], self._just_compiled = self._just_compiled, None
        return binding.forward

    @guarded
    def backward_spans(self, node: object, program: Program, began: float) -> Spans | None:
        """The same for an autograd node, if its forward was recorded."""
        if (binding := self._pending.get(node)) is None:
            return None
        if (spans := binding.backward.get(program)) is None:
            spans = binding.add_backward(program)
            self._own_time(began)
        return spans

    @guarded
    def compiled_backward(self, node: object, seconds: float) -> None:
        """A backward graph is compiled when it first runs. That counts with its forward."""
        binding, end = self._pending.get(node), clock.now()
        self.events.compiling.append(Compiling(end - seconds, end, is_backward=True))
        event = self._compilations.get(binding.graph) if binding else None
        if event is None:
            row = binding.rows[0] if binding else self._running()
            cause = Cause("compile", *(row.source or ("", 0)), "the backward pass")
            self.events.log(event := Event(cause, row, 0.0), end - seconds)
        event.ms += seconds * 1e3

    def _own_time(self, began: float) -> None:
        """Reading a graph is nbprof's work, so it is charged to the cell and not to a module."""
        self._thread().append((self.tree.root, began, torch_state.next_seq(), None))

    @guarded
    def ran(self, spans: Spans, stamps: Floats) -> None:
        """Log a graph's launches."""
        thread = self._thread()
        thread.records += spans.records(stamps, torch_state.next_seq())
        self.kernels.ran(thread.number, spans, stamps, torch_state.in_backward())

    def drain_compiled(self, recording: Recording, cell: clock.CellClock) -> Activity:
        """Complete a recording that has Kineto's events, and return what compiled code did."""
        activity, self._activity = self._activity, Activity()
        activity.events = self.events.date(cell)
        self.events.drop_tracing(recording, cell)
        self.kernels.flush(recording, cell, activity)
        if closed := [
            row for row, why in self.obstacles.items() if why and row not in self._opened
        ]:
            self._make_one_row(closed, recording.calls)
        return activity

    def _make_one_row(self, closed: list[LiveRow], calls: Events) -> None:
        """Where the graphs cannot be opened, the few calls between them would only mislead."""
        stands_for = np.arange(len(self.tree.rows))
        for row in closed:
            stands_for[[r.index for r in row.subtree() if r.module_id]] = row.index
        rows = stands_for[calls["row"]]
        calls["is_pass"][(rows != calls["row"]) & (calls["is_pass"] == 0)] = UNCOUNTED
        calls["row"] = rows
        for event in (*self.events.dated, *self.events.breaks()):
            event.row = self.tree.rows[stands_for[event.row.index]]


def _is_module_or_method(function: Any) -> bool:
    return isinstance(getattr(function, "__self__", function), nn.Module)
