"""Which line owns each instant, within the row that `Ownership` gives it to.

A mark is a site and its home, the module in whose call the line ran, or else the root. A line
claims only what its home owns, so a child's time is not in the line that calls it. A section, a
method, an optimizer or a loader has the home of its surroundings, in one of whose lines it runs.
"""

from __future__ import annotations

from itertools import takewhile
from typing import NamedTuple

import numpy as np

from nbprof.attribution.backward_owners import BackwardOwners
from nbprof.attribution.hierarchy import Hierarchy
from nbprof.attribution.intervals import appended
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import (
    CALL,
    MAIN_THREAD,
    UNKNOWN,
    Bools,
    Events,
    Ints,
    Recording,
    from_columns,
)
from nbprof.attribution.rows import Row, RowTree
from nbprof.model.schema import MODULE_KINDS

_HOMES = 2**32
#: The home of a line that a backward node runs again. It claims for whichever row has the node.
BACKWARD = _HOMES - 1
#: A site, and a mark.
NO_LINE = 0
# Sequence numbers that a thread's last line is taken to have used, until a later recording tells.
_OPEN_RUN = 2**32


class Site(NamedTuple):
    """A line, with the name and first line of its function, as it is reached in one home."""

    file: str
    function: str
    first_line: int
    line: int
    home: int = RowTree.ROOT_INDEX
    #: The number of the site that called the home.
    caller: int = NO_LINE


class Sites:
    """Numbers the lines that have run."""

    def __init__(self) -> None:
        self.by_number = {NO_LINE: Site("", "", 0, 0)}

    def mark(self, site: Site) -> int:
        """Number a new site, and return its mark."""
        self.by_number[number := len(self.by_number)] = site
        return number * _HOMES + site.home

    @staticmethod
    def number(mark: int) -> int:
        return mark // _HOMES


def home_of(row: Row) -> int:
    line = takewhile(lambda above: above.kind != "method", row.lineage())
    modules = (above.index for above in line if above.kind in MODULE_KINDS)
    return next(modules, RowTree.ROOT_INDEX)


def _homes(shape: Hierarchy) -> Ints:
    """`home_of` each row."""
    homes, is_home = np.arange(shape.size), shape.is_kind("root", *MODULE_KINDS)
    around = np.where(shape.is_kind("method"), RowTree.ROOT_INDEX, shape.parent)
    while not is_home[homes].all():
        homes = np.where(is_home[homes], homes, around[homes])
    return homes


def last_of_thread(lines: Events) -> Bools:
    """Whether each change of line is its thread's last, which the next recording has again."""
    return np.asarray(np.diff(lines["thread"], append=UNKNOWN) != 0)


def learn_makers(makers: BackwardOwners, lines: Events) -> None:
    """Have `makers` remember the mark under which each autograd node was made."""
    first = lines["seq"]
    end = np.where(last_of_thread(lines), first + _OPEN_RUN, np.roll(first, -1))
    runs = from_columns(
        CALL,
        thread=lines["thread"],
        row=lines["mark"],
        start=0,
        end=0,
        first_seq=first,
        end_seq=end,
        is_pass=0,
    )
    makers.learn(runs)


class LineOwners:
    """The sites of one recording. `makers` knows the marks that its nodes were made under."""

    def __init__(
        self, recording: Recording, owners: Ownership, shape: Hierarchy, makers: BackwardOwners
    ) -> None:
        self.rows = owners
        self._lines = lines = recording.lines
        #: Where the line changes, on the axis that the threads share.
        self.changes = owners.position(lines["thread"], lines["time"])
        self._homes = _homes(shape)
        self._made_under = np.zeros(len(owners.spans) + 1, dtype=np.int64)
        if len(nodes := recording.nodes):
            nodes = nodes.take(np.lexsort((-nodes["end"], nodes["start"], nodes["thread"])))
            workers = np.unique(lines["thread"][lines["thread"] != MAIN_THREAD])[::-1]
            self._made_under[:-1][owners.is_node] = makers.rows_of(nodes, workers)

    def at(self, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """The row, phase and site at each place on the shared axis."""
        rows, phases, sites, claimed = self.running_at(positions)
        return rows, phases, np.where(claimed, sites, NO_LINE)

    def running_at(self, positions: Ints) -> tuple[Ints, Ints, Ints, Bools]:
        """As `at`, but with the site that was on, and whether it claims what the row did."""
        owners, lines = self.rows, self._lines
        span = owners.intervals.at(positions)
        rows, phases = owners.owner_of_span(span)
        change = self.changes.searchsorted(positions, side="right") - 1
        since = appended(self.changes, UNKNOWN)[change]
        width = owners.end - owners.start + 1
        on_thread = positions // width == since // width
        marks = np.where(on_thread, appended(lines["mark"], NO_LINE)[change], NO_LINE)

        in_node = appended(owners.is_node, 0)[span] == 1
        recomputing = (marks % _HOMES == BACKWARD) & (
            since >= appended(owners.intervals.start, 0)[span]
        )
        sites, homes = np.divmod(
            np.where(in_node & ~recomputing, self._made_under[span], marks), _HOMES
        )
        claimed = (homes == self._homes[rows]) | (in_node & (homes == BACKWARD))
        claimed &= rows != RowTree.UNATTRIBUTED_INDEX
        return rows, phases, sites, claimed

    def hits(self) -> tuple[Ints, Ints]:
        """The row and site of each line that began in a forward pass."""
        lines = self._lines.compress(self._lines["hit"])
        sites, homes = np.divmod(lines["mark"], _HOMES)
        rows, phases = self.rows.owner(lines["thread"], lines["time"])
        forward = (phases == 0) & (homes != BACKWARD)
        return np.where(self._homes[rows] == homes, rows, homes)[forward], sites[forward]
