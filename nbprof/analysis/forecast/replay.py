"""A profile's kept steps, played again with other sizes or lifetimes for their blocks."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nbprof.analysis.forecast.results import after_running_out
from nbprof.attribution.intervals import Intervals, appended, highest_between, summed
from nbprof.attribution.memory.peak_steps import MAX_EVENTS
from nbprof.attribution.recording import Bools, Floats, Ints
from nbprof.errors import ProfileError
from nbprof.model.data import ProfileData
from nbprof.model.schema import EVAL

#: A block below this share of its call's largest is a statistic or the like, not the call's output.
_OUTPUT_SHARE = 0.01
#: The size of `torch.get_rng_state()`, which each checkpoint keeps on the host.
_RNG_STATE_BYTES = 5056
_TRANSFORMERS = r"[\\/]transformers[\\/]models[\\/]"


class Changes(NamedTuple):
    """Checkpointing `row` adds `size` to the level from the moment `start` until `end`."""

    row: Ints
    start: Ints
    end: Ints
    size: Floats


class Effects(NamedTuple):
    """What checkpointing does. The effects of rows add up, unless one lies inside another."""

    changes: Changes
    #: By row: the time that it adds to one step, and the bytes that it no longer keeps.
    extra_ms: Floats
    freed: Floats
    #: By row: the most backward passes through any of its calls, or -1 if none made a graph.
    passes: Ints


class Replay:
    """The kept steps at `batch` times their batch size.

    A moment is an index into `times`, and a row is a position in the profile's table. A block that
    may or may not grow with the square of the batch does so if `doubtful_is_squared`.
    """

    def __init__(
        self, profile: ProfileData, batch: float = 1.0, *, doubtful_is_squared: bool = False
    ) -> None:
        blocks = profile.blocks
        if not can_forecast(profile):
            raise ProfileError(f"This profile cannot give a forecast. {_why_not(profile)}")
        self.profile, self.batch = profile, batch
        self.device: str = blocks["device"].iloc[0]
        self.budget = profile.summary.memory[self.device]
        blocks = blocks.sort_values("start_ms", kind="stable")
        calls = profile.step_calls.sort_values("start_ms", kind="stable")
        is_evaluation = (blocks["loop_phase"] == EVAL).to_numpy(bool)
        #: Whether there is an evaluation beside the training, whose batch `batch` leaves alone.
        self.holds_evaluation = bool(is_evaluation.any() and not is_evaluation.all())
        if self.holds_evaluation:
            blocks.loc[is_evaluation, ["batch_bytes", "squared_bytes"]] = 0.0
            calls = calls[calls["loop_phase"] != EVAL]
        self._calls = calls
        times = [blocks["start_ms"], blocks["end_ms"], *(calls[f"{n}_ms"].dropna() for n in _EDGES)]
        self.times: Floats = np.unique(np.concatenate(times))
        self._born, self._died = (self._moments(blocks[n]) for n in ("start_ms", "end_ms"))
        self._owners = blocks["path"]
        growing = blocks["batch_bytes"].to_numpy(float)
        fixed = blocks["bytes"].to_numpy(float) - growing
        squared = blocks["squared_bytes"].to_numpy(float)
        # A file from before that column has none of it.
        doubtful = np.isnan(squared) & ~np.isnan(squared).all()
        #: Whether `doubtful_is_squared` matters.
        self.has_doubt = bool(doubtful.any())
        squared = np.where(doubtful & doubtful_is_squared, growing, np.nan_to_num(squared))
        linear = growing - squared
        self._size, self._grows = fixed + batch * linear + batch**2 * squared, growing > 0
        #: The terms of the level at today's batch size, from each moment until the next.
        self.fixed, self.linear, self.squared = map(self._level_of, (fixed, linear, squared))
        self.level: Floats = self.fixed + batch * self.linear + batch**2 * self.squared

        #: Whether each moment is in a kept step.
        self.is_kept: Bools = self._level_of(np.ones(len(blocks))) > 0

        steps = blocks["kept_step"].to_numpy()
        trained = np.isin(steps, calls["kept_step"][calls["backward_start_ms"].notna()])
        ran = np.isin(steps, calls["kept_step"])
        #: The step whose time a forecast speaks of: the highest that trained, if any did.
        self._timed = steps[np.lexsort((self.level[self._born], ran, trained))[-1]]
        self.has_backward = bool(trained.any())

    def _moments(self, times: pd.Series[Any]) -> Ints:
        return self.times.searchsorted(times.to_numpy(float))

    def _level_of(self, sizes: Floats) -> Floats:
        return summed(self._born, self._died, sizes, len(self.times))

    def condensed(self, rows: Ints, also: Iterable[int] = ()) -> tuple[Changes, Ints, Floats]:
        """The changes of these rows, given in order, on as few moments as tell them apart.

        Returns the changes by position in `rows`, each new moment as an old one, and the highest
        level from it until the next. The moments in `also` are kept too.
        """
        changes = self.effects.changes
        wanted = np.flatnonzero(np.isin(changes.row, rows))
        wanted = wanted[changes.row[wanted].argsort(kind="stable")]
        edges = np.array([changes.start[wanted], changes.end[wanted]])
        moments: Ints = np.union1d(edges, [0, *also])
        moments = moments[moments < len(self.times)]
        start, end = moments.searchsorted(edges)
        found = Changes(rows.searchsorted(changes.row[wanted]), start, end, changes.size[wanted])
        return found, moments, np.maximum.reduceat(self.level, moments)

    def peak_with(self, rows: list[int]) -> float:
        """The highest level with these rows checkpointed."""
        changes, _, level = self.condensed(np.array(rows))
        return float((level + summed(changes.start, changes.end, changes.size, len(level))).max())

    @property
    def batch_ms(self) -> float:
        """What the other batch size adds to the forward and backward passes of one step."""
        calls = self._calls[self._calls["kept_step"] == self._timed]
        if calls.empty:
            return 0.0
        host, gpu = (
            calls[[f"{prefix}end_ms", f"{prefix}backward_end_ms"]].max().max()
            - calls[f"{prefix}start_ms"].min()
            for prefix in ("", "cuda_")
        )
        return float(self._scaled(host, gpu) - np.fmax(host, gpu))

    def _scaled(self, host_ms: Any, gpu_ms: Any) -> Any:
        """On a GPU only the kernels take longer with the batch, and the host works beside them."""
        return np.where(
            np.isnan(gpu_ms), self.batch * host_ms, np.fmax(host_ms, self.batch * gpu_ms)
        )

    @cached_property
    def effects(self) -> Effects:
        """A checkpointed call drops what only its own backward uses, and keeps its input instead.

        When backward reaches it, it runs again until it has made the last of those blocks.
        """
        calls = self._calls[self._calls["backward_start_ms"].notna()]
        count, size, rows = len(calls), len(self.profile.df), self._rows(calls)
        start, end, again, done = (self._moments(calls[f"{name}_ms"]) for name in _EDGES)
        call, block = _pairs(*(self._born.searchsorted(edge) for edge in (start, end)))
        kept = (self._died[block] > end[call]) & (end < again)[call]
        call, block = call[kept], block[kept]
        saved = (self._died[block] >= again[call]) & (self._died[block] <= done[call])
        # transformers' KV cache has to be off under checkpointing, and then these are only saved.
        cached = self._in_kv_cache()[block] & (self._died[block] > done[call])
        saved |= cached
        output = self._saved_outputs(call, block, saved, count)
        freed = np.bincount(call, self._size[block] * (saved & ~output), count)

        # Its own saved output is released before it runs again, and so is made again too.
        remade = np.bincount(call, self._size[block] * saved, count)
        stop = start.copy()
        np.maximum.at(stop, call[saved], self._born[block[saved]])
        highest = highest_between(self.level, start, stop)
        reruns = (remade > 0) & (calls["passes"].to_numpy() > 0)
        excess = np.maximum(highest - self.level[start] - remade, 0) * reruns

        growing = np.flatnonzero(self._grows)
        given = Intervals(self._born[growing], self._died[growing]).at(start)
        given = appended(growing, -1)[given]
        held = np.where((given >= 0) & (self._died[given] < done), self._size[given], 0)

        state = np.full(count, _RNG_STATE_BYTES * (self.device == "cpu"))
        kinds = [
            (rows, end, again, -freed),
            (rows, again, again + 1, excess),
            (rows, self._died[given], done, held),
            (rows, start, done, state),
            (rows[call], done[call], self._died[block], -self._size[block] * cached),
        ]
        changes = Changes(*map(np.concatenate, zip(*kinds, strict=True)))
        timed = (calls["kept_step"] == self._timed).to_numpy()
        passes = np.full(size, -1)
        np.maximum.at(passes, rows, calls["passes"].to_numpy(int))
        return Effects(
            Changes(*(column[changes.size != 0] for column in changes)),
            np.bincount(rows, self._rerun_ms(calls, stop) * (remade > 0) * timed, size),  # type: ignore[arg-type]
            np.bincount(rows, freed, size),  # type: ignore[arg-type]
            passes,
        )

    def _in_kv_cache(self) -> Bools:
        """Which blocks an attention layer of transformers made, itself or by a projection."""
        df, details = self.profile.df, self.profile.details
        is_theirs = details["source_file"].astype(str).str.contains(_TRANSFORMERS, na=False)
        layers = df["path"][df["type"].str.endswith("Attention", na=False)]
        layers = layers[layers.isin(details["path"][is_theirs])]
        makers = df["path"][df["path"].isin(layers) | df["parent"].isin(layers)]
        found: Bools = self._owners.isin(makers).to_numpy() & self._grows
        return found

    def _rows(self, calls: pd.DataFrame) -> Ints:
        return np.asarray(pd.Index(self.profile.df["path"]).get_indexer(pd.Index(calls["path"])))

    def _saved_outputs(self, call: Ints, block: Ints, saved: Bools, count: int) -> Bools:
        """Which blocks are their call's output, though its own backward frees them, as ReLU's is.

        Any other output is freed at another time. In a call with none such, it is the last block.
        """
        size = self._size[block] * self._grows[block]
        largest, last = np.zeros(count), np.full(count, -1)
        np.maximum.at(largest, call, size)
        fits = size > _OUTPUT_SHARE * largest[call]
        np.maximum.at(last, call[fits], block[fits])
        has_other = np.bincount(call, ~saved & (size > 0), count) > 0
        outputs: Bools = (block == last[call]) & ~has_other[call]
        return outputs

    def _rerun_ms(self, calls: pd.DataFrame, stop: Ints) -> Floats:
        """How long each call takes until the first module that it calls after the moment `stop`."""
        everyone = self._calls
        following = self._moments(everyone["start_ms"]).searchsorted(stop, side="right")
        spans = []
        for prefix in ("", "cuda_"):
            until = np.append(everyone[f"{prefix}start_ms"], np.inf)[following]
            inside = np.append(everyone["start_ms"], np.inf)[following] < calls["end_ms"]
            until = np.where(inside, until, calls[f"{prefix}end_ms"])
            spans.append(until - calls[f"{prefix}start_ms"].to_numpy(float))
        return np.asarray(self._scaled(*spans), dtype=np.float64)


_EDGES = ("start", "end", "backward_start", "backward_end")


def can_forecast(profile: ProfileData) -> bool:
    """After running out of memory, what the rest of the step needs is not known."""
    failure = profile.summary.failure
    return not profile.blocks.empty and not (failure and failure.out_of_memory)


def _pairs(first: Ints, last: Ints) -> tuple[Ints, Ints]:
    """Each index, with each of the numbers from its `first` up to its `last`."""
    counts = last - first
    index = np.repeat(np.arange(len(first)), counts)
    return index, np.arange(len(index)) + (first - np.cumsum(counts) + counts)[index]


def _why_not(profile: ProfileData) -> str:
    summary = profile.summary
    if summary.source == "csv":
        return "A CSV file holds only the table. Store the profile with its save method instead."
    if not summary.memory:
        return summary.missing.get("memory") or "It has no memory figures."
    if summary.failure and summary.failure.out_of_memory:
        return f"The run ran out of memory. {after_running_out(summary)}"
    if summary.no_forecast:
        return summary.no_forecast
    if not any(budget.peak_bytes for budget in summary.memory.values()):
        return "No tensor was allocated in it."
    if any(budget.activation_bytes is None for budget in summary.memory.values()):
        return "Its trace has no memory addresses, so the blocks' lifetimes are not known."
    return (
        "It has no step's blocks. They are not kept in a selection without the run's peak, in a "
        f"file from an earlier nbprof, or for a step of over {MAX_EVENTS:,} allocations, releases, "
        "calls and backward nodes."
    )
