"""The mean of several profiles of the same code, for repeats and for ranks."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Sequence
from dataclasses import fields
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from nbprof.analysis.merge_parts import mean_steps, stacked_parts
from nbprof.attribution.recording import Floats
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.frame_spec import FrameSpec, Merge
from nbprof.model.summary import MemoryBudget, Summary
from nbprof.model.tree import tree_order, unused_path

#: A row that ran in only some of the profiles takes the kind that it had there.
_IDLENESS = {"fused": 1, "container": 2, "uncalled": 3}


class Merged:
    """Profiles laid over each other, on the union of their rows.

    Each column is averaged as `schema.Mean` says. A profile that did not measure a column at all
    is left out of that column's mean.
    """

    def __init__(self, profiles: Sequence[ProfileData]) -> None:
        self.profiles = profiles
        #: The position of the profile with the median time, which supplies the timelines.
        self.typical = int(np.argsort([p.df["cpu_ms"][0] for p in profiles])[len(profiles) // 2])
        self.rows, self._paths = _union([profile.df for profile in profiles])
        index = pd.Index(self.rows["path"])
        self._places = [index.get_indexer(pd.Index(paths.values())) for paths in self._paths]

    def samples(self, column: str, frame: str = "df") -> pd.DataFrame:
        """A numeric column of the table or the details, as profiles by rows."""
        values = np.full((len(self.profiles), len(self.rows)), np.nan)
        absent = np.ones(values.shape, bool)
        for number, places in enumerate(self._places):
            source = getattr(self.profiles[number], frame)
            if len(source):
                values[number, places] = source[column].to_numpy(float)
                absent[number, places] = False
        if schema.COLUMNS[column].mean is schema.Mean.AMOUNT:
            known = ~np.isnan(values)
            values[absent & known.any(axis=0) & known.any(axis=1, keepdims=True)] = 0.0
        return pd.DataFrame(values)

    def mean_by_run(self, count: int) -> dict[str, Floats]:
        """Each metric's mean over the profiles in their first `count` repeats, as runs by rows."""
        cells = []
        for profile, places in zip(self.profiles, self._places, strict=True):
            run = np.unique(profile.runs["run"], return_inverse=True)[1]
            row = pd.Index(profile.df["path"]).get_indexer(pd.Index(profile.runs["path"]))
            cells.append(run * len(self.rows) + places[row])
        cell, size = np.concatenate(cells), count * len(self.rows)

        means = {}
        for column in (*schema.METRICS, "preempted_ms"):
            values = np.concatenate([p.runs[column].to_numpy(float) for p in self.profiles])
            known = ~np.isnan(values) & (cell < size)
            totals = np.bincount(cell[known], values[known], size).reshape(count, -1)
            # The profiles that have a say in a row of the table have one in each of its runs.
            frame = "df" if column in schema.TABLE else "details"
            shares = self.samples(column, frame).count().to_numpy()
            means[column] = totals / np.where(shares, shares, np.nan)
        return means

    def long(self, key: str, labels: Iterable[int], columns: dict[str, type]) -> pd.DataFrame:
        """Every profile's own figures for every row, one profile after another."""
        count = len(self.profiles)
        data: dict[str, Any] = {key: np.repeat(list(labels), len(self.rows))}
        for column, kind in columns.items():
            frame = "df" if column in schema.TABLE else "details"
            if column in self.rows:
                data[column] = self.rows[column].tolist() * count
            elif kind is str:
                data[column] = self._cells(column, frame).ravel().tolist()
            elif column != key:
                values = self.samples(column, frame).to_numpy().ravel()
                data[column] = _ints_if_exact(values) if kind is int else values
        return pd.DataFrame(data)

    def mean(self, timeline_note: str, **frames: pd.DataFrame) -> ProfileData:
        """The mean profile, with `frames` added. `timeline_note` says whose timelines it has."""
        typical = self.profiles[self.typical]
        frames["df"] = self._mean_frame("df")
        if any(len(profile.details) for profile in self.profiles):
            frames["details"] = self._mean_frame("details")
        for name, spec in schema.FRAMES.items():
            if (merged := self._merged(name, spec)) is not None:
                frames[name] = merged
        summary = _mean_summary([profile.summary for profile in self.profiles], typical.summary)
        notes = self._notes()
        if len(self.profiles) > 1 and "timeline" in frames:
            notes = [note for note in notes if note != summary.timeline_note]
            summary.timeline_note = f"{timeline_note} {summary.timeline_note or ''}".strip()
            notes.append(summary.timeline_note)
        return ProfileData(notes=notes, env=copy.deepcopy(typical.env), summary=summary, **frames)

    def steps_and_parts(self, key: str, labels: Sequence[int]) -> dict[str, pd.DataFrame]:
        """The mean steps, and every profile's parts under its label in the column `key`."""
        if not all(len(profile.steps) for profile in self.profiles):
            return {}
        parts = stacked_parts(self.profiles, self.typical, key, labels, self._renamed)
        return parts | {"steps": mean_steps([profile.steps for profile in self.profiles])}

    def _cells(self, column: str, frame: str) -> np.ndarray[Any, Any]:
        values = np.full((len(self.profiles), len(self.rows)), None)
        for number, places in enumerate(self._places):
            if len(source := getattr(self.profiles[number], frame)):
                values[number, places] = source[column].to_numpy(object)
        return values

    def _mean_frame(self, frame: str) -> pd.DataFrame:
        data: dict[str, Any] = {}
        for column, kind in schema.FRAMES[frame].columns.items():
            if column in self.rows:
                data[column] = self.rows[column]
            elif schema.COLUMNS[column].mean is schema.Mean.FIRST:
                cells = self._cells(column, frame)
                first = (pd.notna(cells) & (cells != "")).argmax(axis=0)
                known = cells[first, np.arange(len(self.rows))]
                data[column] = known.tolist() if kind is str else known.astype(float)
            else:
                values = self.samples(column, frame).mean().to_numpy()
                data[column] = _ints_if_exact(values) if kind is int else values
        return pd.DataFrame(data)

    def _merged(self, name: str, spec: FrameSpec) -> pd.DataFrame | None:
        """One frame by its own rule, or `None` if it has none or would be empty."""
        if spec.merge is Merge.REBUILT:
            return None
        numbers = [self.typical] if spec.merge is Merge.TYPICAL else range(len(self.profiles))
        found = ((getattr(self.profiles[number], name), number) for number in numbers)
        if not (tables := [self._renamed(frame, number) for frame, number in found if len(frame)]):
            return None
        entries, keys = pd.concat(tables, ignore_index=True), list(spec.keys)
        if spec.merge is Merge.DISTINCT:
            others = [column for column in spec.columns if column not in (*keys, "path")]
            entries = entries.sort_values(keys + others)
            return entries.drop_duplicates(keys, keep="last", ignore_index=True)
        return self._mean_entries(entries, tables, spec) if spec.merge is Merge.MEAN else entries

    def _mean_entries(
        self, entries: pd.DataFrame, tables: list[pd.DataFrame], spec: FrameSpec
    ) -> pd.DataFrame:
        """The mean of the entries with the same keys, in the order of the table's rows."""
        others = [column for column in spec.columns if column not in spec.keys]
        facts = [name for name in others if schema.COLUMNS[name].mean is schema.Mean.FIRST]
        figures = [name for name in others if name not in facts]
        shares: Any = len(self.profiles)
        if not spec.absent_is_zero:
            shares = sum(table[figures].notna().any() for table in tables)
        groups = entries.groupby(list(spec.keys), sort=False, dropna=False)
        sums = groups[figures].sum(min_count=1)
        mean = groups[facts].first().join(sums / shares).reset_index()[list(spec.columns)]
        for name in figures:
            if spec.columns[name] is int:
                mean[name] = _ints_if_exact(mean[name].to_numpy(float))
        if "path" in mean:
            places = pd.Index(self.rows["path"]).get_indexer(pd.Index(mean["path"]))
            mean = mean.assign(place=places).sort_values("place", kind="stable")
            if "line" in mean:
                mean = mean.sort_values(["place", "file", "line"])
        return mean[list(spec.columns)].reset_index(drop=True)

    def _renamed(self, frame: pd.DataFrame, number: int) -> pd.DataFrame:
        changed = {old: new for old, new in self._paths[number].items() if old != new}
        if not changed or "path" not in frame:
            return frame
        return frame.assign(path=[changed.get(path, path) for path in frame["path"]])

    def _notes(self) -> list[str]:
        """The typical profile's notes, and others' that differ by more than their figures."""
        notes: list[str] = []
        said: set[str] = set()
        for profile in (self.profiles[self.typical], *self.profiles):
            notes += [note for note in profile.notes if _wording(note) not in said]
            said.update(map(_wording, profile.notes))
        return notes


