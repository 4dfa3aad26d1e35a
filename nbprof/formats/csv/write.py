"""Writing a table as CSV: raw numbers, and text that a spreadsheet will not run."""

from __future__ import annotations

import csv
import os
import re

import pandas as pd

from nbprof.formats.atomic import replacing

# Apostrophes that are already there count as part of the pattern, which makes the guard reversible.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@＝＋－＠])")


def guard(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unguard(text: str) -> str:
    """Undo `guard`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def write_csv(df: pd.DataFrame, path: str | os.PathLike[str] | None = None) -> str | None:
    """Write `df` to `path` as UTF-8, with missing values empty. With no path, return the text."""
    texts = {
        column: [guard(value) if isinstance(value, str) else value for value in df[column]]
        for column in df.columns
        if not pd.api.types.is_numeric_dtype(df[column])
    }
    # Older versions of the csv module leave a carriage return unquoted, which splits its row.
    has_return = any("\r" in str(value) for values in texts.values() for value in values)
    text = df.assign(**texts).to_csv(
        index=False,
        lineterminator="\n",
        quoting=csv.QUOTE_NONNUMERIC if has_return else csv.QUOTE_MINIMAL,
    )
    if path is None:
        return text
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
    return None
