"""The status and the intervals of each row of a comparison."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nbprof.attribution.recording import Bools, Floats
from nbprof.comparison import intervals
from nbprof.comparison.align import Side
from nbprof.comparison.conditions import closed_rows
from nbprof.model import schema

_AGAINST = "%%modprof --against, or nbprof.compare() on two functions"
#: Of two devices, the one whose status counts for more decides. In a tie, the GPU does.
_WEIGHT = {"same": 0, "unknown": 1, "slower": 2, "faster": 2}


def judge(rows: pd.DataFrame, old: Side, new: Side) -> tuple[dict[str, Any], list[str]]:
    """The rows' statuses and `schema.RATIO_COLUMNS`, and notes on how far to trust them."""
    before, after = old.profile.summary, new.profile.summary
    in_turn, is_partial = before.measured_with(after), bool(before.failure or after.failure)
    ratios: dict[str, Any] = dict.fromkeys(schema.RATIO_COLUMNS, np.nan)
    unknown = np.full(len(rows), "unknown")
    statuses = dict.fromkeys(["status", *(f"{name}_status" for name in schema.DEVICES)], unknown)
    weight = np.full(len(rows), -1)
    both, leaves = old.present & new.present, ~rows["path"].isin(rows["parent"]).to_numpy()
    margins = []
    for device in () if is_partial else schema.DEVICES:
        was, now = (np.nan_to_num(side.samples(f"{device}_ms")) for side in (old, new))
        if min(len(was), len(now)) < 2 or not (was.any() and now.any()):
            continue
        ran = both & (was.any(axis=0) | now.any(axis=0))
        ends = intervals.interval(was, now)
        margins.append(1.0 if in_turn else intervals.drift(intervals.ratio(was, now), leaves & ran))
        ends = _widened(ends, margins[-1], ran)
        found = statuses[f"{device}_status"] = intervals.statuses(
            ends, intervals.bounds(was, now), 1.0 if in_turn else intervals.DRIFT[0]
        )

        weights = np.array([_WEIGHT[word] for word in found])
        decides = (weights >= weight) & (ran | (weight < 0))
        statuses["status"] = np.where(decides, found, statuses["status"])
        weight[decides] = weights[decides]
        for name, values in zip(("ratio_low", "ratio_high"), ends, strict=True):
            ratios[f"{device}_{name}"] = values
            ratios[name] = np.where(decides, values, ratios[name])

    untimed = _untimed_statuses(rows, old, new)
    is_timed = untimed == ""
    columns = {name: np.where(is_timed, ends, np.nan) for name, ends in ratios.items()}
    words = {name: np.where(is_timed, found, untimed).tolist() for name, found in statuses.items()}
    judged = np.where(both, words["status"], "").tolist()
    advice = None if is_partial else _advice(judged, margins, in_turn, after.runs)
    return columns | words, [advice] if advice else []


def _untimed_statuses(rows: pd.DataFrame, old: Side, new: Side) -> NDArray[np.object_]:
    """The status of each row whose times cannot be compared, and "" for the others."""
    status = np.full(len(rows), "", dtype=object)
    # A run that was cut short may only not have got as far as a row.
    status[~old.present] = "unknown" if old.profile.summary.failure else "added"
    status[~new.present] = "unknown" if new.profile.summary.failure else "removed"
    for side in (old, new):
        is_fused = np.array(side.texts(side.profile.df["kind"])) == "fused"
        status[old.present & new.present & is_fused] = "fused"
        # A module inside code that could not be opened was not seen, but it is not gone.
        unseen = set(rows["path"][closed_rows(rows, side)])
        for row in np.flatnonzero(~side.present) if unseen else ():
            if rows["parent"][row] in unseen:
                unseen.add(rows["path"][row])
                status[row] = "unknown"
    return status


def _widened(ends: Floats, margin: float, ran: Bools) -> Floats:
    return np.where(ran, ends * [[1 / margin], [margin]], ends)


def _advice(status: list[str], margins: list[float], in_turn: bool, runs: int) -> str | None:
    """What would settle the rows that are unknown."""
    if not margins:
        return (
            "A single run cannot tell a change from noise, so the status is unknown. "
            f"Measure both sides with --repeat 10 or more, best in turn: {_AGAINST}."
        )
    if not in_turn:
        return (
            f"The sides were measured apart, so the intervals allow {max(margins) - 1:.0%} for the "
            f"machine's drift. To tell smaller changes, run them in turn: {_AGAINST}."
        )
    if unknown := status.count("unknown"):
        return (
            f"The runs vary too much to tell {unknown:,} of {len(status):,} rows, which are "
            f"unknown. A quieter machine would narrow their intervals, and so would more runs, "
            f"such as --repeat {4 * runs} (repeat={4 * runs})."
        )
    return None
