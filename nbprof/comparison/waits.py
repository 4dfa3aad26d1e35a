"""Leaves the time that a busy machine kept the code waiting out of a comparison."""

from __future__ import annotations

from typing import NamedTuple

from nbprof.analysis.busy import preempted_ms, without_preemption
from nbprof.attribution.recording import Floats
from nbprof.comparison.intervals import WORTH_HAVING, interval
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.units import format_ms

#: Waits that are a smaller share of both sides stay in, so the times are the profiles' own.
LEAST_SHARE = 0.01


class Sides(NamedTuple):
    before: ProfileData
    after: ProfileData
    notes: list[str]


def sides_to_compare(before: ProfileData, after: ProfileData) -> Sides:
    """Both profiles without their waits for a core, where that is the fairer comparison."""
    waits = [preempted_ms(side) for side in (before, after)]
    totals = [side.df["cpu_ms"].iloc[0] for side in (before, after)]
    is_material = any(ms > LEAST_SHARE * total for ms, total in zip(waits, totals, strict=True))
    # Beside a GPU's work a wait may cost nothing, so the time without it is not known.
    on_gpu = any(side.df["cuda_ms"].iloc[0] > 0 for side in (before, after))
    if on_gpu or not (is_material and all(ms >= 0 for ms in waits)):
        return Sides(before, after, [])
    waited = f"The code waited for a core for {format_ms(waits[0])} before"
    waited += f" and {format_ms(waits[1])} after."
    old, new = without_preemption(before), without_preemption(after)
    if before.env.get("threads") != after.env.get("threads") or (
        before.summary.measured_with(after.summary) and _waiting_decides(before, after, old, new)
    ):
        reason = "The times include that, since the code's own threads or processes may cause it."
        return Sides(before, after, [f"{waited} {reason}"])
    return Sides(old, new, [f"{waited} The CPU times leave that out."])


def _waiting_decides(*sides: ProfileData) -> bool:
    """Whether the wall time changed by more than the time without the waits explains.

    Sides that take turns meet the same machine, so that change is the code's doing.
    """
    before, after, old, new = map(_totals, sides)
    if min(len(before), len(after)) < 2:
        return False
    (low,), (high,) = interval(before, after)
    least, most = sorted([1.0, new.mean() / old.mean()])
    return bool(low > most * (1 + WORTH_HAVING) or high < least / (1 + WORTH_HAVING))


def _totals(profile: ProfileData) -> Floats:
    runs = profile.runs
    return runs[runs["path"] == schema.ROOT][["cpu_ms"]].to_numpy(float)
