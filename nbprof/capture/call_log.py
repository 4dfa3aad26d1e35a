"""The log of module calls, named ranges and backward passes, kept for each thread."""

from __future__ import annotations

import functools
import inspect
import math
import struct
import threading
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from torch import nn

from nbprof.attribution.recording import CALL, OPEN, WAIT, Events, events, from_columns, join
from nbprof.capture import torch_state
from nbprof.capture.clock import CellClock, now
from nbprof.capture.modules import shapes
from nbprof.capture.modules.models import Models
from nbprof.capture.modules.state_sizes import OptimizerSizes
from nbprof.capture.modules.structure import PASS, SILENT, LiveRow, source_of
from nbprof.capture.threads import Threads

#: A running call: its row, start, first sequence number, and the frame it was made from.
Frame = tuple[LiveRow, float, int, Any]
Token = tuple["Lane", Frame]
P = ParamSpec("P")
T = TypeVar("T")
_RECORD = struct.Struct("qddqq")
_MAX_CALLEES = 4096


class Lane:
    """One thread's running calls, and its log of those that have ended."""

    # The wrapper in C reads these where they lie.
    __slots__ = ("__dict__", "due", "log", "top")

    def __init__(self, thread: int, base: LiveRow) -> None:
        self.thread = thread
        self.python_thread = threading.current_thread()
        self.top: Frame = (base, 0, 0, None)
        #: For each call its row's code, start, end, and first and next sequence number.
        self.log = bytearray()
        #: The start and end of each wait for other ranks.
        self.waits: list[float] = []
        #: When the next call should stop to flush the log.
        self.due = math.inf
        self.flushed_seq = torch_state.next_seq()
        #: Ranges that were closed while something inside them was still open.
        self.closing: list[Frame] = []
        self.hooked: list[Token | None] = []

    def frames(self) -> list[Frame]:
        """The running calls, innermost first."""
        frames, frame = [], self.top
        while frame[3] is not None:
            frames.append(frame)
            frame = frame[3]
        return frames


