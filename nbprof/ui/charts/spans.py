"""Arranging a timeline's spans into a flame chart."""

from __future__ import annotations

from functools import cache
from typing import Any

import pandas as pd

from nbprof.ui.view_model import ViewModel

#: After a pause this long, in milliseconds, a module's backward starts a new span.
_PAUSE_MS = 5.0


def nest_backward(spans: pd.DataFrame, model: ViewModel) -> pd.DataFrame:
    """Join a thread's backward spans, one for each autograd node, into spans of modules.

    No module is called during backward, so a module's span runs from the first to the last of the
    consecutive nodes that it or its children own.
    """
    outline, paths, kinds = model.outline, model.texts("path"), model.texts("kind")

    @cache
    def enclosing(path: str) -> list[str]:
        above = outline.ancestors(outline.position[path]) if path in outline.position else []
        return [*(paths[row] for row in above[::-1] if row and kinds[row] != "container"), path]

    nested: list[dict[str, Any]] = []
    running: dict[str, list[dict[str, Any]]] = {}
    for record in spans.sort_values("start_ms", kind="stable").to_dict("records"):
        span: dict[str, Any] = {str(key): value for key, value in record.items()}
        chain = running.setdefault(span["lane"], [])
        if span["phase"] != "backward" or span["device"] != "cpu":
            chain.clear()
            nested.append(span)
            continue
        wanted = enclosing(span["path"])
        for level, path in enumerate(wanted):
            if level >= len(chain) or not _continues(chain[level], path, span["start_ms"]):
                chain[level:] = [span | {"path": path}]
                nested.append(chain[level])
            reach = _end(span) - chain[level]["start_ms"]
            chain[level]["duration_ms"] = max(chain[level]["duration_ms"], reach)
        del chain[len(wanted) :]
    return pd.DataFrame(nested, columns=spans.columns)


def _end(span: dict[str, Any]) -> float:
    return float(span["start_ms"] + span["duration_ms"])


def _continues(span: dict[str, Any], path: str, start_ms: float) -> bool:
    return span["path"] == path and start_ms - _end(span) < _PAUSE_MS


def stack(spans: pd.DataFrame) -> tuple[list[float], dict[str, float]]:
    """Each span's line, below the spans that it overlaps, and the first line of each lane."""
    levels = [0.0] * len(spans)
    starts = spans["start_ms"].tolist()
    ends = (spans["start_ms"] + spans["duration_ms"]).tolist()
    by_lane: dict[str, list[int]] = {}
    for at, lane in enumerate(spans["lane"].tolist()):
        by_lane.setdefault(lane, []).append(at)

    lanes: dict[str, float] = {}
    first = 0.0
    for lane, members in by_lane.items():
        lanes[lane] = first
        busy_until: list[float] = []
        for at in members:
            free = (line for line, end in enumerate(busy_until) if end <= starts[at] + 1e-6)
            line = next(free, len(busy_until))
            busy_until[line : line + 1] = [ends[at]]
            levels[at] = first + line
        first += len(busy_until) + 0.5
    return levels, lanes
