"""Text laid out as torchprof printed it, for code that parses it."""

from __future__ import annotations

import math
from typing import NamedTuple

from nbprof.units import MISSING


class Line(NamedTuple):
    depth: int
    name: str
    #: One for each heading, or none.
    cells: list[str]


def format_time(us: float) -> str:
    if math.isnan(us):
        return MISSING
    unit, size = next((u, s) for u, s in (("s", 1e6), ("ms", 1e3), ("us", 1)) if us >= s or s == 1)
    return f"{us / size:.3f}{unit}"


def format_memory(size: float) -> str:
    for unit, power in (("Gb", 3), ("Mb", 2), ("Kb", 1)):
        if abs(size) >= 1024**power:
            return f"{size / 1024**power:.2f} {unit}"
    return f"{size:.0f} b"


def tree_table(headings: list[str], lines: list[Line], *, indent: int, align: str) -> str:
    """A table whose first column is a tree, `indent` characters deeper at each level."""
    labels = []
    continues: list[bool] = []  # for each depth, whether a sibling comes further down
    for depth, name, _ in reversed(lines):
        continues = (continues + [False] * depth + [False])[: depth + 1]
        trunk = "".join(("│" if more else "").ljust(indent) for more in continues[1:depth])
        branch = "" if depth == 0 else "├── " if continues[depth] else "└── "
        labels.append(trunk + branch + name)
        continues[depth] = True

    table = [["Module", *headings]]
    for label, line in zip(reversed(labels), lines, strict=True):
        table.append([label, *(line.cells or [""] * len(headings))])
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    text = [
        " | ".join(
            [label.ljust(first)]
            + [f"{cell:{align}{width}}" for cell, width in zip(cells, widths, strict=True)]
        )
        for label, *cells in table
    ]
    text.insert(1, "-|-".join("-" * width for width in (first, *widths)))
    return "\n".join(text) + "\n"
