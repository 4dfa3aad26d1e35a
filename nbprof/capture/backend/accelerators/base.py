"""What nbprof needs of a kind of device. A new kind is one subclass, listed in `__init__.py`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Properties(NamedTuple):
    """Facts about one device. `None` means not known."""

    name: str | None = None
    memory_bytes: int | None = None
    #: The size of its largest cache.
    cache_bytes: int | None = None


class AllocatorStatistics(NamedTuple):
    """What torch's allocator for one device counts by itself."""

    allocated_bytes: int = 0
    peak_bytes: int = 0
    #: How many blocks it has handed out so far. `None` where it does not count them.
    allocations: int | None = 0
    #: What it has taken from the device, graphs' pools included. `None` where it does not tell.
    reserved_bytes: int | None = None
    peak_reserved_bytes: int = 0
    #: The free bytes of segments that are partly in use, which it cannot give back.
    split_bytes: int = 0
    #: How often it has emptied its cache for a block, and then found room.
    retries: int = 0


class Accelerator(ABC):
    """A kind of device, whose devices are known by their index.

    Unless it says so, no method starts the runtime or makes a context, and none raises for a device
    that has failed: that is the user's error, and theirs to see. The defaults suit a kind that
    Kineto cannot trace and that has no graphs.
    """

    #: As in `torch.device.type`.
    type: str

    @property
    def name(self) -> str:
        """What people call it."""
        return self.type.upper()

    @property
    def module(self) -> Any:
        """torch's module for this kind, such as `torch.cuda`."""
        return getattr(torch, self.type)

    @abstractmethod
    def is_available(self) -> bool:
        """Whether the machine has such a device. Asking may start the runtime."""

    @abstractmethod
    def indexes_in_use(self) -> list[int]:
        """The devices that this process has started."""

    @abstractmethod
    def synchronize(self, index: int) -> None:
        """Wait for all work on the device. It may be called on any thread."""

    @abstractmethod
    def properties(self, index: int) -> Properties: ...

    @abstractmethod
    def allocator_statistics(self, index: int) -> AllocatorStatistics | None:
        """`None` if they cannot be read. Reading leaves the user's own statistics as they are."""

    @abstractmethod
    def seconds(self, index: int, action: Callable[[], object]) -> float:
        """The device's time for the work that `action` queues. It may call `action` again.

        This is for benchmarks, and it raises what the device raises.
        """

    def free_and_total_bytes(self, index: int) -> tuple[int, int] | None:
        """The device's memory, with every process's use counted. `None` if it does not tell."""
        return None

    def versions(self) -> dict[str, str | None]:
        """Its entries in `Profile.env`."""
        return {}

    def kineto_activities(self) -> set[Any]:
        """What Kineto must be asked for, also if the cell will be the first to use a device."""
        return set()

    def launch_throwaways(self, index: int, count: int) -> int:
        """Launch empty kernels for the tracer to lose at its start, and return how many."""
        return 0

    def keep_busy(self) -> None:  # noqa: B027
        """Occupy the current device for longer than it takes to queue a small step behind that."""

    def is_capturing_graph(self) -> bool:
        """Whether this thread is capturing a graph, which a wait would ruin."""
        return False

    def has_failed(self, index: int) -> bool:
        """Whether the device refuses all work, as after a device-side assert."""
        return False


class Device(NamedTuple):
    """One device of an accelerator."""

    accelerator: Accelerator
    number: int

    def __str__(self) -> str:
        return f"{self.accelerator.type}:{self.number}"
