"""Cells and numbers from a CSV file, however a spreadsheet saved it."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nbprof.errors import ProfileError

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 100
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "–", "—"}
# What spreadsheets write without a byte order mark. The last takes any bytes.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
_GROUPERS = " \u00a0\u202f'’"
_NUMBER = {
    point: re.compile(
        rf"\+?(?:\d+|[1-9]\d{{0,2}}(?:[{other}{_GROUPERS}]\d{{2,3}})*[{other}{_GROUPERS}]\d{{3}}"
        rf"|(?=[{point}]\d))(?:[{point}]\d*)?(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for point, other in (".,", ",.")
}
_TO_PLAIN = {point: str.maketrans(point, ".", other + _GROUPERS) for point, other in (".,", ",.")}


@dataclass
class Grid:
    """The cells below a file's header, as text."""

    path: Path
    delimiter: str
    #: By heading, in lower case and with underscores between words.
    columns: dict[str, list[str]]
    #: The line of the file on which each row ends.
    lines: list[int]
    notes: list[str]

    def error(self, row: int, problem: str) -> ProfileError:
        return ProfileError(f"{self.path}, line {self.lines[row]}: {problem}")

    def numbers(self, headings: Collection[str]) -> dict[str, list[float]]:
        """Read columns of non-negative numbers, with the decimal mark that fits them all."""
        cells = {key: [cell.strip() for cell in self.columns[key]] for key in headings}
        where = {
            cell: (key, row)
            for key, column in reversed(cells.items())
            for row, cell in reversed(list(enumerate(column)))
            if cell.lower() not in _MISSING
        }

        def fail(candidates: Collection[str], problem: str) -> ProfileError:
            cell = min(candidates, key=lambda cell: where[cell][1])
            key, row = where[cell]
            return self.error(row, f"{key} is {cell!r}, which {problem}.")

        point, comma = ({cell: _number(cell, mark) for cell in where} for mark in ".,")
        only_point = [cell for cell in where if math.isnan(comma[cell])]
        only_comma = [cell for cell in where if math.isnan(point[cell])]
        if neither := set(only_point) & set(only_comma):
            raise fail(neither, "is not a plain number of 0 or more. Format the column as General")
        if only_point and only_comma:
            odd, usual = sorted((only_point, only_comma), key=len)
            raise fail(odd, f"has another decimal mark than {usual[0]!r}. Use one throughout")
        if not (only_point or only_comma or self.delimiter == ",") and point != comma:
            raise fail(
                [cell for cell in where if point[cell] != comma[cell]],
                "could have a decimal mark or a thousands separator. Save with more decimals",
            )
        values = comma if only_comma else point
        return {key: [values.get(cell, math.nan) for cell in cells[key]] for key in cells}


def _number(cell: str, mark: str) -> float:
    if not _NUMBER[mark].fullmatch(cell):
        return math.nan
    value = float(cell.translate(_TO_PLAIN[mark]))
    return value if math.isfinite(value) else math.nan


def decode(data: bytes) -> tuple[str, bool]:
    """The text of a file, and whether its encoding had to be guessed."""
    from bs4 import UnicodeDammit

    decoded = UnicodeDammit(data, user_encodings=_ENCODINGS)
    return decoded.unicode_markup or "", decoded.original_encoding in _ENCODINGS[1:]


def has_header(text: str, known: Collection[str]) -> bool:
    """Whether one of the first rows of `text` has two or more of the `known` headings."""
    return _find_header(text, known) is not None


def read_grid(path: Path, known: Collection[str]) -> Grid:
    """Read the rows below the one that has most of the `known` headings."""
    text, guessed = decode(path.read_bytes())
    found = _find_header(text, known)
    if found is None:
        raise ProfileError(f"{path} has no header row with columns such as path and cpu_ms.")
    delimiter, start, header = found
    keys = [_heading(cell) for cell in header]
    if twice := [key for key in known if keys.count(key) > 1]:
        raise ProfileError(f"{path} has two columns named {twice[0]}. Delete one.")

    # Spaces around a name are part of it, unless the whole file is padded.
    padded = sum(cell != cell.strip() for cell in header) * 2 >= len(header)
    rows, lines = [], []
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=padded)
    try:
        for row in reader:
            if reader.line_num > start and row != header and any(map(str.strip, row)):
                rows.append([cell.strip() for cell in row] if padded else row)
                lines.append(reader.line_num)
    except csv.Error as error:
        raise ProfileError(f"{path}, line {reader.line_num}: {error}.") from error

    notes = ["The file is not UTF-8, so letters outside ASCII may be wrong."] if guessed else []
    grid = Grid(path, delimiter, {}, lines, notes)
    _check_widths(grid, rows, len(header), ends_cleanly=text.endswith(("\n", "\r")))
    for at, key in enumerate(keys):
        if key:
            grid.columns[key] = [row[at] if at < len(row) else "" for row in rows]
    return grid


def _check_widths(grid: Grid, rows: list[list[str]], width: int, ends_cleanly: bool) -> None:
    # Some programs leave out every row's empty cells at the end. Otherwise a short row is cut.
    trimmed = all(row[-1] for row in rows[:-1]) and any(len(row) < width for row in rows[:-1])
    for at, row in enumerate(rows):
        if any(map(str.strip, row[width:])):
            raise grid.error(
                at,
                f"there are {len(row)} cells under {width} headings. "
                f"A cell that holds {grid.delimiter!r} needs quotes.",
            )
        if len(row) < width and not trimmed and at == len(rows) - 1 and not ends_cleanly:
            raise grid.error(at, f"the file is cut short, after {len(row)} of {width} cells.")


def _heading(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().strip('"').lower())


def _find_header(text: str, known: Collection[str]) -> tuple[str, int, list[str]] | None:
    best, found = 1, None
    for delimiter in _DELIMITERS:
        for line, row in _first_rows(text, delimiter):
            if (score := len({_heading(cell) for cell in row}.intersection(known))) > best:
                best, found = score, (delimiter, line, row)
    return found


def _first_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    try:
        for row in islice(reader, _HEADER_SEARCH_ROWS):
            yield reader.line_num, row
    except csv.Error:
        return  # With the wrong delimiter, quotes pair up wrongly and a cell grows too long.
