"""The table of a comparison."""

from __future__ import annotations

from typing import Any

import pandas as pd

from nbprof import schema
from nbprof.comparison.align import align
from nbprof.comparison.changes import judge
from nbprof.comparison.conditions import differing_settings, differing_work
from nbprof.data import ComparisonData, ProfileData


def compare_data(before: ProfileData, after: ProfileData) -> ComparisonData:
    """Pair the rows, and give each its status and its figures before and after."""
    rows, old, new = align(before, after)
    settings = differing_settings(before, after)
    status, remarks = judge(rows, old, new, alike=not settings)
    columns: dict[str, Any] = {"status": status}
    for metric in schema.METRICS:
        first, second = old.values(metric), new.values(metric)
        columns[f"{metric}_before"] = first
        columns[f"{metric}_after"] = second
        columns[f"{metric}_delta"] = new.or_zero(second) - old.or_zero(first)
    df = pd.concat([rows, pd.DataFrame(columns)], axis=1)
    return ComparisonData(before, after, df, settings + differing_work(rows, old, new) + remarks)
