"""Sees each call of torch's from Python, and puts stand-ins and the one GPU into it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from nbprof.capture.backend.dry import hollow
from nbprof.capture.backend.dry.hollow import CUDA, DEVICES, GPU, Hollow, kind_of, mapped
from nbprof.capture.backend.dry.machine import Machine, original

_native: Any = torch._C
_Tensor: Any = Tensor
#: These read the lengths or positions that they are given in C++.
_READ_IN_CPP = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, torch.tensor_split)
_READ_IN_CPP += (Tensor.tensor_split, torch._pack_padded_sequence, torch.ctc_loss)  # type: ignore[assignment]


def translated(device: Any) -> Any:
    """The device that C++ is given for the one that the code names."""
    if device is None:
        return None
    return GPU if isinstance(device, int) else DEVICES[kind_of(torch.device(device))]


class Calls(TorchFunctionMode):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self._machine = machine
        self._factories = _device_constructors()

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        machine = self._machine
        if not machine.is_dry:
            return call(*args, **(kwargs or {}))
        args = mapped(args, machine.stand_in)
        kwargs = {name: mapped(x, machine.stand_in) for name, x in (kwargs or {}).items()}
        if kwargs.get("device") is not None or call in self._factories:
            kwargs["device"] = self._device(kwargs.get("device"), call, args)
            kwargs.pop("pin_memory", None)
        if special := _SPECIAL.get(call):
            return original(special(*args, **kwargs))
        name = getattr(call, "__name__", None)
        if name in hollow.OWN_METHODS and args and type(args[0]) is Hollow:
            return original(getattr(args[0], name)(*args[1:], **kwargs))
        if call in _READ_IN_CPP:
            args = [args[0], *(self._real_if_lengths(x) for x in args[1:])]
        return original(call(*args, **kwargs))

    def _device(self, asked: Any, call: Any, args: Any) -> Any:
        # `set_default_device` puts its mode below this one, where it would come too late.
        for position in range(_native._len_torch_function_stack() if asked is None else 0):
            if isinstance(mode := _native._get_function_stack_at(position), DeviceContext):
                asked = mode.device
        device, placed_on = translated(asked), self._machine.thread.placed_on
        is_new = call in self._factories and not (args and isinstance(args[0], Tensor))
        if placed_on and (device == DEVICES["meta"] or (device is None and is_new)):
            return DEVICES[placed_on]
        return device

    def _real_if_lengths(self, value: Any) -> Any:
        if type(value) is not Hollow or value.dtype is not torch.int64:
            return value
        found, _ = self._machine.read(value)
        with self._machine.suspended():
            return found.clone(memory_format=torch.contiguous_format)


def _shown_device(tensor: Tensor) -> torch.device:
    return CUDA if tensor.device.type == GPU.type else tensor.device


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args and isinstance(args[0], str | int | torch.device):
        args = translated(args[0]), *args[1:]
    return tensor.to(*args, **kwargs)


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    return tensor.to(GPU, **kwargs)


def _type(tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """torch's legacy types name a device as well as a dtype."""
    if dtype is None:
        return str(tensor.type()).replace(GPU.type, "cuda")
    if isinstance(dtype, torch.dtype):
        return tensor.to(dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    legacy = getattr(torch, name.rpartition(".")[2])
    return tensor.to(GPU if "cuda" in name else "cpu", getattr(legacy, "dtype", torch.float32))


def _pad_packed(data: Tensor, sizes: Tensor, batch_first: bool, padding: float, total: int) -> Any:
    counts = sizes.tolist()
    padded = data.new_full((max(total, len(counts)), counts[0], *data.shape[1:]), padding)
    for step, part in enumerate(data.split(counts)):
        padded[step, : len(part)] = part
    lengths = (sizes > torch.arange(counts[0])[:, None]).sum(1)
    return padded.transpose(0, 1) if batch_first else padded, lengths


_SPECIAL: dict[Any, Callable[..., Any]] = {
    _Tensor.device.__get__: _shown_device,
    _Tensor.is_cuda.__get__: lambda tensor: tensor.device.type == GPU.type,
    _Tensor.data.__set__: hollow.repoint,
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.type: _type,
    Tensor.pin_memory: lambda tensor, *args, **kwargs: tensor.clone(),
    Tensor.is_pinned: lambda tensor, *args, **kwargs: False,
    Tensor.record_stream: lambda tensor, stream: None,
    torch._has_compatible_shallow_copy_type: lambda first, second: True,
    torch._pad_packed_sequence: _pad_packed,
}
