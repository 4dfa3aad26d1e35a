"""What compiled code did during one recording, or during all those that the table covers."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from nbprof.capture.compiled.events import Event
from nbprof.capture.modules.structure import LiveRow


@dataclass
class Usage:
    """How the calls of one compiled module or function went."""

    #: Those in which a graph ran.
    compiled: int = 0
    #: The others, by the stance that they ran under.
    eager: Counter[str] = field(default_factory=Counter)
    #: Whether a graph had modules that could not be found.
    has_unknown_modules: bool = False

    @property
    def calls(self) -> int:
        return self.compiled + self.eager.total()


class KernelKey(NamedTuple):
    """What a row of `Profile.ops` stands for."""

    owner: LiveRow
    name: str
    #: 1 for backward.
    phase: int


class Activity:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.usage: dict[LiveRow, Usage] = defaultdict(Usage)
        #: The rows that were traced into a graph that ran.
        self.traced: set[LiveRow] = set()
        #: The rows whose work each kernel does.
        self.fuses: dict[KernelKey, set[LiveRow]] = defaultdict(set)
        #: The seconds of the kernels that each row has a share in, by the row that has them.
        self.shared: dict[LiveRow, dict[LiveRow, float]] = defaultdict(lambda: defaultdict(float))

    def add(self, other: Activity) -> None:
        self.events += other.events
        self.traced |= other.traced
        for row, more in other.usage.items():
            usage = self.usage[row]
            usage.compiled += more.compiled
            usage.eager += more.eager
            usage.has_unknown_modules |= more.has_unknown_modules
        for key, rows in other.fuses.items():
            self.fuses[key] |= rows
        for row, owners in other.shared.items():
            for owner, seconds in owners.items():
                self.shared[row][owner] += seconds

    def fused_into(self) -> dict[LiveRow, LiveRow]:
        """For each row with work in kernels of rows above it, the one with most of that time."""
        return {row: max(time, key=time.__getitem__) for row, time in self.shared.items()}
