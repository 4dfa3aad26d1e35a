"""`Profile`: the data, and the way to every view and file format."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd

from nbprof.formats.redaction import PRIVATE_COLUMNS, is_verbatim, redacted, redacted_frame
from nbprof.model.data import ComparisonData, ProfileData, StrPath
from nbprof.model.summary import Finding
from nbprof.pickled.migration import profile_of_attributes

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from nbprof.analysis.forecast.results import Fit, Forecast
    from nbprof.ui.explorer import Explorer

V = TypeVar("V", bound="Views")


class Views:
    """What a profile and a comparison both offer. Each view is imported when it is first used.

    What can leave the process has relative paths, no string literals or comments in its code, and
    no exception's message. `verbatim=True` keeps them all.
    """

    if TYPE_CHECKING:

        @property
        def df(self) -> pd.DataFrame: ...

    def _data(self) -> ProfileData | ComparisonData:
        raise NotImplementedError

    def widget(
        self, view: str | None = None, depth: int | None = None, *, verbatim: bool = False
    ) -> Explorer:
        """The explorer, which is the interactive tree.

        Args:
            view: "cpu", "cuda" or "memory". The default is "cuda" if there are GPU times, or else
                "cpu".
            depth: Open the tree to this depth, and not along the hot path.
            verbatim: Keep private text in what the notebook saves.
        """
        from nbprof.ui.explorer import Explorer

        return Explorer(self._data(), view=view, depth=depth, verbatim=verbatim)

    def plot(self, kind: str = "icicle", *, view: str | None = None, **options: Any) -> Figure:
        """One of the explorer's charts, as a plotly figure.

        Args:
            kind: "icicle", "top", "timeline", "memory", "steps" or "roofline".
            view: The figures to draw: "cpu", "cuda" or "memory".
            **options: `path` narrows the icicle and the top rows to that row's subtree, and
                highlights it in the other charts. `limit` is the most rows, spans or points to
                draw. The roofline also takes `peak_flops` and `bandwidth`.
        """
        from nbprof.ui.charts.plot import plot

        return plot(self._data(), kind, view=view, **options)

    def to_csv(self, path: StrPath | None = None, *, verbatim: bool = False) -> str | None:
        """Write `df` as raw numbers.

        A profile that can pass no check, as after an error, gets a last column that says so.

        Args:
            path: The file to write. With no path, the text is returned.
            verbatim: Keep full paths, string literals, comments and exceptions' messages.
        """
        from nbprof.formats.csv.caveats import with_caveats
        from nbprof.formats.csv.write import write_csv

        table = with_caveats(self.df, self._data())
        return write_csv(table if is_verbatim(verbatim) else redacted_frame(table), path)

    def to_html(self, path: StrPath, *, verbatim: bool = False) -> None:
        """Write the explorer and its charts as one page that needs no kernel and no network.

        Args:
            path: The file to write.
            verbatim: Keep full paths, string literals, comments and exceptions' messages.
        """
        from nbprof.ui.page import write_page

        write_page(redacted(self._data(), verbatim), path)

    def to_text(
        self, view: str | None = None, depth: int | None = None, *, verbatim: bool = False
    ) -> str:
        """The tree as text.

        Args:
            view: "cpu", "cuda" or "memory". The default is "cuda" if there are GPU times, or else
                "cpu".
            depth: Show every row down to this depth. By default, as much shows as fits a terminal.
            verbatim: Keep full paths, string literals, comments and exceptions' messages.
        """
        from nbprof.ui.text import render

        return render(redacted(self._data(), verbatim), view, depth)

    def to_markdown(self, top: int = 10, *, verbatim: bool = False) -> str:
        """The headline, the findings and the rows that matter most, for a pull request.

        Args:
            top: How many rows to list.
            verbatim: Keep full paths, string literals, comments and exceptions' messages.
        """
        from nbprof.ui.markdown import render

        return render(redacted(self._data(), verbatim), top=top)

    def __str__(self) -> str:
        return self.to_text(verbatim=True)

    def __repr__(self) -> str:
        return str(self)

    def _ipython_display_(self) -> None:
        from nbprof.ui.display import show

        show(self._data())

    def _display_(self) -> Explorer:
        """What marimo shows."""
        return self.widget()

    # A copy stays in the process, so it does not go the way of a pickle, which is redacted.

    def __copy__(self: V) -> V:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self: V, memo: dict[int, Any]) -> V:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class Profile(ProfileData, Views):
    """What one cell, script or trace spent, by module.

    Its data is in DataFrames such as `df` and `steps`, which are yours to sort and edit, in place
    too. It holds no module or tensor, so it can be pickled and opened on any machine.
    """

    @classmethod
    def _of(cls, data: ProfileData) -> Profile:
        profile = cls()
        profile._become(data)
        return profile

    def _become(self, data: ProfileData) -> None:
        """Take on finished data, so that `with profile() as p` can hand out `p` first."""
        vars(self).update(vars(data))

    def _frame(self, name: str) -> pd.DataFrame:
        measured, handed_out = super()._frame(name), vars(self).setdefault("_handed_out", {})
        if name not in handed_out:
            if name == "steps":
                # Only now, since the device's peak may have to be measured for them.
                measured = self._frames[name] = self._steps_with_rates()
            handed_out[name] = measured.copy()
        frame: pd.DataFrame = handed_out[name]
        return frame

    def _steps_with_rates(self) -> pd.DataFrame:
        from nbprof.analysis.throughput import with_rates

        return with_rates(self._data())

    def _data(self) -> ProfileData:
        """The profile as the layers below need it, with every frame in its first order."""
        handed_out = vars(self).get("_handed_out", {})
        frames = {name: ProfileData._frame(self, name) for name in self._frames}
        frames |= {name: in_order_of(frames[name], frame) for name, frame in handed_out.items()}
        return ProfileData(notes=self.notes, env=self.env, summary=self.summary, **frames)

    @property
    def findings(self) -> list[Finding]:
        """The likeliest causes of waste, largest first. A healthy profile has none."""
        from nbprof.analysis.findings import find

        return find(self._data())

    def select(
        self,
        steps: int | slice | Iterable[int] | None = None,
        section: str | None = None,
        phase: str | None = None,
    ) -> Profile:
        """The profile of some steps, of the time in a section or of a phase, in any combination.

        Args:
            steps: A step's number, a slice or a list. Negative numbers count from the end.
            section: The name or the path of a `record_function` range.
            phase: "train" or "eval". The two add up to the cell.

        Raises:
            ProfileError: For steps that were not kept.
        """
        from nbprof.analysis.selection import select

        return Profile._of(select(self._data(), steps, section, phase))

    def forecast(self, checkpoint: str | Iterable[str] | None = (), batch: float = 1.0) -> Forecast:
        """The memory and time of a step after a change, worked out without running it.

        Args:
            checkpoint: The paths or classes of the modules to checkpoint.
            batch: The factor on the batch size, such as 0.5 or 4.

        Raises:
            ProfileError: If the answer cannot be known, or checkpointing would do harm.
        """
        from nbprof.analysis.forecast import forecast

        return forecast(self._data(), checkpoint, batch)

    def fit(self, bytes: float | str | None = None) -> Fit:
        """The largest batch, and the cheapest checkpointing, that stay within a budget.

        Args:
            bytes: The budget for the total memory, as a number or as text such as "16 GiB". The
                default is the device's size.
        """
        from nbprof.analysis.forecast import fit

        return fit(self._data(), bytes)

    def check(
        self,
        *,
        time: float | str | None = None,
        peak: float | str | None = None,
        total: float | str | None = None,
        flops: float | None = None,
    ) -> None:
        """Raise AssertionError if the run exceeds a budget, such as `total="8 GiB"`.

        Memory is the GPU's if one was used. A partial run does not pass, nor a figure that was not
        measured.

        Args:
            time: The longest time per run, as text such as "200 ms", or in milliseconds.
            peak: The highest peak, as text such as "2 GiB", or in bytes.
            total: The same for the total memory, which includes weights and optimizer state.
            flops: The most FLOPs. It needs `ops=True`.
        """
        __tracebackhide__ = True
        from nbprof.analysis.budgets import over_budget

        budgets = {"time": time, "peak": peak, "total": total, "flops": flops}
        if found := over_budget(self._data(), budgets):
            raise AssertionError("\n".join(found))

    def metrics(self) -> dict[str, float]:
        """The headline figures by name, such as "nbprof/samples_per_s", for an experiment tracker.

        The values are plain finite numbers. What was not measured is left out.
        """
        from nbprof.analysis.metrics import metrics

        return metrics(self._data())

    def by_type(self) -> pd.DataFrame:
        """Totals for each module class. A module nested in one of its own class counts once."""
        from nbprof.analysis.by_type import by_type

        return by_type(self._data().df)

    def roofline(
        self, peak_flops: float | None = None, bandwidth: float | None = None, *, keep: bool = False
    ) -> pd.DataFrame:
        """Whether arithmetic, memory or overhead bounds each row. It needs `ops=True`.

        Limits that are neither given nor stored are measured, if this process made the profile.

        Args:
            peak_flops: The most FLOPs that the device can do in a second.
            bandwidth: The most bytes that it can move in a second.
            keep: Store the given limits in the profile, for the explorer, the findings and `save`.
        """
        from nbprof.analysis.roofline import roofline

        frame = roofline(self._data(), peak_flops, bandwidth, keep)
        if keep and "steps" in vars(self).get("_handed_out", {}):
            share = self._steps_with_rates().set_index("step")["peak_flops_share"]
            for steps in (self._frames["steps"], self.steps):
                if "step" in steps:
                    steps["peak_flops_share"] = steps["step"].map(share)
        return frame

    def to_chrome_trace(self, path: StrPath, *, verbatim: bool = False) -> None:
        """Write the timeline as module-named spans for Perfetto.

        Args:
            path: The file to write. A name that ends in `.gz` is compressed.
            verbatim: Keep full paths, string literals, comments and exceptions' messages.
        """
        from nbprof.formats.trace.write import write_trace

        write_trace(redacted(self._data(), verbatim), path)

    def save(self, path: StrPath, *, verbatim: bool = False) -> None:
        """Store the whole profile for `nbprof.load`.

        Args:
            path: The file to write, whose name usually ends in `.nbprof`.
            verbatim: Keep full paths, string literals, comments and exceptions' messages.
        """
        from nbprof.formats.store import save

        save(redacted(self._data(), verbatim), path)

    def __getstate__(self) -> dict[str, Any]:
        """The bytes that `save` writes, with the frames that the user changed and what they set."""
        from nbprof.formats.store import to_bytes

        state = own_attributes(self, ProfileData())
        if "df" not in self._frames:
            return state | {"nbprof": None}
        edited = {
            name: frame
            for name, frame in state.pop("_handed_out", {}).items()
            if is_shareable_edit(ProfileData._frame(self, name), frame)
        }
        return state | {"nbprof": to_bytes(redacted(self._data())), "_handed_out": edited}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from nbprof.formats.store import from_bytes

        vars(self).update(state)
        if "nbprof" not in state:
            self._become(profile_of_attributes(state))
        else:
            stored = vars(self).pop("nbprof")
            self._become(from_bytes(stored) if stored else ProfileData())

    def __repr__(self) -> str:
        return str(self) if "df" in self._frames else "<nbprof.Profile, still recording>"


def own_attributes(result: Views, data: ProfileData | ComparisonData) -> dict[str, Any]:
    """Those that plain data lacks, such as a label that the user gave the result."""
    return {name: value for name, value in vars(result).items() if name not in vars(data)}


def is_shareable_edit(original: pd.DataFrame, edited: pd.DataFrame) -> bool:
    """Whether a pickle should hold the user's frame too: it differs, and has no private text."""
    columns = {*original.columns, *edited.columns, *edited.index.names}
    return not (columns & PRIVATE_COLUMNS or edited.equals(original))


