"""The `.nbprof` file: a zip of JSON documents. docs/files.md describes the layout."""

from __future__ import annotations

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from nbprof import schema
from nbprof._version import __version__
from nbprof.data import ProfileData, StrPath
from nbprof.errors import ProfileError
from nbprof.formats.atomic import replacing
from nbprof.formats.order import tree_order
from nbprof.summary import Summary
from nbprof.units import format_bytes

VERSION = 1
MANIFEST = "profile.json"
MAX_UNPACKED_BYTES = 2 * 1024**3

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


class _Column(msgspec.Struct):
    name: str
    type: str
    values: list[Any]


def save(profile: ProfileData, path: StrPath) -> None:
    """Write everything in `profile` to `path`. A failure leaves an existing file as it was."""
    frames = {name: getattr(profile, name) for name in schema.FRAMES}
    frames = {name: frame for name, frame in frames.items() if len(frame)}
    manifest = {
        "format": "nbprof",
        "version": VERSION,
        "written_by": __version__,
        "frames": list(frames),
        "notes": profile.notes,
        "env": profile.env,
        "summary": profile.summary,
    }
    with replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(MANIFEST, json.dumps(msgspec.to_builtins(manifest, enc_hook=_plain)))
        for name, frame in frames.items():
            columns = [_encode(str(key), column) for key, column in frame.items()]
            archive.writestr(f"{name}.json", json.dumps(columns, separators=(",", ":")))


def read_store(path: Path) -> ProfileData:
    """Read what `save` wrote."""
    try:
        with zipfile.ZipFile(path) as archive:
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
    if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_UNPACKED_BYTES:
        raise ProfileError(
            f"{path} is damaged or too large: it unpacks to {format_bytes(size)}, "
            f"and the limit is {format_bytes(MAX_UNPACKED_BYTES)}."
        )

    header = msgspec.convert(json.loads(archive.read(MANIFEST)), dict[str, Any])
    if header.get("format") != "nbprof":
        raise ProfileError(f"{path} is a zip file, but not an nbprof profile.")
    version = msgspec.convert(header.get("version"), int)
    if version > VERSION:
        raise ProfileError(
            f"{path} was saved by a newer nbprof, in format version {version}. "
            f"This one reads up to version {VERSION}: upgrade nbprof to open it."
        )
    manifest = msgspec.convert(header, _Manifest)
    frames = {
        name: _decode(name, json.loads(archive.read(f"{name}.json")))
        for name in schema.FRAMES
        if name in manifest.frames or name == "df"
    }
    frames |= _in_tree_order(frames["df"], frames.get("details"))
    return ProfileData(notes=manifest.notes, env=manifest.env, summary=manifest.summary, **frames)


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


def _decode(frame: str, document: object) -> pd.DataFrame:
    columns = {column.name: column for column in msgspec.convert(document, list[_Column])}
    for name, kind in schema.FRAMES[frame].items():
        if name in columns and (kind is str) != (columns[name].type == "text"):
            raise ValueError(f"the column {name} of {frame} has the wrong type")
    data: dict[str, Any] = {}
    for name, column in columns.items():
        values = msgspec.convert(column.values, _VALUE_TYPES[column.type])
        data[name] = values if column.type == "text" else np.array(values, dtype=column.type)
    return pd.DataFrame(data)


def _in_tree_order(df: pd.DataFrame, details: pd.DataFrame | None) -> dict[str, pd.DataFrame]:
    """The table and its details, checked. Some files have them as the user had sorted them."""
    if not df["path"].is_unique or df["path"][df["parent"].isna()].tolist() != [schema.ROOT]:
        raise ValueError("its table lacks a root or repeats a path")
    frames = {"df": df} if details is None else {"df": df, "details": details}
    if details is not None and (len(details), set(details["path"])) != (len(df), set(df["path"])):
        raise ValueError("its details do not match its table")
    # Whichever of the two was not sorted has the siblings in the model's order.
    for frame in frames.values():
        table = _rows_of(df, frame["path"])
        parents = [None if pd.isna(parent) else parent for parent in table["parent"].tolist()]
        depths = tree_order(table["path"].tolist(), parents)
        if list(depths) == list(range(len(df))):
            break
    table = table.take(list(depths))
    if len(table) < len(df) or table["depth"].tolist() != list(depths.values()):
        raise ValueError("a row is not under its parent")
    return {name: _rows_of(frame, table["path"]) for name, frame in frames.items()}


def _rows_of(frame: pd.DataFrame, paths: pd.Series[str]) -> pd.DataFrame:
    return frame.take(pd.Index(frame["path"]).get_indexer(pd.Index(paths))).reset_index(drop=True)
