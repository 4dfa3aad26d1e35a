"""`Profile.lines` across rows, and across the two sides of a comparison."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from nbprof.model import schema

_FIGURES = ["hits", *schema.LINE_FIGURES]


def costliest(lines: pd.DataFrame, columns: Sequence[str], most: int) -> pd.DataFrame:
    """The lines with the largest sum of `columns`, each totalled over the rows that ran it.

    That sum is `cost`, `rows` counts the rows, and `path` is the one that has the most.
    """
    lines = lines.assign(cost=lines[list(columns)].sum(axis=1))
    lines = lines[lines["cost"] > 0].sort_values("cost", ascending=False, kind="stable")
    groups = lines.groupby(["file", "line"], sort=False)
    totals = groups[["cost", *_FIGURES]].sum().join(groups[["path", "source"]].first())
    return totals.assign(rows=groups.size()).nlargest(most, "cost").reset_index()


def changed(
    before: pd.DataFrame, after: pd.DataFrame, columns: Sequence[str], most: int
) -> pd.DataFrame:
    """The lines whose sum of `columns` changed most, as `before`, `after` and `delta`.

    An edit moves lines, and a cell that is run again has a new name, so a line is known by its
    function and its text. That is the column `blanked`, as a stored profile has no other. `file`,
    `line` and `source` are as it last was.
    """
    sides = [
        lines.assign(**{side: lines[list(columns)].sum(axis=1)})
        for side, lines in (("after", after), ("before", before))
    ]
    groups = pd.concat(sides).groupby(["function", "blanked"], sort=False)
    totals = groups[["before", "after"]].sum().join(groups[["file", "line", "source"]].first())
    totals["delta"] = totals["after"] - totals["before"]
    totals = totals[totals["delta"] != 0].sort_values("delta", key=abs, ascending=False)
    return totals.head(most).reset_index()
