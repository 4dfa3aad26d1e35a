"""The mean of a distributed job's ranks, and the rank that holds the others up."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from nbprof.analysis.merge import Merged
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding
from nbprof.units import format_ms

#: A straggler's extra compute, as a share of a typical rank's. Less is enough when it is in one
#: row that takes twice as long as on the other ranks, since noise does not look like that.
SPREAD_SHARE = 0.25
ONE_ROW_SHARE = 0.05
#: Losing a core once, or a slow first call, can cost this much.
MIN_EXCESS_MS = 25.0
#: A child is named instead of its parent when it holds this share of the parent's excess.
CHILD_SHARE = 0.5


def mean_of_ranks(
    profiles: Mapping[int, ProfileData], check_rows: Callable[[int], None] = lambda rows: None
) -> ProfileData:
    """One profile with the mean across ranks, and each rank's own table in `ranks`.

    `check_rows` is told how long a frame will be, and can refuse before it is made.
    """
    ranks = sorted(profiles)
    check_rows(len(ranks) * max(len(profile.df) for profile in profiles.values()))
    merged = Merged([profiles[rank] for rank in ranks])
    counts = [profiles[rank].runs["run"].nunique() for rank in ranks]
    check_rows(max(len(ranks), min(counts)) * len(merged.rows))
    mean = merged.mean(
        f"The timelines show rank {ranks[merged.typical]}.",
        ranks=merged.long("rank", ranks, schema.RANKS),
        **merged.steps_and_parts("rank", ranks),
    )
    size = max(ranks[-1] + 1, *(profile.summary.world_size or 0 for profile in profiles.values()))
    mean.summary.rank, mean.summary.world_size = None, size

    notes = [
        f"Rank {rank} ended in {failure.type}, so its figures are partial."
        for rank in ranks
        if (failure := profiles[rank].summary.failure)
    ]
    if len(ranks) < size:
        gone = [str(rank) for rank in range(min(size, len(ranks) + 20)) if rank not in profiles]
        listed = ", ".join(gone) + (" and more" if len(gone) < size - len(ranks) else "")
        notes.append(
            f"The profile of rank {listed} is missing, "
            f"so the mean covers {len(ranks)} of {size} ranks."
        )
    if min(counts) < max(counts):
        kept = f"only the first {min(counts)} of each" if min(counts) else "none"
        notes.append(f"The ranks have different numbers of repeats, so `runs` keeps {kept}.")
    mean.notes[:0] = notes
    return _with_repeats(mean, merged, min(counts))


def _with_repeats(mean: ProfileData, merged: Merged, count: int) -> ProfileData:
    """Ranks run in step, so a repeat of the job is the mean of that repeat on every rank."""
    summary, summaries = mean.summary, [profile.summary for profile in merged.profiles]
    summary.runs = max(count, 1)
    if not count:
        return mean
    summary.cpu_wait_ms = _by_run([other.cpu_wait_ms for other in summaries], count)
    summary.page_faults = tuple(map(round, _by_run([s.page_faults for s in summaries], count)))
    paths, means = mean.df["path"].tolist(), merged.mean_by_run(count)
    runs: dict[str, Any] = {"run": np.repeat(np.arange(count), len(paths)), "path": paths * count}
    runs |= {column: values.ravel() for column, values in means.items()}
    for column in schema.SPREAD_COLUMNS:
        mean.df[column] = pd.DataFrame(means[column.removesuffix("_std")]).std().to_numpy()
    frames = {name: getattr(mean, name) for name in schema.FRAMES} | {"runs": runs}
    return ProfileData(notes=mean.notes, env=mean.env, summary=summary, **frames)


def _by_run(figures: Sequence[Sequence[float]], count: int) -> list[float]:
    """The ranks' mean in each run, or nothing unless all of them have the figure."""
    return [fmean(run) for run in zip(*figures, strict=False)][:count]


def stragglers(profile: ProfileData) -> list[Finding]:
    """The ranks that compute for much longer than the others, each with the row that causes it.

    Time in collectives is taken out first. It is longest on the fast ranks, which wait there.
    """
    table = profile.ranks
    if table["rank"].nunique() < 2:
        return []
    device = "cuda" if profile.df["cuda_ms"][0] > 0 else "cpu"
    total, waiting = (
        table.pivot(index="path", columns="rank", values=f"{device}{part}_ms").fillna(0)
        for part in ("", "_comm")
    )
    compute = (total - waiting).clip(lower=0)
    parents = profile.df.set_index("path")["parent"]
    frames = compute, _median_of_others(compute), waiting, _median_of_others(waiting)
    found = (_straggler(int(rank), [f[rank] for f in frames], parents) for rank in compute.columns)
    return sorted(filter(None, found), key=lambda finding: -(finding.saving_ms or 0))


def _median_of_others(times: pd.DataFrame) -> pd.DataFrame:
    """For each cell, the median of the rest of its row."""
    own, count = times.to_numpy(), times.shape[1]
    ordered = np.sort(own, axis=1)
    low, high = (
        np.where(own > ordered[:, [middle]], ordered[:, [middle]], ordered[:, [middle + 1]])
        for middle in ((count - 2) // 2, (count - 1) // 2)
    )
    return pd.DataFrame((low + high) / 2, times.index, times.columns)


def _straggler(rank: int, times: list[pd.Series[float]], parents: pd.Series[str]) -> Finding | None:
    own, usual, own_wait, usual_wait = times
    excess = own - usual
    top = parents.index[parents == schema.ROOT]
    if top.empty:
        return None
    # The root's own time is mostly start-up, which is no measure of a rank's speed. It counts
    # only as far as it made the others wait inside their models.
    inside = float(excess[top].sum())
    outside = min(excess[schema.ROOT], (usual_wait - own_wait)[top].sum()) - inside
    path, saving = (schema.ROOT, outside) if outside > inside else (_cause(excess, parents), inside)
    saving = float(min(saving, excess[path]))
    share = ONE_ROW_SHARE if own[path] > 2 * usual[path] else SPREAD_SHARE
    if saving < max(share * usual[top].sum(), MIN_EXCESS_MS):
        return None

    evidence = (
        f"It computes for {format_ms(own[path])} on rank {rank} "
        f"and {format_ms(usual[path])} on a typical other rank."
    )
    if path == schema.ROOT:
        evidence += " The difference is outside the models."
    if usual_wait[schema.ROOT] > own_wait[schema.ROOT]:
        evidence += (
            f" The others wait {format_ms(usual_wait[schema.ROOT])} in communication, "
            f"against {format_ms(own_wait[schema.ROOT])} on rank {rank}."
        )
    return Finding(
        rule="straggler",
        path=path,
        title=f"The job waits for rank {rank}",
        evidence=evidence,
        action=f"Compare rank {rank}'s inputs, device and CPU share with the others'.",
        saving_ms=saving,
    )


def _cause(excess: pd.Series[float], parents: pd.Series[str]) -> str:
    """The deepest row that holds most of the excess."""
    path = schema.ROOT
    while len(children := parents.index[parents == path]):
        child = str(excess[children].idxmax())
        if path != schema.ROOT and excess[child] < CHILD_SHARE * excess[path]:
            break
        path = child
    return path
