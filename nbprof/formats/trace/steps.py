"""Finds a trace's steps, by telling its calls to the counter that a live capture uses."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nbprof.attribution.hierarchy import Hierarchy
from nbprof.attribution.intervals import IntervalSet
from nbprof.attribution.recording import MAIN_THREAD, Recording
from nbprof.attribution.rows import Row, RowTree
from nbprof.attribution.steps.counter import BY_TRAINER, StepCounter
from nbprof.attribution.steps.evaluation import Pass
from nbprof.model import schema

#: The operator in `GradScaler.update`, which follows an update whether or not it was skipped.
_SCALER_UPDATE = "aten::_amp_update_scale_"
# In place of a row's index.
_BACKWARD, _SCALER = -1, -2


class _Moment(NamedTuple):
    """On a tie, ends come before starts, and an inner call's end before an outer one's."""

    time: int
    begins: bool
    #: The call's other edge, negated.
    other: int
    row: int
    has_graph: bool = False


def mark_steps(recording: Recording, tree: RowTree) -> str | None:
    """Set the recording's marks, and return what ends its steps."""
    counter = StepCounter()
    optimizer = next((row for row in tree.rows if row.kind == "optimizer"), tree.root)
    has_updated = True  # The trace may have begun just after an update.
    moments = sorted(_moments(recording, tree))
    starts = [found for found in moments if found.begins and tree.rows[found.row].kind != "section"]
    # A fetch that another follows is taken to have found its loader empty.
    in_vain = {found.time for found, after in pairwise(starts) if found.row == after.row}
    for time, begins, other, index, has_graph in moments:
        row = tree.rows[index]
        if index == _BACKWARD:
            counter.backward_ended(time)
            has_updated = False
        elif index == _SCALER:
            if not has_updated:
                counter.optimizer_ended(optimizer, time, skipped=1)
            has_updated = True
        elif begins:
            _begin(counter, row, time, has_graph)
        elif row.kind == "section" and row.name == "ProfilerStep":
            counter.step_ended(time, BY_TRAINER)
        elif row.kind == "section":
            counter.section_ended(row, -other, time)
        elif row.kind == "optimizer":
            counter.optimizer_ended(row, time)
            has_updated = True
        elif row.kind == "data":
            counter.fetch_ended(row, gave_batch=-other not in in_vain)
        else:
            counter.model_ended(row, time)
    counter.finish(recording.end)
    recording.marks = counter.drain()
    return counter.source


def _begin(counter: StepCounter, row: Row, time: int, has_graph: bool) -> None:
    """A trace tells neither a module's parameters nor its mode."""
    if row.kind == "data":
        counter.fetch_began(row, time)
    elif row.kind == "section":
        if row.name != "ProfilerStep":
            counter.section_began(row, time)
    elif row.kind != "optimizer":
        counter.model_began(row, time, None if row.type.endswith("Loss") else Pass(has_graph))


def _moments(recording: Recording, tree: RowTree) -> list[_Moment]:
    shape, calls = Hierarchy(tree), recording.calls
    outside = ~shape.inherited(shape.is_kind("data", *schema.MODULE_KINDS))[shape.parent]
    backward = IntervalSet(recording.nodes["start"], recording.nodes["end"])
    wanted = (calls["thread"] == MAIN_THREAD) & (calls["row"] != RowTree.ROOT_INDEX)
    calls = calls[wanted & outside[calls["row"]] & ~backward.holds(calls["start"])]
    made_nodes = calls["end_seq"] > calls["first_seq"]
    made_nodes |= not made_nodes.any()  # The trace may lack sequence numbers.
    spans = zip(calls[["row", "start", "end"]].tolist(), made_nodes.tolist(), strict=True)
    moments = []
    for (row, start, end), has_graph in spans:
        moments.append(_Moment(start, True, -end, row, has_graph))
        moments.append(_Moment(max(end, start + 1), False, -start, row))
    if _SCALER_UPDATE in recording.names:
        ops = recording.ops[recording.ops["name"] == recording.names.index(_SCALER_UPDATE)]
        moments += [_Moment(end, False, 0, _SCALER) for end in ops["end"].tolist()]
    last_nodes = np.searchsorted(backward.end, [found.time for found in moments], "right") - 1
    ends = {*last_nodes.tolist(), len(backward.end) - 1} - {-1}
    return moments + [_Moment(int(backward.end[at]), False, 0, _BACKWARD) for at in ends]
