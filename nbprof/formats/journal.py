"""The file in which a running capture keeps its partial profile. `recovery.py` reads it back.

It is a `Snapshot` on one line, and then a `Moment` on each. A kill can cut only the last one short.
It holds rows' names and figures, and no code, paths or messages. Writing it needs no msgspec,
which `nbprof check` does without.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nbprof.formats.journal_folder import new_path


@dataclass
class Snapshot:
    """The rows so far. All but `order` is by row index."""

    wall_ms: float
    #: Until when backward passes and tensors' memory had been summed by row.
    summed_ms: float
    steps: int
    limit: tuple[int, str]
    #: The rows in tree order.
    order: list[int]
    parents: list[int]
    #: Each row's path, name, type and kind.
    labels: list[tuple[str, str, str, str]]
    #: Columns of the table, without children.
    own: dict[str, list[float]]
    #: Nanoseconds, and resident bytes.
    resident: tuple[list[int], list[int]]
    #: By device: nanoseconds, tensors' level, and row.
    tensors: dict[str, tuple[list[int], list[int], list[int]]]


class Moment(NamedTuple):
    time_ms: float
    resident_bytes: int
    #: The row that was running.
    row: int


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Journal:
    """A disk that is full or read-only costs only the file."""

    def __init__(self) -> None:
        self._path: Path | None = None

    def replace(self, snapshot: Snapshot) -> None:
        """Begin the file anew."""
        with suppress(OSError):
            if self._path is None:
                self._path = new_path()
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(draft := self._path.with_suffix(".tmp"), "w", opener=_privately) as file:
                file.write(json.dumps(vars(snapshot)))
            os.replace(draft, self._path)

    def append(self, moment: Moment) -> None:
        if self._path:
            with suppress(OSError), self._path.open("r+b", buffering=0) as file:
                file.seek(0, os.SEEK_END)
                file.write(f"\n{json.dumps(moment)}".encode())

    def remove(self) -> None:
        for path in (self._path, self._path.with_suffix(".tmp")) if self._path else ():
            with suppress(OSError):
                path.unlink()
