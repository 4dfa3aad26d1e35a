"""The `Accumulator` of tensor memory: each device's levels, its total, and the steps kept."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from nbprof.attribution.accumulator import Accumulator, Batch
from nbprof.attribution.memory.levels import DeviceMemory
from nbprof.attribution.memory.total_memory import TotalMemory
from nbprof.attribution.recording import Recording
from nbprof.attribution.rows import RowTree
from nbprof.attribution.timeline import Timeline
from nbprof.faults import Faults
from nbprof.model import schema
from nbprof.model.notes import Note
from nbprof.model.table import Columns

if TYPE_CHECKING:
    from nbprof.attribution.table import Table


class MemoryTotals(Accumulator):
    """Gives each batch its `blocks`. A fault costs one device's figures, or the forecasts."""

    def __init__(self, tree: RowTree, timeline: Timeline, faults: Faults) -> None:
        self._faults = faults
        self._devices = {device: DeviceMemory(device, timeline) for device in schema.DEVICES}
        self._total = TotalMemory(tree, self._devices)

    def __getitem__(self, device: str) -> DeviceMemory:
        return self._devices[device]

    @property
    def has_owners(self) -> bool:
        """Whether every allocation came with its address, and so could be matched."""
        return all(memory.has_owners for memory in self._devices.values())

    def add(self, batch: Batch) -> None:
        for device, memory in self._devices.items():
            with self._faults.contain(f"{device}_memory"):
                memory.add(batch)
        with self._faults.contain("forecasts"):
            self._total.add(batch)

    def skip(self, recording: Recording) -> None:
        for memory in self._devices.values():
            memory.skip()
        with self._faults.contain("forecasts"):
            self._total.skip(recording)

    def summarise(self, table: Table) -> None:
        for device, memory in self._devices.items():
            with self._faults.contain(f"{device}_memory"):
                memory.summarise(table)

    def columns(self, table: Table) -> Columns:
        columns: Columns = {}
        for device, memory in self._devices.items():
            with self._faults.contain(f"{device}_memory"):
                columns |= memory.columns(table)
        return columns

    def frames(self, table: Table) -> dict[str, Columns]:
        """It also sets the totals in the summary, which need the sizes that the sources give."""
        with self._faults.contain("forecasts"):
            return self._total.finish(table)
        return {}

    def notes(self, table: Table) -> Iterator[str]:
        if self._total.has_replays and table.summary.memory:
            text = "A CUDA graph allocates nothing when it is replayed, so the peak leaves it out."
            yield Note(text, "memory")
