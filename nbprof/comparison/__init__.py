"""Two profiles side by side, row by row."""

from __future__ import annotations

import os
from typing import Any

from nbprof.comparison.table import compare_data
from nbprof.data import ComparisonData, StrPath
from nbprof.errors import ProfileError
from nbprof.loading import load
from nbprof.result import Profile, Views, in_order_of


class Comparison(ComparisonData, Views):
    """What changed between two profiles. Made by `nbprof.compare`."""

    before: Profile
    after: Profile

    def __init__(self, before: Profile, after: Profile) -> None:
        data = compare_data(before._data(), after._data())
        super().__init__(before, after, data.df.copy(), data.notes)
        self._table = data.df

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_table": state["df"].copy()} | state)

    def _data(self) -> ComparisonData:
        table = in_order_of(self._table, self.df)
        return ComparisonData(self.before._data(), self.after._data(), table, self.notes)


def compare(before: Profile | StrPath, after: Profile | StrPath) -> Comparison:
    """Compare two profiles, or files that `nbprof.load` opens.

    Rows are paired by their path under the model, whatever its variable is called and whether or
    not it is wrapped. Telling a change from noise takes repeats on both sides: see `measure`.
    """
    return Comparison(_as_profile(before, "before"), _as_profile(after, "after"))


def _as_profile(given: object, role: str) -> Profile:
    if isinstance(given, Profile):
        return given
    if isinstance(given, str | os.PathLike):
        return load(given)
    raise ProfileError(f"`{role}` must be a Profile or a path, not a {type(given).__name__}.")
