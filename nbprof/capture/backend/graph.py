"""What autograd knows of tensors and of a loss's graph. Uses torch's private API."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from torch import Tensor

#: A loss is looked for among this many nodes, the nearest to the graph's root first.
_LOSS_NODES = 128
_PRODUCTS = ("MmBackward0", "CdistBackward0", "EuclideanDistBackward0")
#: What may lie between a weight and the product that uses it.
_WEIGHT_VIEWS = ("TBackward0", "TransposeBackward0", "PermuteBackward0", "ToCopyBackward0")


def version(tensor: Tensor) -> int:
    """A number that rises whenever the tensor's memory is changed in place."""
    try:
        return int(tensor._version)
    except RuntimeError:  # A tensor made in inference mode has none.
        return 0


def pairwise_sides(roots: Iterable[Any]) -> set[int]:
    """Each n for which the loss multiplies two activations into a matrix of n by n."""
    pending = deque(root.grad_fn for root in roots if type(root) is Tensor)
    seen, sides = set(), set()
    while pending and len(seen) < _LOSS_NODES:
        node = pending.popleft()
        if node is None or node in seen:
            continue
        seen.add(node)
        operands = [operand for operand, _ in node.next_functions]
        pending += operands
        if type(node).__name__ in _PRODUCTS and all(map(_is_activation, operands)):
            shape = node._input_metadata[0].shape
            if list(map(type, shape)) == [int, int] and shape[0] == shape[1]:
                sides.add(shape[0])
    return sides


def _is_activation(node: Any) -> bool:
    while type(node).__name__ in _WEIGHT_VIEWS:
        node = node.next_functions[0][0]
    return node is not None and bool(node.next_functions)
