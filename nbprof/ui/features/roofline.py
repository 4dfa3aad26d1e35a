"""The roofline in text, in Markdown and in the explorer."""

from __future__ import annotations

from functools import partial
from typing import Any

import pandas as pd

from nbprof.analysis.roofline import FIXES, Roofline, attempt, why_none
from nbprof.model.data import ProfileData
from nbprof.ui import packing
from nbprof.ui.charts.roofline import chart
from nbprof.ui.feature import Feature, Listing
from nbprof.ui.rates import format_intensity, format_rate, roof
from nbprof.ui.view_model import ViewModel, format_value
from nbprof.units import MISSING, format_bytes, format_ms

LISTED_ROWS = 8


def _applies(model: ViewModel) -> bool:
    # The operators are those of the whole profile, not of one rank.
    return not model.is_comparison and model.df is model.profile.df and not why_none(model.profile)


def _listings(model: ViewModel, view: str) -> list[Listing]:
    if view == "memory" or not _applies(model) or isinstance(found := attempt(model.profile), str):
        return []
    rows = found.own_rows.dropna(subset="bound")
    rows = rows[(rows["bytes"] > 0) & (rows["device"] == found.device)]
    rows = rows.nlargest(LISTED_ROWS, "time_ms")
    return [_listing(found, rows, "the longest rows, without children")]


def in_full(profile: ProfileData, depth: int | None) -> tuple[Listing, list[str]]:
    """Every row that ran, down to `depth`, and what would help. It raises as `Roofline` does."""
    found = Roofline(profile)
    rows = found.rows
    rows = rows[(rows["time_ms"] > 0) & (depth is None or profile.df["depth"] <= depth)]
    remarks = [f"Bound by {x}: {fix}" for x, fix in FIXES.items() if (rows["bound"] == x).any()]
    remarks += [f"A row has {MISSING}: {why}" for why in rows["why_missing"].dropna().unique()]
    return _listing(found, rows, "each row, with children"), remarks


def _listing(found: Roofline, rows: pd.DataFrame, subject: str) -> Listing:
    figures = ["Time", "Bytes", "FLOPs/byte", "Rate", "Of roof"]
    return Listing(
        f"Roofline of {subject}. The roof is {roof(found)}.",
        ["Module", *figures, "Bound"],
        list(map(_cells, rows.itertuples())),
        figures,
    )


def _cells(row: Any) -> list[str]:
    return [
        row.path,
        format_ms(row.time_ms),
        format_bytes(row.bytes),
        format_intensity(row.intensity),
        format_rate(row.flops_per_s, "FLOP")
        if row.flops
        else format_rate(1e3 * row.bytes / row.time_ms, "B"),
        format_value(100 * row.efficiency, "percent"),
        row.bound if isinstance(row.bound, str) else MISSING,
    ]


def _data(model: ViewModel) -> dict[str, Any] | None:
    if not _applies(model):
        return None
    if isinstance(found := attempt(model.profile), str):
        return {"whyNone": found}
    rows = found.rows
    # Each sentence is sent once.
    remark, remarks = pd.factorize(rows["fix"].astype(object).fillna(rows["why_missing"]))
    rows = rows[["path", "bytes", "intensity", "efficiency", "bound", "time_ms"]]
    return {"rows": packing.frame(rows.assign(remark=remark)), "remarks": remarks.tolist()}


FEATURE = Feature(
    "roofline",
    listings=_listings,
    data=_data,
    resources=lambda model: {"roofline": partial(chart, model, "", 0)} if _applies(model) else {},
)
