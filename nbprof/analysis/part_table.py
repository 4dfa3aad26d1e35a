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
from nbprof.model.summary import MemoryBudget, Summary
from nbprof.model.tree import highest_below, parent_positions, with_children


def table_of(profile: ProfileData, parts: pd.DataFrame) -> ProfileData:
    """What is missing from the whole profile is missing here too."""
    df, parents = profile.df, parent_positions(profile.df)
    own = _own_figures(profile, parts)
    figures = {}
    for name, values in own.items():
        rollup = schema.COLUMNS[name].rollup
        figures[name] = with_children(values, parents) if rollup is schema.Rollup.SUM else values
    for device in schema.DEVICES:
        phases = (f"{device}_fwd_ms", f"{device}_bwd_ms")
        figures[f"{device}_self_ms"] = own[phases[0]] + own[phases[1]]
        figures[f"{device}_ms"] = figures[phases[0]] + figures[phases[1]]
        peak, held = f"{device}_peak_bytes", f"{device}_held_bytes"
        figures[peak] = np.where(own["calls"] > 0, own[peak], highest_below(own[peak], parents))
        figures[peak][0] = parts[peak].max()
        figures[held] = highest_below(own[held], parents)
    figures["calls"] = own["calls"].round().astype(np.int64)
    figures["calls"][0] = 1
    figures["span_ms"] = _spans(df, parts, own["span_ms"])
    figures["graph_nodes"] = highest_below(own["graph_nodes"], parents)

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
    busy = with_children(own["calls"], parents) + figures["cpu_ms"] + figures["cuda_ms"] > 0
    modules = df["kind"].isin(["module", "container", "uncalled"]).to_numpy()
    idle = modules & (figures["calls"] == 0)
    table.loc[idle, "kind"] = np.where(busy[idle], "container", "uncalled")
    holds = sum(figures[f"{d}_{p}_bytes"] for d in schema.DEVICES for p in ("at_peak", "held")) > 0
    shown = busy | holds | df["kind"].isin(["root", *schema.MODULE_KINDS]).to_numpy()
    shown = highest_below(shown.astype(np.float64), parents) > 0
    return ProfileData(
        env=copy.deepcopy(profile.env),
        summary=_summary(profile, parts, table, own),
        df=table[shown].reset_index(drop=True),
        details=details[shown].reset_index(drop=True) if len(details) else {},
        ops=_operators(profile, parts),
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
    whole = profile.ops.drop_duplicates(keys).set_index(keys).reindex(sums.index)
    ops = (
        whole.assign(**sums.where(whole[sums.columns].notna())).dropna(subset="calls").reset_index()
    )
    place = pd.Index(profile.df["path"]).get_indexer(pd.Index(ops["path"]))
    time = ops["cpu_self_ms"].fillna(ops["cuda_ms"])
    order = np.lexsort((-time, ops["cpu_self_ms"].isna(), place))
    return ops.astype({"calls": int})[list(schema.OPS)].take(order).reset_index(drop=True)


def _summary(
    profile: ProfileData, parts: pd.DataFrame, table: pd.DataFrame, own: dict[str, Floats]
) -> Summary:
    summary = copy.deepcopy(profile.summary)
    summary.wall_ms = float(parts["duration_ms"].sum())
    summary.overhead_ms = summary.pause_ms = None
    summary.page_faults, summary.compile_ms, summary.varying_inputs = (), 0.0, []
    summary.runs = 1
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
    for device, whole in summary.memory.items():
        at = own[f"{device}_peak_at_ms"]
        held = table[f"{device}_held_bytes"]
        summary.memory[device] = MemoryBudget(
            peak_bytes=float(table[f"{device}_peak_bytes"][0]),
            peak_ms=float(at.max()) if at.any() else None,
            peak_path=table["path"][int(at.argmax())] if at.any() else None,
            parameter_bytes=whole.parameter_bytes,
            gradient_bytes=whole.gradient_bytes,
            optimizer_bytes=whole.optimizer_bytes,
            activation_bytes=whole.activation_bytes
            and min(float(held[models].sum()), whole.activation_bytes),
        )
    return summary
