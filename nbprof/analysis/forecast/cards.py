"""Common GPUs. docs/dry-runs.md has the source of each figure."""

from __future__ import annotations

import re
import reprlib
from numbers import Real
from typing import NamedTuple

from nbprof.analysis.forecast.sizes import parse_bytes
from nbprof.errors import ProfileError
from nbprof.units import format_bytes

_MIB, _GIB = 2**20, 2**30


class Card(NamedTuple):
    """A GPU. Of one that is given by its size, no rate is known."""

    name: str
    #: What the card has for programs, which is less than the size in its name.
    memory_bytes: float | None = None
    #: CUDA's compute capability, which decides the kernels for attention.
    capability: tuple[int, int] = (8, 0)
    #: Gigabytes a second, and dense teraFLOPs a second in float32, TF32 and 16 bits.
    bandwidth: float | None = None
    float32: float | None = None
    tf32: float | None = None
    half: float | None = None


CARDS = (
    Card("T4", 14.56 * _GIB, (7, 5), 320, 8.1, 8.1, 65),
    Card("V100-32GB", 34_084_028_416, (7, 0), 900, 15.7, 15.7, 125),
    Card("L4", 23_034 * _MIB, (8, 9), 300, 30.3, 60, 121),
    Card("A10", 21.99 * _GIB, (8, 6), 600, 31.2, 62.5, 125),
    Card("RTX-3090", 24_576 * _MIB, (8, 6)),
    Card("RTX-4090", 23.43 * _GIB, (8, 9), 1008, 82.6, 82.6, 165),
    Card("A100-40GB", 42_297_524_224, (8, 0), 1555, 19.5, 156, 312),
    Card("L40S", 46_068 * _MIB, (8, 9), 864, 91.6, 183, 362),
    Card("A100-80GB", 84_990_623_744, (8, 0), 2039, 19.5, 156, 312),
    Card("H100-80GB", 79.11 * _GIB, (9, 0), 3350, 67, 495, 990),
    Card("H200", 143_771 * _MIB, (9, 0), 4800, 67, 495, 990),
)
#: The GPU of a run that names none.
ANY_CARD = Card("a CUDA GPU")


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|[\s_-]", "", name.lower()).replace("a10g", "a10")


def named(name: str) -> Card | None:
    """The card that this name stands for, with or without its size."""
    key = _key(name)
    found = [card for card in CARDS if key in _keys(card)]
    if len(found) > 1:
        raise ProfileError(f"{name} could be {' or '.join(card.name for card in found)}.")
    return found[0] if found else None


def _keys(card: Card) -> tuple[str, ...]:
    model = _key(re.sub(r"-\d+GB", "", card.name))
    advertised = {"t4": 16, "h200": 141, "l40s": 48}.get(model, 24)
    return model, _key(card.name) if card.name.endswith("GB") else f"{model}{advertised}gb"


def find(device: object) -> Card:
    """The card for a name from the table, a size such as "24 GiB", or a number of bytes."""
    size = device
    if isinstance(device, str):
        if card := named(device):
            return card
        try:
            size = parse_bytes(device)
        except ProfileError:
            size = None
    if isinstance(size, bool) or not isinstance(size, Real) or not 0 < float(size) <= 2**64:
        raise ProfileError(
            f'{reprlib.repr(device)} is not a size such as "24 GiB", nor one of these cards: '
            f"{', '.join(card.name for card in CARDS)}."
        )
    return Card(f"a GPU of {format_bytes(float(size))}", float(size))
