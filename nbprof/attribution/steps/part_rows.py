"""Each row's own figures within parts of a run, and how parts are put together."""

from __future__ import annotations

import numpy as np

from nbprof.attribution.hierarchy import Hierarchy
from nbprof.attribution.intervals import NEVER, highest_between
from nbprof.attribution.memory.blocks import Blocks
from nbprof.attribution.recording import Floats, Ints
from nbprof.attribution.steps.segments import Segments
from nbprof.model import schema
from nbprof.model.table import Columns

FIGURES = tuple(name for name in schema.PART_ROWS if name not in ("part", "path"))
#: A column's name, and the part, row and amount of each of its entries.
Entries = tuple[str, Ints, Ints, Floats | Ints]


def _is_highest(name: str) -> bool:
    return schema.COLUMNS[name].rollup is schema.Rollup.PEAK or name.endswith("_held_bytes")


def gathered(entries: list[Entries], rows: int) -> Columns:
    """One line for each part and row that has any entry, with the columns `part` and `row`."""
    cells = [part * rows + row for _, part, row, _ in entries]
    used = np.zeros(max(int(cell.max(initial=0)) for cell in cells) + 1, dtype=bool)
    for cell in cells:
        used[cell] = True
    line, found = np.cumsum(used) - 1, np.flatnonzero(used)
    columns: Columns = {name: np.zeros(len(found)) for name in FIGURES}
    for (name, _, _, amounts), cell in zip(entries, cells, strict=True):
        if _is_highest(name):
            np.maximum.at(columns[name], line[cell], amounts.astype(np.float64))
        else:
            columns[name] += np.bincount(line[cell], amounts, len(found))
    return columns | {"part": found // rows, "row": found % rows}


def combined(lines: Columns, parts: Columns, target: Ints) -> Columns:
    """The lines of bigger parts, given the one that each old part goes to.

    What was live at a peak comes from the old part that had the highest.
    """
    winners = {}
    for device in schema.DEVICES:
        winners[device] = np.zeros(len(target), dtype=bool)
        winners[device][highest(np.nan_to_num(parts[f"{device}_peak_bytes"]), target)] = True
    part, row = lines["part"], lines["row"]
    entries: list[Entries] = []
    for name in FIGURES:
        amounts = np.nan_to_num(lines[name])
        wanted = amounts != 0
        if name.endswith(("_at_peak_bytes", "_peak_at_ms")):
            wanted &= winners[name.partition("_")[0]][part]
        entries.append((name, target[part[wanted]], row[wanted], amounts[wanted]))
    return gathered(entries, int(row.max(initial=0)) + 1)


def highest(values: Ints | Floats, groups: Ints) -> Ints:
    """The index of the first highest value in each group."""
    order = np.lexsort((-values, groups))
    return order[np.diff(groups[order], prepend=-1) > 0]


class Levels:
    """One device's memory in each segment of a recording."""

    def __init__(self, blocks: Blocks, segments: Segments) -> None:
        self._blocks, self._segments = blocks, segments
        level, time = blocks.level, blocks.time[blocks.older :]
        # As indexes into `level`. Each segment starts at the level where the last one ended.
        last = np.append(time.searchsorted(segments.end[:-1]), len(time))
        first = np.append(0, last[:-1])
        self.live: Ints = level[last]
        self.peak: Ints = highest_between(level, first, last)
        self._first, self._last = first, last

    def entries(self, device: str, part: Ints, shape: Hierarchy) -> list[Entries]:
        """The figures by part and row, given the part of each segment."""
        blocks, segments = self._blocks, self._segments
        new = slice(blocks.older, None)
        when, size, row = part[segments.at(blocks.time)], blocks.size, blocks.row
        released = np.flatnonzero(blocks.release != NEVER)
        calls, rises = blocks.call_rises
        found = [
            ("alloc_bytes", when[new], row[new], size[new].clip(min=0)),
            ("freed_bytes", when[new], row[new], -size[new].clip(max=0)),
            ("net_bytes", when[new], row[new], size[new].clip(min=0)),
            ("net_bytes", when[blocks.release[released]], row[released], -size[released]),
            ("peak_bytes", part[segments.at(calls["end"] - 1)], calls["row"], rises),
        ]

        tops = np.sort(highest(self.peak, part))
        bounds = zip(self._first[tops].tolist(), self._last[tops].tolist(), strict=True)
        top = np.array([low + blocks.level[low : high + 1].argmax() for low, high in bounds])
        moments = blocks.older + top
        risen = top > self._first[tops]
        at = moments[risen] - 1
        found.append(("peak_at_ms", part[tops[risen]], row[at], blocks.time[at].clip(min=1)))
        for done, live in blocks.live_before(moments, size > 0, shape.size):
            rows, which = live.nonzero()
            found.append(("at_peak_bytes", part[tops[done]][which], rows, live[rows, which]))

        passes = part[segments.at(blocks.backward_times)]
        fullest = np.sort(highest(blocks.level[blocks.backward_moments - blocks.older], passes))
        for some, held in blocks.held_at_passes(shape, fullest):
            rows, which = held.nonzero()
            found.append(("held_bytes", passes[some][which], rows, held[rows, which]))
        return [(f"{device}_{name}", *rest) for name, *rest in found]  # type: ignore[misc]
