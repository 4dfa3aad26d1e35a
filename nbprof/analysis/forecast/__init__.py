"""What checkpointing or another batch size would do to the peak, told from one recorded step."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterable, Iterator
from numbers import Real

import numpy as np

from nbprof.analysis.forecast import cards
from nbprof.analysis.forecast.choice import Chooser
from nbprof.analysis.forecast.code import addresses, by_hand, checkpoint_code
from nbprof.analysis.forecast.replay import Replay
from nbprof.analysis.forecast.results import Fit, Forecast
from nbprof.analysis.forecast.search import cheapest
from nbprof.errors import ProfileError
from nbprof.model.data import ProfileData
from nbprof.units import format_bytes

#: A forecast is refused if two readings of the profile give peaks further apart than this share.
_TOLERANCE = 0.05
#: The least and the most of a full device that is taken to be gaps, unless more has been seen.
_GAP_SHARES = 0.1, 0.2
_MAX_BATCH, _MAX_BUDGET = 10**9, 2**64
_BATCH_NOTE = (
    "All but weights, buffers, gradients and optimizer state is taken to grow in step with the "
    "batch, and so is the time."
)
_SQUARED_NOTE = "The loss compares pairs of samples, so its matrices grow with the batch's square."
_EVALUATION_NOTE = (
    'The batch is that of training, and evaluation keeps its own. select(phase="eval") has '
    "forecasts for that one."
)
_DOUBT = (
    "The loss may compare pairs of samples, but at this batch size its matrices cannot be told "
    "from other tensors."
)
_CHECKPOINT_NOTE = (
    "The time is that of running each call again, without torch's own cost for each saved tensor. "
    "nbprof.undo_checkpoint takes checkpointing off a model."
)


def forecast(
    profile: ProfileData, checkpoint: str | Iterable[str] | None = (), batch: float = 1.0
) -> Forecast:
    """The step with these paths or classes checkpointed, and `batch` times the batch size."""
    if isinstance(batch, bool) or not isinstance(batch, Real) or not 0 < batch <= _MAX_BATCH:
        raise ProfileError(
            "batch must be a factor above 0 and up to a billion, such as 0.5 or 4, "
            f"not {reprlib.repr(batch)}."
        )
    several = isinstance(checkpoint, Iterable) and not isinstance(checkpoint, str)
    names = [] if checkpoint is None else list(checkpoint) if several else [checkpoint]
    for name in names:
        if not isinstance(name, str):
            raise ProfileError(
                f"checkpoint takes paths and class names as text, not {reprlib.repr(name)}."
            )
    replay = Replay(profile, float(batch))
    rows = Chooser(replay).named(names) if names else []
    found = forecast_of(replay, rows)
    if replay.has_doubt and batch != 1:
        other = forecast_of(Replay(profile, float(batch), doubtful_is_squared=True), rows)
        low, high = sorted((found.peak_bytes, other.peak_bytes))
        if high > (1 + _TOLERANCE) * low:
            raise ProfileError(
                f"{_DOUBT} The peak would be between {format_bytes(low)} and "
                f"{format_bytes(high)}. Profile a batch whose size is no layer's width, or let "
                "nbprof.fit(fn, budget) try sizes in dry runs."
            )
    return found


def fit(profile: ProfileData, budget: float | str | None = None) -> Fit:
    """What stays within `budget`: all that the device has to hold, with the parameters.

    It is a size or a card's name. The default is the device's size, less what an accelerator held
    beside its tensors.
    """
    if isinstance(budget, str):
        budget = cards.find(budget).memory_bytes
    if budget is not None and (
        isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < budget <= _MAX_BUDGET
    ):
        raise ProfileError(
            f'The budget must be a size, such as 2**30 or "1 GiB", not {reprlib.repr(budget)}.'
        )
    replay = Replay(profile)
    older = replay.budget.older_bytes
    size = _capacity(replay) if budget is None else float(budget)
    allowance = _allowance(replay, size)
    limit = size - (older or 0) - (allowance if budget is None else 0)

    batch = _largest_batch(replay, limit)
    rows, peak, *_ = cheapest(replay, limit)
    found = forecast_of(replay, rows)
    notes = [*_batch_notes(replay), *found.notes]
    if replay.has_doubt:
        other = _largest_batch(Replay(profile, doubtful_is_squared=True), limit)
        if other < (1 - _TOLERANCE) * batch or batch < (1 - _TOLERANCE) * other:
            notes.append(f"{_DOUBT} This batch fits either way, and a larger one may.")
        batch = min(batch, other)
    if older is None:
        notes.append(
            "This profile does not tell what is older than it, such as the parameters, so the "
            "budget is for the peak alone."
        )
    elif allowance:
        size_text, name = format_bytes(allowance), profile.summary.device_name()
        notes.append(
            f"{'This leaves' if budget is None else 'Only tensors are counted, so leave'} "
            f"{size_text} for {name}'s context, other processes and the gaps in the allocator's "
            "cache."
        )
    elif replay.device == "cuda":
        notes.append(
            f"Leave room for {profile.summary.device_name()}'s context and the allocator's cache: "
            "neither is counted."
        )
    else:
        notes.append(
            "Only tensors are counted, so leave room for Python and for malloc. On Linux, start "
            "Python with MALLOC_MMAP_THRESHOLD_=131072, or it may keep what checkpointing frees."
        )
    # Rounded down, so that the forecast for this very factor is within the budget.
    # A smaller batch gets more room, since scalars such as the loss do not shrink with it.
    batch = batch if batch == 1 else batch * (1 - (1e-12 if batch > 1 else 1e-4))
    return Fit(size, batch, found.checkpoint if peak <= limit else None, found, tuple(notes))


def _largest_batch(replay: Replay, limit: float) -> float:
    """The largest factor at which the level, with what older inputs gain, is within `limit`."""
    inputs = replay.budget.older_input_bytes or 0
    room, linear = limit + inputs - replay.fixed, replay.linear + inputs
    if room.min() < 0:
        return 0.0
    # The root of squared * x**2 + linear * x = room, in the form that allows `squared` to be 0.
    divisor = linear + np.sqrt(linear**2 + 4 * replay.squared * room)
    return float((2 * room[divisor > 0] / divisor[divisor > 0]).min(initial=math.inf))


def forecast_of(replay: Replay, rows: list[int]) -> Forecast:
    """The forecast for checkpointing these rows, none of which lies inside another."""
    peak, extra_ms = replay.level.max(), replay.batch_ms
    if rows:
        peak = replay.peak_with(rows)
        extra_ms += float(replay.effects.extra_ms[rows].sum())
    paths = tuple(replay.profile.df["path"].iloc[rows])
    peak, older = float(round(peak)), replay.budget.older_bytes
    before = float((replay.fixed + replay.linear + replay.squared).max())
    gained = (replay.batch - 1) * (replay.budget.older_input_bytes or 0)
    known = addresses(replay.profile) if paths else {}
    chosen = [known[path] for path in paths if path in known]
    code = checkpoint_code(chosen)
    return Forecast(
        device=replay.device,
        checkpoint=paths,
        batch=replay.batch,
        peak_bytes=peak,
        before_bytes=before,
        total_bytes=None if older is None else older + gained + peak,
        total_before_bytes=None if older is None else older + before,
        extra_ms=math.nan if replay.profile.summary.dry else extra_ms,
        code=code,
        notes=(*_notes(replay, paths), *([by_hand(chosen)] if paths and not code else [])),
    )


def _capacity(replay: Replay) -> float:
    if size := replay.profile.summary.card_bytes:
        return size
    devices = replay.profile.env.get("devices") or ()
    kind = replay.profile.summary.accelerator if replay.device == "cuda" else "cpu"
    sizes = [d.get("memory_bytes") for d in devices if d["device"].startswith(kind)]
    if not sizes or not all(sizes):
        raise ProfileError("This profile does not tell the device's size. Give a budget in bytes.")
    return float(sum(sizes))


def _allowance(replay: Replay, size: float) -> float:
    """What is no tensor, of an accelerator of this size. The gaps grow with the tensors."""
    found, total = replay.profile.summary.allocator, replay.budget.total_bytes
    if replay.device != "cuda" or not found or not total:
        return 0.0
    # The gaps of a small step are mostly the allocator's rounding, which does not grow.
    share = min(found.gap_bytes / (total + found.gap_bytes), _GAP_SHARES[1])
    outside = found.outside_bytes or 0
    return outside + max(found.gap_bytes, max(share, _GAP_SHARES[0]) * (size - outside))


def _batch_notes(replay: Replay) -> list[str]:
    squared = [_SQUARED_NOTE] if replay.squared.any() else []
    return [_BATCH_NOTE, *squared, *[_EVALUATION_NOTE] * replay.holds_evaluation]


def _notes(replay: Replay, paths: tuple[str, ...]) -> Iterator[str]:
    profile = replay.profile
    if profile.summary.failure:
        yield "The run failed, so this covers only the steps that had ended."
    if replay.batch != 1:
        yield from _batch_notes(replay)
    if paths:
        yield _CHECKPOINT_NOTE
        if profile.details["variable_scope"].isna().all():
            yield (
                "This profile does not tell whether the modules are safe to run twice. One that "
                "changes its input in place is not."
            )
    if replay.device == "cuda" and len(profile.summary.gpu_busy_ms) > 1:
        yield "Memory is summed over the GPUs, so one of them may be full before the sum is."
    if len(profile.ranks):
        yield "This is the rank with the median time. Load another's own file to forecast it."
