"""Stretches of memory, and how those that overlap divide it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import nan, prod

import numpy as np

from nbprof.attribution.intervals import IntervalSet

#: The bytes of a tensor: an address, a run of bytes from it, and each (count, distance) by which
#: the run repeats. An address of 0 stands for memory that nothing else shares.
Extent = tuple[int, float, tuple[tuple[int, int], ...]]
UNKNOWN: Extent = 0, nan, ()


def size_of(extent: Extent) -> float:
    _, run, steps = extent
    return run * prod(count for count, _ in steps) if steps else run


def _runs(extent: Extent) -> IntervalSet:
    address, run, steps = extent
    starts = np.array([address])
    for count, step in steps:
        starts = np.add.outer(np.arange(count) * step, starts).ravel()
    return IntervalSet(starts, starts + int(run))


def shared_pieces(extents: Sequence[Extent]) -> dict[int, list[tuple[int, int]]]:
    """For the position of each extent that may overlap another, the pieces that it is made of.

    A piece is its first address and its bytes. No two different pieces overlap.
    """
    pieces = {}
    for members in _clusters(extents):
        runs = [_runs(extents[member]) for member in members]
        cuts = np.unique(np.concatenate([edge for own in runs for edge in (own.start, own.end)]))
        holders = np.array([own.holds(cuts[:-1]) for own in runs])
        held, first, piece = np.unique(holders, axis=1, return_index=True, return_inverse=True)
        sizes = np.bincount(piece.ravel(), np.diff(cuts)).astype(np.int64)
        for member, own in zip(members, held, strict=True):
            pieces[member] = list(zip(cuts[first][own].tolist(), sizes[own].tolist(), strict=True))
    return pieces


def _clusters(extents: Sequence[Extent]) -> Iterator[list[int]]:
    """The positions of extents that reach into each other, in groups of two or more."""
    placed = sorted((*extent, at) for at, extent in enumerate(extents) if extent[0])
    members: list[int] = []
    reach = 0.0
    for address, run, steps, at in placed:
        if address >= reach:
            if len(members) > 1:
                yield members
            members = []
        members.append(at)
        for count, step in steps:
            run += (count - 1) * step
        reach = max(reach, address + run)
    if len(members) > 1:
        yield members


def total_size(extents: Sequence[Extent]) -> float:
    """The bytes that the extents cover, each counted once."""
    shared = shared_pieces(extents)
    pieces = dict(piece for own in shared.values() for piece in own)
    alone = (extent for at, extent in enumerate(extents) if at not in shared)
    return sum(pieces.values()) + sum(map(size_of, alone))
