"""Speaks when much of the time is spent far below the roofline."""

from __future__ import annotations

from collections.abc import Iterator

from nbprof.analysis.findings.figures import Figures
from nbprof.analysis.roofline import FAR_BELOW, attempt, why_none
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding
from nbprof.units import format_ms

#: The share of the cell that reaching the roof must be able to save.
SHARE = 0.40


def find(profile: ProfileData) -> Iterator[Finding]:
    if why_none(profile):
        return
    figures = Figures(profile)
    if not figures.matters(figures.wall, SHARE) or isinstance(roofline := attempt(profile), str):
        return
    rows = roofline.own_rows.join(profile.df[["kind", "type", "calls"]])
    rows = rows[rows["kind"].isin([*schema.MODULE_KINDS, "optimizer"])]
    rows = rows[(rows["efficiency"] < FAR_BELOW) & (rows["device"] == roofline.device)]
    saving = float((rows["time_ms"] * (1 - rows["efficiency"])).sum())
    if roofline.device == "cpu":
        # Neither the profiler's own cost nor a cold first call is there to be saved.
        cold = figures.models["first_call_ms"] - figures.models["later_call_ms"]
        saving -= (profile.summary.overhead_ms or 0) + cold.clip(lower=0).sum()
    if not figures.matters(saving, SHARE):
        return
    same_fix = rows[rows["fix"] == rows.groupby("fix")["time_ms"].sum().idxmax()]
    worst = same_fix.iloc[int(same_fix["time_ms"].argmax())]
    once = bool(worst["calls"] == 1) and profile.summary.runs == 1
    yield Finding(
        "roofline",
        worst["path"],
        "Much of the time is far below the roof",
        f"{len(rows):,} row{'s' * (len(rows) > 1)} at under {FAR_BELOW:.0%} of what the device "
        f"can do took {figures.of_cell(rows['time_ms'].sum())}. This one is bound by "
        f"{worst['bound']}, and reached {worst['efficiency']:.1%} in its own "
        f"{format_ms(worst['time_ms'])}." + " It ran only once, and may have been cold." * once,
        worst["fix"],
        saving_ms=float(saving),
    )
