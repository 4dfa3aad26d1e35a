"""The loaders' stages in text, in Markdown and in a loader's details."""

from __future__ import annotations

from typing import Any

from nbprof.analysis.findings.loader import num_workers
from nbprof.ui import packing
from nbprof.ui.feature import Feature, Listing
from nbprof.ui.view_model import ViewModel, format_value
from nbprof.units import format_ms

LISTED_STAGES = 8
#: Text lists the stages if the loop spent this share of its time on its loaders.
LISTED_SHARE = 0.05


def _applies(model: ViewModel) -> bool:
    # The stages are those of the whole profile, not of one rank.
    return (
        not model.is_comparison and model.df is model.profile.df and len(model.profile.pipeline) > 0
    )


def _in_workers(model: ViewModel) -> list[str]:
    details = model.profile.details
    loaders = details[details["path"].isin(model.profile.pipeline["path"])]
    return [row["path"] for _, row in loaders.iterrows() if num_workers(row)]


def _listings(model: ViewModel, view: str) -> list[Listing]:
    if view == "memory" or not _applies(model):
        return []
    df, stages = model.df, model.profile.pipeline
    if not df["cpu_ms"][df["kind"] == "data"].sum() >= LISTED_SHARE * df["cpu_ms"].iloc[0]:
        return []
    shares = stages["cpu_ms"] / stages.groupby("path")["cpu_ms"].transform("sum")
    slowest = stages.assign(share=shares).nlargest(LISTED_STAGES, "cpu_ms")
    rows = [
        (
            row["path"],
            row["stage"],
            format_value(row["calls"], "calls"),
            format_ms(row["cpu_ms"]),
            format_value(100 * row["share"], "percent"),
        )
        for row in slowest.to_dict("records")
    ]
    title = "Loaders' stages, the slowest first"
    if len(stages) > LISTED_STAGES:
        title += f", {LISTED_STAGES} of {len(stages):,}; .pipeline has all"
    if _in_workers(model):
        title += ". Workers' time runs beside the cell's."
    figures = ("Calls", "Time", "Of loader")
    return [Listing(title, ("Loader", "Stage", *figures), rows, figures)]


def _data(model: ViewModel) -> dict[str, Any] | None:
    if not _applies(model):
        return None
    return {"stages": packing.frame(model.profile.pipeline), "inWorkers": _in_workers(model)}


FEATURE = Feature("pipeline", listings=_listings, data=_data)
