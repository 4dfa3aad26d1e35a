"""Says in the header that the machine was busy."""

from __future__ import annotations

from nbprof.analysis.busy import is_busy, waiting_share
from nbprof.ui.feature import Feature
from nbprof.ui.header import Fact
from nbprof.ui.view_model import ViewModel


def facts(model: ViewModel) -> list[Fact]:
    shares = [waiting_share(profile) for profile in model.profiles if is_busy(profile)]
    if not shares:
        return []
    explanation = "For that share of the time, the code was ready to run but had no core."
    if not model.is_comparison:
        explanation += " The table's times include that wait, and the findings leave it out."
    return [Fact(f"busy machine ({max(shares):.0%} waiting)", explanation, True)]


FEATURE = Feature("busy", facts=facts)
