"""Steps in the views: the header's figures, sections' spans, and the Steps tab."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from nbprof.analysis.by_step import kept_steps, peak_phase, prefills, rows_by_step, training_ms
from nbprof.model import schema
from nbprof.ui import packing, total_memory
from nbprof.ui.charts.steps import chart
from nbprof.ui.feature import Feature, Mark
from nbprof.ui.header import Fact
from nbprof.ui.view_model import ViewModel
from nbprof.units import format_bytes, format_ms

_SOURCES = {
    "model": "A step is a call of the main model.",
    "optimizer": "A step ends with an iteration's optimizer steps.",
    "trainer": "The trainer, or ProfilerStep, ends each step.",
    "hand": "nbprof.step() ends each step.",
}
_SPAN_HELP = {
    "cpu": "Host time from entry to exit. The modules that ran inside have theirs in their rows.",
    "cuda": "All device time that was launched from entry to exit. Modules have theirs in their "
    "rows, and backward work is in the row whose forward caused it.",
}
#: A section's span is shown when it is this many times its total.
SPAN_FACTOR = 1.05
_SUMMED = ("calls", "flops", *(f"{d}_{p}_ms" for d in schema.DEVICES for p in ("fwd", "bwd")))


def _facts(model: ViewModel) -> Iterator[Fact]:
    summary, steps = model.profile.summary, model.profile.steps
    if model.is_comparison:
        return
    meaning = _SOURCES.get(summary.step_source or "", "Optimizer steps or calls of the model.")
    if summary.covers:
        yield Fact(summary.covers, f"The table covers only this. {meaning}", True)
    elif summary.steps > 1:
        yield Fact(f"{summary.steps:,} steps", meaning)
    yield from _evaluation(model)
    if has_evaluation := (steps["eval_ms"] > 0).any():
        steps = steps.assign(cpu_ms=training_ms(steps))
    if len(steps) > 1 and (reads_prompt := prefills(model.profile)).any():
        yield Fact(f"first {format_ms(steps['cpu_ms'][0])}", "The step that read the prompt.")
        steps = steps[1:] if reads_prompt[0] else steps
    if len(steps) > 1 and (total := steps["cpu_ms"].sum()) > 0:
        each = (steps["cpu_ms"] / steps["steps"]).to_numpy()
        median, high = np.percentile(np.repeat(each, steps["steps"]), [50, 95])
        rate = 1e3 * steps["steps"].sum() / total
        which = "the other steps" if len(steps) < len(model.profile.steps) else "the steps"
        which += " without their evaluation" * bool(has_evaluation)
        yield Fact(f"median {format_ms(median)}", f"The median host time of {which}.")
        yield Fact(f"p95 {format_ms(high)}", f"95% of {which} took no longer.")
        yield Fact(
            f"{rate:,.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s", f"Over {which}."
        )


def _evaluation(model: ViewModel) -> Iterator[Fact]:
    steps = model.profile.steps
    if not 0 < (time := steps["eval_ms"].sum()) < (total := steps["cpu_ms"].sum()):
        return
    select = 'select(phase="train") and select(phase="eval") give each by itself.'
    share = f"{time / total:.0%}" if time >= total / 100 else "under 1%"
    yield Fact(f"evaluation {share}", f"{format_ms(time)} between training steps. {select}")
    device = total_memory.main_device(model)
    if phase := peak_phase(model.profile, device):
        train, evaluation = (
            format_bytes(steps[f"{device}_{name}_bytes"].max()) for name in ("peak", "eval_peak")
        )
        explanation = f"Training reached {train}, and evaluation {evaluation}. {select}"
        yield Fact(f"peak in {schema.LOOP_PHASE_NAMES[phase]}", explanation)


def _marks(model: ViewModel) -> dict[str, list[Mark]]:
    df, details = model.df, model.profile.details
    if model.is_comparison or len(details) != len(df):
        return {}
    marks: dict[str, list[Mark]] = {}
    if not (is_section := df["kind"] == "section").any():
        return marks
    launched = _spans(model.profile.parts, ["path"])["cuda_ms"]
    for view, spans in (("cpu", details["span_ms"]), ("cuda", df["path"].map(launched))):
        longer = is_section & (spans > SPAN_FACTOR * df[f"{view}_ms"])
        for path, span in zip(df["path"][longer], spans[longer], strict=True):
            mark = Mark(f"span {format_ms(span)}", _SPAN_HELP[view], view=view)
            marks.setdefault(path, []).append(mark)
    return marks


def _spans(parts: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """The host's and the device's time while the section at `path` was open, per run."""
    sections = parts.assign(path=parts["sections"].map(json.loads)).explode("path")
    runs = len(parts.groupby(["rank", "run"]))
    return sections.groupby(keys)[["duration_ms", "cuda_ms"]].sum() / runs


def _data(model: ViewModel) -> dict[str, Any] | None:
    if model.is_comparison or len(model.profile.steps) < 2:
        return None
    return {"spanHelp": _SPAN_HELP, "spanFactor": SPAN_FACTOR}


def _by_step(model: ViewModel) -> dict[str, Any]:
    """What web/steps.js adds up, for the steps that were kept."""
    profile = model.profile
    kept = kept_steps(profile) if len(profile.parts) else []
    if not kept:
        return {"kept": []}
    parts = profile.parts[profile.parts["step"].isin(kept)]
    runs = len(parts.groupby(["rank", "run"]))
    lines = rows_by_step(profile)
    lines = lines[lines["step"].isin(kept)][["step", "row", *_SUMMED, *schema.MEMORY_COLUMNS]]
    ops = profile.part_ops.merge(parts[["part", "step"]]).groupby(["step", "path", "op", "phase"])
    totals = (ops[["calls", "cpu_self_ms", "cuda_ms"]].sum() / runs).reset_index()
    codes, names = pd.factorize(totals["op"])
    steps = profile.steps[profile.steps["step"].isin(kept)]
    return {
        "kept": kept,
        "peaks": {
            device: steps[[f"{device}_peak_bytes", f"{device}_eval_peak_bytes"]]
            .max(axis=1)
            .fillna(0)
            .tolist()
            for device in schema.DEVICES
        },
        "lines": {
            name: values.tolist()
            for name, values in lines.items()
            if values.any() or name in ("step", "row")
        },
        "spans": _spans(parts, ["step", "path"]).reset_index().to_numpy().tolist(),
        "ops": {**packing.frame(totals.assign(op=codes)), "names": names.tolist()},
    }


def _resources(model: ViewModel) -> dict[str, Callable[[], Any]]:
    if _data(model) is None:
        return {}
    charts = {f"steps:{device}": partial(chart, model, device) for device in schema.DEVICES}
    return {**charts, "steps": partial(_by_step, model)}


FEATURE = Feature(
    "steps", lambda model: list(_facts(model)), _marks, data=_data, resources=_resources
)
