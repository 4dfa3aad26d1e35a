"""The mean of repeated runs."""

from __future__ import annotations

from collections.abc import Sequence

from nbprof.analysis.merge import Merged
from nbprof.model import schema
from nbprof.model.data import ProfileData


def mean_of_runs(runs: Sequence[ProfileData]) -> ProfileData:
    """One profile with the mean per run, the spread of the totals, and each run in `runs`."""
    merged = Merged(runs)
    profile = merged.mean(
        f"The timelines show the run with the median time, of {len(runs)}.",
        runs=merged.long("run", range(len(runs)), schema.RUNS),
        **merged.steps_and_parts("run", range(len(runs))),
    )
    for column in schema.SPREAD_COLUMNS:
        profile.df[column] = merged.samples(column.removesuffix("_std")).std().to_numpy()
    profile.summary.runs = len(runs)
    profile.summary.page_faults = tuple(n for run in runs for n in run.summary.page_faults)
    if len(runs) == 1:
        profile.notes.append("One run has no spread, so cpu_ms_std and cuda_ms_std are missing.")
    return profile
