"""The two ways in which Python reports lines. Each passes them on to a `LineLog`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType, FrameType
from typing import Any

from nbprof.capture.backend.torch_state import hidden_from_dynamo, skipped_by_dynamo
from nbprof.capture.lines.log import Followed, LineLog
from nbprof.capture.python_stack import local_variables, outward
from nbprof.capture.weak_map import WeakMap

#: `sys.monitoring`, from Python 3.12 on.
monitoring: Any = getattr(sys, "monitoring", None)
# The tool numbers that Python does not set aside for debuggers, coverage, cProfile or optimizers.
_FREE_TOOLS = (4, 3)


class Monitor:
    """Uses `sys.monitoring`, which serves several tools and costs other code nothing."""

    TAKEN = "other tools hold all of sys.monitoring's free places"

    def __init__(self, log: LineLog) -> None:
        self._log = log
        self._tool: int | None = None
        self._watched: WeakMap[CodeType, None] = WeakMap()
        # By the code's `id` and the jump's offset. Holding the code keeps that `id` its own.
        self._one_line_loops: dict[tuple[int, int], CodeType] = {}

    def start(self, running: list[FrameType]) -> bool:
        """Returns whether it could."""
        self._tool = next((tool for tool in _FREE_TOOLS if monitoring.get_tool(tool) is None), None)
        if self._tool is None:
            return False
        monitoring.use_tool_id(self._tool, "nbprof")
        for event, callback in self._callbacks().items():
            monitoring.register_callback(self._tool, event, callback)
        self._log.begin(running)
        for frame in running:
            self._watch(frame.f_code)
        events = monitoring.events
        starts = events.PY_START | events.PY_RESUME | events.PY_THROW
        monitoring.set_events(self._tool, starts | events.PY_UNWIND)
        self.reconsider()
        return True

    def reconsider(self) -> None:
        """Hear again of the functions that were ignored."""
        monitoring.restart_events()

    def join(self) -> None:
        """Report this thread too."""

    def aside(self) -> AbstractContextManager[None]:
        """Keep out of a block of nbprof's own work, which it would slow down."""
        return nullcontext()

    def was_displaced(self) -> bool:
        """Whether something else has ended the main thread's reports."""
        return False

    def stop(self) -> None:
        monitoring.set_events(self._tool, 0)
        for code in self._watched.living():
            monitoring.set_local_events(self._tool, code, 0)
        for event in self._callbacks():
            monitoring.register_callback(self._tool, event, None)
        monitoring.free_tool_id(self._tool)
        self._one_line_loops.clear()

    def _callbacks(self) -> dict[int, Callable[..., Any]]:
        events = monitoring.events
        return {
            events.PY_START: self._on_start,
            events.PY_RESUME: self._on_start,
            events.PY_THROW: self._on_throw,
            events.LINE: self._log.on_line,
            events.JUMP: self._on_jump,
            events.PY_RETURN: self._log.on_end,
            events.PY_YIELD: self._log.on_end,
            events.PY_UNWIND: self._log.on_end,
        }

    @hidden_from_dynamo
    def _watch(self, code: CodeType) -> None:
        events = monitoring.events
        self._watched.put(code, None)
        wanted = events.LINE | events.JUMP | events.PY_RETURN | events.PY_YIELD
        monitoring.set_local_events(self._tool, code, wanted)

    @skipped_by_dynamo
    def _on_start(self, code: CodeType, _offset: int) -> Any:
        if code.co_filename in self._log.scope.ignored:
            return monitoring.DISABLE
        if self._log.enter(sys._getframe(1)) and not monitoring.get_local_events(self._tool, code):
            self._watch(code)
        return None

    @skipped_by_dynamo
    def _on_jump(self, code: CodeType, source: int, target: int) -> Any:
        """A loop that stays on one line gives no LINE event when it begins that line again."""
        frame = sys._getframe(1)
        if (id(code), source) not in self._one_line_loops:
            if target > source or _line_at(code, target) != frame.f_lineno:
                return monitoring.DISABLE
            self._one_line_loops[id(code), source] = code
        self._log.on_line(code, frame.f_lineno, frame)
        return None

    @skipped_by_dynamo
    def _on_throw(self, code: CodeType, _offset: int, _error: BaseException) -> None:
        if code.co_filename not in self._log.scope.ignored and self._log.enter(sys._getframe(1)):
            self._watch(code)


@hidden_from_dynamo
def _line_at(code: CodeType, offset: int) -> int | None:
    return next((line for start, end, line in code.co_lines() if start <= offset < end), None)


class Trace:
    """Uses `sys.settrace`, which hears of every call, and serves one tool on each thread."""

    TAKEN = "a debugger or a coverage tool was tracing, and before Python 3.12 only one tool can"

    def __init__(self, log: LineLog) -> None:
        self._log, self._ignored = log, log.scope.ignored
        self._running = False
        self._threads_aside: set[int] = set()

    def start(self, running: list[FrameType]) -> bool:
        if sys.gettrace() is not None:
            return False
        for frame, followed in zip(running, self._log.begin(running), strict=True):
            frame.f_trace = followed.on_event
        self._running = True
        self.join()
        return True

    def reconsider(self) -> None:
        pass

    def join(self) -> None:
        if sys.gettrace() is None and threading.get_ident() not in self._threads_aside:
            sys.settrace(self._on_call)

    @contextmanager
    def aside(self) -> Iterator[None]:
        if sys.gettrace() != self._on_call:
            yield
            return
        try:
            sys.settrace(None)
            self._threads_aside.add(threading.get_ident())
            yield
        finally:
            self._threads_aside.discard(threading.get_ident())
            if self._running:
                self.join()

    def was_displaced(self) -> bool:
        return sys.gettrace() != self._on_call and threading.get_ident() not in self._threads_aside

    def stop(self) -> None:
        self._running = False
        self._ignored.clear()  # So that the other threads notice.
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        for frame in outward(sys._getframe(1)):
            if isinstance(getattr(frame.f_trace, "__self__", None), Followed):
                frame.f_trace = None
                local_variables(frame)  # Drops the copy that Python 3.10 makes at each line.

    @skipped_by_dynamo
    def _on_call(self, frame: FrameType, _event: str, _arg: object) -> Any:
        if frame.f_code.co_filename in self._ignored:
            return None
        if self._running:
            return (followed := self._log.enter(frame)) and followed.on_event
        if self._log.has_ended:
            sys.settrace(None)  # Only a thread itself can do this.
        return None


def tracer_for(log: LineLog) -> Monitor | Trace:
    return Monitor(log) if monitoring else Trace(log)
