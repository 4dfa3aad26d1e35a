"""Differences between two profiles that make their comparison unfair."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from nbprof.attribution.recording import Bools
from nbprof.comparison.align import Side
from nbprof.model import schema
from nbprof.model.completeness import ROUNDS, UNEVEN, UNSOUND
from nbprof.model.data import ProfileData
from nbprof.model.notes import kind_of
from nbprof.units import listed


def differing_settings(before: ProfileData, after: ProfileData) -> list[str]:
    """A sentence for each way in which the two sides were not measured alike."""
    first, second = _conditions(before), _conditions(after)
    return [
        f"The {what} differs: {first[what]} before, {second[what]} after."
        for what in first
        if None not in (first[what], second[what]) and first[what] != second[what]
    ]


def differing_work(rows: pd.DataFrame, old: Side, new: Side) -> list[str]:
    """A sentence for each way in which the two sides did not run, or show, the same work."""
    notes = []
    shapes = (side.texts(side.profile.df["input_shapes"]) for side in (old, new))
    for path, was, now in zip(rows["path"], *shapes, strict=True):
        if was and now and was != now:
            notes.append(f"The input shapes differ: {path} took {was} before and {now} after.")
            break

    for role, side in (("before", old), ("after", new)):
        said = {kind_of(note): note for note in side.profile.notes}
        if ROUNDS in said:
            # Sides that ran in turn stopped together, and say the same.
            notes += [said[ROUNDS]] * (said[ROUNDS] not in notes)
        elif failure := side.profile.summary.failure:
            notes.append(f"The profile from {role} is partial: it ended in {failure.type}.")
        notes += [
            f"In the profile from {role}: {note}"
            for note in side.profile.notes
            if kind_of(note) in (UNSOUND, UNEVEN)
        ]
        if side.left_out:
            notes.append(
                f"One side was limited to the given models, so on both sides the work of "
                f"{listed(side.left_out)} counts for {schema.ROOT} itself."
            )
    for side in (old, new):
        if len(closed := np.flatnonzero(closed_rows(rows, side))):
            kind = side.texts(side.profile.df["kind"])[closed[0]]
            notes.append(
                f"{rows['path'][closed[0]]} is {kind} on one side only, where it has no breakdown, "
                "so only its total can be compared."
            )
            break
    if any(side.profile.details["fused_into"].notna().any() for side in (old, new)):
        notes.append(
            "Compiled kernels that fuse several modules count for the row above them. A row that "
            "is all fused has the status fused, and one with details.fused_into has lost a part of "
            "its work that way. The row above compares like with like."
        )
    return notes


def closed_rows(rows: pd.DataFrame, side: Side) -> Bools:
    """Those that are compiled or scripted on this side, and have modules only on the other."""
    is_compiled = pd.Series(side.texts(side.profile.df["kind"])).isin(["compiled", "scripted"])
    below = rows["parent"][rows["kind"].isin(schema.MODULE_KINDS)]
    is_open = rows["path"].isin(below[side.present[below.index]])
    return np.asarray(is_compiled & rows["path"].isin(below) & ~is_open)


def _conditions(profile: ProfileData) -> dict[str, Any]:
    env, df = profile.env, profile.df
    measured = df[list(schema.MEMORY_COLUMNS)].notna().any().any()
    live = profile.summary.source == "live"
    hardware = ", ".join(str(entry.get("name")) for entry in env.get("devices") or [])
    return {
        "device that ran the model": "GPU" if df["cuda_ms"].max() > 0 else "CPU",
        "device hardware": hardware or None,
        "thread count": env.get("threads"),
        "torch version": env.get("torch"),
        "CUDA version": env.get("cuda"),
        "number of ranks": (profile.summary.world_size or 1) if live else None,
        # These change the profiler's own cost.
        "recorder": env.get("recorder"),
        "memory tracking": ("on" if measured else "off") if live else None,
        "operator recording": ("on" if df["flops"].notna().any() else "off") if live else None,
    }
