"""Reads the parts of a torch.profiler trace file that nbprof uses, and nothing else.

A trace's other metadata can hold the recorder's environment, secrets included. It is never decoded.
"""

from __future__ import annotations

import codecs
import gzip
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from nbprof.errors import ProfileError
from nbprof.formats import limits

_CHUNK = 1024**2
#: An event is one JSON object, and its arguments are one or two more.
_OBJECTS_PER_EVENT = 3

_ARGUMENTS = {
    "seq": "Sequence number",
    "forward_thread": "Fwd thread id",
    "size": "Bytes",
    "address": "Addr",
    "device_type": "Device Type",
    "device_id": "Device Id",
    "shapes": "Input Dims",
    "types": "Input type",
    "strides": "Input Strides",
    "values": "Concrete Inputs",
}
_ABSENT = msgspec.Raw()


class Arguments(msgspec.Struct, rename=_ARGUMENTS, frozen=True, gc=False):
    correlation: int | None = None
    device: int | str | None = None
    stream: int | str | None = None
    seq: int | None = None
    forward_thread: int | None = None
    size: int | None = None
    address: int | None = None
    device_type: int | None = None
    device_id: int | None = None
    # An operator's inputs, which are decoded only where they are needed.
    shapes: msgspec.Raw = _ABSENT
    types: msgspec.Raw = _ABSENT
    strides: msgspec.Raw = _ABSENT
    values: msgspec.Raw = _ABSENT


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float = 0.0
    dur: float = 0.0
    id: int | str | None = None
    args: Arguments = Arguments()


class Device(msgspec.Struct, rename={"memory": "totalGlobalMem"}):
    id: int = 0
    name: str = ""
    memory: int | None = None


class Job(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None


class Trace(
    msgspec.Struct,
    rename={"events": "traceEvents", "devices": "deviceProperties", "job": "distributedInfo"},
):
    events: list[Event]
    devices: list[Device] | None = None
    job: Job | None = None
    cuda_runtime_version: int | str | None = None


class _Skipped(msgspec.Struct, gc=False):
    """An object of which nothing is kept."""


class _Outline(msgspec.Struct, rename={"events": "traceEvents", "devices": "deviceProperties"}):
    events: list[_Skipped]
    devices: list[_Skipped] | None = None


def read(path: Path) -> Trace:
    """Decode a .json or .json.gz trace."""
    limits.TRACE_BYTES.check(path.stat().st_size, path)
    try:
        try:
            return _decode(_chunks(path), path)
        except (UnicodeDecodeError, msgspec.DecodeError) as error:
            if "utf-8" not in str(error).lower():
                raise
        # Kineto writes names as it gets them.
        return _decode(map(str.encode, codecs.iterdecode(_chunks(path), "utf-8", "replace")), path)
    except EOFError:
        raise ProfileError(f"{path} is truncated: its gzip stream ends early.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ProfileError(f"{path} is damaged: its gzip stream is invalid ({error}).") from None
    except msgspec.ValidationError as error:
        raise ProfileError(f"{path} is JSON, but not a torch.profiler trace: {error}.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        cause = "is truncated" if "truncated" in str(error) else "is not valid JSON"
        raise ProfileError(f"{path} {cause}: {error}.") from None


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        source = gzip.GzipFile(fileobj=file) if packed else file
        yield from iter(partial(source.read, _CHUNK), b"")


def _decode(chunks: Iterator[bytes], path: Path) -> Trace:
    data, objects, last_object = bytearray(), 0, 0
    for chunk in chunks:
        data += chunk
        if begun := int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("{"))):
            objects, last_object = objects + begun, len(data)
        limits.TRACE_EVENT_BYTES.check(len(data) - last_object, path)
        limits.TRACE_BYTES.check(len(data), path)
        limits.TRACE_EVENTS.check(objects // _OBJECTS_PER_EVENT, path)
    if data.startswith(codecs.BOM_UTF8):
        del data[:3]
    if objects > limits.TRACE_EVENTS.most:
        limits.TRACE_EVENTS.check(_count_events(data), path)
    trace: Any = msgspec.json.decode(data, type=Trace | list[Event], strict=False)
    return trace if isinstance(trace, Trace) else Trace(trace)


def _count_events(data: bytearray) -> int:
    """The exact number, for a tenth of the memory that the events would take."""
    found: Any = msgspec.json.decode(data, type=_Outline | list[_Skipped])
    return len(found) if isinstance(found, list) else len(found.events) + len(found.devices or ())
