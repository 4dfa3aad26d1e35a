"""The profile of some steps, a section or a phase, put together from a profile's parts."""

from __future__ import annotations

import copy
import json
import reprlib
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from nbprof.analysis.by_step import kept_steps
from nbprof.analysis.forecast.selected import carry_over
from nbprof.analysis.merge_parts import mean_steps
from nbprof.analysis.part_table import table_of
from nbprof.analysis.ranks import mean_of_ranks
from nbprof.analysis.repeats import mean_of_runs
from nbprof.analysis.step_set import StepSet
from nbprof.attribution.steps.parts import OTHER_STEPS
from nbprof.attribution.steps.table import TRAINING_ALONE, joined, set_apart, with_evaluation
from nbprof.errors import ProfileError
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.frame_spec import Select
from nbprof.model.notes import Note, kind_of
from nbprof.model.summary import BY_GRAPHS
from nbprof.units import format_steps

Steps = int | slice | Iterable[int] | None
_SECTIONS_NAMED = 12
_NO_LINES = "Lines are kept for the whole run. For those of some steps, add --steps to --lines."


def select(
    profile: ProfileData, steps: Steps, section: str | None, phase: str | None = None
) -> ProfileData:
    """Steps count as they do in `profile.steps`, and negative numbers from its end."""
    if steps is None and section is None and phase is None:
        raise ProfileError("select needs steps, a section or a phase, as in select(steps=3).")
    if not isinstance(phase, str | None) or phase not in (None, *schema.LOOP_PHASES):
        raise ProfileError(f'phase must be "train" or "eval", not {reprlib.repr(phase)}.')
    if not isinstance(section, str | None):
        raise ProfileError(f"section must be a name or a path, not {reprlib.repr(section)}.")
    if profile.steps.empty:
        raise ProfileError(
            "This profile has no steps or sections to select. A CSV has none, and neither has a "
            "profile that an earlier nbprof made: record it again."
        )
    parts, names = profile.parts, []
    if steps is None and phase is not None and profile.summary.covers:
        names.append(profile.summary.covers)
    if steps is not None:
        chosen = _chosen(profile.steps, steps)
        names.append(str(chosen))
        parts = _of_steps(profile, chosen)
    if section is not None:
        paths = _section_paths(profile, section)
        names.append(f"section {section}")
        parts = parts[[not paths.isdisjoint(json.loads(text)) for text in parts["sections"]]]
        if (parts := parts[parts["duration_ms"] > 0]).empty:
            raise ProfileError(f"Section {section!r} did not run in {names[0]}.")
    if phase is not None:
        parts = _of_phase(profile, parts, phase, names)
        names.append(schema.LOOP_PHASE_NAMES[phase])
    if parts.empty:  # The run is one part.
        return copy.deepcopy(profile)

    result = _mean(profile, parts)
    frames = {
        name: getattr(result, name)
        for name in ("df", "details", "ops", "pipeline", "runs", "ranks")
    }
    frames |= _filtered(profile, parts, paths if section is not None else None, phase)
    listed = profile.steps
    if section is None:
        listed = listed if steps is None else listed[chosen.holds(listed["step"])]
        frames["steps"] = _in_phase(listed, phase).reset_index(drop=True)
    elif not (parts["step"] == OTHER_STEPS).any():
        frames["steps"] = _steps_of(parts)
    summary = result.summary
    if summary.device_timing == BY_GRAPHS:  # Only whole steps have a time on the device.
        times = frames["steps"]["cuda_ms"].dropna() if section is None else ()
        summary.gpu_busy_ms = {summary.accelerator: float(sum(times))} if len(times) else {}
    summary.steps = len(_recorded(frames["steps"])) if "steps" in frames else 0
    replayed = carry_over(profile, summary, phase) if section is None else {}
    # They may be of other steps too, with rows that this table lacks.
    if all(frame["path"].isin(result.df["path"]).all() for frame in replayed.values()):
        frames |= replayed
    summary.compile_ms = float(frames["compiles"]["ms"].sum()) / profile.summary.runs
    if len(profile.lines):
        summary.missing["lines"] = _NO_LINES
    summary.covers = " in ".join(reversed(names))
    note = f"This is {summary.covers} alone. Memory still counts from the start of the whole run."
    notes = [
        Note(note, "selection"),
        *(other for other in profile.notes if kind_of(other) not in ("selection", "coverage")),
    ]
    notes += [Note(_NO_LINES, "missing")] if len(profile.lines) else []
    return ProfileData(notes=notes, env=result.env, summary=summary, **frames)


