"""All that a device has to hold, what it is made of, and the steps that forecasts replay."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nbprof.attribution.accumulator import Batch
from nbprof.attribution.memory import step_frames
from nbprof.attribution.memory.block_roles import (
    ACTIVATIONS,
    GRADIENTS,
    OPTIMIZER,
    PARAMETERS,
    ROLES,
    Roles,
)
from nbprof.attribution.memory.levels import DeviceMemory
from nbprof.attribution.memory.pairwise import Pairwise
from nbprof.attribution.memory.peak_steps import KeptStep, PeakSteps
from nbprof.attribution.memory.step_frames import SortedStep
from nbprof.attribution.recording import GIVEN, Floats, Recording, events
from nbprof.attribution.rows import RowTree
from nbprof.model import schema
from nbprof.model.summary import BY_KERNELS, MemoryBudget, Summary
from nbprof.model.table import Columns

if TYPE_CHECKING:
    from nbprof.attribution.table import Table

_STATE = {PARAMETERS: "parameter_bytes", GRADIENTS: "gradient_bytes", OPTIMIZER: "optimizer_bytes"}
#: The steps before a failure stand for the run if they come within this share of its peak.
_NEAR_PEAK = 0.01


class _Older(NamedTuple):
    """The bytes that a device held and that the recording did not see allocated."""

    #: The parameters, gradients and optimizer state.
    by_role: Floats
    inputs: float
    #: Those, and the models' buffers.
    known: float
    #: With whatever else a GPU held.
    in_all: float


class TotalMemory:
    """Follows the blocks that `DeviceMemory` has matched."""

    def __init__(self, tree: RowTree, memory: Mapping[str, DeviceMemory]) -> None:
        self._tree, self._memory = tree, memory
        self._steps = {device: PeakSteps(device) for device in memory}
        self.has_replays = False

    def add(self, batch: Batch) -> None:
        self.has_replays |= batch.recording.graph_replays > 0
        assert batch.segments is not None
        for device, blocks in batch.blocks.items():
            followed = self._steps[device]
            followed.add(blocks, batch.recording, batch.owners, batch.shape, batch.segments)

    def skip(self, recording: Recording) -> None:
        for steps in self._steps.values():
            steps.skip(recording.end)

    def finish(self, table: Table) -> dict[str, Columns]:
        """The frames `blocks` and `step_calls`. Also completes the summary's memory budgets.

        The frames are those of the GPUs if they allocated anything, and else the host's.
        """
        summary, frames = table.summary, {}
        summary.no_forecast = self._why_unseen(table) if summary.memory else None
        if summary.no_forecast:
            return {}
        buffers = events(GIVEN, [(0, *found) for row in self._tree.rows for found in row.buffers])
        for device, budget in summary.memory.items():
            kept = self._sorted_steps(table, device)
            if kept and budget.parameter_bytes is not None:
                start_bytes = self._memory[device].start_bytes
                kept = _divide(budget, kept, start_bytes, self._steps[device].older_bytes(buffers))
            if kept and device == ("cuda" if _has_gpu_peak(summary) else "cpu"):
                finished = [found for found in kept if not found.step.failed]
                if _highest(finished) >= (1 - _NEAR_PEAK) * _highest(kept) and finished:
                    frames = step_frames.frames(finished, table, device)
                else:
                    summary.no_forecast = (
                        "The run failed in the step with the highest memory, and the rest of that "
                        "step may need more. Profile a step that ends."
                    )
        return frames

    def _sorted_steps(self, table: Table, device: str) -> list[SortedStep]:
        """None, unless the step with the device's peak is among them."""
        followed, summary = self._steps[device], table.summary
        steps = followed.finish(failed=summary.failure is not None)
        highest = max((step.peak for step in steps), default=0)
        if highest < summary.memory[device].peak_bytes or not self._memory[device].has_owners:
            return []
        shape = table.shape
        called = (table.calls > 0) & shape.is_kind(*schema.MODULE_KINDS)
        models = [self._tree.rows[row] for row in np.flatnonzero(shape.outermost(called))]
        roles = Roles(self._tree, shape, called, device, followed.first_call)
        pairwise, found = Pairwise(self._tree, models, device), []
        for step in steps:
            role, grows, has_weight_size = roles.of(step)
            is_own = ~followed.of_other_phase(step)
            grows, has_weight_size = grows & is_own, has_weight_size & is_own
            squared = pairwise.share(step, grows | has_weight_size)
            found.append(SortedStep(step, role, grows | (squared != 0), squared))
        return found

    def _why_unseen(self, table: Table) -> str | None:
        """Why the memory that the models need is not the memory that was recorded."""
        summary, rows = table.summary, self._tree.rows
        places = {param.device_type for row in rows for param in row.params}
        places |= self._tree.root.input_devices
        if "meta" in places:
            return (
                "The parameters or inputs are meta or fake tensors, which allocate nothing. "
                "Use a dry run (--dry), or profile a step on a real device."
            )
        traced = summary.accelerator if summary.device_timing == BY_KERNELS else "cuda"
        if others := sorted(places - {"cpu", traced}):
            return (
                f"{others[0].upper()} does not tell whose each block of memory is. Forecast from a "
                "dry run (--dry), or from a step on the CPU."
            )
        if self.has_replays:
            return (
                "A CUDA graph was replayed, which uses memory without allocating it. Profile a "
                'step without CUDA graphs, and so without mode="reduce-overhead" or "max-autotune".'
                " A dry run (--dry) gives the figures for eager code."
            )
        if (traced in places or summary.gpu_busy_ms) and not _has_gpu_peak(summary):
            return (
                "The work ran on a GPU, where no allocation was seen. Profile a full step, with "
                "torch's native allocator."
            )
        elsewhere = table.total("calls_elsewhere") > 0
        if any(row.params and elsewhere[row.index] for row in rows):
            return (
                "A model ran on another thread, as under DataParallel, and a forecast replays "
                "only the cell's own. Profile a step on one thread."
            )
        return None


