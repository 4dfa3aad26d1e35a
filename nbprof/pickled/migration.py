"""Data that earlier versions stored, in today's form."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import pandas as pd

from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.notes import Note
from nbprof.model.summary import Summary

#: How the notes that code must find began, in the versions that stored no kinds.
_KINDS = {
    "This is s": "selection",
    "The table covers": "coverage",
    "nbprof hit a fault of its own": "fault",
    "nbprof failed to build": "fault",
}


def notes_with_kinds(notes: list[str]) -> list[str]:
    """Notes that were stored as plain text."""
    return [
        Note(note, next((kind for start, kind in _KINDS.items() if note.startswith(start)), ""))
        for note in notes
    ]


def profile_of_attributes(state: dict[str, Any]) -> ProfileData:
    """The profile in a pickle that holds its attributes, and not `.nbprof` bytes."""
    if "df" not in state["_frames"]:
        return ProfileData()
    frames = {name: _as_made(frame) for name, frame in state["_frames"].items()}
    frames["df"] = pd.DataFrame(frames["df"])
    if "details" in frames and list(frames["details"]["path"][:1]) == [schema.ROOT]:
        order = pd.Index(frames["details"]["path"]).get_indexer(pd.Index(frames["df"]["path"]))
        frames["df"] = frames["df"].take(order.argsort(kind="stable")).reset_index(drop=True)
    declared = {field.name for field in fields(Summary)}
    summary = Summary(**{k: value for k, value in vars(state["summary"]).items() if k in declared})
    notes = notes_with_kinds(state["notes"])
    return ProfileData(notes=notes, env=state["env"], summary=summary, **frames)


def comparison_table(state: dict[str, Any]) -> pd.DataFrame:
    """The table, in tree order, in a pickle that holds a comparison's attributes."""
    table: pd.DataFrame = state["_table"] if "_table" in state else state["df"].sort_index()
    return table


def _as_made(frame: Any) -> Any:
    """Some pickles hold the very frames that the user had indexed or sorted in place."""
    if not isinstance(frame, pd.DataFrame):
        return frame
    lost = [key for key in frame.index.names if key is not None and key not in frame]
    return (frame.reset_index(lost) if lost else frame.sort_index()).reset_index(drop=True)
