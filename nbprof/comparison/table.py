"""The table of a comparison."""

from __future__ import annotations

import pandas as pd

from nbprof.comparison.align import align
from nbprof.comparison.conditions import differing_settings, differing_work
from nbprof.comparison.exact import exact_changes, settings_changes
from nbprof.comparison.verdicts import judge
from nbprof.comparison.waits import sides_to_compare
from nbprof.model import schema
from nbprof.model.data import ComparisonData, ProfileData
from nbprof.model.summary import device_names


def compare_data(before: ProfileData, after: ProfileData) -> ComparisonData:
    """Pair the rows, and give each its status and its figures before and after."""
    waits = sides_to_compare(before, after)
    rows, old, new = align(waits.before, waits.after)
    verdicts, advice = judge(rows, old, new)
    columns = {"status": verdicts.pop("status")}
    for metric in schema.METRICS:
        first, second = old.values(metric), new.values(metric)
        columns[f"{metric}_before"] = first
        columns[f"{metric}_after"] = second
        columns[f"{metric}_delta"] = new.or_zero(second) - old.or_zero(first)
    columns |= verdicts | {"path_before": old.texts(before.df["path"]), "type_before": old.types}
    df = pd.concat([rows, pd.DataFrame(columns)], axis=1)

    notes = differing_settings(before, after) + differing_work(rows, old, new)
    change = ComparisonData(before, after, df, notes)
    notes += settings_changes(change)
    if not (before.summary.failure or after.summary.failure):
        notes += exact_changes(df, device_names(before.summary, after.summary))
    notes += waits.notes + advice
    return change
