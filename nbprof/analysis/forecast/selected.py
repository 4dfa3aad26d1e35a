"""What a selection of steps or of a phase keeps of the total and of the forecasts."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from nbprof.model.data import ProfileData
from nbprof.model.schema import EVAL
from nbprof.model.summary import MemoryBudget, Summary

_SHARES = {
    "parameters": "peak_parameter_bytes",
    "gradients": "peak_gradient_bytes",
    "optimizer": "peak_optimizer_bytes",
    "activations": "peak_activation_bytes",
}


def carry_over(
    profile: ProfileData, summary: Summary, phase: str | None
) -> dict[str, pd.DataFrame]:
    """Complete the selection's `summary`, and give its frames.

    Both need it to reach the peak of the run or, if it is of one phase, the peak of that.
    """
    frames = {}
    for device, own in summary.memory.items():
        of_run = profile.summary.memory[device]
        blocks = profile.blocks[profile.blocks["device"] == device]
        calls = profile.step_calls
        if phase is not None and len(blocks):
            of_phase = blocks[(blocks["loop_phase"] == EVAL) == (phase == EVAL)]
            calls = calls[(calls["loop_phase"] == EVAL) == (phase == EVAL)]
            if of_phase.empty:
                continue
            of_run, blocks = _of_phase(of_run, blocks, of_phase, phase), of_phase
        if own.peak_bytes == of_run.peak_bytes:
            figures = {name: size for name, size in vars(own).items() if size is not None}
            summary.memory[device] = replace(of_run, **figures)
            if len(blocks):
                frames = {"blocks": blocks, "step_calls": calls}
    return {name: frame.reset_index(drop=True) for name, frame in frames.items()}


def _of_phase(
    budget: MemoryBudget, blocks: pd.DataFrame, of_phase: pd.DataFrame, phase: str
) -> MemoryBudget:
    """The run's budget, moved by what differs between its peak and that of the phase."""
    live = _at_peak(of_phase)
    change = live.sub(_at_peak(blocks), fill_value=0)
    changes = {name: change.get(role, 0) for role, name in _SHARES.items()}
    changes |= dict.fromkeys(("total_bytes", "own_total_bytes"), change.sum())
    figures = {
        name: max(float(size + more), 0.0)
        for name, more in changes.items()
        if (size := getattr(budget, name)) is not None
    }
    if phase == EVAL and budget.older_eval_input_bytes is not None:
        figures["older_input_bytes"] = budget.older_eval_input_bytes
    return replace(budget, peak_bytes=float(live.sum()), **figures)  # type: ignore[arg-type]


def _at_peak(blocks: pd.DataFrame) -> pd.Series[float]:
    """The bytes of each role when the level is highest."""
    start, end, size = (blocks[name].to_numpy(float) for name in ("start_ms", "end_ms", "bytes"))
    times, moment = np.unique(np.append(start, end), return_inverse=True)
    peak = times[np.bincount(moment, np.append(size, -size)).cumsum()[:-1].argmax()]
    live: pd.Series[float] = blocks[(start <= peak) & (end > peak)].groupby("role")["bytes"].sum()
    return live
