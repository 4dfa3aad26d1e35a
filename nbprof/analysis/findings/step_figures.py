"""What the rules on a loop's steps need to know of a profile. Evaluation is left out."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nbprof.analysis.by_step import kept_steps, rows_by_step, training_ms
from nbprof.analysis.findings.figures import Figures
from nbprof.model.data import ProfileData
from nbprof.model.tree import with_children

#: With fewer steps, none is typical.
MIN_STEPS = 4
#: A cause is named, and a child instead of its parent, when it has this share of an amount.
CAUSE_SHARE = 0.5


class Owner(NamedTuple):
    row: Any
    #: Its part of the amount, with its children's.
    amount: float


class StepFigures(Figures):
    def __init__(self, profile: ProfileData) -> None:
        super().__init__(profile)
        self.profile = profile
        steps = profile.steps
        steps = steps.assign(cpu_ms=training_ms(steps), cuda_ms=training_ms(steps, "cuda"))
        waits = steps["preempted_ms"].fillna(0)
        steps = steps.assign(preempted_ms=waits, running_ms=steps["cpu_ms"] - waits)
        #: The steps but step 0, which has the start of the cell and all that is cold.
        self.timed_steps = steps[(steps["step"] > 0) & (steps["steps"] == 1)].set_index("step")
        #: Those of them that were recorded in full.
        self.steps = self.timed_steps.dropna(subset="other_ms")
        self.last = steps["step"].max()

    @cached_property
    def detailed_steps(self) -> pd.Index[int]:
        """Those of `steps` for which each row's figures are known."""
        if self.profile.parts.empty:
            return self.steps.index[:0]
        return self.steps.index.intersection(kept_steps(self.profile))

    @cached_property
    def _entries(self) -> pd.DataFrame:
        entries = rows_by_step(self.profile, training_alone=True)
        return entries[entries["step"].isin(self.detailed_steps)]

    def by_step(self, *columns: str) -> pd.DataFrame:
        """The sum of some of the rows' own figures, as detailed steps by rows' positions."""
        entries = self._entries.assign(value=self._entries[list(columns)].sum(axis=1))
        table = entries.pivot(index="step", columns="row", values="value")
        return table.reindex(index=self.detailed_steps, columns=range(len(self.rows))).fillna(0)

    def owner(self, own: Any) -> Owner:
        """The deepest row that has most of an amount, given each row's own part."""
        total, row = with_children(own, self.parents), 0
        while len(children := np.flatnonzero(self.parents == row)):
            child = children[total[children].argmax()]
            if total[child] < CAUSE_SHARE * total[row]:
                break
            row = child
        return Owner(self.rows.iloc[row], float(total[row]))
