"""Refuses a trace whose events are few enough, but would take too long to attribute."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from nbprof.attribution.recording import Events, Recording
from nbprof.formats import limits


def check_nesting(recording: Recording, ranges: Events, count: int, path: Path) -> None:
    """Each thread, each GPU and each level of nesting is a sweep over the `count` events."""
    width = recording.end + 1
    spans = recording.ops, recording.nodes, ranges
    threads = max(int(part["thread"].max(initial=0)) for part in (*spans, recording.memory))
    # Attribution lays the threads end to end on one axis of nanoseconds.
    if not 0 < (threads + 1) * width < 2**63:
        raise OverflowError
    depth = max(_depth(part, width) for part in spans)
    gpus = len(np.unique(recording.kernels["device"]))
    limits.DEPTH.check(depth, path)
    limits.TRACE_SPREAD.check(count * max(threads, gpus, depth), path)
    limits.TRACE_TEXT.check(sum(map(len, recording.names)), path)


def check_passes(recording: Recording, rows: int, path: Path) -> None:
    """The memory that rows hold is summed at the start of every backward pass."""
    if len(recording.memory):
        nodes = recording.nodes[recording.nodes["seq"] >= 0]
        # Within a pass the numbers fall, so there is at most one pass for each rise.
        rises = np.diff(nodes["seq"][np.argsort(nodes["start"], kind="stable")]) > 0
        limits.TRACE_PASSES.check(rows * int(rises.sum()), path)


def _depth(spans: Events, width: int) -> int:
    """The most spans that are open at once on a thread."""
    start, end = (np.sort(spans["thread"] * width + spans[edge]) for edge in ("start", "end"))
    ended = np.searchsorted(end, start, side="right")
    return int((np.arange(1, len(start) + 1) - ended).max(initial=0))
