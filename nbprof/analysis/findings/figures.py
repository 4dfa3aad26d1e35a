"""What every rule needs to know of a profile."""

from __future__ import annotations

import math
from typing import Any

import pandas as pd

from nbprof.analysis.busy import is_busy, running_table
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.summary import BY_WAITS, Finding
from nbprof.model.tree import parent_positions, without_children
from nbprof.units import format_ms

#: A saving of less time than this is never worth a finding.
MIN_SAVING_MS = 5.0


def largest(rows: pd.DataFrame, values: pd.Series[Any]) -> Any:
    """The row with the largest value, or `None` if there is none."""
    values = values.reindex(rows.index).astype(float)
    return rows.iloc[int(values.argmax())] if values.notna().any() else None


def known(value: float) -> float:
    return 0.0 if math.isnan(value) else float(value)


def counted(number: float, one: str, many: str = "") -> str:
    """Such as "1 step" or "2,000 steps"."""
    text = f"{number:,.0f}"
    return f"{text} {one if text == '1' else many or one + 's'}"


class Figures:
    """A profile as the rules read it."""

    def __init__(self, profile: ProfileData) -> None:
        self.summary = summary = profile.summary
        self.env = profile.env
        extra = [name for name in schema.DETAILS if name != "path"]
        details = profile.details.reindex(profile.df.index, columns=extra)
        rows = pd.concat([running_table(profile), details], axis=1).set_index("path", drop=False)
        self.parents = parent_positions(rows)
        #: Their times leave out the waits for a core.
        self.rows = rows = rows.assign(preempted_ms=rows["preempted_ms"].astype(float).fillna(0))
        self.root = rows.iloc[0]
        self.is_busy = is_busy(profile)
        #: The most that operators waited for a worker thread that had no core. No row is known.
        self.worker_wait_ms = (
            self.is_busy * (summary.worker_preempted_share or 0) * (summary.wall_ms or 0)
        )
        #: The cell's time, had it never been kept from running.
        self.wall = (
            (summary.wall_ms - self.root["preempted_ms"] if summary.wall_ms else 0)
            or known(self.root["cpu_ms"])
            or math.inf
        )
        busy = max(summary.gpu_busy_ms.values(), default=None)
        #: The most that removing a host-side delay can save.
        self.gpu_idle = max(self.wall - (busy or 0.0), 0.0)
        if summary.device_timing == BY_WAITS:
            # Left alone, the host would have worked while the device did.
            self.gpu_idle = max(self.gpu_idle - (busy or 0.0), 0.0)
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
        """The share of the time or of the peak that the finding saves, or else that it costs."""
        memory = (finding.saving_bytes or finding.cost_bytes or 0) / self.peak if self.peak else 0
        return max((finding.saving_ms or finding.cost_ms or 0) / self.wall, memory)

    def own(self, column: str) -> pd.Series[float]:
        """Each row's figure without its children's, and 0 where it was not measured."""
        values = without_children(self.rows[column].to_numpy(float), self.parents)
        return pd.Series(values, self.rows.index).fillna(0)

    def cold_ms(self) -> pd.Series[float]:
        """How much longer each row's first call took than a later one, apart from any waits."""
        rows = self.rows
        excess = rows["first_call_ms"] - rows["later_call_ms"] - rows["preempted_ms"]
        return excess.astype(float).fillna(0).clip(lower=0)

    def matters(self, ms: float, share: float, *, in_operators: bool = True) -> bool:
        """Whether a time is this share of the cell's, even if all the workers' waits are in it."""
        ms -= self.worker_wait_ms * in_operators
        return bool(ms >= MIN_SAVING_MS and ms >= share * self.wall)

    def of_cell(self, ms: float) -> str:
        return f"{format_ms(ms)}, {ms / self.wall:.0%} of the run"
