"""A tensor with a shape and no memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from nbprof.capture.backend.dry.ledger import Block, Ledger
from nbprof.errors import ProfileError

if TYPE_CHECKING:
    from nbprof.capture.backend.dry.machine import Machine

#: What C++ takes the GPU for. Unlike CUDA, this device is in every build of torch, needs no driver,
#: and runs backward on the calling thread. The user's code is told that it is "cuda:0".
GPU = torch.device("lazy", 0)
CUDA = torch.device("cuda", 0)
DEVICES = {"cpu": torch.device("cpu"), "meta": torch.device("meta"), "cuda": GPU}
#: The attributes in which a tensor keeps its hooks.
HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")

_native: Any = torch._C


def kind_of(device: torch.device) -> str:
    """The key of `DEVICES` for any device. All accelerators are the one GPU."""
    return device.type if device.type in ("cpu", "meta") else "cuda"


def mapped(value: Any, change: Callable[[Any], Any], kind: type = Tensor) -> Any:
    """The value, with every `kind` in it changed, also in plain lists and tuples."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([mapped(member, change, kind) for member in value])
    return value


class Layout(NamedTuple):
    """How a tensor lies in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    storage_bytes: int

    @classmethod
    def of(cls, tensor: Any, storage_bytes: int | None = None) -> Layout:
        size = tensor.untyped_storage().nbytes() if storage_bytes is None else storage_bytes
        shape = tuple(tensor.size())  # A lazy parameter refuses to tell its `shape`.
        return cls(shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, size)

    def over(self, storage: Any) -> Tensor:
        """An ordinary tensor on a real or a meta storage."""
        empty: Any = torch.empty(0, dtype=self.dtype, device=storage.device)
        found: Tensor = empty.set_(storage, self.offset, self.shape, self.strides)
        return found


class AssumedFloat(float):
    """What `item()` gives for a value that was not computed."""


class Hollow(Tensor):
    """Its storage carries its `Block`, so that views and `.data` share one as they should."""

    __torch_function__ = _native._disabled_torch_function_impl
    #: The dry run in progress.
    machine: ClassVar[Machine | None] = None
    #: That of the run that made it.
    ledger: Ledger

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _running().dispatch(op, args, kwargs or {})

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with _native.DisableTorchFunction():
            where = f"size={tuple(self.shape)}, dtype={self.dtype}, device='{kind_of(self.device)}'"
        return f"tensor(<dry run>, {where})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and self.ndim == 0 else format(repr(self), spec)

    def item(self) -> Any:
        if self.numel() != 1:
            raise RuntimeError(f"A tensor with {self.numel()} elements is not a scalar.")
        values, is_assumed = _running().read(self)
        with _running().suspended():
            value = values.item()
        return AssumedFloat(value) if is_assumed and isinstance(value, float) else value

    def tolist(self) -> Any:
        values, _ = _running().read(self)
        with _running().suspended():
            return values.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values, _ = _running().read(self)
        with _running().suspended():
            array = values.numpy()
        # The values may be those of the user's own tensor.
        return array.copy()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise ProfileError("A dry run's tensor has no memory to hand to another library.")

    def data_ptr(self) -> int:
        with _native.DisableTorchFunction():
            return block_of(self).address + int(self.storage_offset()) * self.itemsize

    def as_subclass(self, cls: Any) -> Any:
        return self

    def share_memory_(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update({name: x for name, x in vars(self).items() if name != "original"})
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ProfileError("A dry run's tensor has no values to pickle.")


#: The methods above that a stand-in answers in place of the user's own tensor.
OWN_METHODS = frozenset(name for name, x in vars(Hollow).items() if callable(x)) - {
    "__torch_function__"
}


def _running() -> Machine:
    if Hollow.machine is None:
        raise ProfileError(
            "This tensor is left over from a dry run, and has no values. Run the code that made it "
            "again, for real."
        )
    return Hollow.machine


def block_of(tensor: Any) -> Block:
    found: Block = tensor.untyped_storage().block
    return found


def _wrapper(layout: Layout, device: torch.device, ledger: Ledger) -> Hollow:
    made: Hollow = Tensor._make_wrapper_subclass(
        Hollow,
        layout.shape,
        strides=layout.strides,
        storage_offset=layout.offset,
        dtype=layout.dtype,
        device=device,
    )
    made.ledger = ledger
    return made


def allocated(layout: Layout, block: Block) -> Hollow:
    """A tensor with a storage of its own."""
    made = _wrapper(layout, DEVICES[block.device], block.ledger)
    made.untyped_storage().block = block  # type: ignore[attr-defined]
    return made


def view_of(base: Hollow, layout: Layout) -> Hollow:
    """A tensor that shares the storage of `base`."""
    if base.is_inference() == torch.is_inference_mode_enabled():
        made = _wrapper(layout, base.device, base.ledger)
    else:
        with _native._InferenceMode(base.is_inference()):
            made = _wrapper(layout, base.device, base.ledger)
    torch._functionalize_unsafe_set(made, base)
    return made


def repoint(tensor: Hollow, other: Hollow) -> None:
    """Do `tensor.data = other`, which torch itself refuses between the host and `GPU`."""
    with _native._DisableTorchDispatch(), _native.DisableTorchFunction():
        if tensor.device == other.device and tensor.is_inference() == other.is_inference():
            tensor.data = other
            return
        moved, gradient = view_of(other, Layout.of(other)), tensor.grad if tensor.is_leaf else None
        moved.requires_grad_(tensor.requires_grad)
        if isinstance(gradient, Hollow):
            # It moves at once, since torch keeps a gradient on its tensor's device.
            layout = Layout.of(moved, moved.nbytes)._replace(offset=0)
            block = Block(other.ledger, moved.nbytes, kind_of(other.device))
            repoint(gradient, allocated(layout, block))
            moved.grad = gradient
        hooks = [getattr(tensor, name) for name in HOOKS]
        _native._swap_tensor_impl(tensor, moved)
        for name, found in zip(HOOKS, hooks, strict=True):
            if found:
                setattr(tensor, name, found)
