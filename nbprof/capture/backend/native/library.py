"""Calls recorder.cpp, and reads its events into arrays."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch  # noqa: F401  The library needs torch's own to be loaded.

from nbprof.attribution.ops.work.nesting import SPAN
from nbprof.attribution.ops.work.operands import Arguments, Operand, Shape
from nbprof.attribution.recording import MEMORY, NODE, Events, Ints, event_type, events
from nbprof.capture.backend.kineto.device_work import KINETO_EVENT
from nbprof.capture.backend.native import build

#: A thread's id in the system, its pthread handle, and when it first logged.
THREAD = event_type("id handle since")

_CHANNELS = 6
_WORD = 8
_INTEGER, _FLOAT, _TENSOR, _TENSORS, _NUMBERS = range(1, 6)
# Values of `c10::Layout`.
_STRIDED, _SPARSE_LAYOUTS = 0, (1, 2, 4, 5, 6)


class Taken(NamedTuple):
    """Events with the system's ids of threads, and times by `Library.now`."""

    threads: Events
    nodes: Events
    #: Their `name` is an index into `signatures`.
    ops: Events
    blocks: Events
    #: Each is a name, a zero byte, and any arguments.
    signatures: list[bytes]
    #: Their times are Unix times, and their `name` is an index into `signatures`.
    kineto_events: Events

    def name(self, signature: int) -> str:
        return self.signatures[signature].partition(b"\0")[0].decode(errors="replace")


class Library:
    def __init__(self, path: Path) -> None:
        # It keeps the GIL, so that no other thread of Python's runs in the middle of a start.
        self._c = c = ctypes.PyDLL(str(path))
        for function in (c.nbprof_can_watch, c.nbprof_stop_kineto, c.nbprof_take):
            function.restype = ctypes.c_bool
        c.nbprof_now.restype = c.nbprof_backlog.restype = ctypes.c_int64
        for function in (c.nbprof_dtype_name, c.nbprof_device_name):
            function.argtypes, function.restype = [ctypes.c_int64], ctypes.c_char_p
        # recorder.cpp says what each of these does.
        self.now, self.can_watch = c.nbprof_now, c.nbprof_can_watch
        self.announce, self.listen = c.nbprof_announce, c.nbprof_listen
        self.stop, self.stop_kineto = c.nbprof_stop, c.nbprof_stop_kineto
        self.arguments = functools.lru_cache(maxsize=16384)(self._arguments)
        self._operand = functools.lru_cache(maxsize=4096)(self._new_operand)

    def start(self, *, memory: bool, ops: bool) -> None:
        self._c.nbprof_start(memory, ops)

    @property
    def backlog(self) -> int:
        """About how many events wait to be taken."""
        return int(self._c.nbprof_backlog()) * _WORD // MEMORY.itemsize

    def take(self) -> Taken:
        """The events since the last time."""
        starts, lengths = (ctypes.c_void_p * _CHANNELS)(), (ctypes.c_int64 * _CHANNELS)()
        if not self._c.nbprof_take(starts, lengths):
            raise MemoryError("The recorder had no room for some events.")
        threads, nodes, ops, blocks, signatures, kineto_events = map(_copied, starts, lengths)
        return Taken(
            *(events(THREAD, threads), events(NODE, nodes), events(SPAN, ops)),
            *(events(MEMORY, blocks), list(_split(signatures.tobytes()))),
            events(KINETO_EVENT, kineto_events),
        )

    def _arguments(self, signature: bytes, with_lists: bool) -> Arguments:
        """An operator's arguments. Lists of numbers are `None` unless they are asked for."""
        words = iter(memoryview(signature.partition(b"\0")[2]).cast("q").tolist())
        return tuple(self._value(tag, words, with_lists) for tag in words)

    def _value(self, tag: int, words: Iterator[int], with_lists: bool) -> Any:
        if tag == _INTEGER:
            return next(words)
        if tag == _FLOAT:
            return struct.unpack("d", struct.pack("q", next(words)))[0]
        if tag == _TENSOR:
            dtype, itemsize, device, layout, has_memory, axes, strides = islice(words, 7)
            sizes = tuple(islice(words, axes)), tuple(islice(words, strides))
            return self._operand(*sizes, dtype, itemsize, device, layout, has_memory)
        if tag in (_TENSORS, _NUMBERS):
            items = tuple(self._value(next(words), words, True) for _ in range(next(words)))
            return items if with_lists or tag == _TENSORS else None
        return None

    def _new_operand(
        self,
        shape: Shape,
        strides: Shape,
        dtype: int,
        itemsize: int,
        device: int,
        layout: int,
        has_memory: int,
    ) -> Operand:
        device_type = self._c.nbprof_device_name(device).decode()
        # Other devices' tensors need not have any memory that torch can see.
        expects_memory = layout == _STRIDED and device_type in ("cpu", "cuda", "xpu") and all(shape)
        return Operand(
            *(shape, self._c.nbprof_dtype_name(dtype).decode(), itemsize, strides, device_type),
            is_sparse=layout in _SPARSE_LAYOUTS,
            is_wrapper=expects_memory and not has_memory,
        )


def _copied(start: int | None, length: int) -> Ints:
    words = np.empty(length, np.int64)
    if start and length:
        ctypes.memmove(words.ctypes.data, start, length * _WORD)
    return words


def _split(data: bytes) -> Iterator[bytes]:
    """Each text is its length, and then its bytes in whole words."""
    at = 0
    while at < len(data):
        (length,) = struct.unpack_from("q", data, at)
        yield data[at + _WORD : at + _WORD + length]
        at += _WORD + length + -length % _WORD


@functools.cache
def _loaded(path: Path) -> Library | None:
    try:
        return Library(path)
    except (OSError, AttributeError):
        return None  # As where the cache is shared with a machine that has another C library.


def load() -> Library | None:
    """The recorder, or `None` if Kineto must do its job. It may wait for the build."""
    path = build.finished_library()
    library = _loaded(path) if path else None
    return library if library and library.can_watch() else None
