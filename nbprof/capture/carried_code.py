"""The source code that a profile carries, and the names of the notebook cells that it is from."""

from __future__ import annotations

import inspect
import linecache
import re
import sys
import tokenize
from collections import defaultdict
from functools import lru_cache
from typing import Any

from nbprof.formats.redaction.code import string_starts
from nbprof.model.schema import ROOT
from nbprof.model.tree import unused_path

# The files that stand for cells in ipykernel, and in plain IPython or Colab.
_CELL_FILE = re.compile(r"[/\\]ipykernel_\d+[/\\]|ipython-input-")


class CarriedCode:
    """Collects passages of code, for `Profile.sources`.

    No passage begins inside a string, and a line that does is in a passage. That is how redaction
    tells code from text once the files are out of reach.
    """

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._read: dict[str, list[str]] = {}
        self._passages: dict[tuple[str, int], tuple[str, str]] = {}
        self._strings: dict[str, dict[int, int]] = {}
        self._lines_in_strings: set[tuple[str, int]] = set()

    def name(self, file: str) -> str:
        """What to call a file: "Cell In[3]" for a notebook's cell, and otherwise its path."""
        if file not in self._names:
            cell = _cell_name(file)
            # Cells that ran outside the history share a number.
            self._names[file] = unused_path(cell, self._names.values()) if cell else file
        return self._names[file]

    def text(self, file: str, line: int) -> str | None:
        """One line without its indentation, or `None` if the source cannot be found."""
        if self._start(file, line) < line:
            self._lines_in_strings.add((file, line))
        return "".join(self._lines(file)[line - 1 : line]).strip() or None

    def _lines(self, file: str) -> list[str]:
        if file not in self._read:
            linecache.checkcache(file)
            self._read[file] = linecache.getlines(file)
        return self._read[file]

    def _start(self, file: str, line: int) -> int:
        """The line or, if it begins inside a string, the last one before it that does not."""
        if file not in self._strings:
            self._strings[file] = _string_starts("".join(self._lines(file)))
        return self._strings[file].get(line, line)

    def keep_function(self, path: str, file: str, first: int) -> None:
        """Carry the function that starts on this line, for the row at `path`."""
        if (key := (self.name(file), first)) not in self._passages and self._start(
            file, first
        ) == first:
            self._passages[key] = path, _function_at(tuple(self._lines(file)[first - 1 :]))

    def keep_range(self, path: str, file: str, first: int, last: int) -> None:
        """Carry these lines, in place of a function that they start with."""
        first = self._start(file, first)
        self._passages[self.name(file), first] = path, "".join(self._lines(file)[first - 1 : last])

    def columns(self) -> dict[str, Any]:
        """Those of `Profile.sources`."""
        for file, line in sorted(self._lines_in_strings, reverse=True):
            if not self._is_carried(self.name(file), line):
                self.keep_range(ROOT, file, line, line)
        columns: dict[str, list[Any]] = defaultdict(list)
        for (file, line), (path, text) in sorted(self._passages.items()):
            entry = {"path": path, "file": file, "line": float(line), "source": text.rstrip()}
            for name, value in entry.items() if text else ():
                columns[name].append(value)
        return columns

    def _is_carried(self, name: str, line: int) -> bool:
        return any(
            file == name and first <= line <= first + text.rstrip().count("\n")
            for (file, first), (_, text) in self._passages.items()
        )


_string_starts = lru_cache(maxsize=64)(string_starts)


@lru_cache(maxsize=128)
def _function_at(lines: tuple[str, ...]) -> str:
    """The function that the lines begin with. A file that was edited since may have none there."""
    try:
        return "".join(inspect.getblock(list(lines)))
    except (SyntaxError, tokenize.TokenError):
        return ""


def _cell_name(file: str) -> str | None:
    if match := re.search(r"__marimo__cell_(\w+?)_", file):
        return f"Cell {match[1]}"
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return None
    if hasattr(shell.compile, "format_code_name"):
        return " ".join(shell.compile.format_code_name(file) or ()) or None
    return _cell_in_history(file, shell.history_manager) if _CELL_FILE.search(file) else None


def _cell_in_history(file: str, history: Any) -> str:
    """Older IPython, as on Colab, does not remember which cell a file stands for."""
    code = "".join(linecache.getlines(file)).strip().removeprefix("# %%modprof")
    cells = list(enumerate(zip(history.input_hist_raw, history.input_hist_parsed, strict=True)))
    for number, forms in reversed(cells):
        if any(form.rstrip().endswith(code) for form in forms):
            return f"Cell In[{number}]"
    return "Cell"
