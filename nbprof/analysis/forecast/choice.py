"""Which rows to checkpoint: those that the user names, and those that can be offered."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from nbprof.analysis.forecast.replay import Replay
from nbprof.attribution.recording import Bools, Ints
from nbprof.errors import ProfileError
from nbprof.model import schema
from nbprof.model.tree import parent_positions, with_children

#: A row that frees less than this share of the peak, such as a norm's statistics, is not offered.
_LEAST_SHARE = 1e-4


class Chooser:
    def __init__(self, replay: Replay) -> None:
        self._replay, self._df = replay, replay.profile.df
        self._paths, self.types = (self._df[name].to_numpy(object) for name in ("path", "type"))
        parents = parent_positions(self._df)
        #: Each row's subtree ends before this position.
        self.ends = (
            np.arange(len(parents)) + with_children(np.ones(len(parents)), parents)
        ).astype(int)
        self._sealed = np.zeros(len(parents), dtype=bool)
        for row in np.flatnonzero(self._df["kind"].isin(("compiled", "scripted"))):
            self._sealed[row : self.ends[row]] = True

    def named(self, names: Iterable[str]) -> list[int]:
        """The rows for these paths and classes. A ModuleList stands for its members."""
        rows: set[int] = set()
        for name in names:
            rows.update(self._usable(name, self._matching(name)))
        ordered = sorted(rows)
        for outer, inner in pairwise(ordered):
            if inner < self.ends[outer]:
                raise ProfileError(
                    f"{self._paths[inner]} lies inside {self._paths[outer]}, and nested "
                    "checkpoints cannot be forecast. Name only one of them."
                )
        return ordered

    def _matching(self, name: str) -> list[int]:
        """The outermost called modules at or below the rows of this path or class."""
        df = self._df
        modules = df["kind"].isin(schema.MODULE_KINDS).to_numpy()
        matches = self._paths == name if name in self._paths else modules & (self.types == name)
        if not matches.any():
            known = [*self._paths[modules], *dict.fromkeys(self.types[modules])]
            close = [p for p in known if p.endswith(f".{name}")][:1]
            close = close or difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ProfileError(f"No module has the path or class {name!r}.{hint}")
        if not modules[matches].all():
            raise ProfileError(f"{name} is not a module, so it cannot be checkpointed.")
        wanted = np.zeros(len(df), dtype=bool)
        for row in np.flatnonzero(matches).tolist():
            wanted[row : self.ends[row]] = True
        rows: list[int] = []
        for row in np.flatnonzero(wanted & modules & (df["calls"] > 0)).tolist():
            if not rows or row >= self.ends[rows[-1]]:
                rows.append(row)
        return rows

    def _usable(self, name: str, rows: list[int]) -> list[int]:
        if not self._replay.has_backward:
            raise ProfileError(
                "No backward pass was recorded, and checkpointing only changes what is kept for "
                "one. Profile a training step; from this profile only the batch can be forecast."
            )
        passes = self._replay.effects.passes
        for row in rows:
            if self._sealed[row]:
                raise ProfileError(
                    f"{self._paths[row]} is compiled, and the compiler chooses what it keeps for "
                    "backward, so checkpointing it cannot be forecast."
                )
            if passes[row] > 1:
                raise ProfileError(
                    f"Backward ran through {self._paths[row]} {passes[row]} times, as with "
                    "retain_graph or create_graph, so checkpointing it cannot be forecast."
                )
        if not (usable := [row for row in rows if passes[row] >= 0]):
            raise ProfileError(
                f"No backward pass ran through {name} in the steps with the highest memory, so it "
                "keeps nothing that checkpointing could drop."
            )
        return usable

    def candidates(self) -> Ints:
        """The rows that free memory if checkpointed and can be, those that free the most first."""
        effects = self._replay.effects
        sound = effects.freed > _LEAST_SHARE * self._replay.level.max()
        sound &= (effects.passes <= 1) & ~self._sealed & ~self._in_place()
        rows = np.flatnonzero(sound)
        return rows[np.argsort(-effects.freed[rows], kind="stable")]

    def _in_place(self) -> Bools:
        """The rows that begin by overwriting their input, which then cannot be used again."""
        details, calls = self._replay.profile.details, self._replay.profile.step_calls
        paths = details["path"][details["extra_repr"].astype(str).str.contains("inplace=True")]
        marked, found = set(paths), set()
        calls = calls.sort_values("start_ms", kind="stable", ascending=False)
        # Backwards, so that a call follows the first one that it makes.
        next_start, overwrites = np.inf, False
        for path, start, end in calls[["path", "start_ms", "end_ms"]].to_numpy() if marked else ():
            overwrites = overwrites if next_start < end else path in marked
            next_start = start
            if overwrites:
                found.add(path)
        return self._df["path"].isin(found).to_numpy()
