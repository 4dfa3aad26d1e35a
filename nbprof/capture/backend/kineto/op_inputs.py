"""Reads operators' arguments out of Kineto's events."""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import Any

import torch

from nbprof.attribution.ops.work.operands import Arguments, Operand, Shape
from nbprof.attribution.ops.work.single import kind_of
from nbprof.capture.backend.kineto.control import TensorMetadata


class OpInputs:
    """The arguments of the operators in `events`, which come from the tree of `result`."""

    def __init__(self, events: list[Any], result: Any) -> None:
        self._events, self._result = events, result

    def __call__(self, position: int, with_lists: bool) -> Arguments:
        event = self._events[position]
        args = tuple(map(_argument, event.extra_fields.inputs))
        if with_lists and (flat := self._flat_events.get(event.correlation_id)):
            lists = (
                tuple(map(_number, x)) if type(x) is list else None for x in flat.concrete_inputs()
            )
            return tuple(b if a is None else a for a, b in zip(args, lists, strict=False))
        return args

    @cached_property
    def _flat_events(self) -> dict[int, Any]:
        """The tree leaves out lists of numbers."""
        return {e.correlation_id(): e for e in self._result.events() if _needs_lists(e.name())}


@lru_cache(maxsize=4096)
def _needs_lists(name: str) -> bool:
    kind = kind_of(name)
    return kind is not None and kind.needs_lists


def _argument(value: Any) -> Any:
    kind = type(value)
    if kind is TensorMetadata:
        shape, strides, has_memory = value.sizes, value.strides, bool(value.storage_data_ptr)
        return _operand(
            tuple(shape), tuple(strides), value.dtype, value.layout, value.device, has_memory
        )
    if kind is list:
        return tuple(map(_argument, value))
    # No count depends on a float's value, and a learning rate would differ at every step.
    if kind is float or kind is complex:
        return 0
    return _number(value)


def _number(value: Any) -> Any:
    """While torch.compile traces, a size may be a symbol, which cannot be hashed."""
    return value if type(value) in (int, bool, float) else None


@lru_cache(maxsize=4096)
def _operand(
    shape: Shape,
    strides: Shape,
    dtype: torch.dtype,
    layout: torch.layout,
    device: torch.device,
    has_memory: bool,
) -> Operand:
    # Other devices' tensors need not have any memory that torch can see.
    expects_memory = (
        layout is torch.strided and device.type in ("cpu", "cuda", "xpu") and all(shape)
    )
    return Operand(
        shape,
        str(dtype).removeprefix("torch."),
        dtype.itemsize,
        strides,
        device.type,
        is_sparse="sparse" in str(layout),
        is_wrapper=expects_memory and not has_memory,
    )
