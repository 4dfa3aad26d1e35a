"""One thread's running calls, and its log of those that have ended."""

from __future__ import annotations

import itertools
import math
import struct
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from nbprof.attribution.recording import CALL, OPEN, Events, from_columns
from nbprof.capture import clock
from nbprof.capture.backend import torch_state
from nbprof.capture.modules.structure import PASS, SILENT, LiveRow

#: A running call: its row, start, first sequence number, and the call that it was made from.
Call = tuple[LiveRow, float, int, Any]
#: An ended call: its row's code, start, end, and first and next sequence number.
RECORD = struct.Struct("qddqq")
#: A change of line: its mark, time and next sequence number, and whether it is a hit.
LINE_RECORD = struct.Struct("qdqq")
#: Readings are taken no more often than this. A scheduler's turn is longer, so one follows every
#: wait for a core at once, and tells its row.
READING_INTERVAL_S = 0.001
# Lines cost Kineto nothing, so this many weigh as much as one call.
_LINES_PER_CALL = 4

# The keys of the sections round the running code. Each asyncio task has its own value.
_around: ContextVar[tuple[int, ...]] = ContextVar("nbprof_sections", default=())
_keys = itertools.count()


class ThreadLog:
    """Only its own thread adds to it. Any thread may read it."""

    pack_call = RECORD.pack

    def __init__(self, number: int, base: LiveRow, is_engine: bool) -> None:
        self.number = number
        self.python_thread = threading.current_thread()
        #: Autograd's thread for a device, which runs nothing but backward passes.
        self.is_engine = is_engine
        self.top: Call = (base, 0, 0, None)
        #: `RECORD`s, one after another.
        self.records = bytearray()
        #: `LINE_RECORD`s, with `lines=True`.
        self.lines = bytearray()
        #: The next call after this time stops to see whether a flush is due.
        self.due = math.inf
        #: The next change of row or line after this time has `take_readings` called.
        self.next_reading = math.inf
        #: Each reads one of the system's counters for the thread, and moves `next_reading` on.
        #: Its argument is when the row or the line came to an end.
        self.readers: list[Callable[[float], None]] = []
        #: Seconds spent in them.
        self.reading_s = 0.0
        #: Called before each change of row or line, if a device must be waited for there. Its
        #: argument tells whether the device's error may be raised.
        self.wait_for_device: Callable[[bool], None] | None = None
        #: Open sections by key. They are apart from the calls, since those of tasks overlap.
        self.sections: dict[int, Call] = {}
        #: The start and end of each wait for other ranks.
        self.waits: list[float] = []
        #: The start and end of each stretch in which nbprof took a closer look at a call,
        #: as it does at a row's first one and at each from outside any module.
        self.meetings: list[float] = []
        self.flushed_seq = torch_state.next_seq()
        self.made_graph = False

    @property
    def backlog(self) -> int:
        """How many calls have ended since the last drain, with lines counted in."""
        lines = len(self.lines) // LINE_RECORD.size
        return len(self.records) // RECORD.size + lines // _LINES_PER_CALL

    def running(self) -> list[Call]:
        """The running calls, innermost first."""
        calls, call = [], self.top
        while call[3] is not None:
            calls.append(call)
            call = call[3]
        return calls

    def _now(self) -> float:
        if self.wait_for_device:
            self.wait_for_device(False)
        now = clock.now()
        return self.take_readings(now) if now > self.next_reading else now

    @torch_state.hidden_from_dynamo
    def take_readings(self, changed_at: float) -> float:
        """Call the readers, and return the time."""
        began = clock.now()
        for read in self.readers:
            read(changed_at)
        now = clock.now()
        self.reading_s += now - began
        return now

    def push(self, row: LiveRow) -> Call:
        """Begin a call."""
        self.top = (row, self._now(), torch_state.next_seq(), self.top)
        return self.top

    def pop(self, call: Call) -> None:
        """End a call, and any that an interrupt left open inside it."""
        running = self.running()
        depth = next((at for at, other in enumerate(running) if other is call), -1)
        for inner in running[: depth + 1]:
            self.top = inner[3]
            self.append(inner)

    def append(self, call: Call) -> None:
        """Log a call that ends now."""
        row, start, seq, _ = call
        self.records += RECORD.pack(row.code, start, self._now(), seq, torch_state.next_seq())

    def charge_to_cell(self, readings: list[float]) -> None:
        """Log the stretches whose starts and ends these are, in turn, as the root row's."""
        pairs = zip(readings[::2], readings[1::2], strict=True)
        self.records[:0] = b"".join(RECORD.pack(0, start, end, 0, 0) for start, end in pairs)

    def sections_around(self) -> tuple[int, ...]:
        """The keys of the open sections that the running task is in, outermost first."""
        return tuple(key for key in _around.get() if key in self.sections)

    def open_section(self, row: LiveRow) -> int:
        key = next(_keys)
        _around.set((*self.sections_around(), key))
        self.sections[key] = (row, self._now(), torch_state.next_seq(), None)
        return key

    def close_section(self, key: int) -> Call | None:
        if section := self.sections.pop(key, None):
            self.append(section)
        return section

    def calls(self, cell: clock.CellClock, end: float, *, drain: bool, final: bool) -> Events:
        """The calls since the last drain, with running ones open or, if `final`, ended."""
        # Read first, a call that ends meanwhile is not taken both as ended and as running.
        values = self.records[:]
        running = self.running() + list(self.sections.values())[::-1]
        ended = len(values) // RECORD.size
        latest = RECORD.unpack_from(values, -RECORD.size)[-1] if values else 0
        seq = max(self.flushed_seq, latest, *(call[2] for call in running))
        if self.python_thread is threading.current_thread():
            seq = torch_state.next_seq()
        if drain:
            del self.records[: len(values)]
        for row, start, first_seq, _ in running:
            values += RECORD.pack(row.code, start, end, first_seq, seq)
        # A call of no length gives the cell the nodes that were made outside any other.
        values += RECORD.pack(0, cell.origin - 1, cell.origin - 1, self.flushed_seq, seq)
        table = np.frombuffer(values, dtype=np.int64).reshape(-1, RECORD.size // 8)
        table[:, 1:3] = cell.convert(np.minimum(table.view(np.float64)[:, 1:3], end))
        table[:, 3:] = np.maximum(table[:, 3:], self.flushed_seq)
        if not final:
            table[ended:-1, 2] = OPEN
        if drain:
            self.made_graph |= seq > self.flushed_seq
            self.flushed_seq = seq
        # Reversed, an outer call comes before the inner ones that it ties with.
        code, start, stop, first, last = table[table[:, 0] < SILENT][::-1].T
        return from_columns(
            CALL,
            thread=self.number,
            row=code % PASS,
            start=start,
            end=stop,
            first_seq=first,
            end_seq=last,
            is_pass=code // PASS,
        )
