"""Operators whose results have a shape, or are a Python value, that depends on values."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nbprof.capture.backend.dry import values
from nbprof.capture.backend.dry.hollow import Hollow, block_of, kind_of, mapped
from nbprof.errors import ProfileError

if TYPE_CHECKING:
    from nbprof.capture.backend.dry.machine import Machine

aten = torch.ops.aten
#: An operator with no meta kernel is run for real on inputs of up to so many bytes.
_MAX_REAL_BYTES = 2**26


def _item(machine: Machine, op: Any, tensor: Hollow) -> Any:
    return machine.read(tensor)[0].item()


def _compare(machine: Machine, op: Any, first: Hollow, second: Hollow, *rest: Any) -> Any:
    pair = values.known(first), values.known(second)
    if pair[0] is not None and pair[1] is not None:
        return op(*pair, *rest)
    machine.assume("branch", True)
    return first.shape == second.shape


def _selection(machine: Machine, mask: Hollow) -> Tensor | None:
    """The mask's values. Unless they are known, all are set, which takes the most room."""
    found = values.known(mask)
    if found is None or block_of(mask).is_assumed:
        machine.assume("selection")
        return None
    return found


def _nonzero(machine: Machine, op: Any, mask: Hollow) -> Tensor:
    found = _selection(machine, mask)
    count = mask.numel() if found is None else int(found.count_nonzero())
    made = machine.empty((count, mask.ndim), torch.int64, kind_of(mask.device))
    if values.is_small(made.nbytes, made.dtype):
        positions = (values.assumed(mask) if found is None else found).nonzero()
        values.give(made, positions, is_assumed=found is None)
    return made


def _masked_select(machine: Machine, op: Any, tensor: Hollow, mask: Hollow) -> Any:
    shape = torch.broadcast_shapes(tensor.shape, mask.shape)
    tensor, mask = (machine.dispatch(aten.expand.default, (x, shape), {}) for x in (tensor, mask))
    return _index(machine, aten.index.Tensor, tensor, [mask])


def _index(machine: Machine, op: Any, tensor: Hollow, indices: list[Any]) -> Any:
    """A mask is turned into positions, as torch's kernel does."""
    positions: list[Any] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            found = _nonzero(machine, op, index)
            positions += machine.dispatch(aten.unbind.int, (found, 1), {})
        else:
            positions.append(index)
    return machine.run(op, (tensor, positions), {})


def _pack(machine: Machine, op: Any, padded: Hollow, lengths: Hollow, batch_first: bool) -> Any:
    """The batch sizes are real, since the recurrent layers read them in C++."""
    if (found := values.known(lengths)) is None:
        machine.assume("selection")
        found = values.assumed(lengths, padded.shape[batch_first])
    sizes = (found > torch.arange(int(found.max()))[:, None]).sum(1)
    shape = int(sizes.sum()), *padded.shape[2:]
    return machine.empty(shape, padded.dtype, kind_of(padded.device)), sizes


RULES: dict[Any, Callable[..., Any]] = {
    aten._local_scalar_dense.default: _item,
    aten.equal.default: _compare,
    aten.allclose.default: _compare,
    aten.nonzero.default: _nonzero,
    aten.masked_select.default: _masked_select,
    aten.index.Tensor: _index,
    aten._pack_padded_sequence.default: _pack,
}


def run_for_real(
    machine: Machine, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Hollow], device: str
) -> Any:
    """For an operator of which only the real kernel can tell the shapes."""
    refusal = f"A dry run cannot go on at {op.name()}"
    if op._schema.is_mutable or sum(tensor.nbytes for tensor in inputs) > _MAX_REAL_BYTES:
        raise ProfileError(
            f"{refusal}: the shape of its result is not known without computing it. For an "
            "operator of your own, give it with torch.library.register_fake."
        )
    is_assumed = any(values.known(t) is None or block_of(t).is_assumed for t in inputs)

    def real(tensor: Hollow) -> Tensor:
        if (found := values.known(tensor)) is not None:
            return found.clone()
        if "unique" in op.name():  # All differ, which takes the most room.
            return torch.arange(tensor.numel()).to(tensor.dtype).view(tensor.shape)
        return values.assumed(tensor).contiguous()

    options = {name: mapped(value, real) for name, value in kwargs.items()}
    if "device" in options:
        options["device"] = torch.device("cpu")
    try:
        result = op(*mapped(args, real), **options)
    except RuntimeError as error:
        raise ProfileError(f"{refusal}, which needs real values: {error}") from None
    if is_assumed and torch.Tag.dynamic_output_shape in op.tags:
        machine.assume("shape")

    def adopted(tensor: Tensor) -> Hollow:
        made = machine.adopt(tensor, device)
        block_of(made).is_assumed = is_assumed
        return made

    return mapped(result, adopted)
