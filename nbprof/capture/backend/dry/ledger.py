"""The blocks that a run would have allocated, and the operators that it would have run."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from nbprof.attribution.memory.block_roles import rounded
from nbprof.attribution.ops.work.single import Work
from nbprof.attribution.recording import HOST
from nbprof.capture import clock

#: Made-up addresses begin above every real one, and below the bits that hold a device's index.
_FIRST_ADDRESS = 2**52


class Change(NamedTuple):
    """An allocation or, with a negative size, a release. `thread` is the system's id."""

    thread: int
    time: float
    size: int
    address: int
    device: int


class Operation(NamedTuple):
    thread: int
    start: float
    end: float
    name: str
    work: Work


class Ledger:
    """Any thread may append to its lists."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.operations: list[Operation] = []
        self.is_open = True
        #: Whether anything has been on the GPU.
        self.has_gpu = False
        #: The bytes that are on the GPU, and the most that have been.
        self.gpu_bytes = self.gpu_peak_bytes = 0
        self._next_address = _FIRST_ADDRESS
        self._lock = threading.RLock()

    def reserve(self, size: int) -> int:
        """An address that no other live block has."""
        with self._lock:
            address = self._next_address
            self._next_address = _FIRST_ADDRESS + (address + size + 1) % (8 * _FIRST_ADDRESS)
        return address

    def log(self, block: Block, sign: int) -> None:
        if not (self.is_open and block.size) or block.device == "meta":
            return
        size, on_gpu = sign * rounded(block.size, block.device), block.device == "cuda"
        if on_gpu:
            self.has_gpu = True
            self.gpu_bytes += size
            self.gpu_peak_bytes = max(self.gpu_peak_bytes, self.gpu_bytes)
        if not block.is_older:
            where = block.address, 0 if on_gpu else HOST
            self.changes.append(Change(threading.get_native_id(), clock.now(), size, *where))


class Block:
    """The memory that a storage would have. It is released when the storage is.

    `device` is "cpu", "cuda" or "meta". One that `is_older` than the run is not logged.
    """

    def __init__(self, ledger: Ledger, size: int, device: str, *, is_older: bool = False) -> None:
        self.ledger, self.size, self.device, self.is_older = ledger, size, device, is_older
        self.address = ledger.reserve(size)
        #: A real storage with its contents, if they are known.
        self.values: Any = None
        #: Whether `values` are the user's own, and so must never be written.
        self.is_borrowed = False
        #: Whether `values` follow from a guess.
        self.is_assumed = False
        ledger.log(self, 1)

    def __del__(self) -> None:
        self.ledger.log(self, -1)

    def reallocate(self, size: int, device: str) -> None:
        """Become another block, as a storage does that grows or moves."""
        self.ledger.log(self, -1)
        self.values = self.values if size == self.size else None
        self.size, self.device, self.is_older = size, device, False
        self.address = self.ledger.reserve(size)
        self.ledger.log(self, 1)
