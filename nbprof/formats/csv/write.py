"""Writing a table as CSV: raw numbers, and text that a spreadsheet will not run."""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Callable
from typing import Any

import pandas as pd

from nbprof.formats import limits
from nbprof.formats.atomic import replacing
from nbprof.model import schema

# Apostrophes that are already there count as part of the pattern, which makes the guard reversible.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@＝＋－＠])")
# UTF-8 has no lone surrogates and few programs read past a NUL, so those are spelled as in Python.
# So is a backslash that would read as the start of such an escape.
_CODE = "u(0000|005c|d[89a-f][0-9a-f]{2})"
_UNWRITABLE = re.compile(rf"[\0\ud800-\udfff]|\\(?={_CODE})")
_ESCAPE = re.compile(rf"\\{_CODE}")


def guard(text: str) -> str:
    """Escape what a file cannot hold, and put an apostrophe before what looks like a formula."""
    text = _UNWRITABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return f"'{text}" if _FORMULA.match(text) else text


def unguard(text: str) -> str:
    """Undo `guard`."""
    text = text[1:] if text.startswith("'") and _FORMULA.match(text) else text
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)


def write_csv(df: pd.DataFrame, path: str | os.PathLike[str] | None = None) -> str | None:
    """Write `df` to `path` as UTF-8, with missing values empty. With no path, return the text."""
    if any(name is not None and name not in df for name in df.index.names):
        df = df.reset_index()
    rows = zip(*(_cells(str(name), column) for name, column in df.items()), strict=True)
    table = [[guard(str(name)) for name in df.columns], *rows]
    # Older versions of the csv module leave a carriage return unquoted, which splits its row.
    has_return = any(isinstance(cell, str) and "\r" in cell for row in table for cell in row)
    quoting: Any = csv.QUOTE_NONNUMERIC if has_return else csv.QUOTE_MINIMAL
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n", quoting=quoting).writerows(table)
    text = buffer.getvalue()
    if path is None:
        return text
    with replacing(path) as file:
        size = file.write(text.encode())
    with limits.only_warning():
        limits.CSV_BYTES.check(size, path)
        limits.CSV_LINES.check(text.count("\n"), path)
    return None


def cell_kind(name: str, column: pd.Series[Any]) -> str:
    """How a column's cells are written, here and by the explorer: as "count", "float" or "text".

    A whole count or size has no decimals. Counts that can be missing are floats all the same.
    """
    if column.dtype.kind == "f" and schema.describe(name).unit == "ms":
        return "float"
    return "count" if column.dtype.kind in "iuf" else "text"


def _cells(name: str, column: pd.Series[Any]) -> list[Any]:
    convert = _CONVERTERS[cell_kind(name, column)]
    missing = column.isna().tolist()
    return ["" if gone else convert(v) for v, gone in zip(column.tolist(), missing, strict=True)]


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "count": lambda value: int(value) if abs(value) < 1e16 and value == int(value) else value,
    "float": float,
    "text": lambda value: guard(str(value)),
}
