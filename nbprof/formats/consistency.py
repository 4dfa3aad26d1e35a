"""Checks that a stored profile's frames agree, as every view assumes. Faults are `ValueError`s."""

from __future__ import annotations

import json
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd

from nbprof.formats import kept_steps, limits
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.tree import tree_order


class _Device(msgspec.Struct):
    device: str
    name: str | None = None
    memory_bytes: float | None = None


class _Environment(msgspec.Struct):
    torch: str | None = None
    threads: int | None = None
    devices: list[_Device] | None = None


def checked(profile: ProfileData, path: Path) -> ProfileData:
    """The profile with its rows in order. Some files have them as the user had sorted them."""
    msgspec.convert(profile.env, _Environment)
    frames = {name: getattr(profile, name) for name in schema.FRAMES}
    frames["df"] = df = _in_tree_order(profile.df, profile.details)
    limits.DEPTH.check(df["depth"].max(), path)
    if len(profile.details):
        frames["details"] = _rows_of(profile.details, df["path"])
    for name, key in (("runs", "run"), ("ranks", "rank")):
        if len(frames[name]):
            limits.FRAME_ROWS.check(frames[name][key].nunique() * len(df), path)
            frames[name] = _tables_in_order(frames[name], key, df)

    if profile.lines["path"].hasnans:
        raise ValueError("one of its lines belongs to no row")
    _check_steps(profile, path)
    kept_steps.check(profile)

    devices = {*profile.summary.memory}
    for name, spec in schema.FRAMES.items():
        if not spec.required:
            continue
        required = frames[name][list(spec.required)]
        devices.update(required.get("device", ()))
        figures = required.select_dtypes("number")
        if required.isna().any().any() or not figures.abs().lt(2**62).all().all():
            raise ValueError(f"its {name} has a value that is missing or out of range")
    if not devices <= set(schema.DEVICES):
        raise ValueError("it names an unknown kind of device")
    return ProfileData(notes=profile.notes, env=profile.env, summary=profile.summary, **frames)


def _check_steps(profile: ProfileData, path: Path) -> None:
    steps, parts = profile.steps, profile.parts
    numbers = [
        steps["step"],
        steps["steps"],
        *(parts[key] for key in ("part", "rank", "run", "step")),
    ]
    if any(len(column) and column.dtype.kind != "i" for column in numbers):
        raise ValueError("its steps are not numbered")
    ends = steps["step"].astype(float) + steps["steps"]
    if (steps["step"] < ends.shift(fill_value=0)).any() or (steps["steps"] < 1).any():
        raise ValueError("its steps are out of order")
    limits.STEPS.check(int(ends.max()) if len(ends) else 0, path)
    if not parts["part"].is_unique or parts["sections"].hasnans:
        raise ValueError("its parts are repeated or have no sections")
    for text in parts["sections"].unique():
        msgspec.convert(json.loads(text), list[str])


def _in_tree_order(df: pd.DataFrame, details: pd.DataFrame) -> pd.DataFrame:
    paths = df["path"]
    repeats = len(set(paths)) < len(paths)  # `is_unique` of pandas 2 errs on NULs and surrogates.
    if repeats or paths.hasnans or paths[df["parent"].isna()].tolist() != [schema.ROOT]:
        raise ValueError("its table lacks a root or repeats a path")
    if len(details) and (len(details), set(details["path"])) != (len(df), set(paths)):
        raise ValueError("its details do not match its table")
    # Whichever of the two was not sorted has the siblings in the model's order.
    for frame in filter(len, (df, details)):
        table = _rows_of(df, frame["path"])
        parents = [None if pd.isna(parent) else parent for parent in table["parent"].tolist()]
        depths = tree_order(table["path"].tolist(), parents)
        if list(depths) == list(range(len(df))):
            break
    table = table.take(list(depths)).reset_index(drop=True)
    if len(table) < len(df) or table["depth"].tolist() != list(depths.values()):
        raise ValueError("a row is not under its parent")
    return table


def _rows_of(frame: pd.DataFrame, paths: pd.Series[str]) -> pd.DataFrame:
    return frame.take(pd.Index(frame["path"]).get_indexer(pd.Index(paths))).reset_index(drop=True)


def _tables_in_order(frame: pd.DataFrame, key: str, df: pd.DataFrame) -> pd.DataFrame:
    """One table for each run or rank, with its rows in the order of `df`."""
    rows = pd.Index(df["path"]).get_indexer(pd.Index(frame["path"]))
    repeats = frame[[key]].assign(row=rows).duplicated().any()
    if frame[key].dtype.kind != "i" or rows.min() < 0 or repeats:
        raise ValueError(f"its {key}s do not match its table")
    frame = frame.take(np.lexsort((rows, frame[key]))).reset_index(drop=True)
    if key == "rank":
        place = ["path", "parent", "depth"]
        wanted = pd.concat([df[place]] * frame[key].nunique(), ignore_index=True)
        if not frame[place].equals(wanted):
            raise ValueError("its ranks do not match its table")
    return frame
