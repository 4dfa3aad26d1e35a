"""The limits of a profile's devices: those that it has stored, or else measured ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from nbprof.errors import ProfileError
from nbprof.model.data import ProfileData
from nbprof.model.summary import Limit

BANDWIDTH = "bandwidth"
#: A device, and `BANDWIDTH` or a dtype.
Key = tuple[str, str]

#: By `Summary.process`, what measures a limit, given its key and the profile's `env`. Only the
#: process that recorded a profile is known to have its hardware, and torch.
BENCHMARKS: dict[str | None, Callable[[Key, dict[str, Any]], float]] = {}


def look_up(profile: ProfileData, wanted: Iterable[Key]) -> tuple[dict[Key, float], dict[Key, str]]:
    """The limits that are known, and why each other is not. New ones are stored in the profile."""
    known, reasons = _stored(profile), {}
    benchmark = BENCHMARKS.get(profile.summary.process)
    for key in wanted:
        if key in known:
            continue
        try:
            if benchmark is None:
                raise ProfileError("it was recorded elsewhere, and has none stored")
            store(profile, {key: benchmark(key, profile.env)})
        except ProfileError as error:
            reasons[key] = str(error)
    return _stored(profile), reasons


def store(profile: ProfileData, limits: dict[Key, float]) -> None:
    """Keep the limits with the profile, in place of any for the same keys."""
    merged = _stored(profile) | limits
    profile.summary.limits = tuple(Limit(*key, value) for key, value in merged.items())


def _stored(profile: ProfileData) -> dict[Key, float]:
    limits = profile.summary.limits
    return {(x.device, x.kind): x.per_second for x in limits if 0 < x.per_second < math.inf}
