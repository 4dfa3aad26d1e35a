"""The `.nbprof` file: a zip of JSON documents. docs/files.md describes the layout."""

from __future__ import annotations

import io
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pandas as pd

from nbprof._version import __version__
from nbprof.errors import ProfileError
from nbprof.formats import limits
from nbprof.formats.atomic import replacing
from nbprof.formats.consistency import checked
from nbprof.model import schema
from nbprof.model.data import ProfileData, StrPath
from nbprof.model.notes import Note, kind_of
from nbprof.model.summary import Summary
from nbprof.pickled.migration import notes_with_kinds

VERSION = 1
MANIFEST = "profile.json"
#: A zip's directory is at its end, and each entry there begins with this.
_ENTRY, _TAIL_BYTES = b"PK\x01\x02", 4 * 1024**2
#: The most that Deflate can shrink anything.
_DEFLATE_RATIO = 1032

_VALUE_TYPES: dict[str, Any] = {
    "text": list[str | None],
    "int": list[int],
    "float": list[float | None],
    "bool": list[bool],
}


class _Manifest(msgspec.Struct):
    frames: list[str]
    notes: list[str]
    env: dict[str, Any]
    summary: Summary
    #: One for each note. Earlier versions wrote none.
    note_kinds: list[str] | None = None


class _Column(msgspec.Struct):
    name: str
    type: str
    values: list[Any]


def save(profile: ProfileData, path: StrPath) -> None:
    """Write everything in `profile` to `path`. A failure leaves an existing file as it was."""
    frames = _frames_with_rows(profile)
    with replacing(path) as file:
        _zip(documents := _documents(profile, frames), file)
    with limits.only_warning():
        _check_sizes([len(document) for document in documents.values()], path)
        limits.STORE_VALUES.check(sum(map(_count_values, documents.values())), path)
        for name, frame in frames.items():
            _check_shape(name, len(frame), len(frame.columns), path)


def to_bytes(profile: ProfileData) -> bytes:
    """What `save` would write."""
    _zip(_documents(profile, _frames_with_rows(profile)), file := io.BytesIO())
    return file.getvalue()


def from_bytes(stored: bytes) -> ProfileData:
    """The profile in a pickle. A pickle is trusted, so no limit or check may cost its contents."""
    with zipfile.ZipFile(io.BytesIO(stored)) as archive:
        manifest = _manifest(archive.read(MANIFEST), "The pickle")
        names = [name for name in schema.FRAMES if name in manifest.frames]
        frames = {name: _decode(name, _columns(archive.read(f"{name}.json"))) for name in names}
    return _profile(manifest, frames)


def table_to_bytes(table: pd.DataFrame) -> bytes:
    """A comparison's table for a pickle, in the form of a frame of the file."""
    return zlib.compress(_frame_document(table))


def table_from_bytes(stored: bytes) -> pd.DataFrame:
    return pd.DataFrame({c.name: _values(c) for c in _columns(zlib.decompress(stored))})


def _frames_with_rows(profile: ProfileData) -> dict[str, pd.DataFrame]:
    frames = {name: getattr(profile, name) for name in schema.FRAMES}
    return {name: frame for name, frame in frames.items() if len(frame)}


def _zip(documents: dict[str, bytes], file: BinaryIO) -> None:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, document in documents.items():
            archive.writestr(name, document)


def _documents(profile: ProfileData, frames: dict[str, pd.DataFrame]) -> dict[str, bytes]:
    manifest = {
        "format": "nbprof",
        "version": VERSION,
        "written_by": __version__,
        "frames": list(frames),
        "notes": list(map(str, profile.notes)),
        "note_kinds": list(map(kind_of, profile.notes)),
        "env": profile.env,
        "summary": profile.summary,
    }
    documents = {MANIFEST: _dumps(msgspec.to_builtins(manifest, enc_hook=_plain))}
    return documents | {f"{name}.json": _frame_document(frame) for name, frame in frames.items()}


def _frame_document(frame: pd.DataFrame) -> bytes:
    return b"[%b]" % b",".join(_dumps(_encode(str(key), column)) for key, column in frame.items())


def read_store(path: Path) -> ProfileData:
    """Read what `save` wrote."""
    try:
        with path.open("rb") as file:
            # Opening a zip makes an object for every entry.
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            limits.STORE_MEMBERS.check(file.read().count(_ENTRY), path)
            with zipfile.ZipFile(file) as archive:
                return _read(archive, path)
    except (
        zipfile.BadZipFile,
        zlib.error,
        msgspec.ValidationError,
        EOFError,
        KeyError,
        OSError,  # a seek to a damaged offset
        OverflowError,
        RuntimeError,  # damaged flags that read as encryption or an unknown compression
        ValueError,
    ) as error:
        reason = "it is cut short" if "not a zip" in str(error) else str(error).strip("\"'.")
        raise ProfileError(f"{path} is damaged: {reason or 'it is cut short'}.") from error


