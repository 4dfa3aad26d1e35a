"""A profile's headline figures as one flat dict, for experiment trackers."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbprof.analysis import throughput
from nbprof.analysis.by_step import training_ms
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.tree import unused_path

PREFIX = "nbprof/"
#: A longer name is cut. MLflow takes keys of up to 250 characters.
_NAME_LENGTH = 80
#: Of the rows below the cell, this many of the slowest have their own figures.
_MAX_ROWS = 16


def metrics(profile: ProfileData) -> dict[str, float]:
    """`Profile.metrics`."""
    found: dict[str, float] = {}
    for figures in (_of_cell, _of_steps, _of_rows):
        for key, value in figures(profile):
            if value is not None and math.isfinite(value):
                found[unused_path(PREFIX + key, found).replace("#", "_")] = float(value)
    return found


def _of_cell(profile: ProfileData) -> Iterator[tuple[str, Any]]:
    summary, cell = profile.summary, profile.df.iloc[0]
    yield "wall_ms", summary.wall_ms or cell["cpu_ms"]
    yield "cuda_ms", cell["cuda_ms"]
    if summary.wall_ms and summary.gpu_busy_ms:
        yield "gpu_busy_share", np.mean(list(summary.gpu_busy_ms.values())) / summary.wall_ms
    yield "flops", cell["flops"]
    yield "compile_ms", summary.compile_ms or None
    for device in schema.DEVICES:
        yield f"{device}_peak_bytes", cell[f"{device}_peak_bytes"]
        if budget := summary.memory.get(device):
            yield f"{device}_total_bytes", budget.total_bytes


def _of_steps(profile: ProfileData) -> Iterator[tuple[str, Any]]:
    steps = profile.steps.dropna(subset="other_ms")
    if steps.empty:
        return
    count = steps["steps"].sum()
    each = np.repeat((training_ms(steps) / steps["steps"]).to_numpy(), steps["steps"])
    yield "steps", count
    yield "step/median_ms", np.median(each)
    yield "step/p95_ms", np.percentile(each, 95)
    for column in schema.step_phases("cpu"):
        yield f"step/{column}", steps[column].sum(min_count=1) / count
    yield from throughput.overall(profile).items()


def _of_rows(profile: ProfileData) -> Iterator[tuple[str, Any]]:
    df = profile.df
    rows = df[(df["depth"] == 1) & (df["kind"] != "unattributed")].dropna(subset="cpu_ms")
    for row in rows.nlargest(_MAX_ROWS, "cpu_ms").to_dict("records"):
        for device in schema.DEVICES:
            yield f"rows/{_name(row['path'])}/{device}_ms", row[f"{device}_ms"]
    for row in profile.pipeline.to_dict("records"):
        yield f"pipeline/{_name(row['path'])}/{_name(row['stage'])}/cpu_ms", row["cpu_ms"]


def _name(text: str) -> str:
    """In the characters that every tracker takes. MLflow also makes a file's path of a key."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text[:_NAME_LENGTH]).strip("_") or "_"