def _shielded(
    method: Callable[Concatenate[CallLog, P], T],
) -> Callable[Concatenate[CallLog, P], T | None]:
    """Turn a fault in the method into a note, and its result into `None`."""

    @functools.wraps(method)
    def shielded(log: CallLog, /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return method(log, *args, **kwargs)
        except Exception as error:
            log.fault = log.fault or error
            return None

    return shielded


class CallLog:
    """Receives what torch's hooks report. Nothing here may raise into the user's code."""

    pack = staticmethod(_RECORD.pack)

    def __init__(self, models: Models, flush: Callable[[], None]) -> None:
        self.models, self.tree = models, models.tree
        self.threads = Threads()
        self.optimizers = OptimizerSizes()
        self._flush = flush
        self._lock = threading.RLock()
        #: The first fault in nbprof's own bookkeeping.
        self.fault: Exception | None = None
        #: Seconds spent meeting new modules.
        self.slow_s = 0.0
        #: Whether a thread other than the main one has recorded an autograd graph.
        self.graphs_elsewhere = False
        #: Has `lane` on each thread that has been seen.
        self.local = threading.local()
        self._lanes: list[Lane] = []
        self.main = self._lane()

    def _lane(self) -> Lane:
        lane: Lane | None = getattr(self.local, "lane", None)
        if lane is None:
            engine = bool(self._lanes) and torch_state.in_backward()
            base = self.tree.root.stand_in(PASS) if engine else self.tree.root
            with self._lock:
                lane = self.local.lane = Lane(self.threads.claim(fresh=not engine), base)
                self._lanes.append(lane)
        return lane

    @_shielded
    def meet_thread(self) -> Lane:
        """Make the calling thread's lane."""
        return self._lane()

    def _around(self, lane: Lane) -> list[LiveRow]:
        return [self.tree.rows[frame[0].index] for frame in lane.frames()]

    @_shielded
    def resolve(self, module: nn.Module, args: Any, kwargs: Any) -> LiveRow | None:
        """Find the row for a module that the running frame has not called before."""
        began = now()
        try:
            lane = self._lane()
            top = lane.top[0]
            row: LiveRow | None
            if torch_state.in_backward():
                # Recomputation goes to the row of the forward call.
                rows = self.models.structure.rows_of(module)
                row = next((row for row in rows if row.given is not None), None)
                if top.code < PASS:
                    return row
            else:
                with self._lock:
                    row = self.models.row_for(module, self.tree.caller(self._around(lane)))
            if row is None:
                return None
            if top.kind in ("root", "section") and row.varies is None:
                if row.given is None:
                    return row  # Not remembered, so that the second call comes here too.
                row.varies = shapes.sketch(args, kwargs) != row.given
            if len(top.callees) % _MAX_CALLEES == _MAX_CALLEES - 1:
                top.callees = {k: r for k, r in list(top.callees.items()) if r.module_id == k}
            top.callees[id(module)] = row
            return row
        finally:
            self.slow_s += now() - began

    @_shielded
    def reread(self, row: LiveRow) -> None:
        """Count the parameters that a lazy module has just made."""
        with self._lock:
            self.models.structure.read(row, row.ref())

    @property
    def reducer(self) -> int | None:
        """The row of a DistributedDataParallel wrapper that has run."""
        reducers = self.models.structure.reducers
        return next((row.index for row in reducers if row.given is not None), None)

    def backlog(self) -> int:
        """The main thread's calls and autograd nodes since the last drain. Ask on that thread."""
        return len(self.main.log) // _RECORD.size + torch_state.next_seq() - self.main.flushed_seq

    def overdue(self) -> float:
        """Flush the log if that is safe now, and return the time."""
        self._flush()
        return now()

    def _open(self, lane: Lane, row: LiveRow) -> Token:
        start = now()
        if start > lane.due:
            start = self.overdue()
        lane.top = (row, start, torch_state.next_seq(), lane.top)
        return lane, lane.top

    @_shielded
    def close(self, token: Token | None, is_call: bool = True) -> None:
        """End what one of the `open_` methods began."""
        if token is None:
            return
        lane, frame = token
        frame[0].uncounted += not is_call and frame[0].kind == "data"
        lane.closing.append(frame)
        while any(lane.top is waiting for waiting in lane.closing):
            row, start, seq, outer = frame = lane.top
            lane.closing = [waiting for waiting in lane.closing if waiting is not frame]
            lane.log += self.pack(row.code, start, now(), seq, torch_state.next_seq())
            lane.top = outer
            if row.kind == "optimizer":
                self.optimizers.stepped()

    @_shielded
    def open_range(self, label: str, optimizer: Any = None) -> Token | None:
        """Begin a `record_function` range, if it gets a row."""
        lane = self._lane()
        if torch_state.in_backward():
            return None
        with self._lock:
            row = self.tree.range_row(label, self._around(lane))
        if row is None:
            return None
        self.optimizers.watch(optimizer)
        return self._open(lane, row.stand_in(0, opaque=True) if lane.top[0].opaque else row)

    @_shielded
    def open_pass(self) -> Token:
        """Begin a call of the autograd engine."""
        lane = self._lane()
        top = lane.top[0]
        return self._open(lane, self.tree.rows[top.index].stand_in(PASS, top.opaque))

    @_shielded
    def open_compiled(self, function: Any, args: Any, kwargs: Any) -> Token | None:
        """Begin a call into a compiled module or function."""
        lane = self._lane()
        top = lane.top[0]
        if top.opaque:
            return None
        function = inspect.unwrap(function, stop=_is_module_or_method)
        name = getattr(function, "__name__", type(function).__name__)
        module = getattr(function, "__self__", args[0] if args and name == "forward" else function)
        running = top.ref()
        is_forward = name in ("forward", "_call_impl", "_wrapped_call_impl", "__call__")
        row: LiveRow | None
        if running is not None and (
            torch_state.sealed_kind(type(running)) or (running is module and is_forward)
        ):
            row, mark = top, SILENT
        elif isinstance(module, nn.Module) and (is_forward or module is function):
            row, mark = self.resolve(module, args, kwargs), 0
        else:
            row, mark = self._function_row(lane, name, function), 0
        if row is None:
            return None
        if row.given is None:
            row.given = shapes.sketch(args, kwargs)
        row.kind, row.sealed = "compiled", True
        return self._open(lane, row.stand_in(mark, opaque=True))

    def _function_row(self, lane: Lane, name: str, function: Any) -> LiveRow | None:
        source = source_of(function)
        if torch_state.in_backward():
            return next((r for r in self.tree.rows if r.sealed and r.source == source), None)
        with self._lock:
            caller = self.tree.caller(self._around(lane))
            row: LiveRow = self.tree.child(caller, name, "function", "compiled")
        row.source = source
        return row

    @_shielded
    def enter_module(self, module: nn.Module, args: Any) -> None:
        """Begin a module call that a global hook reported."""
        lane = self._lane()
        lane.hooked.append(None)
        if not lane.top[0].opaque and (row := self.resolve(module, args, {})):
            if row.given is None:
                row.given = shapes.sketch(args)
            lane.hooked[-1] = self._open(lane, row)

    @_shielded
    def leave_module(self, _module: nn.Module, output: Any) -> None:
        """End the call that `enter_module` began."""
        hooked = self._lane().hooked
        if token := hooked and hooked.pop():
            self.close(token)
            row = token[1][0]
            row.returned = row.returned or shapes.sketch(output)

    @_shielded
    def waited(self, start: float) -> None:
        """Take note of a wait for other ranks that has just ended."""
        self._lane().waits += (start, now())

    def calls(self, clock: CellClock, end: float, *, drain: bool, final: bool = False) -> Events:
        """The calls since the last drain, with running ones open or, if `final`, ended."""
        parts = []
        for lane in self._lanes[:]:
            running = lane.frames()
            values = lane.log[:]
            if drain:
                del lane.log[: len(values)]
            ended = len(values) // _RECORD.size
            latest = _RECORD.unpack_from(values, -_RECORD.size)[-1] if values else 0
            seq = max(lane.flushed_seq, latest, *(frame[2] for frame in running))
            if lane.python_thread is threading.current_thread():
                seq = torch_state.next_seq()
            for row, start, first_seq, _ in running:
                values += self.pack(row.code, start, end, first_seq, seq)
            # A call of no length gives the cell the nodes that were made outside any other.
            values += self.pack(0, clock.origin - 1, clock.origin - 1, lane.flushed_seq, seq)
            table = np.frombuffer(values, dtype=np.int64).reshape(-1, _RECORD.size // 8)
            table[:, 1:3] = clock.convert(np.minimum(table.view(np.float64)[:, 1:3], end))
            table[:, 3:] = np.maximum(table[:, 3:], lane.flushed_seq)
            if not final:
                table[ended:-1, 2] = OPEN
            # Reversed, an outer call comes before the inner ones that it ties with.
            code, start, stop, first, last = table[table[:, 0] < SILENT][::-1].T
            parts.append(
                from_columns(
                    CALL,
                    thread=lane.thread,
                    row=code % PASS,
                    start=start,
                    end=stop,
                    first_seq=first,
                    end_seq=last,
                    is_pass=code // PASS,
                )
            )
            if drain:
                self.graphs_elsewhere |= lane is not self.main and seq > lane.flushed_seq
                lane.flushed_seq = seq
                if not (lane.log or running or lane.python_thread.is_alive()):
                    self._lanes.remove(lane)
        return join(*parts)

    def collectives(self, clock: CellClock) -> Events:
        """Drain the waits for other ranks."""
        waits = events(WAIT)
        for lane in self._lanes[:]:
            if taken := lane.waits[:]:
                del lane.waits[: len(taken)]
                start, end = clock.convert(np.reshape(taken, (-1, 2))).T
                waits = join(waits, from_columns(WAIT, thread=lane.thread, start=start, end=end))
        return waits


def _is_module_or_method(function: Any) -> bool:
    return isinstance(getattr(function, "__self__", function), nn.Module)
