"""`Profile.lines` across rows, and across the two sides of a comparison."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.source_files import is_library

#: From this share of the whole, a line of the user's ranks before any of a library's.
NOTABLE_SHARE = 0.01
_FIGURES = list(schema.LINE_FIGURES)


def costliest(profile: ProfileData, columns: Sequence[str], most: int) -> pd.DataFrame:
    """The lines with the largest sum of `columns`, each totalled over the rows that ran it.

    The user's come first, each with the library code that it calls. That sum is `cost`, `rows`
    counts the rows, and `path` is the one that has the most.
    """
    own, calls = profile.lines.dropna(subset="line"), profile.line_calls
    calls = calls[(calls["spent_in"] == "library") & _is_users(calls["file"])]
    by_row = pd.concat([own, calls] if len(calls) else [own]).groupby(["path", "file", "line"])
    lines = by_row[_FIGURES].sum().join(by_row["source"].first()).reset_index()
    lines = lines.assign(cost=lines[list(columns)].sum(axis=1))
    lines = lines[lines["cost"] > 0].sort_values("cost", ascending=False, kind="stable")
    groups = lines.groupby(["file", "line"], sort=False)
    totals = groups[["cost", *_FIGURES]].sum().join(groups[["path", "source"]].first())
    totals = totals.assign(rows=groups.size()).reset_index()
    notable = totals["cost"] >= NOTABLE_SHARE * profile.lines[list(columns)].sum().sum()
    totals["leads"] = notable & _is_users(totals["file"])
    return totals.sort_values(["leads", "cost"], ascending=False).head(most)


def _is_users(files: pd.Series[str]) -> pd.Series[bool]:
    return ~files.map(is_library).astype(bool)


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
