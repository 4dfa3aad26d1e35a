"""Turns the times of a graph's launches into calls of the rows that they came from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple, TypeVar

import numpy as np

from nbprof.attribution.recording import UNCOUNTED, Floats
from nbprof.capture.backend.compiler.flow import Nodes, members
from nbprof.capture.backend.compiler.generated import Program
from nbprof.capture.backend.compiler.traced import Traced
from nbprof.capture.modules.structure import PASS, LiveRow

T = TypeVar("T")


class Kernel(NamedTuple):
    """A launch, and the rows whose work it does."""

    name: str
    is_generated: bool
    rows: tuple[LiveRow, ...]
    #: Their nearest common ancestor.
    owner: LiveRow

    @property
    def is_listed(self) -> bool:
        """Whether `Profile.ops` has it. One of torch's operators is there if it fuses modules."""
        return self.is_generated or len(self.rows) > 1


class Spans:
    """One program's spans, for one set of modules. `rows` has the row of each scope.

    A module's call lasts as long as the launches are its own. The compiler may come back to it
    later, and that span is not counted again. Only the scopes in `begins` are counted
    at all.
    """

    def __init__(
        self,
        traced: Traced,
        rows: Sequence[LiveRow],
        program: Program,
        placed: Sequence[Nodes],
        begins: set[int],
    ) -> None:
        lineages = [[0]]
        for number, scope in enumerate(traced.scopes[1:], 1):
            is_call = rows[number] is not rows[scope.parent]
            lineages.append(lineages[scope.parent] + [number] * is_call)
        uncounted = begins & {lineage[-1] for lineage in lineages} - {0}
        # The row's code and the first and last stamp of each span, inner ones first.
        spans: list[tuple[int, int, int]] = []
        running: list[tuple[int, int, int]] = []

        def move_to(scopes: list[int], stamp: int) -> None:
            kept = len(_common([scopes, [scope for scope, _, _ in running]]))
            spans.extend((code, start, stamp) for _, code, start in running[kept:][::-1])
            del running[kept:]
            for scope in scopes[kept:]:
                mark = 0 if scope in uncounted else UNCOUNTED * PASS
                running.append((scope, rows[scope].index + mark, stamp))
                uncounted.discard(scope)

        self.kernels: list[Kernel] = []
        for stamp, (launch, nodes) in enumerate(zip(program.launches, placed, strict=True)):
            scopes = sorted({traced.nodes[node].scope for node in members(nodes)}) or [0]
            fused = tuple(dict.fromkeys(rows[scope] for scope in scopes))
            owner = _common([*row.lineage()][::-1] for row in fused)[-1]
            self.kernels.append(Kernel(launch.name, launch.is_generated, fused, owner))
            shared = _common(lineages[scope] for scope in scopes)
            move_to(shared[1:], stamp)
            if owner is not rows[shared[-1]]:  # It is never called, like a ModuleList.
                spans.append((owner.index + UNCOUNTED * PASS, stamp, stamp + 1))
        move_to([], len(placed))
        spans += [(rows[scope].index, 0, 0) for scope in uncounted]
        self._spans = np.array(spans, dtype=np.int64).reshape(-1, 3)

    def records(self, stamps: Floats, seq: int) -> bytes:
        """The spans as `RECORD`s of a thread's log. Too few stamps mean that the graph raised."""
        spans = self._spans[self._spans[:, 1] < max(len(stamps) - 1, 1)]
        table = np.full((len(spans), 5), seq, dtype=np.int64)
        table[:, 0] = spans[:, 0]
        table.view(np.float64)[:, 1:3] = stamps.take(spans[:, 1:], mode="clip")
        return table.tobytes()


def _common(sequences: Iterable[Sequence[T]]) -> list[T]:
    """The start that they all share."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))
    return [column[0] for column in columns]
