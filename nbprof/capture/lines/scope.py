"""Which code is followed line by line: the user's, and the file of the running module's class."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Iterable
from types import CodeType, FrameType

from torch import nn

from nbprof.attribution.rows import RowTree
from nbprof.capture.classes import per_class
from nbprof.capture.modules.structure import LiveRow, facts_of
from nbprof.capture.python_stack import is_users


@per_class
def _files_of(cls: type) -> frozenset[str]:
    """Where the class is defined, and where its `forward` is, which it may have inherited."""
    if facts_of(cls).sealed_kind:
        return frozenset()  # It is torch's wrapper round compiled or scripted code.
    own = getattr(sys.modules.get(cls.__module__), "__file__", None)
    forward, _ = facts_of(cls).source or (None, None)
    return frozenset(filter(None, (own, forward))) - {nn.modules.module.__file__}


def _files_of_row(row: LiveRow) -> frozenset[str]:
    module = row.ref()
    return frozenset() if module is None else _files_of(type(module))


def is_written_by_user(frame: FrameType) -> bool:
    """Whether it is the user's code, and not a method that `dataclass` or its like wrote."""
    code, name = frame.f_code, str(frame.f_globals.get("__name__"))
    if code.co_filename == "<string>" and code.co_name.startswith("__"):
        return False
    if code.co_filename.startswith("<"):
        return name == "__main__"
    return is_users(frame) and name.partition(".")[0] != "torch"


def can_be_traced(code: CodeType) -> bool:
    """Under `sys.settrace`, a traced line would change the dictionary that `locals()` returned."""
    return hasattr(sys, "monitoring") or "locals" not in code.co_names or not _calls_locals(code)


@functools.lru_cache(maxsize=256)
def _calls_locals(code: CodeType) -> bool:
    return any(i.opname == "LOAD_GLOBAL" and i.argval == "locals" for i in dis.Bytecode(code))


def users_frames(frames: Iterable[FrameType]) -> list[FrameType]:
    """Those of the running frames that are followed from the start."""
    return [frame for frame in frames if is_written_by_user(frame) and can_be_traced(frame.f_code)]


class Scope:
    def __init__(self, tree: RowTree) -> None:
        self._rows = tree.rows
        self._rows_read = 0
        self._class_files: set[str] = set()
        #: Files that have nothing to follow, whichever module runs.
        self.ignored: set[str] = set()

    def widen(self) -> bool:
        """Take in the classes of new rows. Returns whether an ignored file matters after all."""
        new = self._rows[self._rows_read :]
        self._rows_read += len(new)
        files = {file for row in new for file in _files_of_row(row)}
        self._class_files |= files
        mattering = self.ignored & files
        self.ignored -= mattering
        return bool(mattering)

    def includes(self, frame: FrameType, running: LiveRow) -> bool:
        """Whether to follow the frame while this row's call is the innermost."""
        file = frame.f_code.co_filename
        if not can_be_traced(frame.f_code):
            return False
        if is_written_by_user(frame):
            return True
        if file in self._class_files:
            return file in _files_of_row(running)
        # Code from anywhere can be named "<string>".
        if file != "<string>":
            self.ignored.add(file)
        return False
