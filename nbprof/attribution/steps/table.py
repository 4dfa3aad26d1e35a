"""A row for each step: where its time went, and where it left memory."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from nbprof.attribution.intervals import fill_forward
from nbprof.attribution.recording import Bools, Floats, Ints
from nbprof.attribution.steps.segments import Numbering
from nbprof.model import schema
from nbprof.model.table import Columns, is_measured
from nbprof.units import NS_PER_MS

#: Past this many steps, one row stands for each run of steps whose parts are not kept.
MAX_LISTED = 100_000
#: What a step has of its training alone. Evaluation's share is kept beside each, under `_EVAL`.
TRAINING_ALONE = (
    *(name for device in schema.DEVICES for name in schema.training_columns(device)),
    *(f"{device}_peak_bytes" for device in schema.DEVICES),
    *("sync_ms", "gc_ms", "preempted_ms", "input_shapes", *schema.WORK_COUNTS),
)
_EVAL = "eval:"


class StepTable:
    """Times are nanoseconds. `duration_ms` is the recorded wall time, `unrecorded_ms` the rest."""

    def __init__(self) -> None:
        self._columns: Columns = {}

    def add(self, segments: Columns, is_evaluation: Bools, numbering: Numbering) -> None:
        """Take in the figures of the next recording's segments."""
        old = self._columns or {name: values[:0] for name, values in segments.items()}
        if numbering.retracts:
            old = _put_together(old)
        if is_evaluation.any() or _has_evaluation(old):
            old = set_apart(old, numbering.turns_to_evaluation(old["step"]))
            segments = set_apart(segments, is_evaluation)
        cut = 0 if numbering.merged else old["step"].searchsorted(numbering.lowest)
        old["step"][cut:] = numbering.of_earlier(old["step"][cut:])
        tail = {name: np.concatenate([old[name][cut:], segments[name]]) for name in old}
        tail = joined(tail, tail["step"])
        self._columns = {name: np.concatenate([old[name][:cut], tail[name]]) for name in old}

    def keep(self, most: int, candidates: Ints) -> Ints:
        """Which of these steps keep their parts: the first, the slowest and an even sample.

        The last three are among them, since they may yet be joined.
        """
        step, recorded = self._columns["step"], self._columns["duration_ms"] > 0
        wanted = np.isin(step, candidates)
        ordinal = np.cumsum(self._counts() * recorded) - 1
        if ordinal[-1] >= most:
            stride = 2 ** int(np.ceil(np.log2(2 * (ordinal[-1] + 1) / most)))
            chosen = (ordinal < most // 4) | (ordinal % stride == 0)
            chosen[np.argsort(-busy_time(self._columns) * wanted)[: most // 4 - 3]] = True
            chosen[-3:] = True
            wanted &= chosen
        if step[-1] >= MAX_LISTED:
            begins = wanted | (np.diff(wanted + 2 * recorded, prepend=-1) != 0)
            begins[:MAX_LISTED] = begins[-3:] = True
            self._columns = joined(self._columns, np.cumsum(begins))
        kept: Ints = step[wanted]
        return kept

    def _counts(self) -> Ints:
        step: Ints = self._columns["step"]
        return np.diff(step, append=step[-1] + 1)

    @property
    def count(self) -> int:
        return int(self._columns["step"][-1]) + 1

    @property
    def listed(self) -> int:
        """How many rows it has, which is fewer than `count` only past `MAX_LISTED`."""
        return len(self._columns["step"])

    @property
    def recorded_numbers(self) -> list[int]:
        """The first step of each row that was recorded in full."""
        return list(self._columns["step"][self._columns["unrecorded_ms"] == 0].tolist())

    @property
    def recorded(self) -> int:
        """How many steps were recorded in full."""
        return int(self._counts()[self._columns["unrecorded_ms"] == 0].sum())

    @property
    def partly_recorded(self) -> list[int]:
        both = (self._columns["unrecorded_ms"] > 0) & (self._columns["duration_ms"] > 0)
        return list(self._columns["step"][both].tolist())

    def columns(self, missing: Container[str]) -> Columns:
        """The columns of `Profile.steps`, given the keys of `Summary.missing`."""
        unrecorded = self._columns["unrecorded_ms"]
        known = with_evaluation(self._columns) | {"steps": self._counts()}
        columns = published(known, schema.STEPS, missing, unrecorded > 0)
        columns["cpu_ms"] = (known["cpu_ms"] + unrecorded) / NS_PER_MS
        columns["eval_ms"] = (known["eval_ms"] + known.get(_EVAL + "unrecorded_ms", 0)) / NS_PER_MS
        columns["skipped_updates"] = known["skipped_updates"]
        if "preemption" not in missing:
            columns["preempted_ms"] = np.fmin(known["preempted_ms"] / NS_PER_MS, columns["cpu_ms"])
        return columns | {"start_ms": known["start_ms"] / NS_PER_MS}


def set_apart(stretches: Columns, is_evaluation: Bools) -> Columns:
    """The same stretches of time, of which these are evaluation, with its figures moved aside."""
    result = dict(stretches)
    for name in stretches.keys() & {*TRAINING_ALONE, "unrecorded_ms"}:
        nothing: Any = None if name == "input_shapes" else 0
        result[_EVAL + name] = np.where(
            is_evaluation, stretches[name], stretches.get(_EVAL + name, nothing)
        )
        if name in TRAINING_ALONE:
            result[name] = np.where(is_evaluation, nothing, stretches[name])
    return result


def _has_evaluation(stretches: Columns) -> bool:
    return _EVAL + "forward_ms" in stretches


def _put_together(stretches: Columns) -> Columns:
    """Undo `set_apart`."""
    result = {name: values for name, values in stretches.items() if not name.startswith(_EVAL)}
    for name in TRAINING_ALONE if _has_evaluation(stretches) else ():
        own, aside = stretches[name], stretches[_EVAL + name]
        if name == "input_shapes":
            result[name] = np.where([text is None for text in own], aside, own)
        else:
            result[name] = np.maximum(own, aside) if name.endswith("_bytes") else own + aside
    return result


def with_evaluation(stretches: Columns) -> Columns:
    """With the columns that `Profile.steps` has for what was `set_apart`."""
    result, none = dict(stretches), np.zeros(len(stretches["step"]))
    is_apart = _has_evaluation(stretches)
    for device in schema.DEVICES:
        names = schema.training_columns(device) if is_apart else ()
        result[schema.eval_column(device)] = sum((stretches[_EVAL + name] for name in names), none)
        peak = stretches.get(f"{_EVAL}{device}_peak_bytes", none)
        result[f"{device}_eval_peak_bytes"] = peak
    return result


def busy_time(steps: Any) -> Floats:
    """The host's time less its waits for the GPU, or the GPU's if that is more.

    The host runs ahead of the GPU, so a wait in one step is for the work of others.
    """
    busy = np.fmax(steps["cpu_ms"] - np.nan_to_num(steps["sync_ms"]), steps["cuda_ms"])
    return np.asarray(busy, dtype=np.float64)


def published(
    known: Columns, names: Iterable[str], missing: Container[str], unseen: Bools | bool = False
) -> Columns:
    """The named columns, with times in milliseconds and NaN for what was not measured."""
    columns = {}
    for name in names:
        column, values = schema.COLUMNS[name], known[name]
        if column.type is float:
            values = np.where(unseen | (not is_measured(name, missing)), np.nan, values)
        columns[name] = values / NS_PER_MS if column.unit == "ms" else values
    return columns


def joined(stretches: Columns, groups: Ints) -> Columns:
    """One row for each group of stretches of time, in order of group."""
    order = np.lexsort((stretches["start_ms"], groups))
    first = np.flatnonzero(np.diff(groups[order], prepend=-2))
    last = np.append(first[1:], len(order)) - 1
    result: Columns = {}
    for name, unordered in stretches.items():
        values = np.asarray(unordered)[order]
        if name.endswith("input_shapes"):
            known = fill_forward(np.array([type(text) is str for text in values]))[last]
            result[name] = np.where(known >= first, values[known], None)
        elif name.endswith("_peak_bytes"):
            result[name] = np.maximum.reduceat(values, first)
        elif name.endswith("_live_bytes"):
            result[name] = values[last]
        elif name.endswith(("_ms", "_updates", *schema.WORK_COUNTS)) and name != "start_ms":
            result[name] = np.add.reduceat(values, first)
        else:
            result[name] = values[first]
    return result
