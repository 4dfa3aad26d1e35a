"""The `Profile`: plain data, and the way to every view and file format."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from nbprof import dataframes, schema
from nbprof.errors import ProfileError
from nbprof.summary import Finding, Summary

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from nbprof.ui.explorer import Explorer

StrPath = str | os.PathLike[str]
#: A frame, or its columns or a function that makes them, which become one on first use.
Columns = pd.DataFrame | Mapping[str, Any] | Callable[[], Mapping[str, Any]]


class Profile:
    """What one cell, script or trace spent, by module.

    It holds no module or tensor, so it can be pickled and opened on any machine. `frames` are
    named as in `nbprof.schema.FRAMES`; one that is left out is empty.
    """

    def __init__(
        self,
        *,
        notes: list[str] | None = None,
        env: dict[str, Any] | None = None,
        summary: Summary | None = None,
        **frames: Columns,
    ) -> None:
        if unknown := frames.keys() - schema.FRAMES.keys():
            raise TypeError(f"A profile has no frame named {', '.join(sorted(unknown))}")
        #: Whatever was not measured or may mislead, as sentences.
        self.notes = notes or []
        #: `python`, `torch`, `cuda`, `threads`, and `devices`: dicts of `device`, `name` and
        #: `memory_bytes`. What is not known is `None`.
        self.env = env or {}
        self.summary = summary or Summary()
        self._frames = frames

    def _become(self, other: Profile) -> None:
        """Take on a finished profile, so that `with profile() as p` can hand out `p` first."""
        self.__dict__.update(other.__dict__)

    def __getstate__(self) -> dict[str, Any]:
        # A pickle holds plain columns, so that it does not depend on the code that makes them.
        frames = {name: f() if callable(f) else f for name, f in self._frames.items()}
        return self.__dict__ | {"_frames": frames}

    def _frame(self, name: str) -> pd.DataFrame:
        if "df" not in self._frames:
            raise ProfileError("The profile is not ready: read it after the `with` block ends.")
        frame = self._frames.get(name)
        if not isinstance(frame, pd.DataFrame):
            frame = frame() if callable(frame) else frame
            if not frame:
                frame = {key: pd.Series(dtype=kind) for key, kind in schema.FRAMES[name].items()}
            frame = self._frames[name] = dataframes.from_columns(frame)
        return frame

    @property
    def df(self) -> pd.DataFrame:
        """One row for each module, optimizer, loader and section, in tree order."""
        return self._frame("df")

    @property
    def ops(self) -> pd.DataFrame:
        """Operators (with `ops=True`) and GPU kernels, by the row that ran them."""
        return self._frame("ops")

    @property
    def details(self) -> pd.DataFrame:
        """Further facts about each row of `df`, in the same order."""
        return self._frame("details")

    @property
    def timeline(self) -> pd.DataFrame:
        """A bounded sample of the spans that ran, by thread and stream."""
        return self._frame("timeline")

    @property
    def memory_timeline(self) -> pd.DataFrame:
        """Tensor memory over time, as a rise above the starting level."""
        return self._frame("memory_timeline")

    @property
    def runs(self) -> pd.DataFrame:
        """Each repeat's own figures, when `df` is a mean of runs."""
        return self._frame("runs")

    @property
    def ranks(self) -> pd.DataFrame:
        """Each rank's own table, when `df` is a mean of ranks."""
        return self._frame("ranks")

    @property
    def findings(self) -> list[Finding]:
        """The likeliest causes of waste, largest first. A healthy profile has none."""
        from nbprof.analysis.findings import find

        return find(self)

    def by_type(self) -> pd.DataFrame:
        """Totals for each module class. A module nested in one of its own class counts once."""
        from nbprof.analysis.by_type import by_type

        return by_type(self.df)

    def widget(self, view: str | None = None, depth: int | None = None) -> Explorer:
        """The interactive tree, showing `view` and opened to `depth` or along the hottest path."""
        from nbprof.ui.explorer import Explorer

        return Explorer(self, view=view, depth=depth)

    def plot(self, kind: str = "icicle", *, view: str | None = None, **options: Any) -> Figure:
        """A plotly chart: "icicle", "top", "timeline" or "memory"."""
        from nbprof.ui.charts import plot

        return plot(self, kind, view=view, **options)

    def to_csv(self, path: StrPath | None = None) -> str | None:
        """Write the table as raw numbers. With no path, return the text."""
        from nbprof.formats.csv_write import write_csv

        return write_csv(self.df, path)

    def to_html(self, path: StrPath) -> None:
        """Write the explorer and its charts as one page that needs no kernel and no network."""
        from nbprof.ui.page import write_page

        write_page(self, path)

    def to_chrome_trace(self, path: StrPath) -> None:
        """Write the timeline as module-named spans for Perfetto."""
        from nbprof.formats.trace_export import write_trace

        write_trace(self, path)

    def save(self, path: StrPath) -> None:
        """Store the whole profile for `nbprof.load`."""
        from nbprof.formats.store import save

        save(self, path)

    def __str__(self) -> str:
        from nbprof.ui.text import render

        return render(self)

    def __repr__(self) -> str:
        return str(self) if "df" in self._frames else "<nbprof.Profile, still recording>"

    def _ipython_display_(self) -> None:
        from nbprof.ui.display import show

        show(self)
