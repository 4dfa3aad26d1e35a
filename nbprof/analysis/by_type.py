"""Totals for each module class."""

from __future__ import annotations

from collections import Counter
from typing import Any

import pandas as pd

from nbprof.model import schema
from nbprof.model.schema import Rollup

_NOT_MODULES = tuple(kind for kind in schema.KINDS if kind not in schema.MODULE_KINDS)


def by_type(df: pd.DataFrame) -> pd.DataFrame:
    """One row for each class in `df`, slowest first, with `modules` counting its rows.

    Figures that include children come from the outermost modules of the class, so a Sequential
    inside a Sequential counts once. Calls and self figures come from all of them, and a peak is
    the highest of any.
    """
    is_module = ~df["kind"].isin(_NOT_MODULES) & df["type"].notna()
    classes = df["type"].where(is_module)
    outermost = pd.Series(_outermost(classes.tolist(), df["depth"].tolist()), index=df.index)

    totals = {"modules": classes.groupby(classes, sort=False).size()}
    for column in df.select_dtypes("number").columns:
        rollup = schema.describe(column).rollup
        if rollup is Rollup.NONE:
            continue
        counted = df[column] if rollup is Rollup.OWN else df[column].where(outermost)
        groups = counted.groupby(classes, sort=False)
        totals[column] = groups.max() if rollup is Rollup.PEAK else groups.sum(min_count=1)

    frame = pd.DataFrame(totals).rename_axis("type").reset_index()
    order = [column for column in ("cuda_ms", "cpu_ms") if column in frame]
    return frame.sort_values(order, ascending=False, kind="stable", ignore_index=True)


def compared_by_type(df: pd.DataFrame) -> pd.DataFrame:
    """`by_type` for a comparison's table, where a replaced layer counts for each side's class.

    `modules` counts the rows that have the class on either side.
    """
    # Comparisons that were stored before they had this column kept only one class.
    was = df.get("type_before", df["type"].where(df["status"] != "added"))
    now = df["type"].where(df["status"] != "removed")
    sides = {}
    for side, classes in (("before", was), ("after", now)):
        figures = df.select_dtypes("number").filter(regex=f"_{side}$")
        table = figures.assign(type=classes, kind=df["kind"], depth=df["depth"])
        totals = by_type(table).set_index("type")
        sides[side] = totals.rename(columns=lambda name: name.rpartition("_")[0] or name)
    before, after = sides["before"].align(sides["after"])
    # A figure that a side did not measure has no change. A class that it lacks counts as 0.
    measured = before.notna().any() & after.notna().any()
    delta = after.sub(before, fill_value=0) * measured.where(measured).astype(float)
    sides = {"before": before, "after": after, "delta": delta}

    either = pd.concat([now, was[was != now]])[~df["kind"].isin(_NOT_MODULES)]
    columns = {f"{name}_{side}": sides[side][name] for name in before for side in sides}
    frame = pd.DataFrame({"modules": either.value_counts(), **columns}).rename_axis("type")
    order = ["cuda_ms_delta", "cpu_ms_delta"]
    return frame.sort_values(order, key=abs, ascending=False, kind="stable").reset_index()


def _outermost(classes: list[Any], depths: list[int]) -> list[bool]:
    """For rows in tree order, whether no ancestor has the row's class."""
    ancestors: list[Any] = []
    enclosing: Counter[Any] = Counter()
    result = []
    for name, depth in zip(classes, depths, strict=True):
        while len(ancestors) > depth:
            enclosing[ancestors.pop()] -= 1
        result.append(not enclosing[name])
        ancestors.append(name)
        enclosing[name] += 1
    return result
