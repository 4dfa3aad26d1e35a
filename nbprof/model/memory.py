"""Records of the memory beside the rows' tensors: the process's, and what keeps any of it alive.

In their texts, Python that names one of the user's objects stands between backticks, which is how
redaction finds it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from nbprof.units import format_bytes

#: Values of `ProcessMemory.limit_source`.
MACHINE, CONTAINER, PROCESS = "machine", "container", "process"
#: Values of `PostMortem.cause`.
TOO_LARGE, LEAK, FRAGMENTATION, LEFTOVERS = "too large", "leak", "fragmentation", "leftovers"
OTHER_PROCESSES, UNKNOWN_CAUSE = "other processes", "unknown"
#: The kind of the note that has a post-mortem as text. Views give it in their banner instead.
POST_MORTEM = "post-mortem"


@dataclass
class ProcessMemory:
    """The resident memory of the process, whoever allocated it."""

    start_bytes: float
    peak_bytes: float
    #: `None` if the process was killed.
    end_bytes: float | None
    #: The lowest limit, and whose it is: the "machine"'s, the "container"'s or the "process"'s.
    limit_bytes: float
    limit_source: str
    #: The most that loader workers and other `multiprocessing` children had beside the pages that
    #: they share with this process. `None` if none was seen.
    workers_bytes: float | None = None


@dataclass
class AllocatorMemory:
    """What a device holds beside its tensors. Sums are over all GPUs."""

    #: The most that torch's allocator had taken from the device, graphs' pools included.
    reserved_bytes: float
    #: What tensors had when the cell began.
    start_bytes: float = 0.0
    #: The part of the reserve that no tensor could use.
    gap_bytes: float = 0.0
    #: The context and other processes, at the end. `None` if the device does not tell.
    outside_bytes: float | None = None
    #: How often the allocator emptied its cache, and then found room.
    retries: int = 0


@dataclass
class Holder:
    """The variable, container or attribute that keeps memory alive."""

    #: Python that leads to it, such as "model.tap.history".
    name: str
    device: str
    bytes: float
    #: The part of `bytes` that is saved in the autograd graphs of the tensors that it holds.
    graph_bytes: float = 0.0

    @property
    def through_graph(self) -> bool:
        return self.graph_bytes > self.bytes / 2


@dataclass
class Untracked:
    """Growth of the process that is not torch's tensors, libraries or malloc's ordinary slack."""

    bytes: float
    #: Whether it was still there at the end.
    is_kept: bool
    #: The row and the line that took the most, as far as they are known.
    path: str | None = None
    file: str | None = None
    line: int | None = None
    #: What holds about as much in NumPy arrays or bytes.
    holder: Holder | None = None
    #: Whether most of it is free memory that malloc cannot give back.
    is_fragmented: bool = False


@dataclass
class Garbage:
    """Tensors in reference cycles, which only Python's collector frees."""

    device: str
    #: The most that waited for one collection.
    bytes: float
    #: The row that allocated the largest part.
    path: str


@dataclass
class MemoryCauses:
    """What was found out about the whole run's memory while its objects were still there."""

    #: What keeps the tensors that piled up from step to step, largest first.
    holders: list[Holder] = field(default_factory=list)
    untracked: Untracked | None = None
    garbage: Garbage | None = None


@dataclass
class Held:
    """One kind of thing that held a full device's memory."""

    label: str
    bytes: float
    #: Its largest rows or variables, with their sizes.
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.label} {format_bytes(self.bytes)}" + (self.detail and f" ({self.detail})")


def in_use(held: Sequence[Held]) -> str:
    """A sentence that lists them, or nothing."""
    return f"In use: {'; '.join(map(str, held))}." if held else ""


@dataclass
class PostMortem:
    """Why a run ran out of memory."""

    #: "cpu", or "cuda" for any accelerator.
    device: str
    #: `None` if the error does not say.
    requested_bytes: float | None
    #: The innermost line of the user's code, as "file:line".
    place: str | None
    #: Such as "the container's 16.0 GiB" or "cuda:0's 40.0 GiB".
    capacity: str
    #: Largest first.
    held: list[Held]
    #: "too large", "leak", "fragmentation", "leftovers", "other processes" or "unknown".
    cause: str
    #: Sentences on the cause, and on what to do.
    remedy: str

    @property
    def request(self) -> str:
        size = "more" if self.requested_bytes is None else format_bytes(self.requested_bytes)
        return f"{self.place or 'It'} asked for {size} of {self.capacity}."

    def __str__(self) -> str:
        return " ".join(filter(None, (self.request, in_use(self.held), self.remedy)))
