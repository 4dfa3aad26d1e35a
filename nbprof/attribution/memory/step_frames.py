"""Turns the kept steps into the frames `blocks` and `step_calls`, which forecasts replay."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nbprof.attribution.intervals import appended
from nbprof.attribution.memory.block_roles import OTHER, ROLES
from nbprof.attribution.memory.peak_steps import KeptStep
from nbprof.attribution.recording import OPEN, UNKNOWN, Bools, Floats, Ints
from nbprof.attribution.rows import RowTree
from nbprof.model.schema import LOOP_PHASES
from nbprof.model.table import Columns
from nbprof.units import NS_PER_MS

if TYPE_CHECKING:
    from nbprof.attribution.table import Table


class SortedStep(NamedTuple):
    """A step, with each block's role and how it grows with the batch."""

    step: KeptStep
    role: Ints
    grows: Bools
    #: As `Pairwise.share` gives it.
    squared: Floats


def frames(kept: list[SortedStep], table: Table, device: str) -> dict[str, Columns]:
    blocks = _stacked([_blocks(found) for found in kept])
    blocks["device"] = np.full(len(blocks["path"]), device, dtype=object)
    calls = _stacked([_calls(found.step) for found in kept])
    for frame in (blocks, calls):
        frame["path"] = table.paths[frame["path"]]
    return {"blocks": blocks, "step_calls": calls}


def _stacked(frames: list[Columns]) -> Columns:
    return {name: np.concatenate([frame[name] for frame in frames]) for name in frames[0]}


def _blocks(found: SortedStep) -> Columns:
    """Blocks that last through the step are summed by owner, so that a leak does not add rows."""
    step, role, grows, squared = found
    blocks = step.blocks
    older = blocks["start"] < step.start
    through = older & (blocks["end"] >= step.end)
    start, end = np.maximum(blocks["start"], step.start), np.minimum(blocks["end"], step.end)
    each = np.array([blocks["row"], role, grows, blocks["size"], start, end])
    keys = (blocks["row"] * len(ROLES) + role) * 2 + grows
    _, first, group = np.unique(keys[through], return_index=True, return_inverse=True)
    summed = each[:, through][:, first]
    summed[3] = np.bincount(group, blocks["size"][through], len(first))
    # Blocks from before the cell that had been released by then.
    gone = step.level - blocks["size"][older].sum()
    base = [[RowTree.ROOT_INDEX], [OTHER], [0], [gone], [step.start], [step.end]]
    row, role, growth, size, start, end = np.concatenate([base, summed, each[:, ~through]], axis=1)
    squared = np.append(np.zeros(1 + len(first)), squared[~through])
    columns = {
        "kept_step": np.full(len(row), step.number),
        "loop_phase": np.full(len(row), LOOP_PHASES[step.is_evaluation], dtype=object),
        "path": row,
        "role": np.array(ROLES, dtype=object)[role],
        "bytes": size.astype(np.float64),
        "batch_bytes": (size * growth).astype(np.float64),
        "squared_bytes": size * squared,
        "start_ms": start / NS_PER_MS,
        "end_ms": end / NS_PER_MS,
    }
    return {name: values[(start < end) & (size != 0)] for name, values in columns.items()}


def _calls(step: KeptStep) -> Columns:
    calls, kernels = step.calls, step.kernels
    launched = appended(np.cumsum(kernels["duration"]), 0) * (1 if len(kernels) else np.nan)
    columns = {
        "path": calls["row"],
        "kept_step": np.full(len(calls), step.number),
        "loop_phase": np.full(len(calls), LOOP_PHASES[step.is_evaluation], dtype=object),
        "passes": calls["passes"],
    }
    for name in ("start", "end", "backward_start", "backward_end"):
        time = np.where(calls[name] == OPEN, step.end, calls[name])
        scale = np.where(time == UNKNOWN, np.nan, NS_PER_MS)
        columns[f"{name}_ms"] = np.minimum(time, step.end) / scale
        if name != "backward_start":
            columns[f"cuda_{name}_ms"] = launched[kernels["start"].searchsorted(time) - 1] / scale
    return columns
