"""`Accumulator`, which sums one channel of the recordings, and the `Batch` that it is given."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbprof.attribution.hierarchy import Hierarchy, Sums
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import MAIN_THREAD, Bools, Floats, Ints, Recording
from nbprof.attribution.rows import RowTree
from nbprof.model.table import Columns

if TYPE_CHECKING:
    from nbprof.attribution.memory.blocks import Blocks
    from nbprof.attribution.ops.operators import Runs
    from nbprof.attribution.steps.segments import Segments
    from nbprof.attribution.table import Table

# Rows of these types do nothing but wait while their children run on other threads.
_DISPATCHERS = ("DataParallel",)


class Amounts(NamedTuple):
    """Additions to one column, each with its time and row."""

    column: str
    time: Ints
    row: Ints
    amount: Ints | Floats


@dataclass
class Batch:
    """One recording, with what the accumulators have worked out from it so far."""

    recording: Recording
    owners: Ownership
    tree: RowTree
    shape: Hierarchy
    sums: Sums
    #: Its time, cut by step and section. An early batch has none, since its steps are not known.
    segments: Segments | None = None
    #: All that was given to `count`.
    amounts: list[Amounts] = field(default_factory=list)
    #: By kind of device, for those that have had any allocation.
    blocks: dict[str, Blocks] = field(default_factory=dict)
    #: Its operators and its kernels.
    runs: list[Runs] = field(default_factory=list)

    def count(self, column: str, time: Ints, rows: Ints, amounts: Any = None) -> None:
        """Add each amount, or else 1, to its row, and to the step and section at its time.

        Times are nanoseconds. A column that `schema` declares needs nothing more to reach `df`,
        `details`, `steps` and selections.
        """
        self.sums.add(column, rows, amounts)
        self.amounts.append(
            Amounts(column, time, rows, np.ones_like(rows) if amounts is None else amounts)
        )

    def count_time(self, device: str, when: Ints, rows: Ints, phases: Ints, time: Ints) -> None:
        """Add to a device's forward or backward time, as each phase (1 for backward) says."""
        for name, wanted in (("fwd", phases == 0), ("bwd", phases == 1)):
            self.count(f"{device}_{name}_ms", when[wanted], rows[wanted], time[wanted])

    @cached_property
    def idles(self) -> Bools:
        """The rows in which the main thread is taken to be waiting while another thread works."""
        if (self.owners.spans["thread"] == MAIN_THREAD).all():
            return self.shape.is_kind("root")
        # A section inside a module works or waits as that module does.
        hosts = (self.tree.caller(row.lineage()) for row in self.tree.rows)
        idles: Bools = np.array(
            [host.kind == "root" or host.type in _DISPATCHERS for host in hosts]
        )
        return idles & ~self.shape.is_kind("optimizer")


class Accumulator:
    """Sums one channel, in memory that does not grow with the length of the run.

    Each method does nothing unless it is overridden.
    """

    #: What a fault in it costs: a key of `Summary.missing`, or a word for the note on the fault.
    #: With `None` there can be no profile without it.
    name: str | None = None

    def add(self, batch: Batch) -> None:
        """Take in the recording that follows the last one."""

    def add_early(self, batch: Batch, threads: list[int], again: Ownership) -> None:
        """Take in what has ended on these worker threads, before the main thread can flush.

        The next batch covers this time again, with only the calls that `again` has.
        """

    def skip(self, recording: Recording) -> None:
        """Pass over a recording of which only the steps and their wall times count."""

    def summarise(self, table: Table) -> None:
        """Put its figures for the run as a whole into `table.summary`."""

    def columns(self, table: Table) -> Columns:
        """Columns of `df` and `details` that are no plain sums: by row index, before roll-up."""
        return {}

    def frames(self, table: Table) -> dict[str, Columns]:
        """Its own frames, by name."""
        return {}

    def notes(self, table: Table) -> Iterable[str]:
        """What its figures leave out, or may mislead about."""
        return ()
