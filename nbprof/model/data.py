"""A profile and a comparison as plain data, with no views. All below `result.py` works on these."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pandas as pd

from nbprof.errors import ProfileError
from nbprof.model import schema
from nbprof.model.summary import Summary

StrPath = str | os.PathLike[str]
#: A frame, or its columns by name.
Columns = pd.DataFrame | Mapping[str, Any]


class _Frame:
    """The read-only attribute for the frame of the same name in `schema.FRAMES`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self.__doc__ = name, schema.FRAMES[name].help

    def __get__(self, profile: ProfileData | None, owner: type | None = None) -> pd.DataFrame:
        return cast(pd.DataFrame, self) if profile is None else profile._frame(self._name)

    def __set__(self, profile: ProfileData, value: object) -> None:
        raise AttributeError(f"A profile's {self._name} cannot be replaced.")


class ProfileData:
    """Frames, notes, environment and summary.

    `frames` are named as in `schema.FRAMES`. One that is left out is empty, and a column
    that is left out is missing, which is how files from before it existed still open.
    """

    df = _Frame()
    ops = _Frame()
    pipeline = _Frame()
    compiles = _Frame()
    lines = _Frame()
    line_calls = _Frame()
    sources = _Frame()
    details = _Frame()
    timeline = _Frame()
    memory_timeline = _Frame()
    process_timeline = _Frame()
    blocks = _Frame()
    step_calls = _Frame()
    runs = _Frame()
    ranks = _Frame()
    steps = _Frame()
    evaluations = _Frame()
    parts = _Frame()
    part_rows = _Frame()
    part_pipeline = _Frame()
    part_ops = _Frame()

    def __init__(
        self,
        *,
        notes: list[str] | None = None,
        env: dict[str, Any] | None = None,
        summary: Summary | None = None,
        **frames: Columns,
    ) -> None:
        if unknown := frames.keys() - schema.FRAMES.keys():
            raise TypeError(f"A profile has no frame named {', '.join(sorted(unknown))}")
        #: Whatever was not measured or may mislead, as sentences.
        self.notes = notes or []
        #: `python`, `torch`, `cuda`, `threads`, and `devices`: dicts of `device`, `name` and
        #: `memory_bytes`. What is not known is `None`.
        self.env = env or {}
        self.summary = summary or Summary()
        # Making a frame takes about a millisecond, so the others wait until they are read.
        self._frames: dict[str, Any] = {
            name: _completed(name, columns)
            if name == "df" or isinstance(columns, pd.DataFrame)
            else columns
            for name, columns in frames.items()
        }

    def _frame(self, name: str) -> pd.DataFrame:
        if "df" not in self._frames:
            raise ProfileError("The profile is not ready: read it after the `with` block ends.")
        if not isinstance(frame := self._frames.get(name, {}), pd.DataFrame):
            frame = self._frames[name] = _completed(name, frame)
        return frame


@dataclass(eq=False, repr=False)
class ComparisonData:
    """Two profiles, and both their trees as one."""

    before: ProfileData
    after: ProfileData
    #: In tree order, with the paths of `after`. A row that one side lacks has missing values
    #: there, and its whole figure as the delta.
    df: pd.DataFrame
    #: Whatever makes the comparison unfair or uncertain, as sentences.
    notes: list[str]


def _completed(name: str, columns: Columns) -> pd.DataFrame:
    """The frame, with every column that is declared for it."""
    declared = schema.FRAMES[name].columns
    if not isinstance(columns, pd.DataFrame) and not columns:
        columns = {key: pd.Series(dtype=kind) for key, kind in declared.items()}
    try:
        frame = columns if isinstance(columns, pd.DataFrame) else pd.DataFrame(dict(columns))
    except UnicodeEncodeError:
        # Where pandas keeps text in Arrow, it cannot hold a lone surrogate.
        def spelled(value: Any) -> Any:
            is_text = isinstance(value, str)
            return value.encode(errors="backslashreplace").decode() if is_text else value

        frame = pd.DataFrame({key: list(map(spelled, cells)) for key, cells in columns.items()})
    lacking: dict[str, Any] = {
        key: None if kind is str else np.nan for key, kind in declared.items() if key not in frame
    }
    if not lacking:
        return frame
    return frame.assign(**lacking)[[*declared, *(key for key in frame if key not in declared)]]