def _chosen(listed: pd.DataFrame, steps: Steps) -> StepSet:
    """The steps that are asked for. A slice skips those that were only timed."""
    end = int((listed["step"] + listed["steps"]).max())
    every, asked = StepSet.of_rows(listed), f"steps={reprlib.repr(steps)}"
    if isinstance(steps, slice):
        try:
            wanted = range(end)[steps]
        except (TypeError, ValueError) as error:
            raise ProfileError(f"{asked} is not a slice of steps: {error}.") from None
        if found := _recorded(listed).within(wanted) or every.within(wanted):
            return found
    elif isinstance(steps, range) and steps and min(steps[0], steps[-1]) >= 0:
        if max(steps[0], steps[-1]) < end and len(found := every.within(steps)) == len(steps):
            return found
    else:
        numbers = _numbers(steps, end)
        if numbers and every.holds(numbers).all():
            return StepSet.of_numbers(numbers)
    raise ProfileError(f"{asked} is not in this profile, which has {every}.")


def _numbers(steps: Any, end: int) -> list[int]:
    """The numbers in a list, counted from the start. It is empty if any is out of range."""
    numbers = []
    for step in steps if np.iterable(steps) and not isinstance(steps, bytes) else [steps]:
        if not isinstance(step, Integral) or isinstance(step, bool):
            raise ProfileError(
                f"steps must be a whole number, a slice or a list of them: {reprlib.repr(steps)}."
            )
        if not -end <= int(step) < end:
            return []
        numbers.append(int(step) % end)
    return numbers


def _recorded(listed: pd.DataFrame) -> StepSet:
    """The steps that were recorded in full. Those of a dry run have memory, but no times."""
    return StepSet.of_rows(listed.dropna(subset=["other_ms", "cpu_peak_bytes"], how="all"))


def _of_steps(profile: ProfileData, chosen: StepSet) -> pd.DataFrame:
    """Their parts. Steps that were not kept can be had only all together."""
    parts, recorded = profile.parts, _recorded(profile.steps)
    # The chosen ranges lie each within one row of `steps`, so their first steps speak for them.
    servable = bool(recorded.holds(chosen.first).all())
    wanted = pd.Series(chosen.holds(parts["step"]), parts.index)
    for _, own in parts.groupby(["rank", "run"]):
        summed, kept_here = own["step"] == OTHER_STEPS, own["step"].unique()
        chosen_others = len(chosen) - chosen.holds(kept_here).sum()
        if summed.any() and chosen_others:
            servable &= chosen_others == len(recorded) - recorded.holds(kept_here).sum()
            wanted[own.index[summed]] = True
    if not servable or not (wanted.any() or parts.empty):
        kept = kept_steps(profile)
        why = (
            "Only some steps were recorded in full"
            if len(kept) == len(recorded)
            else ("Only the first steps, the slowest and an even sample keep their own rows")
        )
        rest = "" if len(kept) == len(recorded) else " So can any slice that holds all the others."
        raise ProfileError(
            f"{why}, so {chosen} cannot be selected. These can: "
            f"{format_steps(kept, most=100)}.{rest}"
        )
    return parts[wanted]


def _of_phase(
    profile: ProfileData, parts: pd.DataFrame, phase: str, within: list[str]
) -> pd.DataFrame:
    if profile.steps["eval_ms"].isna().all():
        raise ProfileError("This profile is too old to have phases: record it again.")
    own = parts[(parts["loop_phase"] == phase) & (parts["duration_ms"] > 0)]
    if own.empty and (phase == schema.EVAL or len(parts)):
        where = " in ".join(reversed(within)) or "this profile"
        hint = " It is found between training steps: call model.eval() for it." * (
            phase == schema.EVAL
        )
        raise ProfileError(f"There is no {schema.LOOP_PHASE_NAMES[phase]} in {where}.{hint}")
    return own


def _in_phase(steps: pd.DataFrame, phase: str | None) -> pd.DataFrame:
    """These rows of `Profile.steps`, with only what they have of the phase."""
    if phase is None:
        return steps
    steps, evaluated = steps.copy(), steps["eval_ms"] > 0
    totals = [f"{device}_ms" for device in schema.DEVICES]
    times = list(map(schema.eval_column, schema.DEVICES))
    if phase == schema.TRAIN:
        steps[totals] -= steps[times].fillna(0).to_numpy()
        steps[[name for name in schema.STEP_FIGURES if name not in schema.PART_FIGURES]] *= 0
        return steps
    steps[totals] = steps[times].to_numpy()
    steps[[name for name in TRAINING_ALONE if name in schema.STEP_FIGURES]] *= 0
    return steps.assign(input_shapes=None, skipped_updates=0.0)[evaluated]


