"""What a trial found, as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass
class Row:
    """One row of `Tuning.df`. A figure that was not measured is NaN."""

    change: str
    status: str = "skipped"
    reason: str = ""
    #: Whether it is part of the best combination.
    chosen: bool = False
    #: The original's time over the time with the change, and its 95% interval.
    speedup: float = math.nan
    speedup_low: float = math.nan
    speedup_high: float = math.nan
    total_bytes: float = math.nan
    max_error: float = math.nan
    ms_before: float = math.nan
    ms_after: float = math.nan
    #: The time spent compiling, which is in no other figure.
    compile_ms: float = math.nan
    checked_without_dropout: bool = False
    #: The first line of the error that it raised. It is private text.
    message: str = ""

    @property
    def runs_to_repay(self) -> float:
        """How many runs win back the time spent compiling."""
        if not (self.compile_ms > 0 and self.status == "faster"):
            return math.nan
        return math.ceil(self.compile_ms / (self.ms_before - self.ms_after))
