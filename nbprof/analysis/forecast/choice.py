"""Which rows to checkpoint: those that the user names, and those that can be offered."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from nbprof.analysis.forecast.obstacles import REASONS, RULE_OUT_CALLERS, Obstacle
from nbprof.analysis.forecast.replay import Replay
from nbprof.attribution.recording import Ints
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
        for row in np.flatnonzero(self._df["kind"].isin(("compiled", "scripted"))).tolist():
            self._sealed[row : self.ends[row]] = True
        self._checkpointed = np.zeros(len(parents), dtype=bool)
        #: By row that cannot be checkpointed, the row to blame and its obstacle.
        self._ruled_out: dict[int, tuple[int, Obstacle]] = {}
        seen = replay.profile.details.set_index("path")["checkpoint_obstacle"].reindex(self._paths)
        for obstacle in Obstacle:
            for row in np.flatnonzero(seen == obstacle.value).tolist():
                self._checkpointed[row : self.ends[row]] |= obstacle is Obstacle.CHECKPOINTED
                self._ruled_out.setdefault(row, (row, obstacle))
                caller = int(parents[row])
                while obstacle in RULE_OUT_CALLERS and caller > 0:
                    self._ruled_out.setdefault(caller, (row, obstacle))
                    caller = int(parents[caller])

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
        if rows and self._checkpointed[rows].all():
            raise ProfileError(f"{name} is checkpointed already.")
        rows = [row for row in rows if not self._checkpointed[row]]
        passes = self._replay.effects.passes
        for row in rows:
            if row in self._ruled_out:
                blamed, obstacle = self._ruled_out[row]
                inside = f", inside {self._paths[row]}," * (blamed != row)
                raise ProfileError(f"{self._paths[blamed]}{inside} {REASONS[obstacle]}")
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
        sound &= (effects.passes <= 1) & ~self._sealed & ~self._checkpointed
        sound[list(self._ruled_out)] = False
        rows = np.flatnonzero(sound)
        return rows[np.argsort(-effects.freed[rows], kind="stable")]
