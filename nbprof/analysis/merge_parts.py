"""The steps and the parts of several profiles of the same code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from nbprof.attribution.steps.parts import MAX_ENTRIES
from nbprof.model import schema
from nbprof.model.data import ProfileData

#: Repeats keep their parts, from the typical one on, as far as those have this many entries in all.
MAX_MERGED_ENTRIES = 5 * MAX_ENTRIES


def mean_steps(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Each step's mean. A run that lacks a step spent no time in it, so they still add up."""
    groups = pd.concat(tables).groupby("step")
    mean = groups.mean(numeric_only=True)
    times = [name for name in schema.STEP_FIGURES if name.endswith("_ms")]
    mean[times] = mean[times].mul(groups.size() / len(tables), axis=0)
    mean["input_shapes"] = groups["input_shapes"].first()
    # Where rows stand for several steps, runs differ in where those begin.
    mean["steps"] = np.minimum(groups["steps"].max(), np.diff(mean.index, append=2**62))
    return mean.reset_index().reindex(columns=list(schema.FRAMES["steps"].columns))


def stacked_parts(
    profiles: Sequence[ProfileData],
    typical: int,
    key: str,
    labels: Sequence[int],
    renamed: Callable[[pd.DataFrame, int], pd.DataFrame],
) -> dict[str, pd.DataFrame]:
    """Every profile's parts, each under its label in the column `key`."""
    if not all(len(profile.parts) for profile in profiles):
        return {}
    entries = max(len(profile.part_rows) + len(profile.part_ops) for profile in profiles)
    count = len(profiles) if key == "rank" else max(MAX_MERGED_ENTRIES // max(entries, 1), 1)
    found: dict[str, list[pd.DataFrame]] = {
        "parts": [],
        "part_rows": [],
        "part_ops": [],
        "part_pipeline": [],
    }
    offset = 0
    for number in sorted(
        (typical + more) % len(profiles) for more in range(min(count, len(profiles)))
    ):
        profile = profiles[number]
        parts = profile.parts.assign(**{key: labels[number]})
        if number != typical:  # The timelines are the typical one's.
            parts["start_ms"] = np.nan
        for name, frames in found.items():
            frame = parts if name == "parts" else renamed(getattr(profile, name), number)
            frames.append(frame.assign(part=frame["part"] + offset))
        offset += int(parts["part"].max()) + 1
    return {name: pd.concat(frames, ignore_index=True) for name, frames in found.items()}