def _read(archive: zipfile.ZipFile, path: Path) -> ProfileData:
    names = archive.namelist()
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise ProfileError(f"{path} is an office document. Save the sheet as CSV and load that.")
    if MANIFEST not in names:
        raise ProfileError(f"{path} is damaged, or is not a profile: it holds no {MANIFEST}.")
    entries = archive.infolist()
    if any(entry.file_size > _DEFLATE_RATIO * entry.compress_size for entry in entries):
        raise ValueError("it gives a size that Deflate cannot unpack to")
    _check_sizes([entry.file_size for entry in entries], path)

    document = _unpacked(archive, MANIFEST)
    limits.STORE_MANIFEST_VALUES.check(_count_values(document), path)
    manifest = _manifest(document, path)
    documents = {
        name: _unpacked(archive, f"{name}.json")
        for name in schema.FRAMES
        if name in manifest.frames or name == "df"
    }
    limits.STORE_VALUES.check(sum(map(_count_values, documents.values())), path)
    frames = {}
    for name in list(documents):
        columns = _columns(documents.pop(name))
        _check_shape(name, max((len(c.values) for c in columns), default=0), len(columns), path)
        frames[name] = _decode(name, columns)
    return checked(_profile(manifest, frames), path)


def _manifest(document: bytes, path: StrPath) -> _Manifest:
    header = msgspec.convert(json.loads(document), dict[str, Any])
    if header.get("format") != "nbprof":
        raise ProfileError(f"{path} is a zip file, but not an nbprof profile.")
    version = msgspec.convert(header.get("version"), int)
    if version > VERSION:
        raise ProfileError(
            f"{path} was saved by a newer nbprof, in format version {version}. "
            f"This one reads up to version {VERSION}: upgrade nbprof to open it."
        )
    return msgspec.convert(header, _Manifest)


def _profile(manifest: _Manifest, frames: dict[str, dict[str, Any]]) -> ProfileData:
    notes, kinds = manifest.notes, manifest.note_kinds
    # A program that knows nothing of kinds may have added or removed a note.
    has_kinds = kinds is not None and len(kinds) == len(notes)
    notes = list(map(Note, notes, kinds or ())) if has_kinds else notes_with_kinds(notes)
    return ProfileData(notes=notes, env=manifest.env, summary=manifest.summary, **frames)


def _unpacked(archive: zipfile.ZipFile, name: str) -> bytes:
    """No more than the size that the archive declares, which it may understate."""
    entry = archive.getinfo(name)
    # zipfile unpacks the other methods without any bound.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is not compressed with Deflate")
    with archive.open(entry) as file:
        return file.read(entry.file_size + 1)


def _count_values(document: bytes) -> int:
    """A bound on what parsing would build. A text counts as 3 numbers, a list or object as 5."""
    count = document.count
    return count(b",") + count(b'"') + 4 * (count(b"[") + count(b"{"))


def _check_sizes(sizes: list[int], path: StrPath) -> None:
    limits.STORE_BYTES.check(sum(sizes), path)
    limits.STORE_DOCUMENT_BYTES.check(max(sizes), path)


def _check_shape(frame: str, rows: int, columns: int, path: StrPath) -> None:
    limits.STORE_COLUMNS.check(columns, path)
    (limits.ROWS if frame in ("df", "details") else limits.FRAME_ROWS).check(rows, path)


def _dumps(value: object) -> bytes:
    # Escaped, two lone surrogates in a row would come back as one character.
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="surrogatepass")


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else str(value)


def _encode(name: str, column: pd.Series[Any]) -> dict[str, Any]:
    missing = column.isna().tolist()
    kind = {"b": "bool", "i": "int", "u": "int", "f": "float"}.get(column.dtype.kind, "text")
    if kind in ("bool", "int") and any(missing):
        kind = "float"
    values = (column.astype(float) if kind == "float" else column).tolist()
    if kind == "text":
        values = list(map(str, values))
    values = [None if gone else value for value, gone in zip(values, missing, strict=True)]
    return {"name": name, "type": kind, "values": values}


def _columns(document: bytes) -> list[_Column]:
    return msgspec.convert(json.loads(document), list[_Column])


def _decode(frame: str, columns: list[_Column]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for column in columns:
        declared = schema.FRAMES[frame].columns.get(column.name)
        if declared and column.type not in (("text",) if declared is str else ("int", "float")):
            raise ValueError(f"the column {column.name} of {frame} has the wrong type")
        data[column.name] = _values(column)
    return data


def _values(column: _Column) -> Any:
    values = msgspec.convert(column.values, _VALUE_TYPES[column.type])
    return values if column.type == "text" else np.array(values, column.type)
