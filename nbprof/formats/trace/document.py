"""Reads the parts of a torch.profiler trace file that nbprof uses, and nothing else.

A trace's other metadata can hold the recorder's environment, secrets included. It is never decoded.
"""

from __future__ import annotations

import gzip
import os
import zlib
from pathlib import Path
from typing import Any

import msgspec

from nbprof.errors import ProfileError
from nbprof.units import format_bytes

#: The most that a trace may hold once unpacked, unless the variable below says otherwise.
MAX_BYTES = 1024**3
LIMIT_VARIABLE = "NBPROF_MAX_TRACE_BYTES"
_CHUNK = 16 * 1024**2

_ARGUMENTS = {
    "seq": "Sequence number",
    "forward_thread": "Fwd thread id",
    "size": "Bytes",
    "address": "Addr",
    "device_type": "Device Type",
    "device_id": "Device Id",
}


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


def read(path: Path) -> Trace:
    """Decode a .json or .json.gz trace."""
    try:
        data = _unpacked(path)
    except EOFError:
        raise ProfileError(f"{path} is truncated: its gzip stream ends early.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ProfileError(f"{path} is damaged: its gzip stream is invalid ({error}).") from None
    except OSError as error:
        raise ProfileError(f"Cannot read {path}: {error.strerror or error}.") from error
    try:
        try:
            trace = _decode(data)
        except (UnicodeDecodeError, msgspec.DecodeError) as error:
            if "utf-8" not in str(error).lower():
                raise
            # Kineto writes names as it gets them.
            trace = _decode(data.decode(errors="replace"))
    except msgspec.ValidationError as error:
        raise ProfileError(f"{path} is JSON, but not a torch.profiler trace: {error}.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        cause = "is truncated" if "truncated" in str(error) else "is not valid JSON"
        raise ProfileError(f"{path} {cause}: {error}.") from None
    return trace if isinstance(trace, Trace) else Trace(trace)


def _decode(data: bytearray | str) -> Any:
    return msgspec.json.decode(data, type=Trace | list[Event], strict=False)


def _unpacked(path: Path) -> bytearray:
    limit = _limit()
    too_large = ProfileError(
        f"{path} is too large: it unpacks to more than the limit of {format_bytes(limit)}. Record "
        f"fewer steps, or set {LIMIT_VARIABLE} to a higher number of bytes."
    )
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
        if file.seek(0, os.SEEK_END) > limit:
            raise too_large
        file.seek(0)
        source = gzip.GzipFile(fileobj=file) if packed else file
        data = bytearray()
        while chunk := source.read(_CHUNK):
            data += chunk
            if len(data) > limit:
                raise too_large
    if data.startswith(b"\xef\xbb\xbf"):
        del data[:3]
    return data


def _limit() -> int:
    text = os.environ.get(LIMIT_VARIABLE, str(MAX_BYTES))
    if not text.isdecimal():
        raise ProfileError(f"{LIMIT_VARIABLE} must be a whole number of bytes, not {text!r}.")
    return int(text)
