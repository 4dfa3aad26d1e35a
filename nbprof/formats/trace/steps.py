"""Finds a trace's steps, by telling its calls to the counter that a live capture uses."""

from __future__ import annotations

import numpy as np

from nbprof.attribution.hierarchy import Hierarchy
from nbprof.attribution.intervals import IntervalSet
from nbprof.attribution.recording import MAIN_THREAD, Recording
from nbprof.attribution.rows import RowTree
from nbprof.attribution.steps.counter import BY_TRAINER, StepCounter
from nbprof.model import schema


def mark_steps(recording: Recording, tree: RowTree) -> str | None:
    """Set the recording's marks, and return what ends its steps."""
    shape, calls, counter = Hierarchy(tree), recording.calls, StepCounter()
    outside = ~shape.inherited(shape.is_kind("data", *schema.MODULE_KINDS))[shape.parent]
    backward = IntervalSet(recording.nodes["start"], recording.nodes["end"])
    wanted = (calls["thread"] == MAIN_THREAD) & (calls["row"] != RowTree.ROOT_INDEX)
    calls = calls[wanted & outside[calls["row"]] & ~backward.holds(calls["start"])]
    # On a tie, ends come before starts, and an inner call's end before an outer one's.
    moments = [(start, 1, -end, row) for row, start, end in calls[["row", "start", "end"]].tolist()]
    moments += [(max(-end, start + 1), 0, -start, row) for start, _, end, row in moments]
    last_nodes = np.searchsorted(backward.end, [time for time, *_ in moments], side="right") - 1
    moments += [
        (int(backward.end[at]), 0, 0, -1)
        for at in {*last_nodes.tolist(), len(backward.end) - 1} - {-1}
    ]
    for time, begins, start, index in sorted(moments):
        row = tree.rows[index]
        if index < 0:
            counter.backward_ended(time)
        elif begins:
            counter.began(row)
        elif row.kind == "section" and row.name == "ProfilerStep":
            counter.step_ended(time, BY_TRAINER)
        elif row.kind == "section":
            counter.section_ended(row, -start, time)
        elif row.kind == "optimizer":
            counter.optimizer_ended(row, time)
        elif row.kind != "data":
            counter.model_ended(row, time)
    counter.finish(recording.end)
    recording.marks = [(int(time), step, inputs) for time, step, inputs in counter.drain()]
    return counter.source
