"""Samples and tokens a second, and the share of the device's peak FLOPs."""

from __future__ import annotations

import math

import pandas as pd

from nbprof.analysis.by_step import training_ms
from nbprof.analysis.roofline import attempt, why_none
from nbprof.model import schema
from nbprof.model.data import ProfileData

#: Each rate, and the column of `Profile.steps` that it is the rate of.
RATES = {"samples_per_s": "samples", "tokens_per_s": "tokens", "peak_flops_share": "flops"}


def with_rates(profile: ProfileData) -> pd.DataFrame:
    """`Profile.steps` with `RATES`. A count of 0 is one that could not be told, and so missing."""
    steps, seconds = _work(profile)
    steps = steps.assign(**{of: steps[of].where(steps[of] > 0) for of in ("samples", "tokens")})
    units = _units(profile)
    rates = {name: steps[of] / seconds.where(seconds > 0) / units[of] for name, of in RATES.items()}
    return steps.assign(**rates)


def overall(profile: ProfileData) -> dict[str, float]:
    """Those of `RATES` that are known, over the training time of the steps that were recorded."""
    (steps, seconds), units = _work(profile), _units(profile)
    steps = steps.dropna(subset="other_ms")
    # Generation's rate is that of the steps that take one token, and not of reading the prompt.
    if (decodes := (steps["tokens"] > 0) & (steps["tokens"] == steps["samples"])).mean() > 0.5:
        steps = steps[decodes]
    total_s = float(seconds[steps.index].sum()) or math.nan
    found = {}
    for name, of in RATES.items():
        # Counts in a few steps, as of a text encoder's before a sampler, are not the loop's.
        if steps["steps"][steps[of] > 0].sum() > steps["steps"].sum() / 2:
            found[name] = float(steps[of].sum()) / total_s / units[of]
    return {name: rate for name, rate in found.items() if math.isfinite(rate)}


def peak_flops(profile: ProfileData) -> float:
    """The most FLOPs a second that the devices could do in the profile's dtypes, or NaN."""
    if not profile.df["flops"].iloc[0] > 0 or why_none(profile):
        return math.nan
    if isinstance(roofline := attempt(profile), str):
        return math.nan
    ops = profile.ops[(profile.ops["device"] == roofline.device) & (profile.ops["flops"] > 0)]
    peaks = {kind: x for (device, kind), x in roofline.limits.items() if device == roofline.device}
    at_peak_s = (ops["flops"] / ops["dtype"].map(peaks).astype(float)).sum(skipna=False)
    devices = len(profile.summary.gpu_busy_ms) if roofline.device == "cuda" else 1
    # FLOPs on the host, beside a GPU, are in the steps' figures but are no use of that GPU.
    all_flops = float(profile.ops["flops"].sum())
    return max(devices, 1) * all_flops / at_peak_s if at_peak_s > 0 else math.nan


def _work(profile: ProfileData) -> tuple[pd.DataFrame, pd.Series[float]]:
    """The steps, and the seconds of their counts: training's, unless all is evaluation."""
    steps, parts = profile.steps, profile.parts
    if parts.empty or not (parts["loop_phase"] == schema.EVAL).all():
        return steps, training_ms(steps) / 1e3
    runs = parts.groupby(["step", "rank", "run"])[list(schema.WORK_COUNTS)].sum(min_count=1)
    counts = runs.groupby("step").mean()
    return steps.assign(**{of: steps["step"].map(counts[of]) for of in schema.WORK_COUNTS}), steps[
        "cpu_ms"
    ] / 1e3


def _units(profile: ProfileData) -> dict[str, float]:
    return {"samples": 1.0, "tokens": 1.0, "flops": peak_flops(profile)}
