"""Whether the machine was busy during a profile, and what its times would be without the waits."""

from __future__ import annotations

import math

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nbprof.attribution.recording import Floats
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.tree import parent_positions, without_children

#: The machine was busy if a thread waited for a core for this share of the time, and this long.
BUSY_SHARE, BUSY_MS = 0.10, 2.0

_NEEDED = ["cpu_ms", "cpu_bwd_ms", "preempted_ms"]


def preempted_ms(profile: ProfileData) -> float:
    """How long the cell's thread waited for a core, or NaN if that was not measured."""
    return float(next(iter(profile.details["preempted_ms"]), math.nan))


def waiting_share(profile: ProfileData) -> float:
    """The share of the time for which the cell's thread, or one of torch's, waited for a core."""
    summary = profile.summary
    if not summary.wall_ms:
        return math.nan
    return max(preempted_ms(profile) / summary.wall_ms, summary.worker_preempted_share or 0)


def is_busy(profile: ProfileData) -> bool:
    share = waiting_share(profile)
    return share >= BUSY_SHARE and share * (profile.summary.wall_ms or 0) >= BUSY_MS


def running_table(profile: ProfileData) -> pd.DataFrame:
    """The table, with the waits for a core taken out of its host times."""
    df = profile.df
    if not preempted_ms(profile) > 0:
        return df
    figures = df.assign(preempted_ms=profile.details["preempted_ms"])[_NEEDED].to_numpy(float)
    return df.assign(**_running_times(figures.T, parent_positions(df)))


def without_preemption(profile: ProfileData) -> ProfileData:
    """The profile, with the waits for a core taken out of its table and its runs."""
    df, runs = profile.df, profile.runs
    if runs.empty:
        df = running_table(profile)
    else:
        run, row = pd.factorize(runs["run"])[0], pd.Index(df["path"]).get_indexer(runs["path"])
        figures = np.zeros((len(_NEEDED), run.max() + 1, len(df)))
        figures[:, run, row] = runs[_NEEDED].to_numpy(float).T
        times = _running_times(figures, parent_positions(df))
        runs = runs.assign(**{name: values[run, row] for name, values in times.items()})
        df = df.assign(**{name: values.mean(axis=0) for name, values in times.items()})
    frames = {name: getattr(profile, name) for name in schema.FRAMES} | {"df": df, "runs": runs}
    return ProfileData(notes=profile.notes, env=profile.env, summary=profile.summary, **frames)


def _running_times(figures: Floats, parents: NDArray[np.intp]) -> dict[str, Floats]:
    """The time columns less the waits, given the `_NEEDED` figures with rows along the last axis.

    The waits in backward passes are the cell's own, since their rows are not known. So the cell's
    own waits are shared by time between its own code and all of backward.
    """
    total, (backward, waited) = figures[0], np.nan_to_num(figures[1:])
    forward = total - backward
    unplaced = without_children(waited, parents)[..., :1]
    room = without_children(forward, parents)[..., :1] + backward[..., :1]
    backward_waits = backward * (unplaced / np.where(room > 0, room, np.inf)).clip(0, 1)
    waited[..., 0] -= backward_waits[..., 0]
    forward, backward = (forward - waited).clip(min=0), backward - backward_waits
    return {
        "cpu_ms": forward + backward,
        "cpu_self_ms": without_children(forward + backward, parents).clip(min=0),
        "cpu_fwd_ms": forward,
        "cpu_bwd_ms": backward,
    }
