"""Turns the kept steps into the frames that forecasts replay, and divides the whole peak."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nbprof.attribution.intervals import appended
from nbprof.attribution.memory.block_roles import (
    ACTIVATIONS,
    GRADIENTS,
    OPTIMIZER,
    OTHER,
    PARAMETERS,
    REFUSED,
    ROLES,
    Roles,
)
from nbprof.attribution.memory.peak_steps import Step
from nbprof.attribution.recording import OPEN, UNKNOWN, Bools, Floats, Ints
from nbprof.attribution.rows import RowTree
from nbprof.attribution.table import Columns, Table
from nbprof.attribution.totals import Totals
from nbprof.model.summary import MemoryBudget
from nbprof.units import NS_PER_MS

_STATE = {PARAMETERS: "parameter_bytes", GRADIENTS: "gradient_bytes", OPTIMIZER: "optimizer_bytes"}


class _Sorted(NamedTuple):
    """A step, with each block's role and whether it grows with the batch."""

    step: Step
    role: Ints
    grows: Bools

    def live(self, time: int) -> Floats:
        """The bytes of each role."""
        blocks = self.step.blocks
        held = (blocks["start"] <= time) & (blocks["end"] > time)
        return np.bincount(self.role, blocks["size"] * held, len(ROLES)).astype(np.float64)

    def made(self) -> Floats:
        """The bytes of each role once all is there. Gradients may be gone by the step's end."""
        starts = self.step.blocks["start"][self.role == GRADIENTS]
        last = int(starts.max(initial=self.step.start))
        return np.maximum(self.live(last), self.live(self.step.end - 1))


class Refusal(NamedTuple):
    """The allocation that a device had no room for."""

    device: str
    size: int
    row: int


def finish(
    totals: Totals, table: Table, gpu_start_bytes: int | None = None, refusal: Refusal | None = None
) -> dict[str, Columns]:
    """The frames `blocks` and `step_calls`. Also completes the summary's memory budgets.

    The frames are those of the GPUs if they allocated anything, and else the host's.
    """
    summary, frames = table.summary, {}
    on_gpu = "cuda" in summary.memory and summary.memory["cuda"].peak_bytes > 0
    main = refusal.device if refusal else "cuda" if on_gpu else "cpu"
    for device, budget in summary.memory.items():
        followed = totals.peak_steps[device]
        steps = followed.finish(failed=summary.failure is not None)
        highest = max((step.peak for step in steps), default=0)
        if highest < budget.peak_bytes or not totals.memory[device].has_owners:
            continue
        sorter = Roles(totals.tree, table.calls > 0, device, followed.first_call)
        kept = [_Sorted(step, *sorter.of(step)) for step in steps]
        if kept and budget.parameter_bytes is not None:
            kept = _divide(budget, kept, gpu_start_bytes if device == "cuda" else None)
        if kept and device == main:
            frames = _frames(kept, table, device, refusal)
    return frames


def _divide(budget: MemoryBudget, kept: list[_Sorted], start_bytes: int | None) -> list[_Sorted]:
    """Set the total and its parts. Returns the steps whose levels count from the same start.

    `start_bytes` is what the device held at first. Without it, the known sizes must do.
    """
    sizes = np.zeros(len(ROLES))
    sizes[list(_STATE)] = [getattr(budget, name) or 0 for name in _STATE.values()]

    def older(step: Step) -> tuple[Floats, float]:
        """By role, what the recording did not see allocated. Then all that its levels leave out."""
        made = np.max([other.made() for other in kept if other.step.gaps == step.gaps], axis=0)
        unseen = np.maximum(sizes - made, 0)
        return unseen, float(unseen.sum() if start_bytes is None or step.gaps else start_bytes)

    top = max(reversed(kept), key=lambda found: found.step.peak + older(found.step)[1])
    unseen, budget.older_bytes = older(top.step)
    parts = top.live(top.step.peak_time) + unseen
    left = budget.total_bytes = budget.older_bytes + top.step.peak
    for role, name in {ACTIVATIONS: "activation_bytes", **_STATE}.items():
        # A workspace can pass for a gradient, so a part is held to its measured size.
        size = np.inf if role == ACTIVATIONS else getattr(budget, name)
        part = float(min(parts[role], left, np.inf if size is None else size))
        setattr(budget, f"peak_{name}", None if size is None and not part else part)
        left -= part
    return [found for found in kept if bool(found.step.gaps) == bool(top.step.gaps)]


