"""The pages of fresh memory that the cell touched, as a `Source`."""

from __future__ import annotations

from nbprof.attribution.recording import Recording
from nbprof.attribution.table import Table
from nbprof.capture.contention import page_faults
from nbprof.capture.source import Flush, Source


class PageFaultSource(Source):
    name = "page faults"

    def __init__(self) -> None:
        self._before: int | None = None
        self._count = 0

    def resume(self, in_full: bool) -> None:
        self._before = page_faults()

    def fill(self, recording: Recording, flush: Flush) -> None:
        self._count += (page_faults() or 0) - (self._before or 0)

    def summarise(self, table: Table) -> None:
        table.summary.page_faults = () if self._before is None else (self._count,)
