"""A profile's or a comparison's table, made ready for any view."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from nbprof import units
from nbprof.analysis.by_type import by_type, compared_by_type
from nbprof.analysis.findings import find
from nbprof.attribution.recording import Bools, Floats
from nbprof.errors import ProfileError
from nbprof.model import schema
from nbprof.model.data import ComparisonData, ProfileData
from nbprof.model.summary import Finding, Summary, device_names
from nbprof.model.tree import without_children
from nbprof.ui import colours, metrics
from nbprof.ui.layer_settings import Settings, changed_settings
from nbprof.ui.metrics import Heading, Metric
from nbprof.ui.outline import Outline

Result = ProfileData | ComparisonData

_CHANGES_REVEALED = 5
_UNMEASURED = {
    "cpu": "This profile has no CPU times.",
    "cuda": "This profile has no {} times.",
    "memory": "This profile has no memory figures.",
}


def check_view(view: str) -> str:
    if view not in (*schema.VIEWS, *schema.VIEW_ALIASES):
        raise ProfileError(f"view must be one of {', '.join(schema.VIEWS)}, not {view!r}.")
    return schema.VIEW_ALIASES.get(view, view)


def format_value(value: float, unit: str, *, signed: bool = False) -> str:
    if not math.isfinite(value):
        return units.MISSING
    if unit == "ms":
        text = units.format_ms(value)
    elif unit == "bytes":
        text = units.format_bytes(value)
    elif unit == "percent" and signed and units.needs_factor(1 + value / 100):
        return units.format_factor(1 + value / 100)
    elif unit == "percent":
        text = f"{value:.1f}%" if 0 < abs(value) < 9.95 else f"{value:.0f}%"
    else:
        text = f"{value:,.0f}" if value == round(value) else f"{value:,.1f}"
    return f"+{text}" if signed and value > 0 else text


class ViewModel:
    """The table of `result`, or of one of its ranks, with the figures that views derive from it."""

    def __init__(self, result: Result, rank: int | None = None) -> None:
        self.result = result
        self.is_comparison = not isinstance(result, ProfileData)
        #: The profile that the header describes: for a comparison, the later one.
        self.profile = result if isinstance(result, ProfileData) else result.after
        self.df = result.df if rank is None else self._table_of(rank)
        self.outline = Outline(self.df)
        self._values: dict[str, Floats] = {}

    def _table_of(self, rank: int) -> pd.DataFrame:
        if rank not in self.ranks:
            raise ProfileError(f"This profile has no rank {rank}. Its ranks are {self.ranks}.")
        table = self.profile.ranks
        return table[table["rank"] == rank].reset_index(drop=True)

    @cached_property
    def ranks(self) -> list[int]:
        return [] if self.is_comparison else sorted(set(self.profile.ranks["rank"].tolist()))

    @cached_property
    def findings(self) -> list[Finding]:
        """The profile's findings. A rule that fails must not cost the user the tree."""
        try:
            return [] if self.is_comparison else find(self.profile)
        except Exception as error:
            warnings.warn(f"nbprof could not work out its findings: {error!r}", stacklevel=2)
            return []

    @property
    def profiles(self) -> list[ProfileData]:
        result = self.result
        return [result] if isinstance(result, ProfileData) else [result.after, result.before]

    @property
    def is_partial(self) -> bool:
        return any(profile.summary.failure for profile in self.profiles)

    @cached_property
    def replaced(self) -> list[int]:
        """The rows of a comparison whose class changed."""
        pairs = enumerate(zip(self._texts("type_before"), self._texts("type"), strict=True))
        return [row for row, (was, now) in pairs if row and was and was != now]

    @cached_property
    def reconfigured(self) -> dict[str, Settings]:
        """The layers of a comparison whose settings changed, by path."""
        return {} if isinstance(self.result, ProfileData) else changed_settings(self.result)

    def keys(self, figure: str) -> list[str]:
        """The columns that hold `figure`: itself, or its before, after and delta."""
        return [f"{figure}_{side}" for side in schema.SIDES] if self.is_comparison else [figure]

    def values(self, key: str) -> Floats:
        """A column of numbers, derived if the table lacks it, and all NaN if it cannot be."""
        if key not in self._values:
            self._values[key] = self._derive(key)
        return self._values[key]

    def _derive(self, key: str) -> Floats:
        if key in self.df:
            return self.df[key].to_numpy(dtype=float, na_value=np.nan)
        figure, _, side = key.rpartition("_")
        if side == "delta":
            # A row that was added or removed changed by all that it has.
            status = self.df["status"].to_numpy(dtype=object)
            before = np.where(status == "added", 0.0, self.values(f"{figure}_before"))
            after = np.where(status == "removed", 0.0, self.values(f"{figure}_after"))
            change: Floats = after - before
            return change
        if side == "percent":
            before = self.values(f"{figure}_before")
            return 100 * self.values(f"{figure}_delta") / np.where(before > 0, before, np.nan)
        if "_self_" in key:
            totals = self.values(key.replace("_self_", "_"))
            return without_children(totals, np.array(self.outline.parents)).clip(min=0)
        return np.full(len(self.df), np.nan)

    def texts(self, key: str) -> list[str]:
        """A column of text, with nothing where a value is missing."""
        texts = self._texts(key)
        if key == "type":
            kinds = self.texts("kind")
            return ["", *(text or kind for text, kind in zip(texts[1:], kinds[1:], strict=True))]
        return texts

    def _texts(self, key: str) -> list[str]:
        values = self.df[key].tolist() if key in self.df else [None] * len(self.df)
        return [value if isinstance(value, str) else "" for value in values]

    def cells(self, column: Heading, rows: list[int]) -> list[str]:
        if column.unit == "interval":
            ends = (self.values(f"{column.key}_{end}")[rows].tolist() for end in ("low", "high"))
            return list(map(units.format_interval, *ends))
        if column.unit == "text":
            texts = self.texts(column.key)
            for row in self.replaced if column.key == "type" else ():
                texts[row] = f"{self.df['type_before'][row]} → {texts[row]}"
            return [texts[row] for row in rows]
        values = self.values(column.key)
        if column.key.startswith(schema.DEVICES) and not column.key.endswith("_before"):
            values = self._unless_fused(values)
        return [format_value(x, column.unit, signed=column.signed) for x in values[rows].tolist()]

    def _unless_fused(self, costs: Floats) -> Floats:
        """A fused row's work is in the kernels of a row above, so its 0 must not read as free."""
        return np.where(self.df["kind"] == "fused", np.nan, costs)

    def _measured(self, figure: str) -> bool:
        return any(np.isfinite(self.values(key)).any() for key in self.keys(figure))

    def _nonzero(self, figure: str) -> bool:
        return any((self.values(key) > 0).any() for key in self.keys(figure))

    def _has_figures(self, metric: Metric) -> bool:
        prefix = f"{metric.device}_"
        return any(self._measured(c.key) for c in metric.columns if c.key.startswith(prefix))

    @property
    def device_summary(self) -> Summary:
        """The summary that names the accelerator. A side that used none has CUDA's name."""
        summaries = [profile.summary for profile in self.profiles]
        return next((found for found in summaries if found.accelerator != "cuda"), summaries[0])

    def device_name(self, device: str = "cuda") -> str:
        """What people call the device behind the "cpu" or the "cuda" columns."""
        return device_names(*(profile.summary for profile in reversed(self.profiles)))[device]

    def metrics(self, view: str) -> list[Metric]:
        """The metrics of `view` that have figures, the default first. Empty if there are none."""
        if check_view(view) == "memory":
            gpu_first = self._nonzero("cuda_alloc_bytes") or self._nonzero("cuda_peak_bytes")
            devices = ("cuda", "cpu") if gpu_first else ("cpu", "cuda")
            found = [x for d in devices for x in metrics.memory_metrics(d, self.device_name(d))]
            found = [metric for metric in found if self._has_figures(metric)]
            found = [metric for metric in found if self._nonzero(metric.measure)] or found[:1]
            if len({metric.device for metric in found}) > 1:
                name = self.device_name
                found = [replace(x, label=f"{name(x.device)} {x.label.lower()}") for x in found]
        else:
            both, *phases = metrics.time_metrics(view, self.device_name(view))
            found = [both] if self._has_figures(both) else []
            found += [metric for metric in phases if found and self._measured(metric.measure)]
            if found and not self._nonzero(f"{view}_bwd_ms"):
                # Without a backward pass, a split would repeat Total beside a column of zeros.
                columns = tuple(c for c in both.columns if c.key not in both.parts)
                found = [replace(both, columns=columns, parts=())]
        if not self.is_comparison:
            return found
        with_interval = bool(np.isfinite(self.values(f"{view}_ratio_low")).any())
        # Comparisons that earlier versions stored have one status for both devices.
        status = f"{view}_status" if f"{view}_status" in self.df else "status"
        return [metrics.compared(metric, status, with_interval=with_interval) for metric in found]

    def resolve(self, view: str | None) -> str:
        """`view`, checked. By default CUDA if it has times, Memory for a dry run, or else CPU."""
        if view is not None:
            return check_view(view)
        on_gpu = all((self.values(key) > 0).any() for key in self.keys("cuda_ms")[:2])
        is_dry = any(profile.summary.dry for profile in self.profiles)
        return "cuda" if on_gpu else "memory" if is_dry else "cpu"

    def why_empty(self, view: str) -> str:
        reasons = (profile.summary.missing.get(view) for profile in self.profiles)
        return next(filter(None, reasons), _UNMEASURED[view].format(self.device_name()))

    def why_no_classes(self) -> str:
        if self.profile.summary.source == "trace":
            return "This trace has no module events, so its time cannot be split by class."
        has_modules = self.df["kind"].isin(schema.MODULE_KINDS).any()
        known = self.profile.summary.source == "live" and not has_modules
        return "No module ran." if known else "This table names no module's class."

    def sizes(self, metric: Metric) -> Floats:
        """Each row's area in a chart: its figure, or the larger of before and after."""
        sides = [self.values(key) for key in self.keys(metric.measure)[:2]]
        return self.outline.covering(np.fmax.reduce(sides))

    def weights(self, metric: Metric) -> Floats:
        """How much attention each row deserves: its size, or all that changed within it."""
        if self.is_comparison:
            return self.outline.covering(np.abs(self.values(f"{metric.measure}_delta")))
        return self.sizes(metric)

    def shares(self, metric: Metric) -> Floats:
        """Bar lengths: a share of the root, or for a comparison of the largest change, signed."""
        if self.is_comparison and self.is_partial:
            return np.full(len(self.df), np.nan)
        if self.is_comparison:
            values = self.values(f"{metric.measure}_delta")
            largest = np.abs(np.nan_to_num(values)).max()
        else:
            values = self.values(metric.measure)
            largest = np.nan_to_num(values).max()
        return self._unless_fused(values / (largest or 1.0))

    def opened(self, view: str, depth: int | None) -> Bools:
        """The rows that start open, which show where the cell failed and the largest verdicts."""
        metric = next(iter(self.metrics(view)), None)
        weights = self.weights(metric) if metric else np.zeros(len(self.df))
        failure = self.profile.summary.failure
        failed = self.outline.position.get(failure.path) if failure and depth is None else None
        shown = [] if failed is None else [failed]
        if self.is_comparison and depth is None:
            shown += self.outline.largest(weights, _CHANGES_REVEALED, self.changed())
        return self.outline.opened(weights, depth, shown)

    def changed(self) -> list[int]:
        """The rows of a comparison with a verdict, a new class or new settings, less repeats.

        A row that is slower or faster gives way to a child that is, and one that was added or
        removed to a parent that was.
        """
        status, parents = self.texts("status"), self.outline.parents
        repeated = [row for row in range(1, len(status)) if status[row] == status[parents[row]]]
        rows = {row for row, word in enumerate(status) if word not in ("same", "unknown", "fused")}
        rows -= {row if status[row] in ("added", "removed") else parents[row] for row in repeated}
        reconfigured = (self.outline.position[path] for path in self.reconfigured)
        return sorted(rows.union(self.replaced, reconfigured))

    def classes(self, extra: Iterable[str] = ()) -> pd.DataFrame:
        """The table's totals by class, with the derived columns named in `extra`."""
        derived = {key: self.values(key) for key in extra if key not in self.df}
        table = pd.concat([self.df, pd.DataFrame(derived, index=self.df.index)], axis=1)
        return compared_by_type(table) if self.is_comparison else by_type(table)

    def class_colours(self, metric: Metric) -> dict[str, str]:
        """A colour for each of the classes that have the most of the metric's figure."""
        own = pd.Series(self.values(self.keys(metric.own)[0]))
        totals = own.groupby(np.array(self.texts("type"), dtype=object)).sum()
        ranked = totals.drop("", errors="ignore").sort_values(ascending=False, kind="stable")
        return dict(zip(ranked.index, colours.CLASSES, strict=False))

    def owners(self, device: str, limit: int) -> list[tuple[str, float]]:
        """The rows whose own allocations were the largest part of the peak."""
        own = np.nan_to_num(self.values(f"{device}_self_at_peak_bytes"))
        paths = self.texts("path")
        rows = np.argsort(-own, kind="stable")[:limit].tolist()
        return [(paths[row], float(own[row])) for row in rows if own[row] > 0]
