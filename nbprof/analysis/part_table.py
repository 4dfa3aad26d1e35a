"""The table, details, operators and summary of some of one run's parts."""

from __future__ import annotations

import copy
import json
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from nbprof.attribution.recording import Floats
from nbprof.attribution.steps.part_rows import FIGURES, combined
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.memory import MemoryCauses
from nbprof.model.summary import MemoryBudget, Summary
from nbprof.model.table import final_kinds, rolled_up
from nbprof.model.tree import Tree, parent_positions


def table_of(profile: ProfileData, parts: pd.DataFrame) -> ProfileData:
    """What is missing from the whole profile is missing here too."""
    df, tree = profile.df, Tree(parent_positions(profile.df))
    own = _own_figures(profile, parts)
    own["calls"][0] = 1
    for device in schema.DEVICES:
        own[f"{device}_peak_bytes"][0] = parts[f"{device}_peak_bytes"].max()
    figures = rolled_up(own, tree)
    figures["calls"] = own["calls"].round().astype(np.int64)
    figures["span_ms"] = _spans(df, parts, own["span_ms"])

    def narrowed(frame: pd.DataFrame) -> pd.DataFrame:
        """Figures that the parts do not have, such as the first call's, become missing."""
        changed = {}
        for name in frame.columns.intersection(list(schema.COLUMNS)):
            column = schema.COLUMNS[name]
            if name in figures:
                changed[name] = pd.Series(figures[name]).where(frame[name].notna())
            elif column.mean is not schema.Mean.FIRST and name not in ("params", "param_bytes"):
                changed[name] = pd.Series(np.nan, frame.index)
        return frame.assign(**changed)

    table, details = narrowed(df[list(schema.TABLE)]), narrowed(profile.details)
    if not _has_first_calls(profile, parts):
        table[["input_shapes", "output_shapes"]] = None
    busy = tree.total(own["calls"]) + figures["cpu_ms"] + figures["cuda_ms"] > 0
    table["kind"] = final_kinds(df["kind"], figures["calls"], busy).tolist()
    holds = sum(figures[f"{d}_{p}_bytes"] for d in schema.DEVICES for p in ("at_peak", "held")) > 0
    shown = busy | holds | df["kind"].isin(["root", *schema.MODULE_KINDS]).to_numpy()
    shown = tree.highest(shown)
    return ProfileData(
        env=copy.deepcopy(profile.env),
        summary=_summary(profile, parts, table, own),
        df=table[shown].reset_index(drop=True),
        details=details[shown].reset_index(drop=True) if len(details) else {},
        ops=_operators(profile, parts),
        pipeline=_stages(profile, parts),
    )


def _own_figures(profile: ProfileData, parts: pd.DataFrame) -> dict[str, Floats]:
    lines = profile.part_rows
    part = pd.Index(parts["part"]).get_indexer(pd.Index(lines["part"]))
    lines, part = lines[part >= 0], part[part >= 0]
    columns: dict[str, Any] = {name: lines[name].to_numpy(float) for name in FIGURES}
    rows = pd.Index(profile.df["path"]).get_indexer(pd.Index(lines["path"]))
    peaks = {f"{d}_peak_bytes": parts[f"{d}_peak_bytes"].to_numpy(float) for d in schema.DEVICES}
    # A row that the table leaves out has done nothing, but may have a line of zeros.
    columns |= {"part": part, "row": rows.clip(min=0)}
    summed = combined(columns, peaks, np.zeros(len(parts), dtype=np.int64))
    return {
        name: np.bincount(summed["row"], summed[name], len(profile.df))
        .astype(np.float64)
        .clip(min=0)
        for name in FIGURES
    }


def _spans(df: pd.DataFrame, parts: pd.DataFrame, of_calls: Floats) -> Floats:
    """A section may last for many parts, and has the time of those that it is open in."""
    spans: Counter[str] = Counter()
    for text, time in parts.groupby("sections")["duration_ms"].sum().items():
        spans.update(dict.fromkeys(json.loads(str(text)), time))
    found = np.where(df["kind"] == "section", [spans[path] for path in df["path"]], of_calls)
    return np.where(found > 0, np.minimum(found, parts["duration_ms"].sum()), np.nan)


def _has_first_calls(profile: ProfileData, parts: pd.DataFrame) -> bool:
    """Whether the table's shapes, which are those of the first calls, hold for these parts."""
    shapes = profile.parts["input_shapes"].dropna()
    return shapes.empty or bool((parts["input_shapes"] == shapes.iloc[0]).any())


def _operators(profile: ProfileData, parts: pd.DataFrame) -> pd.DataFrame:
    ops = profile.part_ops[profile.part_ops["part"].isin(parts["part"])]
    keys = ["path", "op", "phase"]
    sums = ops.drop(columns="part").groupby(keys, sort=False).sum(min_count=1)
    of_run = profile.ops.drop_duplicates(keys).set_index(keys).reindex(sums.index)
    ops = (
        of_run.assign(**sums.where(of_run[sums.columns].notna()))
        .dropna(subset="calls")
        .reset_index()
    )
    place = pd.Index(profile.df["path"]).get_indexer(pd.Index(ops["path"]))
    time = ops["cpu_self_ms"].fillna(ops["cuda_ms"])
    order = np.lexsort((-time, ops["cpu_self_ms"].isna(), place))
    return ops.astype({"calls": int})[list(schema.OPS)].take(order).reset_index(drop=True)


def _stages(profile: ProfileData, parts: pd.DataFrame) -> pd.DataFrame:
    stages = profile.part_pipeline[profile.part_pipeline["part"].isin(parts["part"])]
    keys = list(schema.FRAMES["pipeline"].keys)
    sums = stages.groupby(keys, as_index=False)[["calls", "cpu_ms"]].sum()
    return profile.pipeline[keys].merge(sums)


def _summary(
    profile: ProfileData, parts: pd.DataFrame, table: pd.DataFrame, own: dict[str, Floats]
) -> Summary:
    summary = copy.deepcopy(profile.summary)
    summary.wall_ms = None if summary.dry else float(parts["duration_ms"].sum())
    summary.overhead_ms = summary.pause_ms = None
    summary.page_faults, summary.compile_ms, summary.varying_inputs = (), 0.0, []
    summary.runs, summary.memory_causes, summary.allocator = 1, MemoryCauses(), None
    gpus = list(summary.gpu_busy_ms)
    summary.gpu_busy_ms = {gpus[0]: float(parts["busy_ms"].sum())} if len(gpus) == 1 else {}
    if parts["step"].max() < profile.parts["step"].max():
        summary.failure = None
    # What a section ran in forward may well have had its backward outside it.
    summary.backward_incomplete |= (
        len(parts)
        < profile.parts["step"]
        .isin(parts["step"])
        .groupby([profile.parts["rank"], profile.parts["run"]])
        .sum()
        .min()
    )
    models = (table["depth"] == 1) & table["kind"].isin(schema.MODULE_KINDS)
    for device, of_run in summary.memory.items():
        at = own[f"{device}_peak_at_ms"]
        held = table[f"{device}_held_bytes"]
        summary.memory[device] = MemoryBudget(
            peak_bytes=float(table[f"{device}_peak_bytes"][0]),
            peak_ms=float(at.max()) if at.any() else None,
            peak_path=table["path"][int(at.argmax())] if at.any() else None,
            parameter_bytes=of_run.parameter_bytes,
            gradient_bytes=of_run.gradient_bytes,
            optimizer_bytes=of_run.optimizer_bytes,
            activation_bytes=of_run.activation_bytes
            and min(float(held[models].sum()), of_run.activation_bytes),
        )
    return summary
