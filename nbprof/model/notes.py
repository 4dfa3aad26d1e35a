"""A sentence about a profile, with a kind by which code finds it."""

from __future__ import annotations


class Note(str):
    """A `str` with a `kind`, such as "coverage", so that no code has to search its wording."""

    kind: str

    def __new__(cls, text: str, kind: str = "") -> Note:
        note = super().__new__(cls, text)
        note.kind = kind
        return note


def kind_of(note: str) -> str:
    """The note's kind. Plain text, which users may add to a profile's notes, has none."""
    return note.kind if isinstance(note, Note) else ""
