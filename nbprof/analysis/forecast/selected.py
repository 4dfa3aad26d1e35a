"""What a selection of steps keeps of the total and of the forecasts."""

from __future__ import annotations

from dataclasses import replace

import pandas as pd

from nbprof.model.data import ProfileData
from nbprof.model.summary import Summary


def carry_over(profile: ProfileData, summary: Summary) -> dict[str, pd.DataFrame]:
    """Complete the selection's `summary`, and give its frames. Both need it to reach the peak."""
    frames = {}
    for device, own in summary.memory.items():
        of_run = profile.summary.memory[device]
        if own.peak_bytes == of_run.peak_bytes:
            figures = {name: size for name, size in vars(own).items() if size is not None}
            summary.memory[device] = replace(of_run, **figures)
            if (profile.blocks["device"] == device).any():
                frames = {"blocks": profile.blocks, "step_calls": profile.step_calls}
    return frames
