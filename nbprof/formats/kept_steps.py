"""Checks the stored frames that forecasts replay. Faults are `ValueError`s."""

from __future__ import annotations

from nbprof.model import schema
from nbprof.model.data import ProfileData


def check(profile: ProfileData) -> None:
    blocks, calls = profile.blocks, profile.step_calls
    if blocks.empty and calls.empty:
        return
    devices = set(blocks["device"])
    curves = set(profile.memory_timeline["device"])
    if len(devices) != 1 or not devices <= curves.intersection(profile.summary.memory):
        raise ValueError("its blocks are not those of a measured device")
    backward = calls[["backward_start_ms", "backward_end_ms"]].dropna(how="all")
    for frame in (blocks, calls):
        if not frame["path"].isin(profile.df["path"]).all():
            raise ValueError("its kept steps name a row that its table lacks")
    for figures in (
        blocks[["kept_step", "bytes", "batch_bytes", "start_ms", "end_ms"]],
        calls[["kept_step", "passes", "start_ms", "end_ms"]],
        backward,
    ):
        start, end = figures.columns[-2:]
        if not figures.abs().lt(2**62).all().all() or (figures[start] > figures[end]).any():
            raise ValueError("its kept steps have a value that is missing or out of range")
    kinds = profile.df["kind"][profile.df["path"].isin(calls["path"])]
    if not kinds.isin(schema.MODULE_KINDS).all():
        raise ValueError("its kept steps have a call of a row that is no module")
