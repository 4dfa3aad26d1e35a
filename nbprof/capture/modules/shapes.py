"""The shapes and dtypes of the tensors in a call's arguments or result.

They are read while the cell runs, so that is kept cheap. They become text afterwards.
"""

from __future__ import annotations

import dataclasses
from collections import UserDict
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

from nbprof.attribution.rows import TensorShape
from nbprof.capture.backend import storage
from nbprof.capture.backend.torch_state import (
    jit_tracing,
    without_torch_function,
)
from nbprof.capture.classes import Lister, container_lister, per_class
from nbprof.capture.guard import came_from_signal

#: The label, shape and dtype of each tensor, one after another. A nested tensor has no shape.
Shapes = tuple[Any, ...]

_MAX_TENSORS = 8
_MAX_ITEMS = 16
_MAX_DEPTH = 4
#: The most members that are looked at in each container, where every tensor is wanted.
_MAX_MEMBERS = 256
# By `id`, since a class of the user's may not be hashable.
_SCALARS = frozenset(map(id, (bool, int, float, str, type(None))))
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def of(value: Any, kwargs: dict[str, Any] | None = None) -> Shapes:
    """What can be said of the tensors in `value` and `kwargs`, without holding them."""
    if type(value) is tuple and len(value) == 1:
        value = value[0]
    plain = type(value) is Tensor and not kwargs
    if not plain or has_torch_function_unary(value) or value.is_nested or jit_tracing():
        return _search(value, kwargs)
    return None, value.shape, value.dtype


def _search(value: Any, kwargs: dict[str, Any] | None) -> Shapes:
    found: list[Any] = []
    if not jit_tracing():
        try:
            with without_torch_function():
                _collect(found, None, [(None, value), (None, kwargs)], _MAX_DEPTH)
        except Exception as error:  # Whatever the user's objects do, it must not reach their call.
            if came_from_signal(error):
                raise
            return ()
    return tuple(found)


def _collect(found: list[Any], label: str | None, members: Iterable[Any], depth: int) -> None:
    for key, value in islice(members, _MAX_ITEMS):
        reader = None if value is None else _reader(type(value))
        if reader is None or len(found) > 3 * _MAX_TENSORS:
            continue
        name = key if type(key) is str else label
        if reader is Tensor:
            # Symbolic sizes would keep the compiler's state alive.
            shape: Any = None if value.is_nested else value.shape
            plain = shape is None or type(value) is Tensor
            plain = plain or (storage.imagined is not None and set(map(type, shape)) <= {int})
            found += (name, shape if plain else str(list(shape)), value.dtype)
        elif depth:
            _collect(found, name, reader(value), depth - 1)


def tensors_in(value: Any, depth: int = _MAX_DEPTH + 1) -> list[Tensor]:
    """The tensors in lists, dicts and the like. No code of the user's is run to find them."""
    found: list[Tensor] = []
    _gather(found, (value,), depth)
    return found


def given_tensors(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> list[Tensor]:
    """The tensors in a call's arguments."""
    found: list[Tensor] = []
    _gather(found, (*args, *kwargs.values()) if kwargs else args, _MAX_DEPTH - 1)
    return found


def _gather(found: list[Tensor], values: Iterable[Any], depth: int) -> None:
    for value in values:
        if (cls := type(value)) is Tensor:
            found.append(value)
        elif id(cls) in _SCALARS:
            continue
        elif cls is tuple or cls is list or cls is dict:
            if depth and value:
                members = islice(value.values() if cls is dict else value, _MAX_MEMBERS)
                _gather(found, list(members), depth - 1)
        elif issubclass(cls, Tensor):
            found.append(value)
        elif depth and (lister := _plain_lister(cls)):
            pairs = list(islice(lister(value), _MAX_MEMBERS))
            _gather(found, [member for _, member in pairs], depth - 1)


def own_attributes(module: nn.Module) -> list[tuple[str, Any]]:
    """The module's attributes that may hold tensors, without those that every module has."""
    attributes = vars(module)
    return [
        (name, value)
        for name in sorted(attributes.keys() - _MODULE_INTERNALS)
        if id(type(value := attributes.get(name))) not in _SCALARS
    ]


def attribute_tensors(module: nn.Module) -> list[Tensor]:
    """The tensors that a module holds, other than as parameters and buffers."""
    found: list[Tensor] = []
    if attributes := own_attributes(module):
        _gather(found, [value for _, value in attributes], 2)
    return found


@per_class
def _plain_lister(cls: type) -> Lister | None:
    """As `container_lister`, and also for a dataclass or a `UserDict`, as a tokenizer returns."""
    is_record = dataclasses.is_dataclass(cls) or issubclass(cls, UserDict)
    if (lister := container_lister(cls)) or not (is_record and cls.__dictoffset__):
        return lister
    return lambda value: object.__getattribute__(value, "__dict__").items()


@per_class
def _reader(cls: Any) -> Any:
    """How to list an object's members, or `Tensor` if it is one."""
    if issubclass(cls, Tensor):
        return Tensor
    if lister := container_lister(cls):
        return lister
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
        return lambda value: ((name, getattr(value, name, None)) for name in names)
    if issubclass(cls, torch.distributions.Distribution):
        return lambda value: vars(value).items()
    return None


@lru_cache(maxsize=1024)
def as_numbers(tensors: Shapes | None) -> tuple[TensorShape, ...]:
    """The tensors whose sizes are plain numbers."""
    pairs = zip(tensors[1::3], tensors[2::3], strict=True) if tensors else ()
    return tuple(
        TensorShape(tuple(shape), dtype.itemsize, dtype.is_floating_point)
        for shape, dtype in pairs
        if isinstance(shape, tuple)
    )


@lru_cache(maxsize=1024)
def as_text(tensors: Shapes | None) -> tuple[str, str] | None:
    """The shapes and the dtypes, or `None` if there is no tensor."""
    if not tensors:
        return None
    shapes = []
    for label, shape in zip(tensors[::3], tensors[1::3], strict=True):
        text = "[nested]" if shape is None else shape if type(shape) is str else str(list(shape))
        shapes.append(f"{label}={text}" if label else text)
    shapes[_MAX_TENSORS:] = ["…"] * (len(shapes) > _MAX_TENSORS)
    dtypes = dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in tensors[2::3])
    return ", ".join(shapes), ", ".join(dtypes)
