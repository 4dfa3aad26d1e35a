"""After an out-of-memory error: what was asked for, what held the memory, and what to do."""

from __future__ import annotations

import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from nbprof.analysis.findings.remedies import for_garbage, for_holder, for_untracked
from nbprof.analysis.forecast.results import after_running_out
from nbprof.attribution.recording import HOST
from nbprof.capture.backend.held import Block
from nbprof.capture.process import system
from nbprof.capture.process.causes import Inquiry
from nbprof.capture.process.search import Found, Search, holders
from nbprof.capture.python_stack import is_users
from nbprof.model import memory, schema
from nbprof.model.memory import Held, MemoryCauses, PostMortem
from nbprof.units import format_bytes

#: As torch's allocators, NumPy and XLA word it.
_REQUEST = re.compile(r"to allocate ([\d.]+) ?([KMGTPE]?)", re.I)
_GPU = re.compile(r"\bGPU (\d+)")
#: The labels of what can hold memory.
PARAMETERS, GRADIENTS, OPTIMIZER = "parameters and buffers", "gradients", "optimizer state"
INPUTS, ACTIVATIONS, STEP = "inputs", "activations", "other tensors of this step"
PILED_UP, UNTRACKED = "kept from earlier steps", "taken outside torch"
OLDER, TRACEBACK, VARIABLES = "from earlier cells", "the last error's traceback", "in variables"
UNUSABLE, OTHERS = "reserved but unusable", "other processes"
OUTSIDE = "context and other processes"
#: A cause has at least this share of what the failing step itself needed.
_CAUSE_SHARE = 0.25
#: The batch is not to blame if its tensors are under this share of the model's own state.
_BATCH_SHARE = 0.05
#: No context is larger than this, so the rest of what is outside torch is other processes'.
_CONTEXT_BYTES = 2**30
#: This many rows or variables are named, and what is under this share of the total is left out.
_NAMED, _LISTED_SHARE = 3, 0.005


class _Space(NamedTuple):
    """The memory that was full. Figures that the device does not tell are `None`."""

    name: str
    #: `HOST`, or an accelerator's index.
    number: int
    capacity: int | None = None
    free: int | None = None
    outside: int = 0
    #: All that the process or its allocator had at the end, and the tensors among that.
    taken: int | None = None
    allocated: int | None = None


def post_mortem(inquiry: Inquiry, causes: MemoryCauses, error: BaseException) -> PostMortem:
    summary = inquiry.table.summary
    assert summary.failure is not None
    message, device = summary.failure.message, summary.full_device()
    space = _host(inquiry.source.limit) if device == "cpu" else _accelerator(inquiry, message)
    requested = None
    if match := _REQUEST.search(message):
        requested = float(match[1]) * 1024 ** " KMGTPE".index(match[2].upper() or " ")
    account = _Account(inquiry, causes, device, space)
    cause, remedy = account.verdict(requested or 0)
    total = sum(size for label, size in account.sizes.items() if label not in (OTHERS, OUTSIDE))
    held = [
        Held(label, size, account.details.get(label, ""))
        for label, size in account.sizes.items()
        if size > _LISTED_SHARE * total or (size and label == ACTIVATIONS)
    ]
    held.sort(key=lambda share: -share.bytes)
    return PostMortem(device, requested, _place(inquiry, error), space.name, held, cause, remedy)


def _place(inquiry: Inquiry, error: BaseException) -> str | None:
    users = [pair for pair in traceback.walk_tb(error.__traceback__) if is_users(pair[0])]
    return f"{inquiry.code.name(users[-1][0].f_code.co_filename)}:{users[-1][1]}" if users else None


def _host(limit: system.Limit) -> _Space:
    name = f"the {limit.source}'s {format_bytes(limit.bytes)}"
    name += " of address space" * (limit.source == memory.PROCESS)
    return _Space(name, HOST, limit.bytes, *system.room(limit))


def _accelerator(inquiry: Inquiry, message: str) -> _Space:
    devices, named = inquiry.source.allocator.devices(), _GPU.search(message)
    if not devices:
        return _Space(f"the {inquiry.table.summary.device_name()} device", 0)
    device = next((x for x in devices if named and x.number == int(named[1])), devices[0])
    kind, index = device
    figures, sizes = kind.allocator_statistics(index), kind.free_and_total_bytes(index)
    free, capacity = sizes or (None, kind.properties(index).memory_bytes)
    name = f"{device}'s {format_bytes(capacity)}" if capacity else str(device)
    if figures is None:
        return _Space(name, index, capacity, free)
    reserved = figures.reserved_bytes
    outside = max(sizes[1] - sizes[0] - reserved, 0) if sizes and reserved is not None else 0
    return _Space(name, index, capacity, free, outside, reserved, figures.allocated_bytes)


