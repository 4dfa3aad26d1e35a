"""A set of steps, kept as ranges because one row of `Profile.steps` may stand for millions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nbprof.attribution.recording import Bools, Ints
from nbprof.units import format_steps


@dataclass(frozen=True)
class StepSet:
    """Ranges in order, each of `count` steps that begin at `first` and are `stride` apart."""

    first: Ints
    count: Ints
    stride: int = 1

    @classmethod
    def of_rows(cls, steps: pd.DataFrame) -> StepSet:
        """The steps that these rows of `Profile.steps` stand for."""
        return cls(steps["step"].to_numpy(np.int64), steps["steps"].to_numpy(np.int64))

    @classmethod
    def of_numbers(cls, numbers: Any) -> StepSet:
        first = np.unique(np.asarray(numbers, np.int64))
        return cls(first, np.ones_like(first))

    def __len__(self) -> int:
        return int(self.count.sum())

    def holds(self, steps: Any) -> Bools:
        """Whether each of `steps` is in the set."""
        steps = np.asarray(steps, np.int64)
        index = self.first.searchsorted(steps, side="right") - 1
        strides, remainder = np.divmod(steps - np.append(self.first, 0)[index], self.stride)
        held: Bools = (index >= 0) & (remainder == 0) & (strides < np.append(self.count, 0)[index])
        return held

    def within(self, wanted: range) -> StepSet:
        """The steps that are also in `wanted`. This set's own stride must be 1."""
        wanted = wanted[:: 1 if wanted.step > 0 else -1]
        # A range of one step or none may have a start or a stride that no array can hold.
        start, stride = wanted[0] if wanted else 0, wanted.step if len(wanted) > 1 else 1
        begin, end = (
            np.clip(-((start - edge) // stride), 0, len(wanted))
            for edge in (self.first, self.first + self.count)
        )
        return StepSet((start + begin * stride)[end > begin], (end - begin)[end > begin], stride)

    def __str__(self) -> str:
        ends = self.first + self.count * self.stride
        return format_steps(
            range(first, end, self.stride)
            for first, end in zip(self.first.tolist(), ends.tolist(), strict=True)
        )
