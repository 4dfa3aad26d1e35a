"""Throughput in the header."""

from __future__ import annotations

from nbprof.analysis.throughput import overall, peak_flops
from nbprof.ui.feature import Feature
from nbprof.ui.header import Fact
from nbprof.ui.rates import format_rate
from nbprof.ui.view_model import ViewModel, format_value

_OVER = "over the time of the recorded steps, without evaluation or the reading of a prompt"
_COUNTED = {
    "samples": f"The batches that the main model was given, {_OVER}.",
    "tokens": f"The token ids that the main model was given, padding included, {_OVER}.",
}


def _facts(model: ViewModel) -> list[Fact]:
    if model.is_comparison:
        return []
    rates, facts = overall(model.profile), []
    each = " Each rank does this many." if model.ranks else ""
    # One call, which is often the first, has no rate to speak of.
    for unit, explanation in _COUNTED.items() if _is_a_loop(model) else ():
        if rate := rates.get(f"{unit}_per_s"):
            text = f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
            facts.append(Fact(f"{text} {unit}/s", explanation + each))
    if share := rates.get("peak_flops_share"):
        peak = format_rate(peak_flops(model.profile), "FLOP")
        explanation = f"The operators' FLOPs {_OVER}, against the device's {peak}."
        text = format_value(100 * share, "percent") if share >= 0.001 else "under 0.1%"
        facts.append(Fact(f"{text} of peak FLOPs", explanation))
    return facts


def _is_a_loop(model: ViewModel) -> bool:
    return model.profile.summary.steps > 1 or model.profile.summary.covers is not None


FEATURE = Feature("throughput", facts=_facts)
