"""Two profiles side by side, row by row."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import pandas as pd

from nbprof import schema
from nbprof.analysis.align import align
from nbprof.analysis.changes import judge
from nbprof.analysis.conditions import differing_settings, differing_work
from nbprof.errors import ProfileError
from nbprof.result import Profile, StrPath

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from nbprof.ui.explorer import Explorer


class Comparison:
    """What changed between two profiles. Made by `nbprof.compare`."""

    def __init__(self, before: Profile, after: Profile) -> None:
        self.before = before
        self.after = after
        rows, old, new = align(before, after)
        settings = differing_settings(before, after)
        #: Whatever makes the comparison unfair or uncertain, as sentences.
        self.notes = settings + differing_work(rows, old, new)
        status, remarks = judge(rows, old, new, alike=not settings)
        self.notes += remarks

        columns: dict[str, Any] = {"status": status}
        for metric in schema.METRICS:
            first, second = old.values(metric), new.values(metric)
            columns[f"{metric}_before"] = first
            columns[f"{metric}_after"] = second
            columns[f"{metric}_delta"] = new.or_zero(second) - old.or_zero(first)
        #: Both trees as one, in tree order, with the paths of `after`. A row that one side lacks
        #: has missing values there, and its whole figure as the delta.
        self.df = pd.concat([rows, pd.DataFrame(columns)], axis=1)

    def widget(self, view: str | None = None, depth: int | None = None) -> Explorer:
        """The interactive tree, with a bar for each row's change."""
        from nbprof.ui.explorer import Explorer

        return Explorer(self, view=view, depth=depth)

    def plot(self, kind: str = "icicle", *, view: str | None = None, **options: Any) -> Figure:
        """A plotly chart of the change: "icicle" or "top"."""
        from nbprof.ui.charts import plot

        return plot(self, kind, view=view, **options)

    def to_csv(self, path: StrPath | None = None) -> str | None:
        """Write the table as raw numbers. With no path, return the text."""
        from nbprof.formats.csv_write import write_csv

        return write_csv(self.df, path)

    def to_html(self, path: StrPath) -> None:
        """Write the explorer as one page that needs no kernel and no network."""
        from nbprof.ui.page import write_page

        write_page(self, path)

    def __str__(self) -> str:
        from nbprof.ui.text import render_comparison

        return render_comparison(self)

    __repr__ = __str__

    def _ipython_display_(self) -> None:
        from nbprof.ui.display import show

        show(self)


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
        from nbprof.formats.load import load

        return load(given)
    raise ProfileError(f"`{role}` must be a Profile or a path, not a {type(given).__name__}.")
