"""One recording's allocations, each matched with its release."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nbprof.attribution.hierarchy import Hierarchy
from nbprof.attribution.intervals import NEVER, summed
from nbprof.attribution.recording import Bools, Events, Floats, Ints

# The most cells of a matrix of rows by moments that are in memory at once.
_MAX_CELLS = 2_000_000


@dataclass
class Blocks:
    """The `older` blocks that were live when the recording began, and then its events in order.

    A moment is an index into these arrays.
    """

    older: int
    #: The address, with `device << 56` mixed in by exclusive or.
    address: Ints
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
    #: When each backward pass of this recording began, and its first moment.
    backward_times: Ints
    backward_moments: Ints
    #: The forward calls, and how far the level rose within each.
    call_rises: tuple[Events, Ints]
    #: The moment of the cell's highest level so far, if it is in this recording.
    peak_moment: int | None = None
    #: By row, the backward pass of this recording at which it held its most so far, or -1.
    fullest_pass: Ints | None = None

    def live_at(self, moment: int | Ints) -> Bools:
        """The blocks that are live just before a moment's event. Each may have its own moment."""
        return (self.size > 0) & (np.arange(len(self.size)) < moment) & (self.release >= moment)

    def held_at_passes(self, shape: Hierarchy, passes: Ints) -> Iterator[tuple[Ints, Floats]]:
        """What each row, with its children, holds as these backward passes begin.

        Yields a few of the passes at a time, with a matrix of rows by those passes.
        """
        for done, live in self.live_before(self.backward_moments[passes], self.forward, shape.size):
            yield passes[done], shape.total(live)

    def live_before(
        self, moments: Ints, wanted: Bools, rows: int
    ) -> Iterator[tuple[slice, Floats]]:
        """The bytes of the wanted blocks that are live before each of some moments, given in order.

        Yields a few of the moments at a time, with a matrix of rows by those moments.
        """
        first = moments.searchsorted(np.flatnonzero(wanted), side="right")
        last = moments.searchsorted(self.release[wanted], side="right")
        kept = first < last
        row, size, first, last = (
            self.row[wanted][kept],
            self.size[wanted][kept],
            first[kept],
            last[kept],
        )
        chunk, count = max(1, _MAX_CELLS // rows), int(last.max(initial=0))
        for low in range(0, count, chunk):
            width = min(chunk, count - low) + 1
            cells = (row * width + np.clip(moment - low, 0, width - 1) for moment in (first, last))
            start, end = cells
            live = summed(start, end, size, rows * width).reshape(rows, width)
            yield slice(low, low + width - 1), live[:, :-1]


def releases(address: Ints, size: Ints) -> Ints:
    """For each allocation, the next event at its address, or `NEVER`."""
    order = np.argsort(address, kind="stable")
    this, following = order[:-1], order[1:]
    pair = (address[this] == address[following]) & (size[this] > 0)
    release = np.full(len(size), NEVER)
    release[this[pair]] = following[pair]
    return release


def shows_unseen_release(memory: Events) -> bool:
    """Whether some bytes were allocated a second time, with no release between."""
    memory = memory.take(np.argsort(memory["time"], kind="stable"))
    address, size = memory["address"], memory["size"]
    release, taken = releases(address, size), np.flatnonzero(size > 0)
    if (size[release[release != NEVER]] > 0).any():
        return True
    kept = taken[release[taken] == NEVER]
    if not len(kept):
        return False
    # Each allocation is held against the two blocks that were never released and lie nearest.
    kept = kept[np.argsort(address[kept])]
    above = address[kept].searchsorted(address[taken] + size[taken])
    near = kept[(above - np.array([[1], [2]])).clip(min=0)]
    meets = (address[near] < address[taken] + size[taken]) & (
        address[taken] < (address + size)[near]
    )
    return bool((meets & (near < taken)).any())
