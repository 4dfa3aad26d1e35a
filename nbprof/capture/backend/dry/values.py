"""The values of small tensors, which decide branches and shapes.

Indices, masks and scalars that do not depend on a weight are worked out for real. A single number
that does is assumed, and what follows from it is marked as assumed too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nbprof.capture.backend.dry.hollow import Hollow, Layout, block_of, mapped
from nbprof.capture.backend.dry.plans import traits

#: Values are kept up to so many bytes: of floating-point numbers, and of any others.
MAX_FLOAT_BYTES, MAX_BYTES = 2**16, 2**23
#: This finds nothing, so that checks for bad values pass. Any other unknown number is 1.
_FIND_NOTHING = ("aten::any",)
#: These pick the middle position, which as a token is unlikely to end a text.
_PICK = ("aten::argmax", "aten::argmin", "aten::multinomial")
#: The scaler is left to believe that no gradient overflowed.
_KEEP_VALUES = ("aten::_amp_foreach_non_finite_check_and_unscale_",)


def is_small(size: int, dtype: torch.dtype) -> bool:
    limit = MAX_FLOAT_BYTES if dtype.is_floating_point else MAX_BYTES
    return size <= limit and not dtype.is_complex


def known(tensor: Hollow) -> Tensor | None:
    """The real values, which must not be written."""
    block = block_of(tensor)
    if block.values is None or (tensor.requires_grad and not block.is_assumed):
        return None
    return Layout.of(tensor).over(block.values)


def assumed(tensor: Hollow, value: int = 1) -> Tensor:
    """Made-up values that take no memory."""
    return torch.full((), value, dtype=tensor.dtype).expand(tensor.shape)


def give(tensor: Hollow, values: Tensor, *, is_assumed: bool) -> None:
    """Set the values of a tensor that has just been allocated."""
    block = block_of(tensor)
    block.values = torch.zeros(block.size, dtype=torch.uint8).untyped_storage()
    block.is_assumed = is_assumed
    block.is_borrowed = False
    Layout.of(tensor).over(block.values).copy_(values)


def propagate(
    op: Any, args: Any, kwargs: dict[str, Any], inputs: Sequence[Hollow], outputs: Sequence[Any]
) -> None:
    """Work out what the operator made and wrote. `outputs` has `None` for all that is not new."""
    about, written = traits(op), list[Hollow]()
    for position, name in about.writes:
        mapped(args[position] if position < len(args) else kwargs.get(name), written.append)
    new = [tensor for tensor in outputs if tensor is not None]
    if not (new or written) or about.name in _KEEP_VALUES or torch.Tag.inplace_view in op.tags:
        return
    if _can_compute(inputs, [*new, *written], about.ignores_values):
        try:
            _compute(op, args, kwargs, inputs, written, outputs)
            return
        except (RuntimeError, IndexError):
            pass  # The host lacks the kernel, or assumed values do not suit it.
    for tensor in written:
        block_of(tensor).values = None
    for tensor in (*new, *written):
        if about.name in _PICK and 0 < tensor.nbytes <= MAX_FLOAT_BYTES:
            is_row = about.name == "aten::multinomial"
            choices = inputs[0].shape[-1] if is_row else inputs[0].numel() // tensor.numel()
            give(tensor, assumed(tensor, choices // 2), is_assumed=True)
        elif block_of(tensor).size == tensor.itemsize and tensor.numel() == 1:
            give(tensor, assumed(tensor, about.name not in _FIND_NOTHING), is_assumed=True)


def _can_compute(inputs: Sequence[Hollow], targets: list[Hollow], ignores_values: bool) -> bool:
    for tensor in () if ignores_values else inputs:
        block = block_of(tensor)
        if block.values is None or (tensor.requires_grad and not block.is_assumed):
            return False
        if tensor.is_floating_point() and tensor.nbytes > MAX_FLOAT_BYTES:
            return False
    return all(is_small(block_of(t).size, t.dtype) and not t.is_meta for t in targets)


def _compute(
    op: Any,
    args: Any,
    kwargs: dict[str, Any],
    inputs: Sequence[Hollow],
    written: list[Hollow],
    outputs: Sequence[Any],
) -> None:
    about = traits(op)
    is_assumed = not about.ignores_values and any(block_of(t).is_assumed for t in inputs)
    # A batch norm writes its statistics although its schema does not say so.
    is_norm = "batch_norm" in about.name
    for block in map(block_of, [x for x in inputs if x.ndim == 1] if is_norm else written):
        if block.is_borrowed:
            block.values, block.is_borrowed = block.values.clone(), False
    for tensor in written:
        block_of(tensor).is_assumed |= is_assumed
    real = assumed if about.ignores_values else known
    options = {name: mapped(value, real) for name, value in kwargs.items()}
    if "device" in options:
        options["device"] = torch.device("cpu")
    results: list[Tensor] = []
    mapped(op(*mapped(args, real), **options), results.append)
    for tensor, values in zip(outputs, results, strict=False):
        if tensor is not None:
            give(tensor, values.zero_() if "empty" in about.name else values, is_assumed=is_assumed)