def _frames(
    kept: list[_Sorted], table: Table, device: str, refusal: Refusal | None
) -> dict[str, Columns]:
    blocks, calls = [], []
    for number, (step, role, grows) in enumerate(kept):
        own = _block_rows(step, role, grows)
        stop = step.end
        if step.failed:
            # What was freed after the last sign of work was freed by the exception.
            signs = (step.blocks["start"][step.blocks["size"] > 0], step.calls["start"])
            stop = int(np.concatenate(signs).max(initial=step.start)) + 1
            if refusal:
                own.append([[refusal.row], [REFUSED], [1], [refusal.size], [stop - 1], [stop]])
        columns = np.concatenate(own, axis=1)
        columns[-1] = np.minimum(columns[-1], stop)
        columns = columns[:, (columns[-2] < columns[-1]) & (columns[3] != 0)]
        blocks.append(np.vstack([np.full(columns.shape[1], number), columns]))
        calls.append(_call_rows(step, number, stop))

    number, row, role, grows, size, start, end = np.concatenate(blocks, axis=1)
    block_frame = {
        "kept_step": number,
        "device": np.full(len(row), device, dtype=object),
        "path": table.paths[row],
        "role": np.array(ROLES, dtype=object)[role],
        "bytes": size.astype(np.float64),
        "batch_bytes": (size * grows).astype(np.float64),
        "start_ms": start / NS_PER_MS,
        "end_ms": end / NS_PER_MS,
    }
    call_frame = {name: np.concatenate([part[name] for part in calls]) for name in calls[0]}
    call_frame["path"] = table.paths[call_frame["path"]]
    return {"blocks": block_frame, "step_calls": call_frame}


def _block_rows(step: Step, role: Ints, grows: Bools) -> list[Any]:
    """Parts with columns of row, role, growth, size, start and end.

    Blocks that lie through the whole step are summed by owner, so that a leak does not add rows.
    """
    blocks = step.blocks
    older = blocks["start"] < step.start
    through = older & (blocks["end"] >= step.end)
    start = np.maximum(blocks["start"], step.start)
    each = np.array([blocks["row"], role, grows, blocks["size"], start, blocks["end"]])
    keys = (blocks["row"] * len(ROLES) + role) * 2 + grows
    _, first, group = np.unique(keys[through], return_index=True, return_inverse=True)
    summed = each[:, through][:, first]
    summed[3] = np.bincount(group, blocks["size"][through], len(first))
    # Blocks from before the cell that had been released by then.
    gone = step.level - blocks["size"][older].sum()
    base = [[RowTree.ROOT_INDEX], [OTHER], [0], [gone], [step.start], [step.end]]
    return [base, summed, each[:, ~through]]


def _call_rows(step: Step, number: int, stop: int) -> Columns:
    calls, kernels = step.calls, step.kernels
    launched = appended(np.cumsum(kernels["duration"]), 0) * (1 if len(kernels) else np.nan)
    columns = {
        "path": calls["row"],
        "kept_step": np.full(len(calls), number),
        "passes": calls["passes"],
    }
    for name in ("start", "end", "backward_start", "backward_end"):
        time = np.where(calls[name] == OPEN, stop, calls[name])
        scale = np.where(time == UNKNOWN, np.nan, NS_PER_MS)
        columns[f"{name}_ms"] = np.minimum(time, stop) / scale
        if name != "backward_start":
            columns[f"cuda_{name}_ms"] = launched[kernels["start"].searchsorted(time) - 1] / scale
    return columns
