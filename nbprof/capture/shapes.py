"""The shapes and dtypes of the tensors in a call's arguments or result."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

import torch

from nbprof.capture._torch.state import jit_tracing, without_torch_function

_MAX_TENSORS = 8
_MAX_ITEMS = 16
_MAX_DEPTH = 4


def describe(value: Any, kwargs: dict[str, Any] | None = None) -> tuple[str, str] | None:
    """Shapes and dtypes as text, or `None` if no tensor was found."""
    if jit_tracing():
        return None
    with without_torch_function():
        if type(value) is tuple and len(value) == 1:
            value = value[0]
        if type(value) is torch.Tensor and not kwargs and not value.is_nested:
            return _single(value.shape, value.dtype)
        found = list(islice(_tensors("", (value, kwargs), _MAX_DEPTH + 1), _MAX_TENSORS + 1))
        if not found:
            return None
        shapes = [f"{label}{_shape(tensor)}" for label, tensor in found[:_MAX_TENSORS]]
        dtypes = dict.fromkeys(_dtype(tensor.dtype) for _, tensor in found)
    return ", ".join(shapes + ["…"] * (len(found) > _MAX_TENSORS)), ", ".join(dtypes)


@lru_cache(maxsize=1024)
def _single(shape: torch.Size, dtype: torch.dtype) -> tuple[str, str]:
    return str(list(shape)), _dtype(dtype)


def _dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _shape(tensor: torch.Tensor) -> str:
    return "[nested]" if tensor.is_nested else str(list(tensor.shape))


def _tensors(label: str, value: Any, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    # Only the built-in types' own methods are used, so that none of the user's code runs.
    cls = type(value)
    members: Iterable[tuple[Any, Any]]
    if issubclass(cls, torch.Tensor):
        yield label, value
        return
    if issubclass(cls, list | tuple):
        items = (list if issubclass(cls, list) else tuple).__iter__(value)
        members = ((None, item) for item in items)
    elif issubclass(cls, dict):
        members = dict.items(value)
    elif dataclasses.is_dataclass(cls):
        members = ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(cls))
    elif issubclass(cls, torch.distributions.Distribution):
        members = vars(value).items()
    else:
        return
    for key, item in islice(members, _MAX_ITEMS if depth else 0):
        if item is not None:
            yield from _tensors(f"{key}=" if type(key) is str else label, item, depth - 1)
