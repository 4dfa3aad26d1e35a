"""Turns totals into a profile's frames."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from nbprof.attribution.details import objects, parameter_columns, row_facts
from nbprof.attribution.hierarchy import Hierarchy
from nbprof.attribution.intervals import appended
from nbprof.attribution.recording import Bools, Floats
from nbprof.attribution.rows import RowTree
from nbprof.attribution.totals import Totals
from nbprof.model import schema
from nbprof.model.notes import Note
from nbprof.model.summary import Summary
from nbprof.model.table import Columns as Columns
from nbprof.model.table import final_kinds, is_measured, rolled_up
from nbprof.units import NS_PER_MS

#: The accumulators whose faults cost whole columns.
_GROUPS = {
    "cuda": "{} times",
    "cpu_memory": "CPU memory figures",
    "cuda_memory": "{} memory figures",
    "flops": "operators and FLOPs",
    "steps": "steps",
    "preemption": "waits for a core",
}


class Table:
    """The finished rows. Making it completes `summary`, whose `missing` must be set by then.

    `unseen_on_workers` are the groups of columns that a row lacks if it ran only on worker threads.
    """

    def __init__(
        self, totals: Totals, summary: Summary, unseen_on_workers: Iterable[str] = ()
    ) -> None:
        self.totals, self.summary = totals, summary
        for group in _GROUPS.keys() & totals.faults.keys():
            summary.missing[group] = f"The {self._what(group)} are missing."
        self.shape = shape = Hierarchy(totals.tree)
        paths = totals.tree.paths()
        #: By row index, like the three arrays below.
        self.paths = objects(map(paths.get, range(shape.size)))
        self.calls = self.own("calls").astype(np.int64)
        self.calls[RowTree.ROOT_INDEX] = 1
        signs = ("calls", "nodes", "launches", "cpu_fwd_ms", "cpu_bwd_ms")
        self.ran: Bools = shape.total(np.sum([self.own(name) for name in signs], axis=0)) > 0
        self.ran[RowTree.ROOT_INDEX] = True
        elsewhere = self.total("calls_elsewhere") * (shape.depth > 0)
        self._unseen_groups = set(unseen_on_workers)
        self._unseen: Bools = (elsewhere > 0) & (elsewhere == self.total("calls"))

        # The inside of a compiled module was not seen, which is not the same as not called.
        sealed = np.array([row.sealed for row in totals.tree.rows])
        inside = shape.inherited(sealed)[shape.parent]
        shown = shape.highest(self.ran | (shape.is_kind("module") & ~inside))
        order = np.fromiter(paths, np.int64, len(paths))
        last = RowTree.UNATTRIBUTED_INDEX
        order = appended(order[order != last], last)
        #: The indexes of the rows that the table has, in its order.
        self.order = order[shown[order]]

        summary.wall_ms = None if "cpu" in summary.missing else totals.wall_ns / NS_PER_MS
        totals.each(lambda accumulator: accumulator.summarise(self))

    def _what(self, fault: str) -> str:
        """What a fault under this name costs."""
        return _GROUPS[fault].format(self.summary.device_name()) if fault in _GROUPS else fault

    def own(self, name: str) -> Floats:
        """One of the sums, without children, by row index. Times are nanoseconds."""
        return self.totals.sums.own(name, self.shape.size)

    def total(self, name: str) -> Floats:
        """One of the sums, with children."""
        return self.shape.total(self.own(name))

    def has_unseen_rows(self, group: str) -> bool:
        """Whether some calls ran on worker threads, where this group of columns is not seen."""
        return group in self._unseen_groups and bool(self.own("calls_elsewhere")[1:].any())

    def kinds(self) -> Columns:
        """The column `kind`, by row index, as the calls alone tell it."""
        return {"kind": final_kinds(self.shape.kinds(), self.calls, self.ran)}

    def frames(self, facts: Columns | None = None) -> dict[str, Columns]:
        """Every accumulator's frames, `df` and `details`, as `ProfileData` takes them.

        `facts` are further columns by row index, and take the place of any of the same name.
        """
        totals, parents = self.totals, self.paths[self.shape.parent]
        parents[RowTree.ROOT_INDEX] = None
        own: Columns = {name: self.own(name) for name in schema.SUMMED}
        own |= {"path": self.paths, "parent": parents, "depth": self.shape.depth}
        own |= {"calls": self.calls} | self.kinds() | row_facts(totals.tree.rows)
        if self.summary.source == "live":
            with totals.faults.contain("sizes"):
                own |= parameter_columns(totals.tree.rows, self.shape)
        for columns in totals.each(lambda accumulator: accumulator.columns(self)):
            own |= columns
        figures = rolled_up(own | (facts or {}), self.shape)
        frames = {
            "df": self._published(schema.TABLE, figures),
            "details": self._published(schema.DETAILS, figures),
        }
        for more in totals.each(lambda accumulator: accumulator.frames(self)):
            frames |= more
        return frames

    def _published(self, names: Iterable[str], figures: Columns) -> Columns:
        """The named columns in the table's order, in milliseconds, and NaN where not measured."""
        columns = {}
        for name in names:
            column, values = schema.COLUMNS[name], figures.get(name)
            if values is None or not is_measured(name, self.summary.missing):
                values = np.full(self.shape.size, None if column.type is str else np.nan)
            if self._unseen_groups.intersection(column.needs):
                values = np.where(self._unseen, np.nan, values)
            # Summed as whole nanoseconds, times add up exactly.
            values = values[self.order]
            columns[name] = values / NS_PER_MS if column.unit == "ms" else values
        return columns

    def notes(self) -> list[str]:
        """The faults, the accumulators' notes and why columns are missing. Call it last."""
        found = self.totals.each(lambda accumulator: list(accumulator.notes(self)))
        faults = [
            f"nbprof hit a fault of its own, so the {self._what(name)} "
            f"{'are missing' if name in _GROUPS else 'may be incomplete'}: {fault}."
            for name, fault in self.totals.faults.items()
        ]
        return [
            *(Note(text, "fault") for text in faults),
            *(note for notes in found for note in notes),
            *(Note(text, "missing") for text in dict.fromkeys(self.summary.missing.values())),
        ]
