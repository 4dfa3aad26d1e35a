"""Says in the header that a run was dry, and what it tells of its GPU."""

from __future__ import annotations

from nbprof.analysis import dry_verdict
from nbprof.ui.feature import Feature
from nbprof.ui.header import Fact
from nbprof.ui.view_model import ViewModel
from nbprof.units import format_bytes, format_ms

_DRY = "The code ran on tensors that have shapes and no values, so there are no times."
_BOUND = (
    "A bound, not a forecast: each operator at the card's peak FLOPs or its memory bandwidth, "
    "whichever is slower. Real steps take longer."
)


def facts(model: ViewModel) -> list[Fact]:
    dry = [profile.summary.dry for profile in model.profiles]
    if not any(dry):
        return []
    side = "" if all(dry) else " (after)" if dry[0] else " (before)"
    found, profile = [Fact(f"dry run{side}", _DRY, lead=True, first=True)], model.profile
    if (spare := dry_verdict.spare_bytes(profile)) is not None:
        card, size = profile.summary.card, format_bytes(abs(spare))
        text = (
            f"fits {card}, {size} to spare" if spare >= 0 else f"does not fit {card}, {size} over"
        )
        explanation = (
            f"The total against the card's {format_bytes(profile.summary.card_bytes)}. Leave room "
            "for CUDA's context, libraries' workspaces and the allocator's cache: none is counted."
        )
        found.append(Fact(text, explanation, lead=True, first=True))
    if not model.is_comparison and (least := dry_verdict.least_step_ms(profile)):
        found.append(Fact(f"at least {format_ms(least)} a step (roofline bound)", _BOUND))
    return found


FEATURE = Feature("dry", facts=facts)
