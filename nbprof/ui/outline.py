"""The shape of a table's tree: which rows start open, and which are worth their space."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral

import numpy as np
import pandas as pd

from nbprof.attribution.recording import Bools, Floats
from nbprof.errors import ProfileError
from nbprof.model.tree import parent_positions

#: A branch beside the hottest one also opens when it holds this share of the whole.
_NOTABLE_SHARE = 0.1


def check_depth(depth: int | None) -> None:
    if depth is not None and (not isinstance(depth, Integral) or depth < 0):
        raise ProfileError(f"depth must be a whole number of 0 or more, not {depth!r}.")


class Outline:
    """Links between the rows of a table in tree order. Rows are named by position."""

    def __init__(self, df: pd.DataFrame) -> None:
        self.position = {path: row for row, path in enumerate(df["path"].tolist())}
        self.depths = df["depth"].to_numpy(dtype=np.int64)
        self.parents: list[int] = parent_positions(df).tolist()
        self.children: list[list[int]] = [[] for _ in self.parents]
        for row, parent in enumerate(self.parents):
            if parent >= 0:
                self.children[parent].append(row)

    def find(self, path: str) -> int:
        if not isinstance(path, str) or path not in self.position:
            raise ProfileError(f"No row has the path {path!r}. The paths are in `df.path`.")
        return self.position[path]

    def ancestors(self, row: int) -> list[int]:
        """From the parent up to the root."""
        found = []
        while (row := self.parents[row]) >= 0:
            found.append(row)
        return found

    def subtree(self, row: int) -> range:
        later = np.flatnonzero(self.depths[row + 1 :] <= self.depths[row])
        return range(row, row + 1 + int(later[0]) if len(later) else len(self.parents))

    def covering(self, values: Floats) -> Floats:
        """`values`, raised where needed so that every row covers the sum of its children."""
        sizes = np.nan_to_num(values, posinf=0.0).tolist()
        below = [0.0] * (len(sizes) + 1)
        for row in reversed(range(len(sizes))):
            sizes[row] = max(sizes[row], below[row])
            below[self.parents[row]] += sizes[row]
        return np.array(sizes)

    def opened(self, weights: Floats, depth: int | None, reveal: Iterable[int] = ()) -> Bools:
        """Rows that show their children: down to `depth`, or else along the hottest path."""
        opened = self._hottest(weights) if depth is None else self.depths < depth
        for row in reveal:
            opened[self.ancestors(row)] = True
        return opened

    def _hottest(self, weights: Floats) -> Bools:
        opened = np.zeros(len(self.parents), dtype=bool)
        notable = _NOTABLE_SHARE * weights[0]
        waiting = [0]
        while waiting:
            row = waiting.pop()
            opened[row] = True
            children = sorted(self.children[row], key=lambda child: -weights[child])
            branches = [child for child in children if self.children[child]]
            if row == 0:
                waiting += branches[:1] + [b for b in branches[1:] if weights[b] > notable]
            elif branches and (branches[0] == children[0] or weights[branches[0]] > notable):
                waiting.append(branches[0])
        return opened

    def visible(self, opened: Bools) -> list[int]:
        """Rows whose ancestors are all open."""
        shown: list[bool] = []
        for parent in self.parents:
            shown.append(parent < 0 or (shown[parent] and bool(opened[parent])))
        return [row for row, is_shown in enumerate(shown) if is_shown]

    def trimmed(self, opened: Bools, weights: Floats, limit: int) -> list[int]:
        """At most `limit` visible rows, in tree order. The longest lists of children are cut first.

        Each list keeps its open rows, and then its heaviest.
        """
        visible = self.visible(opened)
        place = {0: 0}
        for row in visible:
            if opened[row]:
                ranked = sorted(self.children[row], key=lambda c: (not opened[c], -weights[c]))
                # No row outlasts its parent.
                place |= {child: max(at, place[row]) for at, child in enumerate(ranked)}
        return sorted(sorted(visible, key=place.__getitem__)[:limit])

    def largest(self, weights: Floats, limit: int, among: Iterable[int] | None = None) -> list[int]:
        """The `limit` heaviest rows, in tree order. With covering weights they form a tree."""
        rows = np.arange(len(weights)) if among is None else np.fromiter(among, dtype=np.int64)
        heaviest = rows[np.argsort(-weights[rows], kind="stable")[:limit]]
        return sorted(heaviest.tolist())