def _section_paths(profile: ProfileData, section: str) -> set[str]:
    """The section with this path, or else all those with this name."""
    sections = profile.df[profile.df["kind"] == "section"]
    timed = {path for text in profile.parts["sections"].unique() for path in json.loads(text)}
    for column in ("name", "path"):
        if (paths := set(sections["path"][sections[column] == section])) and paths <= timed:
            return paths
    names = list(dict.fromkeys(sections["name"][sections["path"].isin(timed)]))
    listed = ", ".join(map(repr, names[:_SECTIONS_NAMED])) + ", …" * (len(names) > _SECTIONS_NAMED)
    why = "This profile has no section"
    if (sections[["name", "path"]] == section).any(axis=None):
        why = "Only the first thousand sections of the cell's own thread can be selected, not"
    others = f"These can be selected: {listed}." if names else "A record_function range makes one."
    raise ProfileError(f"{why} {section!r}. {others}")


def _mean(profile: ProfileData, parts: pd.DataFrame) -> ProfileData:
    ranks = {}
    for rank, own in parts.groupby("rank"):
        runs = [table_of(profile, run) for _, run in own.groupby("run")]
        ranks[int(str(rank))] = mean_of_runs(runs) if len(profile.runs) else runs[0]
    result = mean_of_ranks(ranks) if len(profile.ranks) else next(iter(ranks.values()))
    result.summary = replace(result.summary, timeline_note=profile.summary.timeline_note)
    return result


def _steps_of(parts: pd.DataFrame) -> pd.DataFrame:
    """The steps, as far as they lie in these parts."""
    runs = []
    for _, run in parts.groupby(["rank", "run"]):
        own = {name: run[name].to_numpy() for name in schema.STEPS if name in schema.PARTS}
        own = set_apart(own, (run["loop_phase"] == schema.EVAL).to_numpy(bool))
        steps = pd.DataFrame(with_evaluation(joined(own, own["step"])))
        for device in schema.DEVICES:  # What training lacks, evaluation lacks too.
            steps[schema.eval_column(device)] += 0 * steps[f"{device}_ms"]
            steps[f"{device}_eval_peak_bytes"] += 0 * steps[f"{device}_live_bytes"]
        runs.append(steps.assign(steps=1)[list(schema.STEPS)])
    return mean_steps(runs)


def _filtered(
    profile: ProfileData, parts: pd.DataFrame, sections: set[str] | None, phase: str | None
) -> dict[str, pd.DataFrame]:
    """What the frames that are not rebuilt have of these parts, each by its own rule."""
    # Only the run that the timelines show has start times.
    timed = profile.parts[
        profile.parts["start_ms"].notna() & (profile.parts["step"] != OTHER_STEPS)
    ]
    steps = timed.groupby("step").agg(start=("start_ms", "min"), length=("duration_ms", "sum"))
    spans = profile.timeline
    windows = spans[spans["path"].isin(sections or ()) & (spans["phase"] == "forward")]

    def inside(times: Any) -> Any:
        step = np.append(steps.index, OTHER_STEPS)[
            _window_of(times, steps["start"], steps["length"])
        ]
        wanted = np.isin(step, parts["step"])
        if sections is not None:
            wanted &= _window_of(times, windows["start_ms"], windows["duration_ms"]) >= 0
        if phase is not None:
            start, length = profile.evaluations["start_ms"], profile.evaluations["duration_ms"]
            wanted &= (_window_of(times, start, length) >= 0) == (phase == schema.EVAL)
        return wanted

    frames = {}
    for name, spec in schema.FRAMES.items():
        if spec.select in (Select.NOTHING, Select.REBUILT):
            continue
        frame = getattr(profile, name)
        if spec.select is Select.BY_PART:
            frame = frame[frame["part"].isin(parts["part"])]
        elif spec.select is Select.BY_TIME:
            frame = frame[inside((frame[spec.time] + frame.get("duration_ms", 0) / 2).to_numpy())]
        frames[name] = frame.reset_index(drop=True)
    return frames


def _window_of(times: Any, start: pd.Series[float], length: pd.Series[float]) -> Any:
    """The index of the window that holds each time, or -1. The windows are in order."""
    index = start.to_numpy().searchsorted(times, side="right") - 1
    return np.where(times < np.append(start + length, -np.inf)[index], index, -1)
