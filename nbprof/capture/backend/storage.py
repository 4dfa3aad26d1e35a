"""What tensors really take in this process, whatever their shapes say. Uses torch's private API.

Call these under `torch_state.unobserved`.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbprof.attribution.recording import HOST
from nbprof.capture.backend.extents import UNKNOWN, Extent, size_of

_BY_ROWS, _BY_COLUMNS = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_SPARSE_PARTS = {
    torch.sparse_coo: ("_values", "_indices"),
    **dict.fromkeys([torch.sparse_csr, torch.sparse_bsr], ("values", *_BY_ROWS)),
    **dict.fromkeys([torch.sparse_csc, torch.sparse_bsc], ("values", *_BY_COLUMNS)),
}
_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}
#: Where torch's quantised modules keep their weights. A scripted one cannot list its attributes.
_PACKED = ("_packed_params", "_packed_weight", "_packed_weight_ih", "_packed_weight_hh", "param")


class Placement(NamedTuple):
    """Where a tensor is: the allocator's block, and the tensor's own bytes within it."""

    block: int
    block_size: int
    address: int
    size: int
    #: `HOST`, or a GPU's index.
    device: int


#: Set during a dry run. It gives the tensor that stands in for another, and the block that it
#: would have, or `None` for a tensor that counts as it really is.
imagined: Callable[[Tensor], tuple[Tensor, Any] | None] | None = None


def as_it_counts(tensor: Tensor) -> Tensor:
    """The tensor, or in a dry run its stand-in."""
    found = imagined and imagined(tensor)
    return found[0] if found else tensor


def placement(tensor: Tensor) -> Placement | None:
    """`None` for a parameter, and for all but ordinary tensors in a flat address space."""
    if imagined and (found := imagined(tensor)):
        stand_in, block = found
        if isinstance(tensor, nn.Parameter) or block.device == "meta":
            return None
        (address, *_) = extent = _strided(stand_in)
        device = HOST if block.device == "cpu" else 0
        return Placement(block.address, block.size, address, int(size_of(extent)), device)
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return None
    if tensor.is_nested or not _has_address(tensor):
        return None
    # The tensors of function transforms raise when they are asked for their memory.
    with suppress(RuntimeError):
        block, (address, *_) = tensor.untyped_storage(), (extent := _strided(tensor))
        device = HOST if tensor.is_cpu else tensor.get_device()
        return Placement(block.data_ptr(), block.nbytes(), address, int(size_of(extent)), device)
    return None


def _has_address(tensor: Tensor) -> bool:
    """On MPS `data_ptr` is a handle, so tensors would seem to overlap. XLA has none at all."""
    return tensor.is_cpu or tensor.is_cuda or tensor.is_xpu


def plain_address(tensor: Tensor) -> int:
    """Where an ordinary tensor's `nbytes` begin, or 0 for any other. This is the quick case."""
    if imagined or type(tensor) not in (nn.Parameter, Tensor) or tensor.layout is not torch.strided:
        return 0
    if (
        tensor.is_nested
        or tensor.is_quantized
        or not (_has_address(tensor) and tensor.is_contiguous())
    ):
        return 0
    return tensor.data_ptr() if torch._C._has_storage(tensor) else 0


def extents(tensor: Tensor, *, thorough: bool = True) -> list[Extent]:
    """The memory behind a tensor. A size that cannot be told is NaN.

    Looking inside a sparse or nested tensor runs operators, which only `thorough` allows.
    """
    # The tensors of function transforms raise when they are asked for their memory.
    with suppress(RuntimeError):
        if inner := _inner_tensors(tensor):
            return [extent for part in inner for extent in extents(part, thorough=thorough)]
        if tensor.layout is torch.strided and not tensor.is_nested:
            return [_strided(tensor)]
        if not thorough:
            return [UNKNOWN]
        if tensor.is_mkldnn:
            return [(0, torch.ops.mkldnn._nbytes(tensor), ())]
        parts = _SPARSE_PARTS.get(tensor.layout, ("values",))
        return [_strided(getattr(tensor.detach(), part)()) for part in parts]
    return [UNKNOWN]


