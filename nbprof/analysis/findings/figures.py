"""What every rule needs to know of a profile."""

from __future__ import annotations

import math
from typing import Any

import pandas as pd

from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding
from nbprof.units import format_ms

#: A saving of less time than this is never worth a finding.
MIN_SAVING_MS = 5.0


def largest(rows: pd.DataFrame, values: pd.Series[Any]) -> Any:
    """The row with the largest value, or `None` if there is none."""
    values = values.reindex(rows.index).astype(float)
    return rows.iloc[int(values.argmax())] if values.notna().any() else None


def known(value: float) -> float:
    return 0.0 if math.isnan(value) else float(value)


class Figures:
    """A profile as the rules read it."""

    def __init__(self, profile: ProfileData) -> None:
        self.summary = summary = profile.summary
        self.env = profile.env
        extra = [name for name in schema.DETAILS if name != "path"]
        details = profile.details.reindex(profile.df.index, columns=extra)
        self.rows = rows = pd.concat([profile.df, details], axis=1).set_index("path", drop=False)
        self.root = rows.iloc[0]
        self.wall = summary.wall_ms or known(self.root["cpu_ms"]) or math.inf
        busy = max(summary.gpu_busy_ms.values(), default=None)
        #: The most that removing a host-side delay can save.
        self.gpu_idle = max(self.wall - (busy or 0.0), 0.0)
        self.called = rows[rows["kind"].isin(schema.MODULE_KINDS) & (rows["calls"] > 0)]
        inside: set[str] = set()
        called = set(self.called.index)
        for path, parent in zip(rows["path"], rows["parent"], strict=True):
            if parent in called or parent in inside:
                inside.add(path)
        #: The called modules that no other called module holds.
        self.models = self.called[~self.called.index.isin(inside)]
        self.device = "cuda" if self.root["cuda_peak_bytes"] > 0 else "cpu"
        self.peak = known(self.root[f"{self.device}_peak_bytes"])

    def share(self, finding: Finding) -> float:
        memory = (finding.saving_bytes or 0) / self.peak if self.peak else 0
        return max((finding.saving_ms or 0) / self.wall, memory)

    def matters(self, ms: float, share: float) -> bool:
        return bool(ms >= MIN_SAVING_MS and ms >= share * self.wall)

    def of_cell(self, ms: float) -> str:
        return f"{format_ms(ms)}, {ms / self.wall:.0%} of the run"
