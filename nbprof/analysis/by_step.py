"""Figures by step: of the rows, and of the loop as a whole."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from nbprof.attribution.steps.part_rows import FIGURES, combined
from nbprof.model import schema
from nbprof.model.data import ProfileData


def training_ms(steps: pd.DataFrame, device: str = "cpu") -> pd.Series[float]:
    """Each step's time without the evaluation that follows it."""
    time: pd.Series[float] = steps[f"{device}_ms"] - steps[schema.eval_column(device)].fillna(0)
    return time


def peak_phase(profile: ProfileData, device: str) -> str | None:
    """Which of `schema.LOOP_PHASES` set the peak, if the profile has both and knows."""
    steps = profile.steps
    train, evaluation = (steps[f"{device}_{name}_bytes"].max() for name in ("peak", "eval_peak"))
    if not (train > 0 and evaluation > 0):
        return None
    return schema.EVAL if evaluation > train else schema.TRAIN


def rows_by_step(profile: ProfileData, *, training_alone: bool = False) -> pd.DataFrame:
    """`Profile.part_rows` for whole steps, as the mean of any runs. `row` is a position in `df`."""
    parts, lines = profile.parts, profile.part_rows
    if training_alone:
        parts = parts[parts["loop_phase"] != schema.EVAL].reset_index(drop=True)
        lines = lines[lines["part"].isin(parts["part"])]
    columns = {name: lines[name].to_numpy(float) for name in FIGURES}
    columns["part"] = pd.Index(parts["part"]).get_indexer(pd.Index(lines["part"]))
    columns["row"] = pd.Index(profile.df["path"]).get_indexer(pd.Index(lines["path"])).clip(min=0)
    target: Any = parts.groupby(["step", "rank", "run"]).ngroup().to_numpy(np.int64)
    step = parts["step"].groupby(target).first().to_numpy()
    summed = pd.DataFrame(combined(columns, {name: parts[name] for name in parts.columns}, target))
    summed["step"] = step[summed.pop("part")]
    totals = summed.groupby(["step", "row"]).sum()
    return totals.div(pd.Series(step).value_counts(), axis=0, level="step").reset_index()


def kept_steps(profile: ProfileData) -> list[int]:
    """The steps that can be selected by themselves."""
    runs = profile.parts[["step", "rank", "run"]].drop_duplicates()
    counts = runs["step"].value_counts()
    whole = counts.index[counts == len(runs[["rank", "run"]].drop_duplicates())]
    recorded = profile.steps.dropna(subset="other_ms")["step"]
    return list(recorded[recorded.isin(whole) | runs.empty].tolist())


def prefills(profile: ProfileData) -> pd.Series[bool]:
    """Which steps read a prompt, if the loop is a generation. Otherwise none do.

    In generation nothing is trained, and the first input is unlike the one in most later steps.
    """
    steps = profile.steps
    first = steps["input_shapes"].fillna("").astype(str).str.partition("]")[0]
    usual = first[1:].mode()
    trained = (steps[["backward_ms", "optimizer_ms"]] > 0).any(axis=None)
    is_generation = not trained and len(usual) and steps["step"][0] == 0 and first[0] != usual[0]
    return first != (usual[0] if is_generation else first)
