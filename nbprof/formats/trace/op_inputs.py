"""Reads operators' arguments out of a trace that was recorded with shapes."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from functools import cached_property
from itertools import zip_longest
from typing import Annotated, Any

import msgspec

from nbprof.attribution.ops.work.operands import Arguments, Operand
from nbprof.formats.trace.document import Event

#: Each dtype's name in torch and its size, by its names in C++.
_DTYPES = {
    spelling: (name, itemsize)
    for name, itemsize, *spellings in (
        ("float64", 8, "double"),
        ("float32", 4, "float"),
        ("float16", 2, "c10::Half"),
        ("bfloat16", 2, "c10::BFloat16"),
        ("float8_e4m3fn", 1, "c10::Float8_e4m3fn"),
        ("float8_e4m3fnuz", 1, "c10::Float8_e4m3fnuz"),
        ("float8_e5m2", 1, "c10::Float8_e5m2"),
        ("float8_e5m2fnuz", 1, "c10::Float8_e5m2fnuz"),
        ("complex128", 16, "c10::complex<double>"),
        ("complex64", 8, "c10::complex<float>"),
        ("int64", 8, "long int", "long", "long long", "__int64"),
        ("int32", 4, "int"),
        ("int16", 2, "short int", "short"),
        ("int8", 1, "signed char"),
        ("uint8", 1, "unsigned char"),
        ("bool", 1, "bool"),
        ("qint8", 1, "c10::qint8"),
        ("quint8", 1, "c10::quint8"),
    )
    for spelling in spellings
}
_Number = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)] | bool
_Numbers = Annotated[tuple[_Number, ...], msgspec.Meta(max_length=64)]
#: For each argument, a tensor's numbers or those of each tensor in a list.
_Shapes = list[list[Any]]


class OpInputs:
    """The arguments of the operators in `events`. Damaged ones read as no arguments."""

    def __init__(self, events: list[Event]) -> None:
        self._events = events
        self._known: dict[tuple[bytes, ...], Arguments] = {}

    def __call__(self, position: int, with_lists: bool) -> Arguments:
        args = self._events[position].args
        texts = bytes(args.shapes), bytes(args.types), bytes(args.strides), bytes(args.values)
        if texts not in self._known:
            self._known[texts] = ()
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                kinds = _Shapes, list[str], _Shapes, list[str]
                parts = (_decoded(text, kind) for text, kind in zip(texts, kinds, strict=True))
                self._known[texts] = tuple(self._argument(*arg) for arg in zip_longest(*parts))
        return self._known[texts]

    def _argument(self, shape: Any, kind: str | None, strides: Any, value: str | None) -> Any:
        if kind in _DTYPES:
            return _operand(shape, strides, *_DTYPES[kind])
        if kind == "TensorList":
            # A long list is recorded as an empty one.
            pairs = zip_longest(shape or (), strides or ())
            return tuple(_operand(*pair, *self._usual_dtype) for pair in pairs)
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode((value or "").lower(), type=_Number | _Numbers)
        return 0 if kind == "Scalar" else None

    @cached_property
    def _usual_dtype(self) -> tuple[str, int]:
        """A list of tensors has no dtype in a trace, so it gets the commonest floating one."""
        texts = Counter(bytes(event.args.types) for event in self._events)
        floats = [spelling for spelling, (name, _) in _DTYPES.items() if "float" in name]
        uses = {x: sum(n for t, n in texts.items() if f'"{x}"'.encode() in t) for x in floats}
        return _DTYPES[max(uses, key=lambda spelling: (uses[spelling], spelling == "float"))]


def _decoded(text: bytes, kind: Any) -> Any:
    return msgspec.json.decode(text or b"[]", type=kind)


def _operand(shape: Any, strides: Any, dtype: str, itemsize: int) -> Operand:
    lengths, steps = (msgspec.convert(numbers or (), _Numbers) for numbers in (shape, strides))
    # Only the dense layout has strides. Older traces have none at all.
    is_sparse = strides is not None and len(steps) < len(lengths)
    return Operand(lengths, dtype, itemsize, steps, is_sparse=is_sparse)
