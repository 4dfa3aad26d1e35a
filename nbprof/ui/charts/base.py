"""What every chart shares."""

from __future__ import annotations

import textwrap
from html import escape
from typing import Any

from nbprof.model.summary import Summary
from nbprof.ui.view_model import ViewModel

Spec = dict[str, Any]

#: By kind of device, the name of the line that is drawn over the tensors' level.
BEYOND_TENSORS = {"cpu": "process", "cuda": "reserved"}


def starting_level(summary: Summary, device: str) -> float | None:
    """What to take off that line, for it to count from where the tensors' level does."""
    if device == "cpu":
        return summary.process_memory.start_bytes if summary.process_memory else None
    return summary.allocator.start_bytes if summary.allocator else None


def plain(text: str) -> str:
    """`text` in a form that plotly reads as neither markup nor a formula."""
    return escape(text, quote=False).replace("$", "&#36;")


def wrapped(text: str, width: int) -> str:
    return "<br>".join(plain(line) for line in textwrap.wrap(text, width))


def tail(path: str, length: int) -> str:
    """At most `length` characters of a path, whose end says the most."""
    return plain(path if len(path) <= length else "…" + path[1 - length :])


def figure(title: str, traces: list[Spec], **layout: Any) -> Spec:
    corner = {"x": 0, "xanchor": "left", "y": 1, "yanchor": "top", "pad": {"l": 8, "t": 8}}
    base = {
        "title": {"text": plain(title), "font": {"size": 12}, **corner},
        "height": 340,
        "margin": {"l": 8, "r": 8, "t": 28, "b": 8},
        "font": {"size": 11},
        "legend": {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
        "hoverlabel": {"align": "left"},
    }
    return {"data": traces, "layout": base | layout}


def blank(reason: str) -> Spec:
    """A chart that says why there is nothing to draw."""
    text = wrapped(reason, 70)
    note = {"text": text, "showarrow": False, "xref": "paper", "yref": "paper", "x": 0.5, "y": 0.5}
    hidden = {"visible": False}
    return figure("", [], annotations=[note], xaxis=hidden, yaxis=hidden, height=120)


def highlight(spec: Spec, model: ViewModel, focus: int) -> Spec:
    """Bring out the points whose `customdata` is the path of a row in or below `focus`."""
    if not focus:
        return spec
    paths = model.texts("path")
    within = {paths[row] for row in model.outline.subtree(focus)}
    for trace in spec["data"]:
        if "customdata" in trace:
            trace["selectedpoints"] = [
                at for at, path in enumerate(trace["customdata"]) if path in within
            ]
    return spec


def axis(unit: str, largest: float) -> tuple[float, Spec]:
    """The divisor that puts values up to `largest` in a readable unit, and an axis for them."""
    if unit == "bytes":
        steps = [(1024.0**power, name) for power, name in enumerate(("B", "KiB", "MiB", "GiB"))]
    else:
        steps = [(1e-3, "µs"), (1.0, "ms"), (1e3, "s")]
    size, name = max((step for step in steps if 2 * step[0] <= largest), default=steps[0])
    return size, {"ticksuffix": f" {name}", "automargin": True, "zeroline": False}
