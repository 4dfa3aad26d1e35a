"""What only the times of a loop's steps show: a slow one, and time between them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nbprof.analysis.by_step import prefills
from nbprof.analysis.findings.figures import known
from nbprof.analysis.findings.loader import num_workers
from nbprof.analysis.findings.step_figures import CAUSE_SHARE, MIN_STEPS, Owner, StepFigures
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding
from nbprof.units import format_ms, format_steps

#: A slow step takes this many times what its work should, and this much longer.
SLOW_FACTOR, SLOW_MS = 3.0, 50.0
#: Time outside any row counts from this share of a typical step, and this much in each.
BETWEEN_SHARE, BETWEEN_MS = 0.30, 2.0


class _Cause(NamedTuple):
    #: The end of the sentence that places the excess.
    evidence: str
    action: str
    #: Whether the action removes the excess, which is otherwise work that has to be done.
    saves: bool = True


class _AfterLoop(NamedTuple):
    total_ms: float
    #: The part of that which is the cell's own code.
    in_root_ms: float


def find(profile: ProfileData) -> Iterator[Finding]:
    if len(profile.steps) >= MIN_STEPS:
        rules = _Rules(profile)
        yield from rules.slow_step()
        yield from rules.between_steps()


class _Rules(StepFigures):
    def __init__(self, profile: ProfileData) -> None:
        super().__init__(profile)
        self.after_loop = self._after_loop()
        steps = self.timed_steps
        host = steps["running_ms"] - steps["sync_ms"].fillna(0) - self._queued_work()
        host -= self.after_loop.total_ms * (steps.index == self.last)
        #: The host's time less its waits for the GPU, or the GPU's if that is more.
        self.time = host.clip(lower=steps["cuda_ms"].fillna(0))
        is_prompt = prefills(profile).set_axis(profile.steps["step"])
        self.time = self.time[~is_prompt[steps.index]]

    def _after_loop(self) -> _AfterLoop:
        """What followed the loop, which is in the last step's time."""
        if self.last not in self.timed_steps.index:
            return _AfterLoop(0.0, 0.0)
        step, spans = self.timed_steps.loc[self.last], self.profile.timeline
        spans = spans[(spans["device"] == "cpu") & (spans["start_ms"] >= step["start_ms"])]
        spans = spans[spans["start_ms"] < step["start_ms"] + step["cpu_ms"]]
        spans = spans[spans["path"] != schema.ROOT].join(self.rows[["kind", "depth"]], on="path")
        if spans.empty:  # Nothing tells the step's own time from what follows it.
            return _AfterLoop(float(step["cpu_ms"]), known(step["other_ms"]))
        ends = spans["start_ms"] + spans["duration_ms"]
        # The fetch that finds the loader empty shuts its workers down, and is no part of a step.
        end = spans["start_ms"].where(spans["kind"] == "data", ends).max()
        if self.summary.step_source == "optimizer" and (spans["kind"] == "optimizer").any():
            end = ends[spans["kind"] == "optimizer"].max()
            # A loop over a loader goes on until it asks for one more batch.
            following = spans[(spans["start_ms"] >= end) & (spans["kind"] != "section")][:1]
            end = max([end, *following["start_ms"][following["kind"] == "data"]])
        total = max(float(step["start_ms"] + step["cpu_ms"] - end), 0.0)
        calls = spans["duration_ms"][(spans["start_ms"] >= end) & (spans["depth"] == 1)].sum()
        return _AfterLoop(total, max(total - calls, 0.0))

    def _queued_work(self) -> pd.Series[float]:
        """For each step that was only timed, the most GPU work that it can have waited for.

        The host runs ahead of the GPU, so the step that reads a result waits for the earlier ones.
        """
        steps = self.timed_steps
        lead = (known(steps["cuda_ms"].dropna().median()) - steps["cpu_ms"]).cumsum()
        queued = (lead - lead.cummin().clip(upper=0)).shift(fill_value=0.0)
        return queued.where(steps["other_ms"].isna(), 0.0)

    def _usual(self) -> pd.Series[float]:
        """For each step, the median of its like: recording makes a step longer."""
        groups = self.time.groupby(self.time.index.isin(self.steps.index))
        usual: pd.Series[float] = groups.transform("median").where(
            groups.transform("size") >= MIN_STEPS - 1
        )
        usual = usual.fillna(self.time.median())
        return usual.clip(lower=known(self.steps["cuda_ms"].dropna().median()))

    def _expected(self, usual: pd.Series[float]) -> pd.Series[float]:
        """What each step should take. More calls of the models are more work."""
        if self.detailed_steps.empty:
            return usual
        models = np.flatnonzero(self.rows["path"].isin(self.models.index))
        model_of = np.full(len(self.rows), -1)
        model_of[models] = models
        for row in np.flatnonzero(model_of < 0)[1:]:
            model_of[row] = model_of[self.parents[row]]

        def of_models(*columns: str) -> pd.DataFrame:
            return self.by_step(*columns).T.groupby(model_of).sum().T[models]

        calls = self.by_step("calls")[models]
        is_usual, has_more = calls.median() > 0, calls > calls.median()
        # What an extra call allocates tells whether it was on a larger batch.
        taken = of_models("cpu_alloc_bytes", "cuda_alloc_bytes")
        work = np.fmax(calls / calls.median(), taken / taken.median().replace(0, np.nan))
        scale = pd.DataFrame(work).where(has_more).loc[:, is_usual].max(axis=1)
        times = [of_models(f"{device}_fwd_ms", f"{device}_bwd_ms") for device in schema.DEVICES]
        rare = times[0].clip(lower=times[1]).loc[:, ~is_usual].sum(axis=1)
        return usual * scale.reindex(usual.index).fillna(1) + rare.reindex(usual.index).fillna(0)

    def _usual_wait(self) -> pd.Series[float]:
        """How much of each step's wait for the loader is in order, above the median wait.

        Workers that cannot keep up finish their batches together, so one step waits for them all.
        """
        loaders = self.rows[self.rows["kind"] == "data"]
        workers = max((num_workers(row) or 1 for _, row in loaders.iterrows()), default=1)
        waits = self.timed_steps["data_ms"]
        longest = waits.quantile(1 - 1 / (2 * workers), interpolation="lower")
        allowed: pd.Series[float] = waits.clip(upper=longest) - waits.median()
        return allowed.clip(lower=0).reindex(self.time.index).fillna(0)

    def slow_step(self) -> Iterator[Finding]:
        def is_slow(expected: pd.Series[float]) -> pd.Series[bool]:
            least: pd.Series[float] = (expected + SLOW_MS).clip(lower=SLOW_FACTOR * expected)
            slow: pd.Series[bool] = self.time >= least
            return slow

        if len(self.time) < MIN_STEPS - 1 or not is_slow(usual := self._usual()).any():
            return
        expected = self._expected(usual) + self._usual_wait()
        excess = (self.time - expected)[is_slow(expected)]
        # Where torch has several threads, the cell's thread also waits while another has no core.
        in_doubt = self.is_busy and (self.env.get("threads") or 1) > 1
        for step in excess.sort_values(ascending=False).index:
            if step in self.detailed_steps:
                row, its_excess = self._holder(step)
                cause = self._cause(step, row, excess[step])
                place = f"{format_ms(its_excess)} of the excess is in {row['path']}"
                is_outside_operators = cause.saves or row["kind"] in ("root", "data", "section")
            else:
                row, place, is_outside_operators = self.root, "Only its time is known", False
                cause = _Cause("", f"Profile again with --steps {step}:{step + 1}.", saves=False)
            if in_doubt and not is_outside_operators:
                continue
            others = excess.index.drop(step).tolist()
            total = float(excess.sum())
            yield Finding(
                "slow_step",
                row["path"],
                f"Step {step} is slow",
                f"It took {format_ms(self.time[step])}, and a typical step "
                f"{format_ms(usual[step])}. {place}{cause.evidence}."
                + (f" Also slow: {format_steps(others)}." if others else ""),
                cause.action,
                saving_ms=total if cause.saves else None,
                cost_ms=None if cause.saves else total,
                step=int(step),
            )
            return

    def _typical(self) -> int:
        times = self.time.reindex(self.detailed_steps).dropna()
        return int((times - self.time.median()).abs().idxmin())

    def _holder(self, step: int) -> Owner:
        """The owner of the step's excess."""
        device = "cuda" if self.time[step] == self.steps["cuda_ms"][step] else "cpu"
        own = self.by_step(f"{device}_fwd_ms", f"{device}_bwd_ms")
        if device == "cpu":
            own -= self.by_step("sync_ms", "preempted_ms")
            own[0] -= self.after_loop.in_root_ms * (own.index == self.last)
        others = own.drop(step)
        excess = own.loc[step] - (others.median() if len(others) else 0)
        return self.owner(excess.to_numpy())

    def _cause(self, step: int, row: Any, excess: float) -> _Cause:
        steps, enough = self.steps, CAUSE_SHARE * excess
        own, events = steps.loc[step], self.profile.compiles
        events = events[(events["start_ms"] - own["start_ms"]).between(0, own["cpu_ms"])]
        if (compiling := events["ms"].sum() / self.summary.runs) >= enough:
            what = "a recompile" if (events["kind"] == "recompile").any() else "compiling"
            return _Cause(
                f", where {what} took {format_ms(compiling)}",
                "The profile's `compiles` has the reason: avoid it, or warm that case up before "
                "the loop.",
            )
        if own["gc_ms"] >= enough:
            return _Cause(
                f", where garbage collection took {format_ms(steps['gc_ms'][step])}",
                "Call gc.freeze() before the loop, so that older objects are not searched again.",
            )
        if own["data_ms"] - steps["data_ms"].median() >= enough:
            return _Cause(
                ", waiting for the loader",
                "Look at that batch's samples or, if an epoch began, set persistent_workers=True.",
                saves=False,
            )
        typical = self._typical()
        shapes = steps["input_shapes"][typical]
        if row["kind"] != "root" and isinstance(shapes, str) and own["input_shapes"] != shapes:
            return _Cause(
                f", and its input shapes were {own['input_shapes']} instead of {shapes}",
                "Limit the size of the inputs, or batch those of like size together.",
                saves=False,
            )
        action = f"Profile again with --lines --steps {step}:{step + 1} to see the line"
        if len(self.profile.lines):
            action = "Look for that time in the profile's lines"
        if typical != step:
            action += f", or compare select(steps={typical}) with select(steps={step})"
        return _Cause("", f"{action}.", saves=False)

    def between_steps(self) -> Iterator[Finding]:
        steps = self.steps.drop(self.last, errors="ignore")
        # A step's waits for a core are not known by phase, so each phase bears its share.
        running = (steps["running_ms"] / steps["cpu_ms"]).median()
        outside = (steps["other_ms"] - steps["sync_ms"].fillna(0)).median() * running
        usual = steps["running_ms"].median()
        least = max(BETWEEN_MS, BETWEEN_SHARE * usual)
        if not outside >= least or self.detailed_steps.empty:
            return
        outside = min(outside, self.by_step("cpu_fwd_ms")[0].median())
        cost = min(outside * self.summary.steps, known(self.root["cpu_self_ms"]), self.gpu_idle)
        if outside >= least and self.matters(cost, BETWEEN_SHARE / 2):
            yield Finding(
                "between_steps",
                schema.ROOT,
                "Much of each step is outside the model",
                f"{format_ms(outside)} of a typical step's {format_ms(usual)} is in no module, "
                "optimizer or DataLoader.",
                "If a generator makes the batches there, prepare them before the loop or in a "
                "DataLoader's workers. --lines names the line.",
                cost_ms=float(cost),
            )
