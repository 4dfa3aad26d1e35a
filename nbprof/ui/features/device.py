"""Says in the header how a device without a tracer was measured."""

from __future__ import annotations

from nbprof.model.summary import BY_GRAPHS, BY_WAITS, UNTIMED
from nbprof.ui.feature import Feature
from nbprof.ui.header import Fact
from nbprof.ui.view_model import ViewModel


def facts(model: ViewModel) -> list[Fact]:
    summary, name = model.device_summary, model.device_name()
    if summary.device_timing == BY_WAITS:
        text = "overlap lost" + ", peaks sampled" * ("cuda" in summary.memory)
        explanation = (
            f"nbprof waited for {name} at each change of row, so the host and the device never ran "
            f"side by side, and memory was read only there. A row's {name} time is that wait. Work "
            "that ended before it, as for .item(), is only in the row's CPU time."
        )
    elif summary.device_timing == BY_GRAPHS:
        text = "rows show tracing"
        explanation = (
            f"Modules only build a graph on {name}, so their times are those of tracing. The "
            "device's time is known for each step."
        )
    elif summary.device_timing == UNTIMED:
        text = f"{name} not measured"
        explanation = "The times show how long the host took to queue the work or wait for it."
    else:
        return []
    return [Fact(text, explanation)]


FEATURE = Feature("device", facts=facts)
