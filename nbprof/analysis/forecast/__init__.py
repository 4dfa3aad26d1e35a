"""What checkpointing or another batch size would do to the peak, told from one recorded step."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterable, Iterator
from numbers import Real

from nbprof.analysis.forecast.choice import Chooser
from nbprof.analysis.forecast.code import checkpoint_code
from nbprof.analysis.forecast.replay import Replay
from nbprof.analysis.forecast.results import Fit, Forecast, factor, listed
from nbprof.analysis.forecast.search import cheapest
from nbprof.analysis.forecast.sizes import parse_bytes
from nbprof.errors import ProfileError
from nbprof.model.data import ProfileData
from nbprof.units import format_bytes, format_ms

_BATCH_NOTE = (
    "All but weights, their gradients and optimizer state is taken to grow in step with the batch, "
    "and so is the time."
)
_CHECKPOINT_NOTE = (
    "Each call is checkpointed on its own, with use_reentrant=False. The time is that of running "
    "it again, without torch's own cost for each saved tensor."
)


def forecast(
    profile: ProfileData, checkpoint: str | Iterable[str] | None = (), batch: float = 1.0
) -> Forecast:
    """The step with these paths or classes checkpointed, and `batch` times the batch size."""
    if isinstance(batch, bool) or not isinstance(batch, Real) or not 0 < batch < math.inf:
        raise ProfileError(f"batch must be a factor above 0, such as 0.5 or 4, not {batch!r}.")
    several = isinstance(checkpoint, Iterable) and not isinstance(checkpoint, str)
    names = [] if checkpoint is None else list(checkpoint) if several else [checkpoint]
    for name in names:
        if not isinstance(name, str):
            raise ProfileError(
                f"checkpoint takes paths and class names as text, not {reprlib.repr(name)}."
            )
    replay = Replay(profile, float(batch))
    return forecast_of(replay, Chooser(replay).named(names) if names else [])


def fit(profile: ProfileData, budget: float | str | None = None) -> Fit:
    """What stays within `budget`: all that the device has to hold, with the parameters.

    The default is the device's size or, after running out of memory, the most that it had held.
    """
    if isinstance(budget, str):
        budget = parse_bytes(budget)
    if budget is not None and (
        isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < budget < math.inf
    ):
        raise ProfileError(f'The budget must be a size, such as 2**30 or "1 GiB", not {budget!r}.')
    replay = Replay(profile)
    older = replay.budget.older_bytes
    size = _capacity(replay) if budget is None else float(budget)
    limit = size - (older or 0)

    room, grows = limit - replay.fixed, replay.growing > 0
    batch = (room[grows] / replay.growing[grows]).min(initial=math.inf) if room.min() >= 0 else 0
    rows, peak, *_ = cheapest(replay, limit)
    found = forecast_of(replay, rows)
    notes = [_BATCH_NOTE, *found.notes]
    if older is None:
        notes.append(
            "This profile does not tell what is older than it, such as the parameters, so the "
            "budget is for the peak alone."
        )
    elif replay.device == "cuda":
        notes.append("Leave room for CUDA's context and the allocator's cache: neither is counted.")
    # Rounded down, so that the forecast for this very factor is within the budget.
    batch = float(batch) if batch == 1 else float(batch) * (1 - 1e-12)
    return Fit(size, batch, found.checkpoint if peak <= limit else None, found, tuple(notes))


def what_would_have_fitted(profile: ProfileData) -> str:
    """More for the note of a profile that ran out of memory. It is empty if that cannot be told."""
    if not _refused_bytes(profile):
        return ""
    found = fit(profile)
    ways = [f"{factor(found.batch)} times the batch"] if 0 < found.batch < 1 else []
    if found.checkpoint:
        cost = f"adding {format_ms(found.forecast.extra_ms)}"
        ways.append(f"today's batch with {listed(found.checkpoint)} checkpointed, {cost}")
    if not ways:
        return ""
    return (
        f" As far as it got, the {format_bytes(found.budget_bytes)} that it had held would have "
        f"fitted {' or '.join(ways)}. The rest of the step may need more; see p.fit()."
    )


def forecast_of(replay: Replay, rows: list[int]) -> Forecast:
    """The forecast for checkpointing these rows, none of which lies inside another."""
    peak, extra_ms = replay.level.max(), replay.batch_ms
    if rows:
        peak = replay.peak_with(rows)
        extra_ms += float(replay.effects.extra_ms[rows].sum())
    paths = tuple(replay.profile.df["path"].iloc[rows])
    peak, older = float(round(peak)), replay.budget.older_bytes
    return Forecast(
        device=replay.device,
        checkpoint=paths,
        batch=replay.batch,
        peak_bytes=peak,
        before_bytes=float((replay.fixed + replay.growing).max()),
        total_bytes=None if older is None else older + peak,
        extra_ms=extra_ms,
        code=checkpoint_code(replay.profile, paths),
        notes=tuple(_notes(replay, paths)),
    )


def _refused_bytes(profile: ProfileData) -> float:
    return float(profile.blocks["bytes"][profile.blocks["role"] == "refused"].sum())


def _capacity(replay: Replay) -> float:
    summary = replay.profile.summary
    if summary.failure and summary.failure.out_of_memory:
        if not _refused_bytes(replay.profile):
            raise ProfileError(
                "The error does not tell how much more memory the run needed. Give a budget."
            )
        return replay.budget.total_bytes or replay.budget.peak_bytes
    devices = replay.profile.env.get("devices") or ()
    sizes = [d.get("memory_bytes") for d in devices if d["device"].startswith(replay.device)]
    if not sizes or not all(sizes):
        raise ProfileError("This profile does not tell the device's size. Give a budget in bytes.")
    return float(sum(sizes))


def _notes(replay: Replay, paths: tuple[str, ...]) -> Iterator[str]:
    profile = replay.profile
    if failure := profile.summary.failure:
        refused = _refused_bytes(profile)
        note = "The run failed, so this covers the step only as far as it got"
        if refused:
            yield f"{note}, with the {format_bytes(refused)} that it was refused."
        elif failure.out_of_memory:
            yield f"{note}. The error does not tell how much more it needed."
        else:
            yield f"{note}."
    if replay.batch != 1:
        yield _BATCH_NOTE
    if paths:
        yield _CHECKPOINT_NOTE
        df = profile.df
        norms = df["path"][df["type"].str.contains("BatchNorm", na=False)] + "."
        if norms.str.startswith(tuple(f"{path}." for path in paths)).any():
            yield "A checkpointed batch norm updates its running statistics twice in a step."
    if replay.device == "cuda" and len(profile.summary.gpu_busy_ms) > 1:
        yield "Memory is summed over the GPUs, so one of them may be full before the sum is."
    if len(profile.ranks):
        yield "This is the rank with the median time. Load another's own file to forecast it."
