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
    """The `status` and `schema.RATIO_COLUMNS` of the rows, and notes on how far to trust them."""
    before, after = old.profile.summary, new.profile.summary
    in_turn = before.measured_with(after)
    columns: dict[str, Any] = dict.fromkeys(schema.RATIO_COLUMNS, np.nan)
    status = np.full(len(rows), "unknown", dtype=object)
    weight = np.full(len(rows), -1)
    both, leaves = old.present & new.present, ~rows["path"].isin(rows["parent"]).to_numpy()
    margins, rises = [], np.zeros(len(rows))
    for device in () if before.failure or after.failure else schema.DEVICES:
        was, now = (np.nan_to_num(side.samples(f"{device}_ms")) for side in (old, new))
        if min(len(was), len(now)) < 2 or not (was.any() and now.any()):
            continue
        ran = both & (was.any(axis=0) | now.any(axis=0))
        ends = intervals.interval(was, now)
        margins.append(1.0 if in_turn else intervals.drift(ends, leaves & ran))
        ends = _widened(ends, margins[-1], ran)
        found = intervals.statuses(
            ends, intervals.bounds(was, now), 1.0 if in_turn else intervals.DRIFT[0]
        )
        ends[:, ~both] = np.nan

        weights = np.array([_WEIGHT[word] for word in found])
        decides = (weights >= weight) & (ran | (weight < 0))
        status[decides], weight[decides] = found[decides], weights[decides]
        rises[decides] = (now.mean(axis=0) - was.mean(axis=0))[decides]
        for name, values in zip(("ratio_low", "ratio_high"), ends, strict=True):
            columns[f"{device}_{name}"] = values
            columns[name] = np.where(decides, values, columns[name])

    # A run that was cut short may only not have got as far as a row.
    status[~old.present] = "unknown" if before.failure else "added"
    status[~new.present] = "unknown" if after.failure else "removed"
    for side in (old, new):
        fused = both & (np.array(side.texts(side.profile.df["kind"])) == "fused")
        status[fused] = "fused"
        columns |= {name: np.where(fused, np.nan, columns[name]) for name in schema.RATIO_COLUMNS}
        # A module inside code that could not be opened was not seen, but it is not gone.
        unseen = set(rows["path"][closed_rows(rows, side)])
        for row in np.flatnonzero(~side.present) if unseen else ():
            if rows["parent"][row] in unseen:
                unseen.add(rows["path"][row])
                status[row] = "unknown"
    columns["status"] = status.tolist()
    if before.failure or after.failure:
        return columns, []
    notes = (
        _stalls(rows, status, rises),
        _advice(np.where(both, status, "").tolist(), margins, in_turn, after.runs),
    )
    return columns, [*filter(None, notes)]


def _widened(ends: Floats, margin: float, ran: Bools) -> Floats:
    return np.where(ran, ends * [[1 / margin], [margin]], ends)


def _stalls(rows: pd.DataFrame, status: NDArray[np.object_], rises: Floats) -> str | None:
    """Explain the rows whose mean went against their status."""
    paths = rows["path"][np.where(rises > 0, status == "faster", status == "slower")].tolist()
    if not paths:
        return None
    more = f" and {len(paths) - 1:,} more" if paths[1:] else ""
    return (
        f"The mean of {paths[0]}{more} went against the status, which is that of the quick runs. "
        "A few stalls did that, and they are a small part of the total."
    )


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
