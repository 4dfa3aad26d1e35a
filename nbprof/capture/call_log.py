"""Gives a row to each module call, named range and backward pass, and logs it for its thread."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
from torch import nn

from nbprof.attribution.recording import (
    MAIN_THREAD,
    WAIT,
    Events,
    events,
    from_columns,
    join,
)
from nbprof.attribution.rows import classify_range
from nbprof.capture import clock
from nbprof.capture.backend import graph, loaders, torch_state
from nbprof.capture.guard import came_from_signal
from nbprof.capture.modules import shapes
from nbprof.capture.modules.call_watch import CallWatch
from nbprof.capture.modules.device_watch import DeviceWatch
from nbprof.capture.modules.models import Models
from nbprof.capture.modules.state_sizes import OptimizerSizes
from nbprof.capture.modules.structure import PASS, LiveRow, Structure
from nbprof.capture.steps.watch import StepWatch
from nbprof.capture.thread_log import Call, ThreadLog
from nbprof.capture.threads import Threads
from nbprof.faults import Faults

P = ParamSpec("P")
T = TypeVar("T")
L = TypeVar("L", bound="CallLog")
_MAX_CALLEES = 4096


class Token(NamedTuple):
    """Something that is open: a call, or the key of a section."""

    thread: ThreadLog
    row: LiveRow
    opened: Call | int


def guarded(method: Callable[Concatenate[L, P], T]) -> Callable[Concatenate[L, P], T | None]:
    """Run the method under the log's lock. After a fault, or the log's end, it gives `None`."""

    @functools.wraps(method)
    def run(log: L, /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            with log.aside(), log.lock:
                return None if log.ended else method(log, *args, **kwargs)
        except Exception as error:
            if came_from_signal(error):
                raise
            log.faults.record("rows", error)
            return None

    return run


class CallLog:
    """Receives what torch's hooks report. Nothing here may raise into the user's code.

    `on_due` is called, between calls, on a thread whose `due` time has passed.
    """

    def __init__(self, models: Models, faults: Faults, on_due: Callable[[ThreadLog], None]) -> None:
        self.models, self.tree, self.faults = models, models.tree, faults
        self.threads = Threads()
        self.optimizers = OptimizerSizes()
        self.call_watch = CallWatch(self.tree.root)
        self.devices = DeviceWatch()
        #: The rows of an earlier run of the same code, whose first calls need no second look.
        self.earlier: Structure | None = None
        self.on_due = on_due
        #: Called before at least the first call of each row, and the first on each thread.
        self.on_call: Callable[[], None] = lambda: None
        #: Gives the row for a loader or its iterator, below the row that loops over it.
        self.loader_row: Callable[[Any, LiveRow], LiveRow] | None = None
        #: Keeps a line tracer out of the log's own work.
        self.aside: Callable[[], AbstractContextManager[None]] = nullcontext
        #: Whoever changes the rows holds it, and so does whoever sums them.
        self.lock = threading.RLock()
        #: Once it is set, calls that other threads are still making change no row.
        self.ended = False
        #: Seconds of nbprof's own that were measured, but are in the rows' figures.
        self.slow_s = 0.0
        #: Whether a thread that Kineto does not follow has recorded an autograd graph.
        self.graphs_elsewhere = False
        #: Whether the sections of several tasks were open at once.
        self.tasks_overlapped = False
        #: Has `log` on each thread that has been seen.
        self.local = threading.local()
        self.thread_logs: list[ThreadLog] = []
        self.main = self._thread()
        self.steps = StepWatch()
        # It remembers no callee, so that every call of a model comes to `before_call`.
        self._outside = LiveRow(self.tree.ROOT_INDEX, None, "", "", "root")
        self.main.top = (self._outside, 0, 0, None)
        #: The row and end of each span that was no call after all.
        self.not_calls: list[tuple[int, float]] = []

    def _thread(self) -> ThreadLog:
        thread: ThreadLog | None = getattr(self.local, "log", None)
        if thread is None:
            engine = bool(self.thread_logs) and torch_state.in_backward()
            base = self.tree.root.stand_in(PASS) if engine else self.tree.root
            thread = self.local.log = ThreadLog(self.threads.claim(fresh=not engine), base, engine)
            if self.thread_logs and not engine:
                thread.due = 0.0
            if engine:
                thread.wait_for_device = self.main.wait_for_device
            self.thread_logs.append(thread)
        return thread

    def set_device_wait(self, wait: Callable[[bool], None] | None) -> None:
        """Set it for the cell's thread and autograd's. A worker would wait for their work."""
        for thread in self.thread_logs:
            if thread is self.main or thread.is_engine:
                thread.wait_for_device = wait

    def _around(self, thread: ThreadLog) -> list[LiveRow]:
        return [self.tree.rows[call[0].index] for call in thread.running()]

    def _flush_if_due(self, thread: ThreadLog) -> None:
        if clock.now() > thread.due:
            self.on_due(thread)

    @guarded
    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> LiveRow | None:
        """All that a module call can need besides logging. `None` leaves it part of its caller.

        The wrapper skips this for a row that has been called before, unless a flush may be due.
        """
        thread = self._thread()
        caller = thread.top[0]
        row = self._remembering(caller).callees.get(id(module))
        if row is None or row.ref() is not module:
            began = clock.now()
            row = None if caller.opaque else self._resolve(thread, module, args, kwargs)
            if row is None:  # Otherwise it is part of a meeting.
                self.slow_s += clock.now() - began
        if row is not None:
            if row.inputs is None:
                row.inputs = shapes.of(args, kwargs)
                if thread is self.main:
                    self.devices.see(module, args, kwargs)
                if self.earlier and caller is self._outside:
                    self.models.structure.recall(row, self.earlier)
            self.call_watch.before(row, caller, args, kwargs)
            self.on_call()
            self.tell_steps(thread, row, args, kwargs)
            self._flush_if_due(thread)
        return row

    def _remembering(self, caller: LiveRow) -> LiveRow:
        """The row that keeps the callees of this one."""
        return self.tree.root if caller is self._outside or caller.kind == "optimizer" else caller

    def tell_steps(
        self, thread: ThreadLog, row: LiveRow, args: Any = None, kwargs: Any = None
    ) -> None:
        """Count a call that begins now towards the steps, if it is made outside any module."""
        if thread is self.main and self._remembering(top := thread.top[0]) is not top:
            if args is not None:
                self.devices.see(row.ref(), args, kwargs)
            self.devices.on_outermost()
            self.steps.began(row, args, kwargs)

    def _ended(
        self, thread: ThreadLog | None, row: LiveRow, start: float = 0.0, is_call: bool = True
    ) -> None:
        if thread is not self.main:
            return
        # An optimizer ends a step wherever it runs, but for compiled code.
        if thread.top[0] is self._outside or (
            row.kind == "optimizer" and row.code == row.index and not row.opaque
        ):
            self.steps.ended(row, self.tree.rows[row.index], start, is_call=is_call)

    @guarded
    def end_step(self, source: str) -> None:
        if wait := self._thread().wait_for_device:
            wait(False)
        self.steps.end_step(source)

    @guarded
    def update_skipped(self, optimizer: Any) -> None:
        """A gradient scaler has left out this optimizer's step, which ends the iteration too."""
        if (thread := self._thread()) is self.main and not thread.top[0].opaque:
            label = f"Optimizer.step#{type(optimizer).__name__}.step"
            number = self.steps.number_of(optimizer)
            if row := self.tree.range_row(label, self._around(thread), number):
                self.steps.update_skipped(row)

    @guarded
    def after_call(self, row: LiveRow, output: Any) -> None:
        """Follows a call for which `before_call` gave this row."""
        if row.outputs is None:
            row.outputs = shapes.of(output)
            if row.lazy:  # It has only just made its parameters.
                self.models.structure.read(row, row.ref())
        self.call_watch.after(row)
        self._ended(getattr(self.local, "log", None), row)

    def _resolve(
        self, thread: ThreadLog, module: nn.Module, args: Any, kwargs: Any
    ) -> LiveRow | None:
        """Find the row for a module that the running call has not called before."""
        top = thread.top[0]
        row: LiveRow | None
        if torch_state.in_backward():
            # Recomputation goes to the row of the forward call.
            rows = self.models.structure.rows_of(module)
            row = next((row for row in rows if row.inputs is not None), None)
            if top.code < PASS:
                return row
        else:
            row = self.models.row_for(module, self.tree.caller(self._around(thread)))
        if row is None:
            return None
        top = self._remembering(top)
        if top.kind == "root" and row.varies is None:
            if row.inputs is None:
                return row  # Not remembered, so that the second call comes here too.
            row.varies = shapes.of(args, kwargs) != row.inputs
        if len(top.callees) % _MAX_CALLEES == _MAX_CALLEES - 1:
            top.callees = {k: r for k, r in top.callees.items() if r.module_id == k}
        top.callees[id(module)] = row
        return row

    @property
    def reducer(self) -> int | None:
        """The row of a DistributedDataParallel wrapper that has run."""
        reducers = self.models.structure.reducers
        return next((row.index for row in reducers if row.inputs is not None), None)

    def _open(self, thread: ThreadLog, row: LiveRow) -> Token:
        self._flush_if_due(thread)
        return Token(thread, row, thread.push(row))

    def open_section(self, thread: ThreadLog, row: LiveRow) -> Token:
        """Begin a section or a method, which leaves the modules in it to their own callers."""
        self.tell_steps(thread, row)
        self._flush_if_due(thread)
        return Token(thread, row, thread.open_section(row))

    @guarded
    def close(self, token: Token | None, is_call: bool = True) -> None:
        """End what one of the `open_` methods began."""
        if token is None:
            return
        thread, row, opened = token
        if isinstance(opened, int):
            if section := thread.close_section(opened):
                self._ended(thread, row, section[1])
            return
        if not is_call and row.kind == "data":
            self.not_calls.append((row.index, clock.now()))
        thread.pop(opened)
        if row.kind == "optimizer" and self.optimizers.has_unmeasured:
            began = clock.now()
            self.optimizers.stepped()
            thread.meetings += (began, clock.now())
        if row.ref() is None:  # A module's call ends in `after_call`.
            self._ended(thread, row, is_call=is_call)

    @guarded
    def open_module(self, module: nn.Module, args: Any) -> Token | None:
        """Begin a module call that a global hook reported."""
        row = self.before_call(module, args, {})
        return None if row is None else self._open(self._thread(), row)

    @guarded
    def open_range(self, label: str, owner: Any = None) -> Token | None:
        """Begin a `record_function` range, if it gets a row. `owner` is its optimizer or loader."""
        thread = self._thread()
        self.optimizers.watch(owner)
        if torch_state.in_backward():
            return None
        around = self._around(thread)
        if (kind := classify_range(label)[2]) == "section":
            if thread.top[0].opaque:
                return None
            keys = thread.sections_around()
            caller = self.tree.caller(around)
            sections = [thread.sections[key][0] for key in reversed(keys)]
            sections = [row for row in sections if self.tree.caller(row.lineage()) is caller]
            row = self.tree.range_row(label, [*sections, caller])
            self.tasks_overlapped |= len(keys) < len(thread.sections)
            return self.open_section(thread, row)
        number = self.steps.number_of(owner) if kind == "optimizer" else 1
        is_nested = bool(around) and around[0].kind == kind
        if kind == "data" and self.loader_row and owner is not None and not is_nested:
            row = self.loader_row(owner, self.tree.caller(around))
        elif (row := self.tree.range_row(label, around, number)) is None:
            return None
        if kind == "optimizer":
            row.extra_repr = row.extra_repr or loaders.describe_optimizer(owner)
        if kind == "data":
            row.extra_repr = row.extra_repr or loaders.describe(owner)
            self.tell_steps(thread, row)
        return self._open(thread, row.stand_in(0, opaque=True) if thread.top[0].opaque else row)

    @guarded
    def open_pass(self) -> Token | None:
        """Begin a call of the autograd engine."""
        thread = self._thread()
        top = thread.top[0]
        row = self.tree.rows[top.index]
        if row is self.tree.root and (keys := thread.sections_around()):
            row = thread.sections[keys[-1]][0]
        return self._open(thread, row.stand_in(PASS, top.opaque))

    @guarded
    def see_loss(self, roots: Any, hooks: list[Any]) -> None:
        """Take note of the tensors from which a backward pass starts. It may add to `hooks`."""
        self.call_watch.before_backward(roots)
        if wait := self._thread().wait_for_device:
            graph.after_each_node(roots, functools.partial(wait, True), hooks)

    @guarded
    def waited(self, start: float) -> None:
        """Take note of a wait for other ranks that has just ended."""
        self._thread().waits += (start, clock.now())

    def leave_out_meetings(self, cell: clock.CellClock, end: float, *, alone: bool) -> None:
        """Take what nbprof spent on a closer look at calls, up to `end`, out of the modules' rows.

        If the main thread ran `alone`, the cell's clock stands still for it. A GPU or another
        thread works on meanwhile, and then it is the cell's own time.
        """
        for thread in self.thread_logs:
            readings = thread.meetings[:]
            del thread.meetings[: len(readings)]
            if alone and len(self.thread_logs) == 1 and not self.devices.met():
                cell.pause(*np.minimum(readings, end))
            elif readings:
                self.slow_s += sum(readings[1::2]) - sum(readings[::2])
                if thread is self.main and not self.devices.met():
                    thread.charge_to_cell(readings)

    def running_starts(self) -> list[float]:
        """When each running call and section began, on any thread."""
        return [
            call[1]
            for thread in self.thread_logs
            for call in (*thread.running(), *thread.sections.copy().values())
        ]

    def calls(
        self, cell: clock.CellClock, end: float, *, drain: list[ThreadLog], final: bool = False
    ) -> Events:
        """Every thread's calls. The logs in `drain` then forget those that have ended."""
        drained = set(map(id, drain))
        by_thread = [
            thread.calls(cell, end, drain=id(thread) in drained, final=final)
            for thread in self.thread_logs
        ]
        self.graphs_elsewhere |= any(thread.made_graph for thread in self.workers())
        self.thread_logs = [
            thread
            for thread in self.thread_logs
            if thread is self.main
            or thread.backlog
            or thread.waits
            or thread.python_thread.is_alive()
        ]
        return join(*by_thread)

    def workers(self) -> list[ThreadLog]:
        """The logs of the user's other threads, which Kineto does not follow."""
        return [thread for thread in self.thread_logs[1:] if not thread.is_engine]


def drain_waits(readings: list[float], cell: clock.CellClock, thread: int = MAIN_THREAD) -> Events:
    """Take the starts and ends, which come in turn, out of the list."""
    if not readings:
        return events(WAIT)
    taken = readings[:]
    del readings[: len(taken)]
    start, end = cell.convert(np.reshape(taken, (-1, 2))).T
    return from_columns(WAIT, thread=thread, start=start, end=end)
