"""One recording's allocations, each matched with its release."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nbprof.attribution.intervals import NEVER
from nbprof.attribution.recording import Bools, Ints


@dataclass
class Blocks:
    """The `older` blocks that were live when the recording began, and then its events in order.

    A moment is an index into these arrays.
    """

    older: int
    time: Ints
    thread: Ints
    #: Positive for an allocation. It is 0 for a release that is not trusted.
    size: Ints
    #: The row that was running, and 1 if that was in a backward pass.
    row: Ints
    phase: Ints
    #: For an allocation, the moment of its release or `NEVER`.
    release: Ints
    #: The allocations that a forward pass made. An optimizer has none: what it keeps is state.
    forward: Bools
    #: The blocks that the next recording has as its older ones.
    survives: Bools
    #: The net of all the cell's blocks before the first new event, and after each.
    level: Ints
    #: The first moment of each backward pass that began in this recording.
    backward_moments: Ints
    #: The moment of the cell's highest level so far, if it is in this recording.
    peak_moment: int | None = None

    def live_after(self, moment: int) -> Bools:
        """The blocks that are live once this moment's event has happened."""
        return (self.size > 0) & (np.arange(len(self.size)) <= moment) & (self.release > moment)


def releases(address: Ints, size: Ints) -> Ints:
    """For each allocation, the next event at its address, or `NEVER`."""
    order = np.argsort(address, kind="stable")
    this, following = order[:-1], order[1:]
    pair = (address[this] == address[following]) & (size[this] > 0)
    release = np.full(len(size), NEVER)
    release[this[pair]] = following[pair]
    return release
