"""Gives the process's resident memory in the header."""

from __future__ import annotations

from nbprof.ui.feature import Feature
from nbprof.ui.header import Fact
from nbprof.ui.view_model import ViewModel
from nbprof.units import format_bytes

#: The limit stands in the header itself once the process has come to this share of it.
_NEAR_LIMIT = 0.5


def facts(model: ViewModel) -> list[Fact]:
    summary = model.profile.summary
    if model.is_comparison or (process := summary.process_memory) is None:
        return []
    text, limit = f"process {format_bytes(process.peak_bytes)}", format_bytes(process.limit_bytes)
    end = f" and ended at {format_bytes(process.end_bytes)}" if process.end_bytes else ""
    explanation = (
        f"The most resident memory in the whole run. It began at "
        f"{format_bytes(process.start_bytes)}{end}. The {process.limit_source}'s limit is {limit}."
    )
    if process.workers_bytes:
        text += f" + workers {format_bytes(process.workers_bytes)}"
        explanation += " Workers count without the pages that they share with the process."
    if process.peak_bytes + (process.workers_bytes or 0) >= _NEAR_LIMIT * process.limit_bytes:
        text += f" of {limit}"
    if summary.allocator:
        reserved = format_bytes(summary.allocator.reserved_bytes)
        explanation += f" On {summary.device_name()}, torch had up to {reserved} reserved."
    return [Fact(text, explanation)]


FEATURE = Feature("process", facts=facts)
