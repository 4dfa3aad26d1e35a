"""Which blocks are worth checkpointing, by the forecast for doing so."""

from __future__ import annotations

from collections.abc import Iterator

from nbprof.analysis.forecast import forecast_of, search
from nbprof.analysis.forecast.code import addresses, by_hand
from nbprof.analysis.forecast.replay import Replay, can_forecast
from nbprof.analysis.forecast.results import Forecast, listed
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding
from nbprof.units import format_bytes, format_ms

#: A saving is small below this size, or below this share of all that the device holds.
MIN_SAVING_BYTES, MIN_SHARE = 16 * 2**20, 0.20
#: The advice gives up this share of the largest saving, to name modules of fewer classes.
_SLACK = 0.25


def find(profile: ProfileData) -> Iterator[Finding]:
    if (found := advised(profile)) is None:
        return
    paths, total = found.checkpoint, found.total_bytes
    saving = found.before_bytes - found.peak_bytes
    totals = (
        f", and the total from {format_bytes(total + saving)} to {format_bytes(total)}"
        if total
        else ""
    )
    action = "If memory is short, run the code below once before training."
    action += " nbprof.undo_checkpoint takes it back."
    if not found.code:
        known = addresses(profile)
        action = by_hand([known[path] for path in paths if path in known])
    time = "" if profile.summary.dry else f" It adds about {format_ms(found.extra_ms)} to a step."
    yield Finding(
        "checkpoint",
        paths[0],
        "Checkpointing would lower the peak",
        f"Checkpointing {listed(paths)} would take the peak from "
        f"{format_bytes(found.before_bytes)} to {format_bytes(found.peak_bytes)}{totals}.{time}",
        action,
        saving_bytes=saving,
        code=found.code,
    )


def advised(profile: ProfileData) -> Forecast | None:
    """The forecast for the rows to checkpoint, if that is worth it."""
    if not can_forecast(profile):
        return None
    device = profile.blocks["device"].iloc[0]
    budget = profile.summary.memory[device]
    least = max(MIN_SAVING_BYTES, MIN_SHARE * (budget.total_bytes or budget.peak_bytes))
    if budget.peak_bytes <= least or _is_unusual(profile, device, least):
        return None
    replay = Replay(profile)
    if not replay.has_backward:
        return None
    plans, before = search.plans(replay, 0), replay.level.max()
    enough = max(least, (1 - _SLACK) * (before - min(plan.peak for plan in plans)))
    plans = [plan for plan in plans if before - plan.peak >= enough]
    best = min(plans, key=lambda plan: (plan.classes, plan.peak), default=None)
    return best and forecast_of(replay, best.rows)


def _is_unusual(profile: ProfileData, device: str, margin: float) -> bool:
    """Whether a leak or an oversized batch made the peak, which checkpointing would only hide."""
    peaks = profile.steps[f"{device}_peak_bytes"].dropna()
    return bool(peaks.max() - peaks.quantile(0.5, interpolation="higher") > margin)
