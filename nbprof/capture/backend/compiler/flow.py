"""Which nodes of a traced graph lie between the buffers that a kernel reads and writes.

A set of nodes is an integer, with a bit for each.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import or_

from nbprof.capture.backend.compiler.generated import Program

Nodes = int
#: For each node, its neighbours on one side.
Edges = Sequence[Sequence[int]]


def union(sets: Iterable[Nodes]) -> Nodes:
    return reduce(or_, sets, 0)


def bits(indexes: Iterable[int]) -> Nodes:
    return union(1 << index for index in indexes)


def members(nodes: Nodes) -> Iterator[int]:
    """The indexes in the set, lowest first."""
    while nodes:
        lowest = nodes & -nodes
        yield lowest.bit_length() - 1
        nodes ^= lowest


def narrowed(nodes: Nodes, evidence: Nodes) -> Nodes:
    """Those that the evidence allows, or all if it allows none."""
    return nodes & evidence or nodes


def reach(edges: Edges, order: Iterable[int], stops: Nodes) -> list[Nodes]:
    """For each node, all that `edges` lead to, up to and including `stops`.

    In `order`, a node comes after those that its edges lead to.
    """
    reached = [0] * len(edges)
    for node in order:
        reached[node] = union(1 << n | (0 if stops >> n & 1 else reached[n]) for n in edges[node])
    return reached


def feeding(program: Program, anchors: Sequence[Nodes], inputs: Mapping[int, Nodes]) -> list[Nodes]:
    """For each launch, the nearest anchors and inputs that its values come from."""
    origins = defaultdict(int, inputs)
    found = []
    for launch, anchor in zip(program.launches, anchors, strict=True):
        found.append(union(origins[buffer] for buffer in launch.reads))
        for buffer in launch.writes:
            origins[buffer] |= anchor or found[-1]
    return found


def fed(program: Program, anchors: Sequence[Nodes], results: Mapping[int, Nodes]) -> list[Nodes]:
    """For each launch, the nearest anchors and results that its values go to."""
    uses = defaultdict(int, results)
    found = []
    for launch, anchor in zip(program.launches[::-1], anchors[::-1], strict=True):
        found.append(union(uses[buffer] for buffer in launch.writes))
        # An operator may add to a result, as a tied weight's second gradient does to its first.
        onward = anchor | union(results.get(b, 0) for b in launch.writes) if anchor else found[-1]
        for buffer in launch.reads:
            uses[buffer] |= onward
    return found[::-1]


def pending(
    anchors: Sequence[Nodes], composite: Nodes, before: Edges, after: Edges, order: range
) -> list[Nodes]:
    """For each launch, the nodes whose inputs are ready and whose results were not needed yet.

    An anchor needs its inputs for its first launch or, if it is `composite`, by its last.
    """
    first: dict[int, float] = {}
    last: dict[int, float] = {}
    for number, anchor in enumerate(anchors):
        if anchor.bit_count() == 1:
            began = first.setdefault(node := anchor.bit_length() - 1, number)
            last[node] = number if anchor & composite else began
    ready: dict[int, float] = {}
    due: dict[int, float] = {}
    for node in order:
        ready[node] = max((first.get(n, ready[n]) for n in before[node]), default=-1)
    for node in reversed(order):
        due[node] = min((last.get(n, due[n]) for n in after[node]), default=math.inf)
    changes: dict[float, Nodes] = defaultdict(int)
    for node in order:
        if ready[node] + 1 < due[node]:
            changes[ready[node] + 1] ^= 1 << node
            changes[due[node]] ^= 1 << node
    found = [0]
    for number in range(len(anchors)):
        found.append(found[-1] ^ changes[number])
    return found[1:]