def _has_gpu_peak(summary: Summary) -> bool:
    return "cuda" in summary.memory and summary.memory["cuda"].peak_bytes > 0


def _highest(kept: list[SortedStep]) -> int:
    return max((found.step.peak for found in kept), default=0)


def _live(found: SortedStep, time: int) -> Floats:
    """The bytes of each role."""
    blocks = found.step.blocks
    held = (blocks["start"] <= time) & (blocks["end"] > time)
    return np.bincount(found.role, blocks["size"] * held, len(ROLES)).astype(np.float64)


def _made(found: SortedStep) -> Floats:
    """The bytes of each role once all is there. Any may be gone by the step's end."""
    step = found.step
    moments = [step.blocks["start"][found.role == role].max(initial=step.start) for role in _STATE]
    most: Floats = np.max([_live(found, int(time)) for time in (*moments, step.end - 1)], axis=0)
    return most


def _divide(
    budget: MemoryBudget, kept: list[SortedStep], start_bytes: int | None, buffer_bytes: int
) -> list[SortedStep]:
    """Set the total and what it is made of. Returns the steps whose levels share its start.

    `start_bytes` is what the device held at first. Without it, the known sizes must do.
    """
    sizes = np.zeros(len(ROLES))
    sizes[list(_STATE)] = [getattr(budget, name) or 0 for name in _STATE.values()]

    def older(step: KeptStep) -> _Older:
        peers = [other for other in kept if other.step.gaps == step.gaps]
        by_role = np.maximum(sizes - np.max([_made(other) for other in peers], axis=0), 0)
        inputs = max(other.step.older_input_bytes for other in peers)
        known = float(by_role.sum()) + inputs + buffer_bytes
        in_all = known if start_bytes is None or step.gaps else float(start_bytes)
        return _Older(by_role, min(float(inputs), in_all), known, in_all)

    top = max(reversed(kept), key=lambda found: found.step.peak + older(found.step).in_all)
    below = older(top.step)
    budget.older_bytes = below.in_all
    peers = [found.step for found in kept if found.step.gaps == top.step.gaps]
    budget.older_input_bytes, budget.older_eval_input_bytes = (
        min(
            max((s.older_input_bytes for s in peers if s.is_evaluation == wanted), default=0.0),
            below.inputs,
        )
        for wanted in (False, True)
    )
    budget.own_total_bytes = below.known + top.step.peak
    left = budget.total_bytes = below.in_all + top.step.peak
    at_peak = _live(top, top.step.peak_time) + below.by_role
    for role, name in {ACTIVATIONS: "activation_bytes", **_STATE}.items():
        # A workspace can pass for a gradient, so each is held to its measured size.
        size = np.inf if role == ACTIVATIONS else getattr(budget, name)
        share = float(min(at_peak[role], left, np.inf if size is None else size))
        setattr(budget, f"peak_{name}", None if size is None and not share else share)
        left -= share
    return [found for found in kept if bool(found.step.gaps) == bool(top.step.gaps)]
