"""What autograd knows of tensors and of a loss's graph. Uses torch's private API."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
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


def after_each_node(roots: Iterable[Any], action: Callable[[], None], hooks: list[Any]) -> None:
    """Call `action` after each node of the roots' graph that is not the host's.

    The host's nodes run on another thread than a device's, and at the same time. What
    `remove_hooks` needs is added to `hooks`.
    """

    def hook(_results: Any, gradients: Any) -> None:
        if not all(gradient is None or gradient.is_cpu for gradient in gradients):
            action()

    # A root is a tensor, or a `GradientEdge`.
    pending: list[Any] = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            hooks.append(node.register_hook(hook))
            pending += [operand for operand, _ in node.next_functions]


def remove_hooks(hooks: list[Any]) -> None:
    for handle in hooks:
        handle.remove()


def pairwise_sides(roots: Iterable[Any]) -> set[int]:
    """Each n for which the loss multiplies two activations into a matrix of n by n."""
    pending = deque(root.grad_fn for root in roots if type(root) is Tensor)
    seen: set[Any] = set()
    sides = set()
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
