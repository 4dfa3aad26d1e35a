"""Speaks when tensors pile up from step to step, other than in a cache or an optimizer's state."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nbprof.analysis.findings.remedies import for_holder
from nbprof.analysis.findings.step_figures import MIN_STEPS, StepFigures
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding
from nbprof.units import format_bytes

#: Growth counts from this many bytes in each step, and in all.
GROWTH_BYTES, TOTAL_GROWTH_BYTES = 64 * 2**10, 2**20
#: A cache grows by no more than this many times the rise in what is allocated per step.
CACHE_FACTOR = 1.25
#: Up to this many steps are one-offs, if each moves the level this many times as far as any other.
MAX_ONE_OFFS, ONE_OFF_FACTOR = 4, 3.0


class _Growth(NamedTuple):
    """Bytes per step, by row."""

    leaked: Any
    #: Whether the row makes a larger tensor in each step, rather than one more.
    is_regrown: Any


def find(profile: ProfileData) -> Iterator[Finding]:
    if len(profile.steps) >= MIN_STEPS and len(profile.parts):
        figures = StepFigures(profile)
        for device in schema.DEVICES:
            yield from _Memory(figures, device).growth()


def _floors(values: Any) -> Any:
    """The lowest value in each third of the run."""
    return np.array([third.min() for third in np.array_split(np.asarray(values), 3)])


def _keeps_rising(gain: pd.Series[float]) -> bool:
    level = gain.cumsum().to_numpy()
    least = GROWTH_BYTES * (len(level) // 3)
    return bool(np.diff(_floors(level)).min() >= least and level[-1] >= TOTAL_GROWTH_BYTES)


class _Memory:
    """One device's memory over the steps."""

    def __init__(self, figures: StepFigures, device: str) -> None:
        self.figures, self.device = figures, device
        #: A trace without addresses has no at-peak bytes, and cannot tell whose block is released.
        self.has_owners = pd.notna(figures.root[f"{device}_at_peak_bytes"])
        self.causes = figures.summary.memory_causes
        self.holder = next((x for x in self.causes.holders if x.device == device), None)

    def growth(self) -> Iterator[Finding]:
        figures, garbage = self.figures, self.causes.garbage
        if garbage and garbage.device == self.device and not self.holder:
            return  # Nothing keeps the tensors, and that has a finding of its own.
        live = figures.profile.steps.set_index("step")[f"{self.device}_live_bytes"]
        # Levels can be compared only from one recorded step to the next.
        gain = live.diff().where(live.index.diff() == 1)[figures.steps.index].dropna()
        gain = gain.drop(figures.last, errors="ignore") if len(gain) >= MIN_STEPS else gain
        if len(gain) < MIN_STEPS - 1:
            return
        net = figures.by_step(f"{self.device}_net_bytes")
        net = net.loc[net.index.intersection(gain.index)]
        gain = self._without_old_releases(net, gain)
        for one_offs in _choices_of_one_offs(gain, net if self.has_owners else net.iloc[:0]):
            steady = gain.drop(one_offs)
            if not _keeps_rising(steady):
                continue
            leaked, is_regrown = self._leaks(net.drop(one_offs, errors="ignore"))
            rate = min(float(leaked.sum()), float(steady.mean()))
            if rate >= GROWTH_BYTES:
                yield self._finding(leaked, is_regrown, rate, len(gain))
                return

    def _finding(self, leaked: Any, is_regrown: Any, rate: float, steps: int) -> Finding:
        row, its_rate = self.figures.owner(leaked)
        whose = f" Of that, {row['path']} allocated {format_bytes(min(its_rate, rate))}."
        if "owners" in self.figures.summary.missing:
            row, whose = self.figures.root, ""
        return Finding(
            "memory_growth",
            row["path"],
            f"{'GPU memory' if self.device == 'cuda' else 'Memory'} grows with every step",
            f"{format_bytes(rate)} more stays alive per step.{whose}",
            "It makes a larger tensor in each step, as torch.cat does onto one that is kept. Keep "
            "only the latest entries, or a running sum."
            + (f" It is `{self.holder.name}`." if self.holder else "")
            if leaked[is_regrown].sum() > leaked.sum() / 2
            else for_holder(self.holder),
            saving_bytes=rate * steps,
        )

    def _without_old_releases(self, net: pd.DataFrame, gain: pd.Series[float]) -> pd.Series[float]:
        """Each step's gain, as if no tensor older than the cell had happened to be released.

        A GPU's level falls when an earlier cell's garbage is collected, which would hide a leak.
        Releases that go on through the run still count: new tensors are replacing old ones.
        """
        released = (net.sum(axis=1) - gain).dropna()
        if len(released) < MIN_STEPS - 1 or not self.has_owners:
            return gain
        steady = np.median([third.mean() for third in np.array_split(released.to_numpy(), 3)])
        return gain.add(released - steady, fill_value=0)

    def _leaks(self, net: pd.DataFrame) -> _Growth:
        """What each row leaves alive in a step, other than in a cache or as optimizer state.

        A cache is read again, so the row or its parent allocates more in each step, by about as
        much as the cache has grown.
        """
        rows, parents = self.figures.rows, self.figures.parents
        if len(net) < MIN_STEPS - 1:
            return _Growth(np.zeros(len(rows)), np.zeros(len(rows), dtype=bool))
        # What a row gained once, in one half of the run, is no growth.
        halves = [half.mean(axis=0) for half in np.array_split(net.to_numpy(), 2)]
        growth = np.minimum(net.to_numpy().mean(axis=0), 2 * np.minimum(*halves)).clip(min=0)
        growth[self._is_optimizer_state(growth * len(net))] = 0
        taken = self.figures.by_step(f"{self.device}_alloc_bytes").loc[net.index]
        rise = taken.diff().div(np.diff(net.index, prepend=-1), axis=0).median().to_numpy()
        is_regrown = CACHE_FACTOR * rise >= growth
        if not self._may_cache():
            return _Growth(growth, is_regrown)
        rise = rise * rows["kind"].isin([*schema.MODULE_KINDS, "section"]).to_numpy()
        room = CACHE_FACTOR * rise - growth
        growth = np.where(room >= 0, 0, growth)
        # What a row's own cache leaves of the rise explains its children's growth, largest first.
        for row in np.argsort(-growth)[: np.count_nonzero(growth)]:
            if row and growth[row] <= room[parents[row]]:
                room[parents[row]] -= growth[row]
                growth[row] = 0
        return _Growth(growth, is_regrown)

    def _is_optimizer_state(self, gained: Any) -> Any:
        """Which rows are optimizers whose state, such as L-BFGS's history, covers their gain."""
        budget = self.figures.summary.memory.get(self.device)
        state = math.inf if not budget or budget.optimizer_bytes is None else budget.optimizer_bytes
        return (self.figures.rows["kind"] == "optimizer").to_numpy() & (gained <= state)

    def _may_cache(self) -> bool:
        """Whether ever larger tensors are in order. In training they need ever larger inputs."""
        steps = self.figures.steps
        if (steps[["backward_ms", "optimizer_ms"]] > 0).any(axis=1).mean() < 0.5:
            return True
        sizes = [_elements(shapes) for shapes in steps["input_shapes"]]
        return bool(np.diff(_floors(sizes)).min() > 0)


