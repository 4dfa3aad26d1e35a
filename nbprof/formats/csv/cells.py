"""Cells and numbers from a CSV file, however a spreadsheet saved it."""

from __future__ import annotations

import csv
import math
import re
import reprlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from nbprof.attribution.recording import Bools, Floats, Names
from nbprof.errors import ProfileError
from nbprof.formats import limits

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS, _HEADER_SEARCH_LENGTH = 100, 64 * 1024
# StringIO would copy the text, at four bytes a character.
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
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


_REPR = reprlib.Repr()
_REPR.maxstring = 200
#: A cell as a message quotes it, cut short if it is long.
quoted = _REPR.repr


@dataclass
class Grid:
    """The cells below a file's header, as text."""

    path: Path
    delimiter: str
    #: All of them, in lower case and with underscores between words.
    headings: list[str]
    #: Those that were asked for, by heading.
    columns: dict[str, list[str]]
    #: The line of the file on which each row ends.
    lines: list[int]
    notes: list[str]

    def error(self, row: int, problem: str) -> ProfileError:
        return ProfileError(f"{self.path}, line {self.lines[row]}: {problem}")

    def numbers(self, headings: list[str]) -> dict[str, Floats]:
        """Read columns of non-negative numbers, with the decimal mark that fits them all."""
        point, comma = np.empty((2, len(self.lines), len(headings)))
        filled = np.empty(point.shape, dtype=bool)
        for at, key in enumerate(headings):
            codes = Names()
            rows = [codes[cell.strip()] for cell in self.columns[key]]
            filled[:, at] = np.array([cell.lower() not in _MISSING for cell in codes])[rows]
            for values, mark in ((point, "."), (comma, ",")):
                values[:, at] = np.array([_number(cell, mark) for cell in codes])[rows]

        def first(marked: Bools) -> tuple[int, str, str]:
            row, at = divmod(int(marked.argmax()), len(headings))
            return row, headings[at], quoted(self.columns[headings[at]][row].strip())

        def fail(marked: Bools, problem: str) -> ProfileError:
            row, key, cell = first(marked)
            return self.error(row, f"{key} is {cell}, which {problem}.")

        only_point, only_comma = filled & np.isnan(comma), filled & np.isnan(point)
        if (neither := only_point & only_comma).any():
            raise fail(neither, "is not a plain number of 0 or more. Format the column as General")
        if only_point.any() and only_comma.any():
            odd, usual = sorted((only_point, only_comma), key=np.count_nonzero)
            raise fail(odd, f"has another decimal mark than {first(usual)[2]}. Use one throughout")
        settled = only_point.any() or only_comma.any() or self.delimiter == ","
        if not settled and (differ := filled & (point != comma)).any():
            raise fail(
                differ,
                "could have a decimal mark or a thousands separator. Save with more decimals",
            )
        return dict(zip(headings, (comma if only_comma.any() else point).T, strict=True))


def _number(cell: str, mark: str) -> float:
    if not _NUMBER[mark].fullmatch(cell):
        return math.nan
    value = float(cell.translate(_TO_PLAIN[mark]))
    return value if math.isfinite(value) else math.nan


def read_grid(
    path: Path, known: Collection[str], check_headings: Callable[[list[str]], None]
) -> Grid | None:
    """Read the `known` columns, below the row that has most of their headings.

    Returns `None` if no row has two. `check_headings` can refuse a file before its rows are read.
    """
    from bs4 import UnicodeDammit

    size = path.stat().st_size
    with path.open("rb") as file:
        wanted = size if size <= limits.CSV_BYTES.most else _HEADER_SEARCH_LENGTH
        decoded = UnicodeDammit(file.read(wanted), user_encodings=_ENCODINGS)
    text = decoded.unicode_markup or ""
    found = _find_header(text[:_HEADER_SEARCH_LENGTH], known)
    if found is None:
        return None
    delimiter, start, header = found
    keys = [_heading(cell) for cell in header]
    check_headings(keys)
    if twice := [key for key in known if keys.count(key) > 1]:
        raise ProfileError(f"{path} has two columns named {twice[0]}. Delete one.")
    limits.CSV_BYTES.check(size, path)
    limits.CSV_LINES.check(text.count("\n") + text.count("\r") - text.count("\r\n"), path)
    limits.CSV_CELLS.check(text.count(delimiter), path)

    # Spaces around a name are part of it, unless the whole file is padded.
    padded = sum(cell != cell.strip() for cell in header) * 2 >= len(header)
    rows, lines = [], []
    reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=padded)
    usual_length = csv.field_size_limit(limits.CSV_CELL_LENGTH.most)
    try:
        for row in reader:
            if reader.line_num > start and row != header and any(map(str.strip, row)):
                rows.append([cell.strip() for cell in row] if padded else row)
                lines.append(reader.line_num)
    except csv.Error as error:
        if "field limit" in str(error):
            limits.CSV_CELL_LENGTH.check(len(text), path)
        raise ProfileError(f"{path}, line {reader.line_num}: {error}.") from error
    finally:
        csv.field_size_limit(usual_length)

    grid = Grid(path, delimiter, keys, {}, lines, [])
    if decoded.original_encoding in _ENCODINGS[1:]:
        grid.notes.append("The file is not UTF-8, so letters outside ASCII may be wrong.")
    _check_widths(grid, rows, len(header), ends_cleanly=text.endswith(("\n", "\r")))
    for at, key in enumerate(keys):
        if key in known:
            grid.columns[key] = [row[at] if at < len(row) else "" for row in rows]
    return grid


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in _LINE.finditer(text))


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
    return re.sub(r"[\s_-]+", "_", cell.lstrip("\ufeff").strip().strip('"').lower())


def _find_header(text: str, known: Collection[str]) -> tuple[str, int, list[str]] | None:
    best, found = 1, None
    for delimiter in _DELIMITERS:
        for line, row in _first_rows(text, delimiter):
            if (score := len({_heading(cell) for cell in row}.intersection(known))) > best:
                best, found = score, (delimiter, line, row)
    return found


def _first_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(_lines(text), delimiter=delimiter)
    try:
        for row in islice(reader, _HEADER_SEARCH_ROWS):
            yield reader.line_num, row
    except csv.Error:
        return  # Python 3.10 refuses a NUL, which no header has.
