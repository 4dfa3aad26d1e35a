"""What a capture is asked to record."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbprof.errors import ProfileError

if TYPE_CHECKING:
    from nbprof.analysis.forecast.cards import Card


class Dry(NamedTuple):
    """What a dry run is for."""

    card: Card | None
    #: That of the cell or script, if the code is one.
    namespace: Any


@dataclass(frozen=True)
class Options:
    memory: bool = True
    ops: bool = False
    lines: bool = False
    #: The steps to record in full. `None` is all of them.
    steps: range | None = None
    #: Steps end at `Capture.step`, and not with an optimizer or a model.
    own_steps: bool = False
    #: Never flush, and keep the one recording.
    keep_events: bool = False
    #: Set if the code is to run without computing or allocating.
    dry: Dry | None = None

    def __post_init__(self) -> None:
        for name in ("memory", "ops", "lines"):
            if not isinstance(given := getattr(self, name), Integral | np.bool_ | None):
                raise ProfileError(f"{name} must be True or False, not {given!r}.")


def wanted_steps(steps: object) -> range | None:
    """The steps that the user's number, slice or range names."""
    if steps is None:
        return None
    if isinstance(steps, Integral) and not isinstance(steps, bool):
        steps = slice(int(steps), int(steps) + 1)
    if not isinstance(steps, slice | range):
        raise ProfileError(f"steps must be a number or a slice such as slice(100, 110): {steps!r}.")
    parts = [part for part in (steps.start, steps.stop, steps.step) if part is not None]
    if not all(isinstance(part, Integral) and int(part) >= 0 for part in parts):
        raise ProfileError(
            f"steps must be whole numbers that count from 0, the start of the run: {steps!r}."
        )
    wanted = steps.step != 0 and range(sys.maxsize)[steps.start : steps.stop : steps.step]
    if not wanted:
        raise ProfileError(f"steps={steps!r} names no step.")
    return wanted


def wanted_dry(dry: object, device: object, namespace: Any) -> Dry | None:
    """The dry run that the user's arguments ask for, if any."""
    if not isinstance(dry, Integral | np.bool_ | None):
        raise ProfileError(f"dry must be True or False, not {dry!r}.")
    if device is None:
        return Dry(None, namespace) if dry else None
    if not dry:
        raise ProfileError("A device can be named only for a dry run. Add --dry, or dry=True.")
    from nbprof.analysis.forecast import cards

    return Dry(cards.find(device), namespace)
