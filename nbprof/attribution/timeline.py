"""Bounded samples of spans and of memory, for the charts over time and the trace export."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from nbprof.attribution.accumulator import Accumulator
from nbprof.attribution.recording import MAIN_THREAD, PHASES, Ints
from nbprof.model import schema
from nbprof.model.notes import Note
from nbprof.model.table import Columns
from nbprof.units import NS_PER_MS

if TYPE_CHECKING:
    from nbprof.attribution.table import Table

#: Kept for the host and for the GPUs each: this many first spans, and this many longest others.
KEPT_SPANS = 10_000


class SpanSample:
    """The first spans show a step in full detail, and the longest give the run's outline."""

    def __init__(self, device: str) -> None:
        self._device = device
        # Columns of start, end, row, phase, and two that name the lane.
        self._spans = np.zeros((6, 0), dtype=np.int64)
        self.seen = 0

    @property
    def kept(self) -> int:
        return int(self._spans.shape[1])

    def add(self, start: Ints, end: Ints, rows: Ints, phases: Ints, *lane: Ints) -> None:
        """Offer spans. `lane` is a thread twice over, or a GPU and a stream."""
        self.seen += len(start)
        spans = np.concatenate([self._spans, np.array([start, end, rows, phases, *lane])], axis=1)
        if spans.shape[1] > 2 * KEPT_SPANS:
            order = np.argpartition(spans[0], KEPT_SPANS)
            first, rest = order[:KEPT_SPANS], order[KEPT_SPANS:]
            longest = np.argpartition(spans[0, rest] - spans[1, rest], KEPT_SPANS)[:KEPT_SPANS]
            spans = spans[:, np.concatenate([first, rest[longest]])]
        self._spans = spans

    def columns(self, paths: Any) -> dict[str, Any]:
        """The spans as columns of `Profile.timeline`, in order of start."""
        spans = self._spans[:, np.lexsort((-self._spans[1], self._spans[0]))]
        start, end, rows, phases, major, minor = spans
        _, first, lane = np.unique((major << 40) + minor, return_index=True, return_inverse=True)
        names = [self._lane_name(major[i], minor[i]) for i in first]
        return {
            "path": paths[rows],
            "phase": PHASES[phases],
            "device": np.full(len(start), self._device, dtype=object),
            "lane": np.array(names, dtype=object)[lane],
            "start_ms": start / NS_PER_MS,
            "duration_ms": (end - start) / NS_PER_MS,
        }

    def _lane_name(self, major: int, minor: int) -> str:
        if self._device == "cuda":
            return f"GPU {major} stream {minor}"
        return "main thread" if major == MAIN_THREAD else f"thread {major + 1}"


class Timeline(Accumulator):
    """Holds the samples that the other accumulators offer, by kind of device."""

    name = "timelines"

    def __init__(self) -> None:
        self.spans = {device: SpanSample(device) for device in schema.DEVICES}
        #: Memory over time, as columns of time, level and row.
        self.curves = {device: np.zeros((3, 0), dtype=np.int64) for device in schema.DEVICES}

    def _measured(self, table: Table) -> list[SpanSample]:
        return [self.spans[device] for device in self.spans if device not in table.summary.missing]

    def summarise(self, table: Table) -> None:
        samples = self._measured(table)
        seen, kept = sum(s.seen for s in samples), sum(s.kept for s in samples)
        if seen > kept:
            table.summary.timeline_note = (
                f"The timeline keeps {kept:,} of {seen:,} spans: the first {KEPT_SPANS:,} and the "
                f"{KEPT_SPANS:,} longest others, for the host and the GPUs each. The table counts "
                "them all."
            )

    def frames(self, table: Table) -> dict[str, Columns]:
        spans = [sample.columns(table.paths) for sample in self._measured(table) if sample.kept]
        curves = {device: self.curves[device] for device in table.summary.memory}
        return {
            "timeline": _stacked(spans),
            "memory_timeline": _memory_columns(curves, table.paths),
        }

    def notes(self, table: Table) -> Iterator[str]:
        if table.summary.timeline_note:
            yield Note(table.summary.timeline_note, "timeline")


def _memory_columns(curves: dict[str, Ints], paths: Any) -> dict[str, Any]:
    """The columns of `Profile.memory_timeline`, given each device's curve."""
    chunks = []
    for device, curve in curves.items():
        time, level, rows = np.concatenate([np.zeros((3, 1), dtype=np.int64), curve], axis=1)
        chunks.append(
            {
                "device": np.full(len(time), device, dtype=object),
                "time_ms": time / NS_PER_MS,
                "bytes": level.astype(np.float64),
                "path": paths[rows],
            }
        )
    return _stacked(chunks)


def _stacked(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    names = chunks[0] if chunks else ()
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in names}
