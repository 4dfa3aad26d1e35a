"""Speaks when much of the time is spent far below the roofline."""

from __future__ import annotations

from collections.abc import Iterator

from nbprof.analysis.findings.figures import Figures, counted
from nbprof.analysis.roofline import FAR_BELOW, attempt, why_none
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding
from nbprof.units import format_ms

#: The share of the cell by which the slow rows must exceed their time at the roof.
SHARE = 0.40


def find(profile: ProfileData) -> Iterator[Finding]:
    if why_none(profile):
        return
    figures = Figures(profile)
    if not figures.matters(figures.wall, SHARE) or isinstance(roofline := attempt(profile), str):
        return
    if roofline.device == "cpu" and figures.is_busy:
        return  # An operator's time includes its threads' waits for a core.
    rows = roofline.own_rows.join(profile.df[["kind", "type", "calls"]])
    rows = rows[rows["kind"].isin([*schema.MODULE_KINDS, "optimizer"])]
    rows = rows[(rows["efficiency"] < FAR_BELOW) & (rows["device"] == roofline.device)]
    gap = float((rows["time_ms"] * (1 - rows["efficiency"])).sum())
    if roofline.device == "cpu":
        # None of these is the operators' doing.
        gap -= (profile.summary.overhead_ms or 0) + figures.root["preempted_ms"]
        gap -= figures.cold_ms()[figures.models.index].sum()
    if not figures.matters(gap, SHARE):
        return
    same_fix = rows[rows["fix"] == rows.groupby("fix")["time_ms"].sum().idxmax()]
    worst = same_fix.iloc[int(same_fix["time_ms"].argmax())]
    spent = min(float(rows["time_ms"].sum()), figures.wall)
    once = bool(worst["calls"] == 1) and profile.summary.runs == 1
    yield Finding(
        "roofline",
        worst["path"],
        "Much of the time is far below the roof",
        f"{counted(len(rows), 'row')} at under {FAR_BELOW:.0%} of what the device "
        f"can do took {figures.of_cell(spent)}. This one is bound by "
        f"{worst['bound']}, and reached {worst['efficiency']:.1%} in its own "
        f"{format_ms(worst['time_ms'])}." + " It ran only once, and may have been cold." * once,
        worst["fix"],
        cost_ms=spent,
    )
