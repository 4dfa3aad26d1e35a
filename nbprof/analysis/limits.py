"""The limits of a profile's devices: those that it has stored, or else measured ones."""

from __future__ import annotations

import math
import uuid
from collections.abc import Iterable

from nbprof.errors import ProfileError
from nbprof.model.data import ProfileData
from nbprof.model.summary import Limit

BANDWIDTH = "bandwidth"
#: A device, and `BANDWIDTH` or a dtype.
Key = tuple[str, str]

#: For `Summary.process`. Only the process that recorded a profile is known to have its hardware.
THIS_PROCESS = uuid.uuid4().hex


def look_up(profile: ProfileData, wanted: Iterable[Key]) -> tuple[dict[Key, float], dict[Key, str]]:
    """The limits that are known, and why each other is not. New ones are stored in the profile."""
    known, reasons = _stored(profile), {}
    for key in wanted:
        if key in known:
            continue
        try:
            store(profile, {key: _measure(profile, key)})
        except ProfileError as error:
            reasons[key] = str(error)
    return _stored(profile), reasons


def _measure(profile: ProfileData, key: Key) -> float:
    if profile.summary.process != THIS_PROCESS:
        raise ProfileError("it was recorded elsewhere, and saved before they were measured")
    # Imported late, as it needs torch, which the process that recorded the profile has.
    from nbprof.capture.limits import measure

    return measure(key, profile.env)


def store(profile: ProfileData, limits: dict[Key, float]) -> None:
    """Keep the limits with the profile, in place of any for the same keys."""
    merged = _stored(profile) | limits
    profile.summary.limits = tuple(Limit(*key, value) for key, value in merged.items())


def _stored(profile: ProfileData) -> dict[Key, float]:
    limits = profile.summary.limits
    return {(x.device, x.kind): x.per_second for x in limits if 0 < x.per_second < math.inf}
