"""Whether a dry run fits its card, and the least time that a step can take there."""

from __future__ import annotations

import numpy as np

from nbprof.analysis.forecast import cards
from nbprof.model import schema
from nbprof.model.data import ProfileData


def total_bytes(profile: ProfileData) -> float | None:
    """The total on the GPU or, if nothing was put there, on the host."""
    memory = profile.summary.memory
    budget = memory.get("cuda") or memory.get("cpu")
    return budget.total_bytes if budget else None


def card_of(profile: ProfileData) -> cards.Card | None:
    """The GPU that the run was for."""
    summary = profile.summary
    if summary.card is None:
        return None
    known = {card.name: card for card in cards.CARDS}
    return known.get(summary.card, cards.Card(summary.card))._replace(
        memory_bytes=summary.card_bytes
    )


def spare_bytes(profile: ProfileData) -> float | None:
    """What the card has left at the peak, which is negative if the run does not fit.

    A run that ended early can only tell that it does not.
    """
    size, total = profile.summary.card_bytes, total_bytes(profile)
    if size is None or total is None or (profile.summary.failure and total <= size):
        return None
    return size - total


def least_step_ms(profile: ProfileData) -> float | None:
    """The mean step's time if every operator ran at the card's peak rate or its bandwidth.

    The cell's own forward work is left out, since it includes making the model.
    """
    card, ops = card_of(profile), profile.ops
    if (
        not (card and card.bandwidth and card.float32 and card.tf32 and card.half)
        or profile.summary.failure
    ):
        return None
    is_setup = (ops["path"] == schema.ROOT) & (ops["phase"] == "forward")
    ops = ops[(ops["device"] == "cuda") & ~is_setup]
    # Convolutions and attention may take TF32 although matrix products are held to float32.
    is_exact = ops["op"].astype(str).str.endswith("mm") & (
        profile.env.get("matmul_precision") == "highest"
    )
    is_wide = ops["dtype"].isin(("float32", "float64"))
    peak = np.where(is_wide, np.where(is_exact, card.float32, card.tf32), card.half)
    peak = np.where(ops["dtype"].astype(str).str.contains("8_|int8"), np.inf, peak)
    compute = ops["flops"].fillna(0).to_numpy(float) / (peak * 1e12)
    traffic = ops["bytes"].fillna(0).to_numpy(float) / (card.bandwidth * 1e9)
    seconds = float(np.maximum(compute, traffic).sum())
    return 1e3 * seconds / max(profile.summary.steps, 1) or None