def _inner_tensors(tensor: Any) -> list[Tensor]:
    """The tensors in which a subclass, such as DTensor or a quantised weight, keeps its values."""
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ or is_imaginary(tensor):
        return []
    if hasattr(tensor, "__tensor_flatten__"):
        members = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    else:
        members = list(vars(tensor).values())
    return [member for member in members if isinstance(member, Tensor)]


def _strided(tensor: Tensor) -> Extent:
    run, steps = tensor.itemsize, []
    if tensor.is_contiguous():
        run = -(-run * tensor.numel() // _PER_BYTE.get(tensor.dtype, 1))
    else:
        for stride, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if stride * tensor.itemsize == run:
                run *= count
            elif stride and count > 1:
                steps.append((count, stride * tensor.itemsize))
    if imagined and (found := imagined(tensor)):
        return found[1].address + int(tensor.storage_offset()) * tensor.itemsize, run, tuple(steps)
    if is_imaginary(tensor) or (
        type(tensor) in (Tensor, nn.Parameter) and not _has_address(tensor)
    ):
        return 0, run, tuple(steps)
    if address := tensor.data_ptr():
        return address, run, tuple(steps)
    # A plain tensor's storage can be freed under it, as FSDP does. A subclass has its own ways.
    return UNKNOWN if run and type(tensor) not in (Tensor, nn.Parameter) else (0, 0, ())


def is_imaginary(tensor: Tensor) -> bool:
    """Whether it is a meta, a fake or a dry run's tensor, which has a shape and no values."""
    if imagined and imagined(tensor):
        return True
    return tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)


def device_type(tensor: Tensor) -> str:
    """The kind of device that holds it. That of a fake tensor is meta."""
    if imagined and (found := imagined(tensor)):
        return str(found[1].device)
    return "meta" if is_imaginary(tensor) else tensor.device.type


def local_shard(tensor: Any) -> Tensor:
    """This process's shard of a DTensor. Any other tensor is its own."""
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    local: Tensor = tensor._local_tensor if isinstance(tensor, sharded) else tensor
    return local


def packed_objects(module: nn.Module) -> list[Any]:
    """The opaque objects in which a quantised module holds its weights, in place of parameters."""
    found: Iterable[Any] = vars(module).values()
    if isinstance(module, torch.jit.ScriptModule):
        found = (getattr(module, name, None) for name in _PACKED)
    return [value for value in found if type(value) is torch.ScriptObject]


def own_buffers(module: nn.Module) -> list[Tensor]:
    """The buffers that the module holds itself, but for those that count as its parameters."""
    if not module._buffers:
        return []
    weights = set(map(id, converted_weights(module)))
    return [b for b in list(module._buffers.values()) if b is not None and id(b) not in weights]


def converted_weights(module: nn.Module) -> list[Tensor]:
    """The parameters that `torch.utils.mkldnn.to_mkldnn` has made buffers."""
    is_converted = type(module).__module__ == "torch.utils.mkldnn"
    return (
        [b for name, b in module.named_buffers() if name in ("weight", "bias")]
        if is_converted
        else []
    )


def unpacked_sizes(packed: Any) -> tuple[float, float]:
    """The elements and bytes of the weights and biases in a packed object. It copies them out."""
    with suppress(AttributeError, RuntimeError):
        tensors = list(_unpacked(packed))
        # A recurrent layer lists its biases twice.
        distinct = {tensor.data_ptr(): tensor for tensor in tensors}.values()
        # Weights that are packed as float16 come out as float32.
        size = sum(
            2 * t.numel() if t.is_floating_point() and t.dim() > 1 else size_of(_strided(t))
            for t in distinct
        )
        return sum(tensor.numel() for tensor in distinct), size
    return math.nan, math.nan


def _unpacked(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, torch.ScriptObject):
        packed: Any = value
        yield from _unpacked(
            packed.unpack() if hasattr(packed, "unpack") else packed.__getstate__()
        )
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _unpacked(member)


def is_frozen(module: nn.Module) -> bool:
    """Whether `torch.jit.freeze` has made the module's parameters constants of its code."""
    return isinstance(module, torch.jit.ScriptModule) and not module._c.hasattr("training")
