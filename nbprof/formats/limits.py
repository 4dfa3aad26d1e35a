"""How much a file may hold, so that opening one never takes all the memory or time there is.

docs/files.md lists these.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from nbprof.errors import ProfileError
from nbprof.model.data import StrPath
from nbprof.units import format_bytes

FACTOR_VARIABLE = "NBPROF_LIMIT_FACTOR"
TRACE_VARIABLE = "NBPROF_MAX_TRACE_BYTES"
_MIB = 1024**2


class TooLargeError(Exception):
    """A file is past a limit. Unlike a damaged file, it ends the loading of its folder."""


@dataclass(frozen=True)
class Limit:
    usual: int
    #: What is counted. Where that begins with "bytes", the limit is shown as a size.
    what: str
    #: An environment variable that sets this limit alone.
    variable: str | None = None

    @property
    def most(self) -> int:
        # A trace that is allowed more bytes has more of everything else as well.
        for_trace = -(-_setting(TRACE_VARIABLE, 0) // TRACE_BYTES.usual)
        most = self.usual * max(_setting(FACTOR_VARIABLE, 1), for_trace, 1)
        return _setting(self.variable, most) if self.variable else most

    def check(self, amount: int, path: StrPath) -> None:
        if amount <= (most := self.most):
            return
        limit = f"{most:,} {self.what}"
        if self.what.startswith("bytes"):
            limit = format_bytes(most) + self.what.removeprefix("bytes")
        advice = f"set {FACTOR_VARIABLE} to a whole number that multiplies the limits"
        if self.variable:
            advice = f"set {self.variable} to a higher number of bytes"
        raise TooLargeError(
            f"{path} is too large: it is past the limit of {limit}. To open it anyway, {advice}."
        )


ROWS = Limit(500_000, "rows in the table")
FRAME_ROWS = Limit(2_000_000, "rows in a frame")
STEPS = Limit(50_000_000, "steps")
DEPTH = Limit(5_000, "levels of nesting")

CSV_BYTES = Limit(128 * _MIB, "bytes for a CSV")
CSV_LINES = Limit(500_000, "lines")
CSV_CELLS = Limit(20_000_000, "cells")
CSV_CELL_LENGTH = Limit(10_000_000, "characters in a cell")

STORE_BYTES = Limit(512 * _MIB, "bytes unpacked")
STORE_DOCUMENT_BYTES = Limit(256 * _MIB, "bytes for one document in the archive")
STORE_MEMBERS = Limit(10_000, "files in the archive")
STORE_VALUES = Limit(50_000_000, "values")
STORE_MANIFEST_VALUES = Limit(1_000_000, "values in profile.json")
STORE_COLUMNS = Limit(1_000, "columns in a frame")

TRACE_BYTES = Limit(1024 * _MIB, "bytes unpacked", TRACE_VARIABLE)
TRACE_EVENTS = Limit(5_000_000, "events")
TRACE_EVENT_BYTES = Limit(32 * _MIB, "bytes for one event")
TRACE_TEXT = Limit(100_000_000, "characters in names and paths")
TRACE_NESTING = Limit(20_000_000, "for the depths of all module calls and ranges together")
TRACE_SPREAD = Limit(10**9, "for its events times its threads, GPUs or levels of nesting")
TRACE_PASSES = Limit(10**9, "for its rows times its backward passes")

FOLDER_FILES = Limit(10_000, "files")
FOLDER_BYTES = Limit(1024 * _MIB, "bytes of profiles in memory")


@contextmanager
def only_warning() -> Iterator[None]:
    """For a file just written: it is kept whatever its size, with a word on how to open it."""
    try:
        yield
    except (TooLargeError, ProfileError) as error:
        warnings.warn(f"nbprof.load will refuse the file that was written. {error}", stacklevel=5)


def _setting(variable: str, default: int) -> int:
    text = os.environ.get(variable, str(default))
    if not text.isdecimal():
        raise ProfileError(f"{variable} must be a whole number, not {text!r}.")
    return int(text)
