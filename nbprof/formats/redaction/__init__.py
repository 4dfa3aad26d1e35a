"""A result as it may leave the process. Every file, pickle and saved output is made from this.

It has relative paths, code without string literals and comments, and an exception's type without
its message. No text is judged secret or harmless. Figures and the names of rows stay as they are.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import PurePath
from typing import Any, TypeVar, cast

import pandas as pd

from nbprof.errors import ProfileError
from nbprof.formats.redaction.code import blank_code, blank_lone_line
from nbprof.formats.redaction.memory import blank_causes, blank_post_mortem
from nbprof.formats.redaction.paths import relative_path, relative_paths, with_relative_paths
from nbprof.formats.redaction.text import blank_note, blank_reason, blank_settings
from nbprof.model.data import ComparisonData, ProfileData
from nbprof.model.summary import Summary

Result = TypeVar("Result", bound=ProfileData | ComparisonData)

_FILE_COLUMNS = ("file", "source_file")
#: The columns that can hold private text. A name means the same in every frame.
PRIVATE_COLUMNS = frozenset({*_FILE_COLUMNS, "source", "reason", "graph_breaks", "extra_repr"})
_GRAPH_BREAK = re.compile(r"(.*?)(:\d+: )(.*)")


def is_verbatim(given: object) -> bool:
    """The user's `verbatim`, checked, since text such as "no" would count as true."""
    if not isinstance(given, bool):
        raise ProfileError(f"verbatim must be True or False, not {given!r}.")
    return given


def redacted(result: Result, verbatim: bool = False) -> Result:
    """A copy without private text or, with `verbatim`, the result itself."""
    if is_verbatim(verbatim):
        return result
    if isinstance(result, ComparisonData):
        before, after = redacted(result.before), redacted(result.after)
        table, notes = redacted_frame(result.df), list(map(blank_note, result.notes))
        return cast(Result, replace(result, before=before, after=after, df=table, notes=notes))
    return cast(Result, _profile(cast(ProfileData, result)))


def blanked_lines(profile: ProfileData) -> pd.Series[str]:
    """The column `source` of `profile.lines`, blanked.

    A line may begin inside a string, so it is read in the passage of `sources` that holds it.
    """
    lines = profile.lines
    if lines.empty:
        return lines["source"]
    in_passages: dict[tuple[Any, ...], str] = {}
    for file, first, code in _rows(profile.sources.dropna(subset=["line", "source"])):
        pairs = zip(code.split("\n"), blank_code(code).split("\n"), strict=True)
        for at, (text, blanked) in enumerate(pairs):
            in_passages[file, first + at, text.strip()] = blanked.strip()
    texts = [
        text
        if not isinstance(text, str)
        else in_passages.get((file, line, text)) or blank_lone_line(text)
        for file, line, text in _rows(lines)
    ]
    return pd.Series(texts, lines.index, lines["source"].dtype)


def _rows(frame: pd.DataFrame) -> Iterator[tuple[Any, Any, Any]]:
    return zip(*(frame[key].tolist() for key in ("file", "line", "source")), strict=True)


def _profile(profile: ProfileData) -> ProfileData:
    # A frame that the profile lacks stays unmade, as each takes a millisecond.
    frames = {name: getattr(profile, name) for name in profile._frames}
    files = relative_paths(
        file
        for frame in frames.values()
        for key in _FILE_COLUMNS
        if key in frame
        for file in frame[key].unique().tolist()
        if isinstance(file, str)
    )
    frames = {name: redacted_frame(frame, files) for name, frame in frames.items()}
    if "lines" in frames:
        frames["lines"] = frames["lines"].assign(source=blanked_lines(profile))
    notes = list(map(blank_note, profile.notes))
    return ProfileData(
        notes=notes, env=_setting(profile.env), summary=_summary(profile.summary, files), **frames
    )


def redacted_frame(frame: pd.DataFrame, files: dict[str, str] | None = None) -> pd.DataFrame:
    """The frame without private text. `files` has the names that were chosen for its files."""

    def file(path: str) -> str:
        return (files or {}).get(path) or relative_path(path)

    def graph_break(line: str) -> str:
        found = _GRAPH_BREAK.fullmatch(line)
        return file(found[1]) + found[2] + blank_reason(found[3]) if found else blank_reason(line)

    rules: dict[str, Callable[[str], str]] = {
        **dict.fromkeys(_FILE_COLUMNS, file),
        "source": blank_code,
        "reason": blank_reason,
        "extra_repr": blank_settings,
        "graph_breaks": lambda text: "\n".join(map(graph_break, text.split("\n"))),
    }
    changed = {key: _mapped(frame[key], rule) for key, rule in rules.items() if key in frame}
    return frame.assign(**changed) if changed else frame


def _mapped(column: pd.Series[Any], rule: Callable[[str], str]) -> pd.Series[Any]:
    values = column.tolist()
    texts = {text: rule(text) for text in {value for value in values if isinstance(value, str)}}
    if not texts:
        return column
    values = [texts[value] if isinstance(value, str) else value for value in values]
    is_category = isinstance(column.dtype, pd.CategoricalDtype)
    return pd.Series(values, column.index, object if is_category else column.dtype)


def _setting(value: Any) -> Any:
    """`Profile.env`, or a value in it, with relative paths."""
    if isinstance(value, dict):
        return {key: _setting(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_setting, value))
    return with_relative_paths(os.fspath(value)) if isinstance(value, str | PurePath) else value


def _summary(summary: Summary, files: dict[str, str]) -> Summary:
    failure = summary.failure and replace(
        summary.failure, message="", post_mortem=blank_post_mortem(summary.failure.post_mortem)
    )
    causes = blank_causes(summary.memory_causes, files)
    missing = {key: with_relative_paths(why) for key, why in summary.missing.items()}
    # The same object where it can be, as views store in it the roofline's limits that they measure.
    if (failure, missing, causes) == (summary.failure, summary.missing, summary.memory_causes):
        return summary
    return replace(summary, failure=failure, missing=missing, memory_causes=causes)
