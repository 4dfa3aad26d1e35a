"""Finds the blocks of a loss that compares every sample of the batch with every other."""

from __future__ import annotations

import numpy as np

from nbprof.attribution.intervals import NEVER, appended, next_at_or_after
from nbprof.attribution.memory.block_roles import rounded
from nbprof.attribution.memory.peak_steps import FORWARD, KeptStep, graph_spans
from nbprof.attribution.recording import Bools, Floats
from nbprof.attribution.rows import Row, RowTree

#: In a smaller batch, too many blocks have the size of its square by chance.
_LEAST_BATCH = 8


class Pairwise:
    """`models` are the outermost rows that were called."""

    def __init__(self, tree: RowTree, models: list[Row], device: str) -> None:
        self._is_layer = np.array([_is_layer(row) for row in tree.rows])
        outputs = {t for row in tree.rows if self._is_layer[row.index] for t in row.output_tensors}
        inputs = {t for row in models if _has_weights(row) for t in row.input_tensors}
        itemsizes = {4, *(tensor.itemsize for tensor in outputs if tensor.is_float)}

        def sizes(counts: set[int]) -> set[int]:
            return {rounded(count * itemsize, device) for count in counts for itemsize in itemsizes}

        batches = {tensor.shape[0] for tensor in inputs if tensor.shape}
        # Two views of each sample make a side of twice the batch.
        sides = {batch * views for batch in batches for views in (1, 2)}
        multiplied = sides & tree.root.pairwise_sides
        sides = {side for side in sides if side >= _LEAST_BATCH} | multiplied
        widths = {tensor.shape[1] for tensor in outputs if len(tensor.shape) == 2}
        # The matrix may have lost its diagonal, or hold a difference of embeddings in each cell.
        counts = {side * (side - less) for side in sides for less in (0, 1, 2)}
        counts |= {side * side * width for side in sides for width in widths}
        per_sample = sizes({t.bytes // t.itemsize for t in outputs})
        per_sample |= {rounded(tensor.bytes, device) for tensor in inputs}
        masks = {rounded(side * side, device) for side in multiplied}
        #: The sizes of matrices that the loss's graph shows, and those that sizes alone suggest.
        self._shown = list(sizes({side * side for side in multiplied}))
        self._suggested = list((sizes(counts) | masks) - per_sample)
        self._per_sample = list(per_sample)

    def share(self, step: KeptStep, candidates: Bools) -> Floats:
        """For each block, 1 if it grows with the square of the batch, and else 0.

        It is NaN for a block that may be a pairwise matrix and may be an activation, as happens
        when the batch is as large as a layer is wide.
        """
        blocks, calls = step.blocks, step.calls
        size, start = blocks["size"], blocks["start"]
        candidates = candidates & ~self._is_layer[blocks["row"]]
        # A loss is outside any model, or follows the last of its model's layers.
        starts, ends = graph_spans(calls["start"], calls["end"])
        model_end = appended(ends, 0)[starts.searchsorted(start, side="right") - 1]
        next_layer = next_at_or_after(calls["start"][self._is_layer[calls["row"]]], start, NEVER)
        in_loss = (next_layer > model_end) & (blocks["phase"] == FORWARD)
        is_shown = np.isin(size, self._shown)
        doubtful = np.isin(size, self._per_sample)
        found = (in_loss & (is_shown | np.isin(size, self._suggested))) | (is_shown & ~doubtful)
        found &= candidates
        # Their gradients have the same owners and sizes.
        backward = candidates & (blocks["phase"] != FORWARD)
        found |= (
            backward & np.isin(size, size[found]) & np.isin(blocks["row"], blocks["row"][found])
        )
        return np.where(found & doubtful, np.nan, found)


def _has_weights(row: Row) -> bool:
    return any(inner.params for inner in row.subtree())


def _is_layer(row: Row) -> bool:
    """Whether it has weights and no submodule with any. A loss's temperature is no weight."""
    has_own = any(param.elements > 1 for param in row.params)
    return (
        has_own and not row.sealed and not any(c.params and c.input_tensors for c in row.children)
    )