def _wording(note: str) -> str:
    return re.sub(r"\d[\d.,]*(?: (?:[nµm]?s|(?:[KMGT]i)?B)\b)?", "", note)


def _ints_if_exact(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    whole = (values == np.round(values)) & (np.abs(values) < 2**53)
    return values.astype(np.int64) if whole.all() else values


def _union(tables: Sequence[pd.DataFrame]) -> tuple[pd.DataFrame, list[dict[str, str]]]:
    """The identity columns of all rows in tree order, and each table's paths within them."""
    keys = ["path", "parent", "name", "depth", "type", "kind"]
    known: dict[tuple[str | None, str], str] = {}
    rows: dict[str, list[Any]] = {}
    renames = []
    for table in tables:
        paths: dict[str, str] = {}
        for own, own_parent, *rest in zip(*(table[key].tolist() for key in keys), strict=True):
            # The same path under another parent is another row, or neither parent would add up.
            parent = paths.get(own_parent)
            path = known.get((parent, own))
            if path is None:
                path = known[parent, own] = unused_path(own, rows)
                rows[path] = [path, parent, *rest]
            elif _IDLENESS.get(rest[-1], 0) < _IDLENESS.get(rows[path][-1], 0):
                rows[path][-1] = rest[-1]
            paths[own] = path
        renames.append(paths)

    found = list(rows.values())
    ordered = [found[at] for at in tree_order(list(rows), [row[1] for row in found])]
    return pd.DataFrame(ordered, columns=keys), renames


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _mean_summary(summaries: Sequence[Summary], typical: Summary) -> Summary:
    mean = copy.deepcopy(typical)
    mean.wall_ms = _mean(summary.wall_ms for summary in summaries)
    mean.overhead_ms = _mean(summary.overhead_ms for summary in summaries)
    mean.pause_ms = _mean(summary.pause_ms for summary in summaries)
    mean.worker_preempted_share = _mean(summary.worker_preempted_share for summary in summaries)
    mean.compile_ms = fmean(summary.compile_ms for summary in summaries)
    mean.steps = round(fmean(summary.steps for summary in summaries))
    mean.failure = next((copy.copy(s.failure) for s in summaries if s.failure), None)
    # Each rank names its pair of sides, and the typical rank need not be the same on both.
    mean.pairing = summaries[0].pairing
    mean.missing = {
        group: reason
        for group, reason in typical.missing.items()
        if all(group in summary.missing for summary in summaries)
    }
    mean.gpu_busy_ms = {
        gpu: fmean(s.gpu_busy_ms[gpu] for s in summaries if gpu in s.gpu_busy_ms)
        for gpu in dict.fromkeys(gpu for summary in summaries for gpu in summary.gpu_busy_ms)
    }
    sizes = [entry.name for entry in fields(MemoryBudget) if entry.name.endswith("_bytes")]
    for device, budget in mean.memory.items():
        budgets = [summary.memory[device] for summary in summaries if device in summary.memory]
        for size in sizes:
            setattr(budget, size, _mean(getattr(other, size) for other in budgets))
    return mean
