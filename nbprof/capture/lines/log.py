"""Logs each change of the line that a thread is on."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from types import CodeType, FrameType
from typing import Any

import numpy as np

from nbprof.attribution.lines.callers import caller_of
from nbprof.attribution.lines.owners import BACKWARD, NO_LINE, Site, Sites, home_of
from nbprof.attribution.recording import LINE, Events, events, from_columns, join
from nbprof.attribution.rows import RowTree
from nbprof.capture import clock
from nbprof.capture.backend.torch_state import (
    hidden_from_dynamo,
    in_backward,
    next_seq,
    skipped_by_dynamo,
)
from nbprof.capture.call_log import CallLog
from nbprof.capture.guard import came_from_signal
from nbprof.capture.lines.scope import Scope
from nbprof.capture.modules.structure import PASS, LiveRow
from nbprof.capture.thread_log import LINE_RECORD, ThreadLog

#: A loop that calls no module stops to flush once its thread has logged this many bytes.
CROWDED_BYTES = 2**20
_RESUMES = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_pack = LINE_RECORD.pack


class _Function:
    """A function as it runs in one row. A muted one, and all that it calls, claims nothing."""

    def __init__(self, code: CodeType, home: int, muted: bool) -> None:
        self.place = code.co_filename, code.co_name, code.co_firstlineno
        self.home, self.muted = home, muted
        #: By the mark that was on when it was called.
        self.marks: dict[int, _Marks] = {}


class _Marks(dict[int, int]):
    """A function's marks by line number, for the calls of its home from the site `caller`."""

    def __init__(self, caller: int) -> None:
        self.caller = caller


class _Stack:
    """The followed frames of one thread."""

    @skipped_by_dynamo
    def __init__(self, log: LineLog, thread: ThreadLog) -> None:
        self.log, self.thread = log, thread
        self.top: Followed | None = None


class Followed:
    """A running function. It knows its frame by `id`, so as to keep no tensor alive."""

    __slots__ = (
        "call",
        "function",
        "id",
        "line",
        "mark",
        "marks",
        "offset",
        "offsets",
        "outer",
        "stack",
    )

    @skipped_by_dynamo
    def __init__(self, frame: FrameType, function: _Function, stack: _Stack, call: Any) -> None:
        self.id, self.function, self.stack, self.call = id(frame), function, stack, call
        self.outer = outer = stack.top
        self.mark: int = outer.mark if outer else NO_LINE
        self.marks = function.marks.get(self.mark) or stack.log.first_call(function, self.mark)
        #: The latest line, where in the bytecode it began, and the same for each line so far.
        self.line = self.offset = -1
        self.offsets: dict[int, int] = {}
        stack.top = self

    @skipped_by_dynamo
    def on_event(self, frame: FrameType, event: str, number: Any) -> None:
        """Take a "line", or a "return" of any kind. It has the form of a local trace function."""
        stack = self.stack
        records = stack.thread.lines
        try:
            if event == "return":
                mark = self.outer.mark if self.outer else NO_LINE
                stack.top = self.outer
                if mark != self.mark:
                    if wait := stack.thread.wait_for_device:
                        wait(False)
                    records += _pack(mark, clock.now(), next_seq(), False)
                if frame.f_trace == self.on_event:
                    frame.f_trace = None  # A generator or a traceback may outlive the capture.
            elif event != "exception" and not (function := self.function).muted:
                number = number or frame.f_lineno
                mark = self.marks.get(number) or stack.log.first_mark(function, self.marks, number)
                # A statement over several lines comes back to them further on, which is no hit.
                offset = frame.f_lasti
                loops = offset <= self.offset or number == self.line
                is_hit = event == "line" and (loops or offset <= self.offsets.get(number, offset))
                self.mark, self.line = mark, number
                self.offset = self.offsets[number] = offset
                if wait := stack.thread.wait_for_device:
                    wait(False)
                if (now := clock.now()) > stack.thread.next_reading:
                    now = stack.thread.take_readings(now)
                records += _pack(mark, now, next_seq(), is_hit)
                if len(records) > CROWDED_BYTES:
                    stack.log.make_room(stack.thread)
        except Exception as error:
            stack.log.fault(error)


