"""One numbering for the threads that Python, Kineto and the GPU's tracer each name differently."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np

from nbprof.attribution.recording import UNKNOWN, Ints

_HANDLE_BITS = 0xFFFFFFFF
# By pthread handle, the system's ids of the threads that have run a capture. Kineto goes on
# translating a handle into such an id after the thread has ended, and after the capture has.
_recorded_on: defaultdict[int, set[int]] = defaultdict(set)


class _Holder(NamedTuple):
    """A thread that has had a pthread handle since this reading of `time.perf_counter_ns`."""

    since_ns: int
    number: int


class Threads:
    """Numbers threads in order of appearance.

    CUPTI names a thread by 32 bits of its pthread handle, and the C library gives the handle of an
    ended thread to the next one. So such a name stands for a thread only together with a time.
    """

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._holders: dict[int, list[_Holder]] = {}
        self._next = count()
        #: Called on each thread that claims a number.
        self.on_claim: Callable[[], None] = lambda: None

    def of(self, system_id: int) -> int:
        """The number of the thread that the operating system knows by this id."""
        if system_id not in self._numbers:
            self._numbers[system_id] = next(self._next)
        return self._numbers[system_id]

    def numbers(self, system_ids: Ints) -> Ints:
        """The same for many ids. `UNKNOWN` stays as it is."""
        if not len(system_ids) or (system_ids == system_ids[0]).all():
            distinct, index = system_ids[:1], np.zeros(len(system_ids), np.int64)
        else:
            distinct, index = np.unique(system_ids, return_inverse=True)
        numbers = [UNKNOWN if known == UNKNOWN else self.of(known) for known in distinct.tolist()]
        return np.array(numbers, dtype=np.int64)[index]

    def at(self, name: int, readings_ns: Ints) -> Ints:
        """The numbers of the threads that the tracer called `name` at these times."""
        if name not in self._holders:
            return np.full(len(readings_ns), self.of(name))
        since, numbers = np.array(self._holders[name][:], dtype=np.int64).T
        found: Ints = numbers[(since.searchsorted(readings_ns, "right") - 1).clip(min=0)]
        return found

    def forget_earlier_holders(self) -> None:
        """Call this once all launches so far have been placed."""
        for holders in list(self._holders.values()):
            del holders[:-1]

    def claim(self, fresh: bool) -> int:
        """Number the calling thread. A `fresh` one does not inherit from a dead thread's id."""
        system_id, handle = threading.get_native_id(), threading.get_ident()
        if not self._numbers:
            _recorded_on[handle & _HANDLE_BITS].add(system_id)
        if fresh:
            self._numbers.pop(system_id, None)
        self.on_claim()
        return self._hold(system_id, handle, time.perf_counter_ns())

    def meet(self, system_id: int, handle: int, since_ns: int) -> None:
        """Number a thread that was seen from outside, unless it has claimed a number."""
        if system_id not in self._numbers:
            self._hold(system_id, handle, since_ns)

    def _hold(self, system_id: int, handle: int, since_ns: int) -> int:
        handle, holder = handle & _HANDLE_BITS, _Holder(since_ns, self.of(system_id))
        # Versions of Kineto differ in what they make of the handle's highest bit.
        signed = handle - (handle >> 31 << 32)
        for name in {handle, signed, abs(signed), *_recorded_on.get(handle, ())}:
            self._holders[name] = sorted([*self._holders.get(name, ()), holder])
        return holder.number
