"""The operators and kernels of a comparison."""

from __future__ import annotations

import pandas as pd

from nbprof.model import schema
from nbprof.model.data import ComparisonData, ProfileData

_KEYS = ["path", "op", "phase"]
_FIGURES = [name for name, kind in schema.OPS.items() if kind is not str]


def op_changes(change: ComparisonData) -> pd.DataFrame:
    """Both sides' `ops`, by the comparison's paths, with the largest change in time first.

    An operator that one side did not run is missing there, and its whole figure is the delta.
    """
    df = change.df
    # Comparisons that were stored before they had this column paired rows by their paths.
    before = _totals(change.before, df.get("path_before", df["path"]), df["path"])
    before, after = before.align(_totals(change.after, df["path"], df["path"]))
    # An operator has host time and a kernel has not. A side with none of a kind did not record it.
    is_operator = before["cpu_self_ms"].notna() | after["cpu_self_ms"].notna()
    recorded = [
        side["calls"].notna().groupby(is_operator).transform("any") for side in (before, after)
    ]
    delta = after.sub(before, fill_value=0).where(recorded[0] & recorded[1], axis=0)

    sides = dict(zip(schema.SIDES, (before, after, delta), strict=True))
    frame = pd.DataFrame(
        {f"{name}_{side}": sides[side][name] for name in _FIGURES for side in sides}
    )
    size = delta[["cpu_self_ms", "cuda_ms"]].abs().sum(axis=1)
    return frame.take((-size.to_numpy()).argsort(kind="stable")).reset_index()


def _totals(profile: ProfileData, own: pd.Series[str], compared: pd.Series[str]) -> pd.DataFrame:
    paths = dict(zip(own, compared, strict=True))
    # A model that became one row with its wrapper has the wrapper's path.
    for path, parent in zip(profile.df["path"], profile.df["parent"], strict=True):
        paths.setdefault(path, paths.get(parent, path))
    ops = profile.ops.assign(path=profile.ops["path"].map(paths).astype(object))
    return ops.groupby(_KEYS, dropna=False)[_FIGURES].sum(min_count=1).astype(float)