def _largest(sizes: Iterable[tuple[str, float]]) -> str:
    return ", ".join(f"{name} ({format_bytes(size)})" for name, size in list(sizes)[:_NAMED])


class _Account:
    """Gives each byte one label."""

    def __init__(self, inquiry: Inquiry, causes: MemoryCauses, device: str, space: _Space) -> None:
        self._inquiry, self._causes, self._device, self._space = inquiry, causes, device, space
        self.sizes: dict[str, float] = defaultdict(float)
        self.details: dict[str, str] = {}
        summary, survivors = inquiry.table.summary, inquiry.source.survivors
        #: Whether the cell's own blocks can be told from older ones.
        self._has_blocks = device in summary.memory and "owners" not in summary.missing
        live = survivors.live(device, at_failure=True)
        is_here = live.address >> 56 == space.number
        self._live = type(live)(*(column[is_here] for column in live))
        #: What the error's way up the stack has freed since.
        self._unwound = max(int(live.size.sum() - survivors.live(device).size.sum()), 0)
        self._add_new(self._add_named())
        self._add_rest()

    def _state(self) -> Iterator[tuple[str, Any]]:
        """The tensors of the models that ran, and of their optimizers, by label."""
        table = self._inquiry.table
        rows = [row for row in table.totals.tree.root.children if table.ran[row.index]]
        rows += [inner for row in rows if row.is_function for inner in row.children]
        models = [model for row in rows if (model := row.ref()) is not None]
        parameters = [p for model in models for p in torch.nn.Module.parameters(model)]
        yield PARAMETERS, [parameters, [list(torch.nn.Module.buffers(x)) for x in models]]
        yield GRADIENTS, [p.grad for p in parameters if p.is_leaf]
        known = set(map(id, parameters))
        candidates = [value for _, value in self._inquiry.variables.named()]
        for value in candidates + self._inquiry.source.optimizers():
            if issubclass(type(value), torch.optim.Optimizer):
                state = vars(value).get("state", {})
                yield OPTIMIZER, [entry for p, entry in state.items() if id(p) in known]

    def _add_named(self) -> set[int]:
        """Label the models' state and all that is older than the cell. Returns the former."""
        search, inquiry = Search(), self._inquiry

        def follow(roots: Iterable[tuple[str, Any]]) -> list[Found]:
            return [one for one in search.follow(roots) if one.block.device == self._space.number]

        state = set()
        for label, tensors in self._state():
            for one in follow([(label, tensors)]):
                self.sizes[label] += one.block.size
                state.add(one.block.key)
        new, given = set(self._live.address.tolist()), inquiry.source.survivors.given
        inputs = {Block(x["device"].item(), x["block"].item(), 0).key for x in given} - new
        found = follow(inquiry.variables.named()) + follow(inquiry.variables.history())
        older = []
        growing = self._causes.untracked and self._causes.untracked.holder
        skipped = growing.name if growing else None
        for one in found:
            if one.block.key in inputs:
                self.sizes[INPUTS] += one.block.size
            elif one.block.key not in new and not (one.is_array and _is_in(one, skipped)):
                older.append(one)
        label = OLDER if self._has_blocks else VARIABLES
        self.sizes[label] = sum(one.block.size for one in older)
        self._older = [x for x in holders(older) if x.bytes >= self.sizes[label] / 10]
        self.details[label] = _largest((f"`{x.name}`", x.bytes) for x in self._older)
        last = [(name, getattr(sys, name, None)) for name in ("last_traceback", "last_value")]
        in_use = new | inputs
        stale = [one for one in follow(last) if one.block.key not in in_use]
        self.sizes[TRACEBACK] = sum(one.block.size for one in stale)
        return state

    def _add_new(self, state: set[int]) -> None:
        live, table = self._live, self._inquiry.table
        rest = ~np.isin(live.address, list(state))
        piled_up = rest & (live.time < self._inquiry.last_step_start)
        piled_up &= bool(self._inquiry.growth(self._device))
        is_module = table.shape.is_kind(*schema.MODULE_KINDS)
        forward = (live.phase == 0) & table.shape.inherited(is_module)[live.row]
        groups = {PILED_UP: piled_up, ACTIVATIONS: rest & ~piled_up & forward}
        groups[STEP] = rest & ~piled_up & ~forward
        for label, wanted in groups.items():
            by_row = np.bincount(live.row[wanted], live.size[wanted], 1)
            rows = [row for row in np.argsort(-by_row, kind="stable")[:_NAMED] if by_row[row]]
            self.sizes[label] = float(by_row.sum())
            self.details[label] = _largest((table.paths[row], by_row[row]) for row in rows)

    def _add_rest(self) -> None:
        space, sizes, untracked = self._space, self.sizes, self._causes.untracked
        if self._device == "cpu":
            if untracked and untracked.is_kept:
                sizes[UNTRACKED], self.details[UNTRACKED] = untracked.bytes, untracked.path or ""
            process = self._inquiry.table.summary.process_memory
            resident = (process and process.end_bytes) or 0
            sizes["Python, libraries and the rest"] = max(
                resident + self._unwound - sum(sizes.values()), 0
            )
            sizes[OTHERS] = space.outside
            return
        if space.allocated is not None:
            tensors = space.allocated + self._unwound
            sizes["other tensors"] = max(tensors - sum(sizes.values()), 0)
            sizes[UNUSABLE] = max((space.taken or 0) - tensors, 0)
        sizes[OUTSIDE] = space.outside

    def verdict(self, requested: float) -> tuple[str, str]:
        """The cause, and its remedy. Freeing a cause would have let the request through."""
        sizes, space = dict(self.sizes), self._space
        size = lambda *labels: sum(sizes.get(label, 0) for label in labels)  # noqa: E731
        # A device's allocator keeps what the unwinding freed, where the host gives it back.
        free = max((space.free or 0) - self._unwound * (self._device == "cpu"), 0)
        lacking = requested - free if free < requested else requested
        needed = requested + size(ACTIVATIONS, STEP, INPUTS)
        # If the request seems to fit, nothing that is smaller than the free room is to blame.
        least = max(lacking, _CAUSE_SHARE * needed, free * (free >= requested), 1)
        growth = size(PILED_UP, UNTRACKED) or self._inquiry.growth(self._device)
        # Earlier steps ran, so even a small leak is the cause.
        if growth and 2 * growth >= lacking:
            return memory.LEAK, self._leak()
        suspects = {
            memory.LEFTOVERS: size(OLDER, TRACEBACK),
            memory.OTHER_PROCESSES: size(OTHERS) + max(size(OUTSIDE) - _CONTEXT_BYTES, 0),
            memory.FRAGMENTATION: size(UNUSABLE),
        }
        cause = max(suspects, key=suspects.__getitem__)
        if suspects[cause] >= least:
            return cause, self._remedy(cause)
        if space.capacity and requested > space.capacity:
            return (
                memory.TOO_LARGE,
                "That one request is more than there is in all. Check its shape.",
            )
        if not self._has_blocks:
            why = "Whose the blocks were was not recorded, so the cause is not known."
            return memory.UNKNOWN_CAUSE, f"{why} Try a smaller batch."
        state = size(PARAMETERS, GRADIENTS, OPTIMIZER)
        if state > requested and size(ACTIVATIONS, INPUTS) < _BATCH_SHARE * state:
            return memory.TOO_LARGE, (
                "The model's own state is too large, and a smaller batch would free little. Use a "
                "smaller dtype, train fewer parameters, or take an optimizer with less state."
            )
        smaller = after_running_out(self._inquiry.table.summary)
        return memory.TOO_LARGE, f"The step is too large. {smaller}"

    def _leak(self) -> str:
        causes, sizes = self._causes, self.sizes
        holder = next((x for x in causes.holders if x.device == self._device), None)
        if causes.untracked and sizes.get(UNTRACKED, 0) > sizes.get(PILED_UP, 0):
            advice = for_untracked(causes.untracked)
        else:
            advice = for_garbage() if causes.garbage and not holder else for_holder(holder)
        return f"The cause is a leak. {advice}"

    def _remedy(self, cause: str) -> str:
        if cause == memory.OTHER_PROCESSES:
            return "The cause is other processes. End them, as by shutting down idle kernels."
        if cause == memory.FRAGMENTATION:
            remedy = "Restart Python"
            if self._inquiry.table.summary.accelerator == "cuda":
                remedy += " with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
            return f"The cause is fragmentation: there was room, but not in one piece. {remedy}."
        if self.sizes[TRACEBACK] >= self.sizes[OLDER]:
            return (
                "The cause is leftovers: Python keeps the last error's frames, and their tensors. "
                "This error now takes its place. Before you try again, run `1 / 0` to replace it "
                "in turn, and then `import gc; gc.collect()`."
            )
        names = ", ".join(holder.name for holder in self._older[:_NAMED])
        action = f"run `del {names}`" if names else "delete their variables"
        return f"The cause is leftovers of earlier cells. If you no longer need them, {action}."


def _is_in(found: Found, name: str | None) -> bool:
    """Whether it was found under the holder of this name."""
    text = ""
    for step in found.place.chain() if name else ():
        if (text := text + step.form.format(step.key)) == name:
            return True
    return False
