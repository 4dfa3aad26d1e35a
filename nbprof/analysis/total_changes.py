"""The total memory of a comparison's two sides."""

from __future__ import annotations

from typing import NamedTuple

from nbprof.model.summary import Summary


class TotalChange(NamedTuple):
    before: float
    after: float
    #: Whether it leaves out a GPU's older tensors that are not the profiled models' state.
    own: bool


def total_changes(before: Summary, after: Summary, device: str) -> list[TotalChange]:
    """The totals that can be compared on `device`, the one for a headline first.

    A GPU's total counts all that it held. When both sides' models are on it, that is the same
    whichever of them runs, so each side's own total is compared as well, or in its place.
    """
    was, now = before.memory.get(device), after.memory.get(device)
    if was is None or now is None:
        return []
    found = []
    shared = device == "cuda" and before.measured_with(after)
    if was.total_bytes is not None and now.total_bytes is not None and not shared:
        found.append(TotalChange(was.total_bytes, now.total_bytes, own=False))
    if was.own_total_bytes is not None and now.own_total_bytes is not None and device == "cuda":
        found.append(TotalChange(was.own_total_bytes, now.own_total_bytes, own=True))
    return found
