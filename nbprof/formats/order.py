"""Tree order for the rows of a file, which a user may have sorted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence


def tree_order(paths: Sequence[str], parents: Sequence[str | None]) -> dict[int, int]:
    """The rows' positions in tree order, each with its depth. Siblings keep their order.

    `paths` must be unique. Rows that do not lead up to one without a parent are left out.
    """
    children: dict[str | None, list[int]] = defaultdict(list)
    for at, parent in enumerate(parents):
        children[parent].append(at)
    depths: dict[int, int] = {}
    stack = [(at, 0) for at in children[None]]
    while stack:
        at, depth = stack.pop()
        depths[at] = depth
        stack += [(child, depth + 1) for child in reversed(children.get(paths[at], ()))]
    return depths
