"""The memory that a tensor, or a node of its graph, keeps alive. Uses torch's private API.

Call these under `torch_state.unobserved`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbprof.attribution.recording import HOST
from nbprof.capture.backend import storage
from nbprof.capture.classes import per_class


class Block(NamedTuple):
    #: `HOST`, or an accelerator's index.
    device: int
    address: int
    size: int

    @property
    def key(self) -> int:
        """Its address as `Blocks.address` has it."""
        return self.address ^ (self.device << 56)


def blocks_of(tensor: Tensor) -> list[Block]:
    """The whole of each storage behind the tensor, of which it may be a small view."""
    # Sparse and lazy tensors, and those of function transforms, raise when asked for their memory.
    with suppress(RuntimeError, ValueError):
        if not storage.is_imaginary(tensor):
            device = HOST if tensor.device.type == "cpu" else tensor.device.index or 0
            found = (part.untyped_storage() for part in storage._inner_tensors(tensor) or [tensor])
            return [Block(device, x.data_ptr() or x._cdata, x.nbytes()) for x in found]
    return []


@per_class
def _saved_names(cls: type) -> list[str]:
    return [name for name in dir(cls) if name.startswith("_raw_saved_")]


def saved_by(node: Any) -> Iterator[Any]:
    """What a node keeps for backward, as it is stored. Unpacking it could run the user's hooks.

    Older versions of torch do not show a saved tensor without unpacking it.
    """
    for name in _saved_names(type(node)):
        with suppress(RuntimeError):  # A backward pass has freed it.
            saved = getattr(node, name)
            for one in saved if isinstance(saved, tuple) else (saved,):
                yield getattr(one, "data", None)
    if isinstance(node, torch._C._functions.AccumulateGrad):
        yield node.variable
    yield from getattr(node, "__dict__", {}).values()