class LineLog:
    """Receives what a tracer reports. Nothing here may raise into the user's code.

    `on_due` is called, between lines, on a thread that has logged many and is due for a flush.
    """

    def __init__(self, log: CallLog, sites: Sites, on_due: Callable[[ThreadLog], None]) -> None:
        self._log, self._sites, self._on_due = log, sites, on_due
        self.scope = Scope(log.tree)
        #: How many changes of line have been drained.
        self.changes = 0
        self._local = threading.local()
        # By row code and place. `None` is a function that is not followed there.
        self._functions: dict[tuple[int, str, str, int], _Function | None] = {}
        self._ran_forward: set[tuple[str, str, int]] = set()
        # By place, home and caller.
        self._marks: dict[tuple[tuple[str, str, int], int, int], _Marks] = {}

    def begin(self, running: list[FrameType]) -> list[Followed]:
        """Start on the main thread, in these frames of the user's, given outermost first."""
        self._local = threading.local()
        stack = self._local.stack = _Stack(self, self._log.main)
        functions = (_Function(frame.f_code, RowTree.ROOT_INDEX, False) for frame in running)
        return [Followed(*pair, stack, None) for pair in zip(running, functions, strict=True)]

    @property
    def has_ended(self) -> bool:
        """Whether the whole capture is over."""
        return self._log.ended

    def end(self) -> None:
        """Follow no thread any longer."""
        self._local = threading.local()
        for thread in self._log.thread_logs:
            if thread.lines:
                seq = _last(thread)[2] if _is_elsewhere(thread) else next_seq()
                thread.lines += _pack(NO_LINE, clock.now(), seq, False)

    def disown_last(self) -> None:
        """Let the main thread's latest line claim nothing from its latest start on."""
        main = self._log.main
        if main.lines:
            main.lines[-LINE_RECORD.size :] = _pack(NO_LINE, *_last(main)[1:3], False)

    @skipped_by_dynamo
    def enter(self, frame: FrameType) -> Followed | None:
        """A function starts, or a generator goes on. Returns what to tell of its lines, if any."""
        try:
            stack: _Stack | None = getattr(self._local, "stack", None)
            if stack is None:
                if (thread := getattr(self._log.local, "log", None)) is None:
                    return None  # It has called no module.
                stack = self._local.stack = _Stack(self, thread)
            call, outer, code = stack.thread.top, stack.top, frame.f_code
            row = call[0]
            if row.opaque or (outer and outer.call is call and outer.function.muted):
                return None
            if call[3] is None and not row.code and stack.thread is not self._log.main:
                return None  # A worker's time between its calls belongs to no row.
            key = row.code, code.co_filename, code.co_name, code.co_firstlineno
            try:
                function = self._functions[key]
            except KeyError:
                function = self._functions[key] = self._meet(frame, row)
            if function is None:
                return None
            followed = Followed(frame, function, stack, call)
            if code.co_flags & _RESUMES and (frame.f_lineno or 0) > code.co_firstlineno:
                followed.on_event(frame, "resume", None)
        except Exception as error:
            self.fault(error)
            return None
        return followed

    @skipped_by_dynamo
    def on_line(self, _code: CodeType, number: int, frame: FrameType | None = None) -> None:
        """For `sys.monitoring`, which also reports frames of followed code that `enter` refused."""
        stack, frame = getattr(self._local, "stack", None), frame or sys._getframe(1)
        if stack and (top := stack.top) and top.id == id(frame):
            top.on_event(frame, "line", number)

    @skipped_by_dynamo
    def on_end(self, _code: CodeType, _offset: int, _value: object) -> None:
        """As `on_line`, for a function that returns, yields or raises."""
        stack, frame = getattr(self._local, "stack", None), sys._getframe(1)
        if stack and (top := stack.top) and top.id == id(frame):
            top.on_event(frame, "return", None)

    @hidden_from_dynamo
    def _meet(self, frame: FrameType, row: LiveRow) -> _Function | None:
        code = frame.f_code
        in_pass = row.code >= PASS
        # An operator is one line, also where a tensor subclass carries it out in Python.
        muted = code.co_name == "__torch_dispatch__"
        function = _Function(code, BACKWARD if in_pass else home_of(row), muted)
        if in_pass and function.place in self._ran_forward:
            return function  # It is being recomputed.
        if not self.scope.includes(frame, row):
            return None
        if in_pass:
            # A custom `backward` or a hook is the work of the forward line that made its node.
            function.muted = True
        elif not in_backward():
            self._ran_forward.add(function.place)
        return function

    @hidden_from_dynamo
    def first_call(self, function: _Function, running: int) -> _Marks:
        if running in function.marks:
            return function.marks[running]
        if function.marks and in_backward():
            # Recomputation is for the line that made the call in forward.
            marks = next(reversed(function.marks.values()))
        else:
            caller = caller_of(self._sites, function.home, Sites.number(running))
            marks = self._marks.setdefault((function.place, function.home, caller), _Marks(caller))
        return function.marks.setdefault(running, marks)

    @hidden_from_dynamo
    def first_mark(self, function: _Function, marks: _Marks, number: int) -> int:
        if not number:
            return NO_LINE  # An empty module runs a line 0.
        with self._log.lock:
            if number not in marks:
                site = Site(*function.place, number, function.home, marks.caller)
                marks[number] = self._sites.mark(site)
        return marks[number]

    @hidden_from_dynamo
    def make_room(self, thread: ThreadLog) -> None:
        if clock.now() > thread.due:
            with self._log.lock:
                if not self._log.ended:
                    self._on_due(thread)

    @hidden_from_dynamo
    def fault(self, error: Exception) -> None:
        if came_from_signal(error):
            raise error
        self._log.faults.record("lines", error)

    def read(self, cell: clock.CellClock, end: float, *, drain: list[ThreadLog]) -> Events:
        """Every thread's changes of line. The logs in `drain` then keep only their last."""
        parts = [events(LINE)]
        for thread in sorted({*drain, *self._log.thread_logs}, key=lambda thread: thread.number):
            if not (values := thread.lines[:]):
                continue
            if thread in drain:
                last = LINE_RECORD.unpack_from(values, -LINE_RECORD.size)
                thread.lines[: len(values)] = _pack(*last[:3], False)
                self.changes += len(values) // LINE_RECORD.size - 1
            mark, _, seq, hit = np.frombuffer(values, np.int64).reshape(-1, 4).T
            time = cell.convert(np.minimum(np.frombuffer(values, np.float64)[1::4], end))
            parts.append(
                from_columns(LINE, thread=thread.number, time=time, seq=seq, mark=mark, hit=hit)
            )
        return join(*parts)


def _last(thread: ThreadLog) -> tuple[Any, ...]:
    return LINE_RECORD.unpack(thread.lines[-LINE_RECORD.size :])


def _is_elsewhere(thread: ThreadLog) -> bool:
    return thread.python_thread is not threading.current_thread()
