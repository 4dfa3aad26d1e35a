"""`Source`, which records one channel of a capture."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from nbprof.attribution.recording import Recording
from nbprof.attribution.table import Table
from nbprof.capture.clock import CellClock
from nbprof.model.summary import Summary
from nbprof.model.table import Columns

if TYPE_CHECKING:
    from nbprof.capture.thread_log import ThreadLog


class Flush(NamedTuple):
    """Where a recording ends."""

    #: Turns readings of `clock.now` into the recording's times.
    clock: CellClock
    #: The reading at which it ends.
    end: float
    #: The logs to empty.
    threads: list[ThreadLog]
    #: Whether the cell has ended.
    final: bool = False


class Source:
    """Hooks into the running code, and hands what it has seen to each recording.

    The methods are called in the order below, from `resume` to `fill` once for each recording.
    Each does nothing unless it is overridden. To have its events summed, a source passes an
    `Accumulator` to `Totals.include`.
    """

    #: What a fault in it costs, as for `Accumulator.name`.
    name: str | None = None

    def start(self, undo: ExitStack) -> None:
        """Hook in. Closing `undo` must leave the process as it was found."""

    def resume(self, in_full: bool) -> None:
        """The cell is about to run on. Unless `in_full`, only its steps' times are wanted."""

    def fill_early(self, recording: Recording, flush: Flush) -> None:
        """As `fill`, but on a worker thread while the cell runs. See `Accumulator.add_early`."""

    def catch_up(self, final: bool) -> None:
        """A recording is about to end, the last if `final`. Wait for the work that is its own."""

    def stop(self) -> None:
        """The cell has ended, and the GPUs have finished. One more `fill` follows."""

    def fill(self, recording: Recording, flush: Flush) -> None:
        """Move all that it has seen since the last time into the recording."""

    def leave_child(self) -> None:
        """This process is a forked child, in which `undo` is about to close."""

    def settle(self) -> None:
        """Give the rows their final names and kinds."""

    def describe(self, summary: Summary) -> None:
        """Put what the accumulators must know of the run into the summary, before they read it."""

    def missing(self) -> Mapping[str, str]:
        """Why groups of columns were not measured. Of two reasons, the earlier source's stands."""
        return {}

    def overhead_ns(self) -> float:
        """An estimate of what it added to the recorded time."""
        return 0.0

    def summarise(self, table: Table) -> None:
        """Put its figures for the run as a whole into `table.summary`."""

    def columns(self, table: Table) -> Columns:
        """Columns of `df` and `details`, by row index."""
        return {}

    def frames(self, table: Table, finished: Mapping[str, Columns]) -> dict[str, Columns]:
        """Its own frames, by name. It may read those that are `finished`, but not change them."""
        return {}

    def notes(self, table: Table) -> Iterable[str]:
        """What it could not see, or what may mislead."""
        return ()

    def release(self) -> None:
        """The profile has been made, or has failed. Let go of what only that needed."""