def in_order_of(original: pd.DataFrame, edited: pd.DataFrame) -> pd.DataFrame:
    """The user's copy of a frame with its rows and columns put back in order, and other edits kept.

    The result is the original if rows or columns were taken out, if a row's place in the tree or
    in time was changed, or if numbers became text or text numbers.
    """
    if indexed := [key for key in edited.index.names if key in original and key not in edited]:
        edited = edited.reset_index(indexed)
    whole = edited.columns.is_unique and original.columns.isin(edited.columns).all()
    if len(edited) != len(original) or not whole:
        return original
    if "path" in original and (paths := pd.Index(original["path"])).is_unique:
        edited = edited.take(paths.get_indexer(pd.Index(edited["path"])).argsort())
    elif edited.index.dtype.kind == "i":
        edited = edited.sort_index()
    edited = edited.reset_index(drop=True)
    added = edited.drop(columns=original.columns).rename(columns=str)
    edited = edited[original.columns]
    places = original.columns.intersection(
        ["path", "parent", "depth", "run", "rank", "step", "part", "start_ms", "time_ms", "line"]
    )
    retyped = any(
        (edited[key].dtype.kind in "iuf") != (original[key].dtype.kind in "iuf")
        or isinstance(edited[key].dtype, pd.CategoricalDtype)
        for key in original
    )
    if retyped or not edited[places].equals(original[places]):
        return original
    return pd.concat([edited, added], axis=1)
