"""A bounded sample of spans, for the timeline chart and the trace export."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbprof.analysis.operators import PHASES
from nbprof.recording import MAIN_THREAD, Ints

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
        spans = np.concatenate([self._spans, np.stack([start, end, rows, phases, *lane])], axis=1)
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
            "start_ms": start / 1e6,
            "duration_ms": (end - start) / 1e6,
        }

    def _lane_name(self, major: int, minor: int) -> str:
        if self._device == "cuda":
            return f"GPU {major} stream {minor}"
        return "main thread" if major == MAIN_THREAD else f"thread {major + 1}"
