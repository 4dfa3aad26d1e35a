"""The mean of a distributed job's ranks, and the rank that holds the others up."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd

from nbprof import schema
from nbprof.analysis.merge import Merged
from nbprof.result import Profile
from nbprof.summary import Finding
from nbprof.units import format_ms

#: A straggler's extra compute, as a share of a typical rank's, and in milliseconds.
MIN_EXCESS_SHARE = 0.25
MIN_EXCESS_MS = 10.0
#: A child is named instead of its parent when it holds this share of the parent's excess.
CHILD_SHARE = 0.5


def mean_of_ranks(profiles: Mapping[int, Profile]) -> Profile:
    """One profile with the mean across ranks, and each rank's own table in `ranks`."""
    ranks = sorted(profiles)
    merged = Merged([profiles[rank] for rank in ranks])
    mean = merged.mean(
        f"The timelines show rank {ranks[merged.typical]}.",
        ranks=merged.long("rank", ranks, schema.RANKS),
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
    mean.notes[:0] = notes
    return mean


def stragglers(profile: Profile) -> list[Finding]:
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
    # The root's own time is mostly start-up, which is no measure of a rank's speed.
    top = parents.index[parents == schema.ROOT]
    compute.loc[schema.ROOT] = compute.loc[top].sum()

    busy = compute.loc[schema.ROOT].to_numpy(float)
    findings = []
    for at, rank in enumerate(compute.columns):
        usual = float(np.median(np.delete(busy, at)))
        if busy[at] - usual < max(MIN_EXCESS_SHARE * usual, MIN_EXCESS_MS):
            continue
        others = compute.drop(columns=rank).median(axis=1)
        path = _cause(compute[rank] - others, parents)
        own = float(compute[rank][path])
        evidence = (
            f"It computes for {format_ms(own)} on rank {rank} "
            f"and {format_ms(others[path])} on a typical other rank."
        )
        waits = waiting.drop(columns=rank).median(axis=1)[schema.ROOT], waiting[rank][schema.ROOT]
        if waits[0] > waits[1]:
            evidence += (
                f" The others wait {format_ms(waits[0])} in communication, "
                f"against {format_ms(waits[1])} on rank {rank}."
            )
        findings.append(
            Finding(
                rule="straggler",
                path=path,
                title=f"The job waits for rank {rank}",
                evidence=evidence,
                action=f"Compare rank {rank}'s inputs, device and CPU share with the others'.",
                saving_ms=min(own - float(others[path]), float(busy[at]) - usual),
            )
        )
    return sorted(findings, key=lambda finding: -(finding.saving_ms or 0))


def _cause(excess: pd.Series[float], parents: pd.Series[str]) -> str:
    """The deepest row that holds most of the excess."""
    path = schema.ROOT
    while len(children := parents.index[parents == path]):
        child = str(excess[children].idxmax())
        if path != schema.ROOT and excess[child] < CHILD_SHARE * excess[path]:
            break
        path = child
    return path
