"""What only the steps of a loop show: a slow one, a leak, and time between them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from nbprof.analysis.by_step import kept_steps, prefills, rows_by_step
from nbprof.analysis.findings.figures import Figures, known
from nbprof.attribution.steps.table import busy_time
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding
from nbprof.model.tree import parent_positions, with_children
from nbprof.units import format_bytes, format_ms, format_steps

#: With fewer steps, none is typical.
MIN_STEPS = 4
#: A slow step takes this many times the median, and this much longer. A busy machine stalls less.
SLOW_FACTOR, SLOW_MS = 3.0, 50.0
#: A cause is named, and a child instead of its parent, when it has this share of the excess.
CAUSE_SHARE = 0.5
#: Growth counts from this many bytes in each step, and in all.
GROWTH_BYTES, TOTAL_GROWTH_BYTES = 64 * 2**10, 2**20
#: A cache grows by no more than this many times the rise in what is allocated per step.
CACHE_FACTOR = 1.25
#: Time outside any row counts from this share of a typical step, and this much in each.
BETWEEN_SHARE, BETWEEN_MS = 0.30, 2.0


def find(profile: ProfileData) -> Iterator[Finding]:
    if len(profile.steps) >= MIN_STEPS and len(profile.parts):
        rules = _Rules(profile)
        yield from rules.slow_step()
        yield from rules.between_steps()
        for device in schema.DEVICES:
            yield from rules.memory_growth(device)


class _Rules(Figures):
    def __init__(self, profile: ProfileData) -> None:
        super().__init__(profile)
        self.profile, self.parents = profile, parent_positions(profile.df)
        steps = profile.steps.assign(time=busy_time(profile.steps), prefill=prefills(profile))
        #: The recorded steps but step 0, which has the start of the cell and all that is cold.
        self.steps = steps.dropna(subset="other_ms").query("step > 0 and steps == 1")
        self.steps = self.steps.set_index("step")
        self.last = steps["step"].max()

    @cached_property
    def _lines(self) -> pd.DataFrame:
        lines = rows_by_step(self.profile)
        return lines[lines["step"].isin(self.steps.index.intersection(kept_steps(self.profile)))]

    def _by_step(self, *columns: str) -> pd.DataFrame:
        """The sum of some of the rows' own figures, as steps by rows."""
        lines = self._lines.assign(value=self._lines[list(columns)].sum(axis=1))
        table = lines.pivot(index="step", columns="row", values="value")
        return table.reindex(columns=range(len(self.rows))).fillna(0)

    def slow_step(self) -> Iterator[Finding]:
        steps = self.steps[~self.steps["prefill"]]
        usual = steps["time"].median()
        excess = steps["time"] - usual
        excess = excess[(excess >= SLOW_MS) & (steps["time"] >= SLOW_FACTOR * usual)]
        if len(steps) < MIN_STEPS - 1 or excess.empty:
            return
        calls = self._by_step("calls").loc[:, self.rows["path"].isin(self.models.index).to_numpy()]
        # More calls of the models, as in validation, are more work and not slower work.
        slow = excess.index.intersection(calls.index[(calls <= calls.median()).all(axis=1)])
        for step in excess[slow].sort_values(ascending=False).index:
            row, its_excess = self._holder(step)
            cause, action = self._cause(step, row, excess[step])
            if step == self.last and row["kind"] == "root" and not cause:
                continue  # The last step also has whatever follows the loop.
            others = slow.drop([step, self.last], errors="ignore").tolist()
            yield Finding(
                "slow_step",
                row["path"],
                f"Step {step} is slow",
                f"It took {format_ms(steps['time'][step])}, and a typical step {format_ms(usual)}. "
                f"{format_ms(its_excess)} of the excess is in {row['path']}{cause}."
                + (f" Also slow: {format_steps(others)}." if others else ""),
                f"{action} nbprof.compare(p.select(steps={self._typical()}), "
                f"p.select(steps={step})) shows all that differs.".strip(),
                saving_ms=float(excess[[step, *others]].sum()),
                step=int(step),
            )
            return

    def _typical(self) -> int:
        times = self.steps["time"][self._lines["step"].unique()]
        return int((times - self.steps["time"].median()).abs().idxmin())

    def _holder(self, step: int) -> tuple[Any, float]:
        """The owner of the step's excess."""
        device = "cuda" if self.steps["time"][step] == self.steps["cuda_ms"][step] else "cpu"
        own = self._by_step(f"{device}_fwd_ms", f"{device}_bwd_ms")
        if device == "cpu":
            own -= self._by_step("sync_ms")
        return self._owner((own.loc[step] - own.median()).to_numpy())

    def _owner(self, own: Any) -> tuple[Any, float]:
        """The deepest row that has most of an amount, with its children, and how much it has."""
        total, row = with_children(own, self.parents), 0
        while len(children := np.flatnonzero(self.parents == row)):
            child = children[total[children].argmax()]
            if total[child] < CAUSE_SHARE * total[row]:
                break
            row = child
        return self.rows.iloc[row], float(total[row])

    def _cause(self, step: int, row: Any, excess: float) -> tuple[str, str]:
        """The end of a sentence, and what to do. Both are empty if nothing shows the cause."""
        steps, enough = self.steps, CAUSE_SHARE * excess
        own = steps.loc[step]
        events = self.profile.compiles
        events = events[(events["start_ms"] - own["start_ms"]).between(0, own["cpu_ms"])]
        if (compiling := events["ms"].sum() / self.summary.runs) >= enough:
            what = "a recompile" if (events["kind"] == "recompile").any() else "compiling"
            return (
                f", where {what} took {format_ms(compiling)}",
                "p.compiles has the reason: avoid it, or warm that case up before the loop.",
            )
        if own["gc_ms"] >= enough:
            return (
                f", where garbage collection took {format_ms(steps['gc_ms'][step])}",
                "Call gc.freeze() before the loop, so that older objects are not searched again.",
            )
        if own["data_ms"] - steps["data_ms"].median() >= enough:
            return (
                ", waiting for the loader",
                "Look at that batch's samples or, if an epoch began, set persistent_workers=True.",
            )
        shapes = steps["input_shapes"].get(self._typical())
        if row["kind"] != "root" and isinstance(shapes, str) and own["input_shapes"] != shapes:
            return (
                f", and its input shapes were {own['input_shapes']} instead of {shapes}",
                "Limit the size of the inputs, or batch those of like size together.",
            )
        return "", ""

    def between_steps(self) -> Iterator[Finding]:
        steps = self.steps.drop(self.last, errors="ignore")
        outside = (steps["other_ms"] - steps["sync_ms"].fillna(0)).median()
        least = max(BETWEEN_MS, BETWEEN_SHARE * steps["cpu_ms"].median())
        if not outside >= least:
            return
        outside = min(outside, self._by_step("cpu_fwd_ms")[0].median())
        saving = min(outside * self.summary.steps, known(self.root["cpu_self_ms"]), self.gpu_idle)
        if outside >= least and self.matters(saving, BETWEEN_SHARE / 2):
            yield Finding(
                "between_steps",
                schema.ROOT,
                "Much of each step is outside the model",
                f"{format_ms(outside)} of a typical step's {format_ms(steps['cpu_ms'].median())} "
                "is in no module, optimizer or DataLoader.",
                "If a generator makes the batches there, prepare them before the loop or in a "
                "DataLoader's workers. --lines names the line.",
                saving_ms=float(saving),
            )

    def memory_growth(self, device: str) -> Iterator[Finding]:
        live = self.profile.steps.set_index("step")[f"{device}_live_bytes"]
        # Levels can be compared only from one recorded step to the next.
        gain = live.diff().where(live.index.diff() == 1)[self.steps.index].dropna()
        if gain.empty:  # Each recorded step began at level 0, and could not see older releases.
            return
        gain = gain.drop(self.last, errors="ignore") if len(gain) >= MIN_STEPS else gain
        if len(gain) < MIN_STEPS - 1:
            return
        net = self._by_step(f"{device}_net_bytes")
        level = self._without_old_releases(device, net, gain).cumsum().to_numpy()
        # A leak raises the floor from each third of the run to the next.
        floors = [third.min() for third in np.array_split(level, 3)]
        if (
            np.diff(floors).min() < GROWTH_BYTES * (len(level) // 3)
            or level[-1] < TOTAL_GROWTH_BYTES
        ):
            return
        leaks = self._leaks(device, net, gain.index)
        rate = min(float(leaks.sum()), level[-1] / len(level))
        if rate < GROWTH_BYTES:
            return
        row, its_rate = self._owner(leaks)
        where = "GPU memory" if device == "cuda" else "Memory"
        yield Finding(
            "memory_growth",
            row["path"],
            f"{where} grows with every step",
            f"{format_bytes(rate)} more stays alive per step. Of that, {row['path']} allocated "
            f"{format_bytes(min(its_rate, rate))}.",
            "Something keeps its tensors, or a loss with its graph. Keep loss.item() or only what "
            "you need, and validate under torch.no_grad().",
            saving_bytes=float(rate * len(level)),
        )

    def _without_old_releases(
        self, device: str, net: pd.DataFrame, gain: pd.Series[float]
    ) -> pd.Series[float]:
        """Each step's gain, as if no tensor older than the cell had happened to be released.

        A GPU's level falls when an earlier cell's garbage is collected, which would hide a leak.
        Releases that go on through the run still count: new tensors are replacing old ones.
        """
        released = (net.sum(axis=1) - gain).dropna()
        # A trace without addresses has no at-peak bytes, and cannot tell old tensors from new.
        if len(released) < MIN_STEPS - 1 or pd.isna(self.root[f"{device}_at_peak_bytes"]):
            return gain
        steady = np.median([third.mean() for third in np.array_split(released.to_numpy(), 3)])
        return gain.add(released - steady, fill_value=0)

    def _leaks(self, device: str, net: pd.DataFrame, steps: pd.Index[int]) -> Any:
        """The bytes per step that each row leaves alive, other than in a cache.

        A cache is read again, so the row or its parent allocates more in each step, by about as
        much as the cache has grown.
        """
        steps = net.index.intersection(steps)
        if len(steps) < MIN_STEPS - 1:
            return np.zeros(len(self.rows))
        # What a row gained once, in one half of the run, is no growth.
        halves = [half.mean(axis=0) for half in np.array_split(net.loc[steps].to_numpy(), 2)]
        growth = np.minimum(net.loc[steps].to_numpy().mean(axis=0), 2 * np.minimum(*halves)).clip(
            min=0
        )
        taken = self._by_step(f"{device}_alloc_bytes").loc[steps]
        rise = taken.diff().div(np.diff(steps, prepend=-1), axis=0).median().to_numpy()
        rise = rise * self.rows["kind"].isin([*schema.MODULE_KINDS, "section"]).to_numpy()
        room = CACHE_FACTOR * rise - growth
        growth = np.where(room >= 0, 0, growth)
        # What a row's own cache leaves of the rise explains its children's growth, largest first.
        for row in np.argsort(-growth)[: np.count_nonzero(growth)]:
            if row and growth[row] <= room[self.parents[row]]:
                room[self.parents[row]] -= growth[row]
                growth[row] = 0
        return growth
