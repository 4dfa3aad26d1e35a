"""What each block of a step is, and whether it would grow with the batch.

The allocator tells only sizes and times, so this goes by a block's owner, its lifetime, and whether
it has the size of one of its owner's weights.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import cache, cached_property

import numpy as np

from nbprof.attribution.hierarchy import Hierarchy
from nbprof.attribution.intervals import NEVER, next_at_or_after
from nbprof.attribution.memory.peak_steps import BACKWARD, FORWARD, RECOMPUTED, KeptStep, is_unrun
from nbprof.attribution.recording import Bools, Events, Ints
from nbprof.attribution.rows import Row, RowTree
from nbprof.model import schema
from nbprof.model.schema import MODULE_KINDS

ROLES = ("other", "parameters", "gradients", "optimizer", "activations")
OTHER, PARAMETERS, GRADIENTS, OPTIMIZER, ACTIVATIONS = range(len(ROLES))
#: Each allocator hands out multiples of this many bytes.
_GRAIN = {"cpu": 1, "cuda": 512}
#: A block of more than this many times a layer's weight is no rough multiple of it.
_SCRATCH_WEIGHTS = 64
#: An input that is unfolded for a kernel of up to 11 by 11 grows by at most this factor.
_UNFOLDED = 121


class Roles:
    """Sorts the blocks of one kind of device. `called` marks the rows that have calls."""

    def __init__(
        self, tree: RowTree, shape: Hierarchy, called: Bools, device: str, first_call: int
    ) -> None:
        self._rows, self._device, self._first_call = tree.rows, device, first_call
        self._shape = shape
        self._is_module = self._shape.is_kind(*MODULE_KINDS)
        self._called = called & self._is_module

    def of(self, step: KeptStep) -> tuple[Ints, Bools, Bools]:
        """Each block's index into `ROLES`, whether it grows with the batch, and whether only its
        size speaks against that."""
        blocks = step.blocks
        start, phase, by_module = blocks["start"], blocks["phase"], self._is_module[blocks["row"]]
        for_backward = (blocks["freed_in_backward"] == 1) & (phase == FORWARD)
        is_input = np.isin(blocks["size"], self._input_sizes)
        is_weight = self._has_weight_size(blocks, for_backward)
        lasts = (phase != FORWARD) & (blocks["freed_in_backward"] == 0)
        # What a backward pass leaves is the weights' gradients, and perhaps the input's.
        gradient = lasts & ~(is_input & ~np.isin(blocks["size"], list(self._all_weights)))
        by_optimizer, is_state = self._optimizers(step)
        parameter = self._parameters(step, ~by_module & ~by_optimizer & (phase == FORWARD))
        set_up = (start < self._first_call) & ~self._shape.is_kind("data")[blocks["row"]]
        set_up &= self._first_call != NEVER  # Without modules, nothing tells it from a step.
        workspace = self._workspaces(step) if self._device == "cuda" else self._scratch(blocks)

        fixed = gradient | by_optimizer | parameter | workspace | (set_up & ~is_input)
        made = (by_module & (phase == FORWARD)) | for_backward | (phase == RECOMPUTED)
        activation = made & (start >= step.start) & ~workspace & (blocks["size"] > 0)
        role = np.select(
            [blocks["size"] < 0, parameter, is_state, gradient, activation],
            [OTHER, PARAMETERS, OPTIMIZER, GRADIENTS, ACTIVATIONS],
            OTHER,
        )
        free = ~fixed & (blocks["size"] > 0)
        return role, free & ~is_weight, free & is_weight

    def _optimizers(self, step: KeptStep) -> tuple[Bools, Bools]:
        """What optimizers allocated for themselves, and how much of it they kept."""
        blocks = step.blocks
        own = self._shape.is_kind("optimizer")[blocks["row"]] & (blocks["phase"] == FORWARD)
        node, call_end = (
            next_at_or_after(events["start"], blocks["start"], NEVER)
            for events in (step.nodes, step.optimizers)
        )
        older = blocks["start"] < step.start
        # Until its backward pass has run, an optimizer's call is in the user's closure.
        own &= older | (node >= call_end)
        return own, own & (older | (blocks["end"] > call_end))

    def _parameters(self, step: KeptStep, free: Bools) -> Bools:
        """The parameters of the models that were made in the cell, among the `free` blocks."""
        blocks = step.blocks
        found = np.zeros(len(blocks), dtype=bool)
        lasts = blocks["end"] >= step.end
        if len(step.calls):  # A function's own model is dropped before its last step ends.
            first, last = step.calls["start"].min(), min(step.calls["end"].max(), step.end)
            lasts |= (blocks["start"] <= first) & (blocks["end"] >= last)
        places = np.flatnonzero(free & lasts)
        spare = defaultdict(list)
        for place, size in zip(places.tolist(), blocks["size"][places].tolist(), strict=True):
            spare[size].append(place)
        for wanted in self._model_sizes if spare else ():
            # An older model can share a size or two with the cell's data by chance.
            if 2 * sum(min(n, len(spare[size])) for size, n in wanted.items()) > wanted.total():
                for size, count in wanted.items():
                    found[spare[size][:count]] = True
                    del spare[size][:count]
        return found

    def _workspaces(self, step: KeptStep) -> Bools:
        """What a layer allocated for good, other than its output, as cuBLAS does on first use."""
        blocks = step.blocks
        found = np.zeros(len(blocks), dtype=bool)
        if is_unrun(step.calls).any():
            return found  # A graph that was not run keeps blocks for good as well.
        kept = (blocks["end"] == NEVER) & (blocks["phase"] == FORWARD)
        places = np.flatnonzero(kept & self._called[blocks["row"]])
        for size, index in set(blocks[["size", "row"]][places].tolist()):
            row = self._rows[index]
            if row.params and not row.children and size not in self._tensor_sizes(row):
                same = (blocks["size"][places] == size) & (blocks["row"][places] == index)
                # One that is made at every call is a result, of other shapes than the first.
                found[places[same]] = same.sum() == 1
        return found

    def _scratch(self, blocks: Events) -> Bools:
        """Where oneDNN sums a convolution's weight gradient: a few times the weight, and a bit."""
        found = np.zeros(len(blocks), dtype=bool)
        is_convolution = np.array(["Conv" in row.type for row in self._rows])
        places = np.flatnonzero(is_convolution[blocks["row"]] & (blocks["phase"] == BACKWARD))
        for place, size, index in _sizes_and_rows(blocks, places):
            row = self._rows[index]
            weight = max((param.bytes for param in row.params), default=0)
            tensors = self._tensor_sizes(row) - {0}
            if weight < size < _SCRATCH_WEIGHTS * weight:
                found[place] = all(size > n and size % n for n in tensors)
            elif weight and size % weight == 0:
                # Some processors take hundreds of copies, which is more than any unfolded input.
                found[place] = size > _UNFOLDED * max(tensors, default=size)
        return found

    def _has_weight_size(self, blocks: Events, for_backward: Bools) -> Bools:
        """Whether each block is as large as a weight of its owner, and unlike its other tensors."""
        found = np.zeros(len(blocks), dtype=bool)
        sizes = self._all_weights | {self._rounded(size // 2) for size in self._all_weights}
        places = np.flatnonzero(np.isin(blocks["size"], list(sizes)))
        telling = cache(self._telling_sizes)
        for place, size, index in _sizes_and_rows(blocks, places):
            row = self._rows[index if self._is_module[index] else RowTree.ROOT_INDEX]
            found[place] = size in telling(row)
            if found[place] and for_backward[place] and not _is_half(row):
                # No layer saves a plain copy of a weight, but a norm's statistics are as large.
                found[place] = size < min(self._tensor_sizes(row), default=0)
        return found

    def _telling_sizes(self, row: Row) -> set[int]:
        if row.index == RowTree.ROOT_INDEX:
            described = {(r.input_tensors, r.output_tensors): r for r in self._rows}
            return self._all_weights.difference(*map(self._tensor_sizes, described.values()))
        # A layer that is not called, such as attention's `out_proj`, is used by its parent.
        holders = [row, *(child for child in row.children if not self._called[child.index])]
        weights = [param for holder in holders for param in holder.params]
        sizes = {self._rounded(param.bytes) for param in weights}
        if _is_half(row):
            sizes |= {self._rounded(2 * param.elements) for param in weights}  # Autocast's copies.
        return sizes if sizes.isdisjoint(self._tensor_sizes(row)) else set()

    def _tensor_sizes(self, row: Row) -> set[int]:
        return set(map(self._rounded, (t.bytes for t in (*row.input_tensors, *row.output_tensors))))

    def _rounded(self, size: int) -> int:
        return rounded(size, self._device)

    @cached_property
    def _model_sizes(self) -> list[Counter[int]]:
        """For each model, how many of its parameters on the device have each size."""
        models = (
            {param for row in model.subtree() for param in row.params if param.bytes > 0}
            for model in self._rows[RowTree.ROOT_INDEX].children
        )
        return [
            Counter(
                self._rounded(param.bytes)
                for param in params
                if schema.device_of(param.device_type) == self._device
            )
            for params in models
        ]

    @cached_property
    def _all_weights(self) -> set[int]:
        return {size for sizes in self._model_sizes for size in sizes}

    @cached_property
    def _input_sizes(self) -> list[int]:
        models = np.flatnonzero(self._shape.outermost(self._called))
        return [self._rounded(t.bytes) for row in models for t in self._rows[row].input_tensors]


def rounded(size: int, device: str) -> int:
    """The size of the block that the device's allocator hands out for so many bytes."""
    return size + -size % _GRAIN[device]


def _is_half(row: Row) -> bool:
    return any(tensor.is_float and tensor.itemsize == 2 for tensor in row.output_tensors)


def _sizes_and_rows(blocks: Events, places: Ints) -> list[list[int]]:
    found: list[list[int]] = np.array(
        [places, blocks["size"][places], blocks["row"][places]]
    ).T.tolist()
    return found
