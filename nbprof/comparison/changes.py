"""The status of each row of a comparison."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nbprof.attribution.recording import Bools, Floats
from nbprof.comparison.align import Side
from nbprof.comparison.levels import Runs
from nbprof.comparison.noise import LOAD_GAP, MIN_RATIO, Verdicts, find_changes
from nbprof.tree import parent_positions, without_children

#: With fewer runs than this, finding no change says little.
ENOUGH_RUNS = 5
#: Changes below a row cancel when what remains is under this share of their sum.
CANCELLED = 0.25
#: Runs that could hide a change by this factor get a note.
COARSE = 1.25


def judge(rows: pd.DataFrame, old: Side, new: Side, alike: bool) -> tuple[list[str], list[str]]:
    """Each row's status, and notes on how far to trust it.

    `alike` says that both sides ran under the same conditions, so that a change shared by all
    rows is more likely the machine's doing than the user's.
    """
    runs = [len(side.samples("cpu_ms")) for side in (old, new)]
    if min(runs) < 2:
        status = np.full(len(rows), "unknown", dtype=object)
        notes = [
            "A single run cannot tell a change from noise, so the status is unknown. "
            "Measure both sides with --repeat 10 or nbprof.measure()."
        ]
    else:
        status, notes = _from_repeats(rows, old, new, alike, min(runs))
    status[~old.present] = "added"
    status[~new.present] = "removed"
    return status.tolist(), notes


def _from_repeats(
    rows: pd.DataFrame, old: Side, new: Side, alike: bool, runs: int
) -> tuple[NDArray[np.object_], list[str]]:
    witnesses = _same_work(old, new) & alike
    calls = np.nan_to_num(np.fmax(old.values("calls"), new.values("calls")))
    parents = parent_positions(rows)
    calls = np.hstack([calls, calls + np.bincount(parents[1:], calls[1:], len(calls))])
    loads = _load(old), _load(new)
    status = np.full(len(rows), "same", dtype=object)
    notes = []
    if abs(loads[1] - loads[0]) > LOAD_GAP:
        notes.append(
            f"The machine was busier {'after' if loads[1] > loads[0] else 'before'}: threads "
            f"waited for a core for {loads[0]:.0%} of the time before and {loads[1]:.0%} after. "
            "Changes that the waiting can explain are not flagged, so measure again."
        )
    if runs < ENOUGH_RUNS:
        notes.append(f"With only {runs} runs, a row is unknown unless its change is plain.")
        was, now = old.values("cpu_ms"), new.values("cpu_ms")
        status[(now > was * MIN_RATIO) | (was > now * MIN_RATIO)] = "unknown"

    # Kernel time is judged last, so that it decides wherever it changed.
    for device in ("cpu", "cuda"):
        first, second = (_runs(side, device, parents) for side in (old, new))
        if first is None or second is None:
            continue
        verdicts = find_changes(first, second, calls if device == "cpu" else calls * 0, witnesses)
        direction = _directions(verdicts.total, verdicts.own, parents)
        status[direction > 0], status[direction < 0] = "slower", "faster"
        if verdicts.excused and status[0] == "same":
            status[0] = "unknown"
        notes += _doubts(verdicts, device.upper(), first, second)
    return status, notes


def _doubts(verdicts: Verdicts, device: str, before: Runs, after: Runs) -> Iterator[str]:
    if max(verdicts.drift, 1 / verdicts.drift) > MIN_RATIO:
        yield (
            f"The {device} time of most rows moved together, by {verdicts.drift - 1:+.0%}. That is "
            "taken for the machine's drift and is not flagged. Measure both sides again to see if "
            "it holds."
        )
    if verdicts.paged:
        was, now = (np.median(side.page_faults) for side in (before, after))
        yield (
            f"A run had {was:,.0f} page faults before and {now:,.0f} after. They come and go with "
            "the allocator's state, so changes that they can explain are not flagged."
        )
    if verdicts.resolution > COARSE:
        size = f"{verdicts.resolution - 1:.0%}" if verdicts.resolution < 2 else "100% or more"
        yield (
            f"The runs were so noisy that a row's {device} time could change by {size} and not be "
            "flagged. Use more repeats, or a quieter machine."
        )


def _runs(side: Side, device: str, parents: NDArray[np.intp]) -> Runs | None:
    """`None` unless the device's time was measured in several runs."""

    def columns(totals: Floats) -> Floats:
        totals = np.nan_to_num(totals)
        return np.hstack([totals, without_children(totals, parents).clip(min=0)])

    whole = side.samples(f"{device}_ms")
    if len(whole) < 2 or not np.nan_to_num(whole[:, 0]).all():
        return None
    backward = side.samples(f"{device}_bwd_ms")
    backward = np.nan_to_num(backward) if len(backward) == len(whole) else np.zeros_like(whole)
    times = columns(whole - backward), columns(backward)
    churn = side.values("cpu_alloc_bytes") + side.values("cpu_freed_bytes") / 2
    runs = Runs(*times, churn_bytes=columns(churn) + (np.inf if np.isnan(churn[0]) else 0))
    if device == "cpu":
        runs.page_faults = side.profile.summary.page_faults or (0,)
        runs.load, runs.parallel = _load(side), side.profile.env.get("threads") != 1
    return runs


def _load(side: Side) -> float:
    summary = side.profile.summary
    if not (summary.cpu_wait_ms and summary.wall_ms):
        return 0.0
    # Waits are summed over threads, so they can come to more than the wall time.
    return min(float(np.mean(summary.cpu_wait_ms)) / summary.wall_ms, 1.0)


def _same_work(old: Side, new: Side) -> Bools:
    same: Bools = old.present & new.present
    for metric in ("calls", "cpu_alloc_bytes", "cuda_alloc_bytes", "flops"):
        was, now = old.values(metric), new.values(metric)
        same &= np.isclose(was, now, rtol=0.01) | np.isnan(was) | np.isnan(now)
    for frame, column in (("df", "type"), ("df", "input_shapes"), ("details", "output_dtypes")):
        texts = (side.texts(getattr(side.profile, frame)[column]) for side in (old, new))
        same &= np.array([a == b for a, b in zip(*texts, strict=True)])
    return same


def _directions(total: Floats, own: Floats, parents: NDArray[np.intp]) -> Floats:
    """+1, -1 or 0 for each row: its own verdict or, failing that, the balance of those below.

    A real change deep in a model is a real change of its ancestors, also where it is too small
    a part of their time to be seen there.
    """
    net, gross = own.copy(), np.abs(own)
    for row in range(len(parents) - 1, -1, -1):
        if total[row]:
            net[row], gross[row] = total[row], abs(total[row])
        if row:
            net[parents[row]] += net[row]
            gross[parents[row]] += gross[row]
    return np.where(np.abs(net) > CANCELLED * gross, np.sign(net), 0.0)