def _elements(shapes: Any) -> int:
    """How many elements the tensors of a step's `input_shapes` have."""
    tensors = re.findall(r"\[([\d, ]+)\]", str(shapes))
    return sum(math.prod(map(int, re.findall(r"\d+", sizes))) for sizes in tensors)


def _choices_of_one_offs(gain: pd.Series[float], net: pd.DataFrame) -> Iterator[pd.Index[int]]:
    """Sets of steps to leave out, since one large allocation or release can hide a steady rise.

    The largest set comes first, and the empty one last.
    """
    moves = gain.abs().sort_values(ascending=False)
    for count in range(min(MAX_ONE_OFFS, len(gain) // 4, len(gain) - MIN_STEPS + 1), 0, -1):
        steps = moves.index[:count]
        if moves.iloc[count - 1] <= ONE_OFF_FACTOR * moves.iloc[count]:
            continue
        # Several rises that are not taken back are themselves the leak.
        if np.sign(gain[steps]).sum() < 2 and not _is_emptied(gain, net, steps):
            yield steps
    yield gain.index[:0]


def _is_emptied(gain: pd.Series[float], net: pd.DataFrame, steps: pd.Index[int]) -> bool:
    """Whether one of these steps released what the others had piled up, as on clearing a list.

    The level then falls back to where it began, or to where another such step left it.
    """
    rate = abs(float(gain.drop(steps).mean()))
    falls = steps[gain[steps] < 0]
    left = gain.cumsum()[falls]
    for step in falls:
        returns = (left.drop(step) - left[step]).abs().tolist()
        if min([abs(left[step]), *returns]) > 2 * rate:
            continue
        # By chance, a tensor of another row can be as large as the pile.
        if step not in net.index:
            return True
        has_grown = net.drop(steps, errors="ignore").mean() > 0
        if net.loc[[step]].iloc[0][has_grown].sum() <= gain[step] / 2:
            return True
    return False
