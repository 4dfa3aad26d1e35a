"""One numbering for the threads that Python, Kineto and the GPU driver each name differently."""

from __future__ import annotations

import threading
from itertools import count


class Threads:
    """Numbers threads in order of appearance."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._next = count()

    def of(self, system_id: int) -> int:
        """The number of the thread that the operating system knows by this id."""
        if system_id not in self._numbers:
            self._numbers[system_id] = next(self._next)
        return self._numbers[system_id]

    def claim(self, fresh: bool) -> int:
        """Number the calling thread. A `fresh` one does not inherit from a dead thread's id."""
        system_id = threading.get_native_id()
        if fresh:
            self._numbers.pop(system_id, None)
        number = self.of(system_id)
        # Launches from a thread that Kineto has not met carry 32 bits of its pthread handle.
        handle = threading.get_ident() & 0xFFFFFFFF
        signed = handle - (handle >> 31 << 32)
        self._numbers.update(dict.fromkeys((handle, signed, abs(signed)), number))
        return number
