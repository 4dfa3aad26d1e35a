"""What a recording tells of an operator's arguments."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

Shape = tuple[int, ...]
#: An `Operand`, a whole number, a tuple of either, or `None` for all else.
Arguments = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor. Equal ones should be one object, so that their operators are worked out once."""

    shape: Shape
    dtype: str
    itemsize: int
    strides: Shape = ()
    device: str = "cpu"
    is_sparse: bool = False
    #: It has no memory of its own, as under a function transform, so its shape may not be real.
    is_wrapper: bool = False

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def size(self) -> int:
        """Its bytes, if it were written out."""
        return self.elements * self.itemsize

    @property
    def stored(self) -> int:
        """The bytes that reading it takes, which are fewer if it is expanded."""
        if len(self.strides) != len(self.shape) or not self.elements:
            return self.size
        pairs = zip(self.shape, self.strides, strict=True)
        return self.itemsize * prod(length for length, stride in pairs if stride)


def tensors(args: Arguments) -> list[Operand]:
    """The tensors among the arguments, those in lists included."""
    flat = (item for arg in args for item in (arg if isinstance(arg, tuple) else (arg,)))
    return [item for item in flat if isinstance(item, Operand)]


def read(args: Arguments) -> int:
    """The bytes of all tensors among the arguments."""
    return sum(tensor.stored for tensor in tensors(args))
