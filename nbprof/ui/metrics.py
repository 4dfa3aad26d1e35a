"""What each view shows: its columns, their explanations, and the figure that its bars draw.

A view has several metrics: forward, backward or both for time, and one for each memory figure and
device. The text tree, the static tree, the charts and the browser all read these definitions.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbprof.model import schema


@dataclass(frozen=True)
class Heading:
    key: str
    label: str
    #: "text", "calls", "ms", "bytes", "percent", or "interval" for `key`_low and `key`_high.
    unit: str
    help: str
    signed: bool = False
    #: When space is short, the columns with the highest number go first. 0 always stays.
    spare: int = 0


@dataclass(frozen=True)
class Metric:
    view: str
    device: str
    #: The metric's name among those of its view.
    label: str
    #: What the bars and charts measure, such as "CPU time".
    title: str
    unit: str
    #: The column that the bars draw, and the same figure without children.
    measure: str
    own: str
    columns: tuple[Heading, ...]
    #: The forward and backward columns, when the bar is split into them.
    parts: tuple[str, ...] = ()


def _heading(name: str, spare: int = 0) -> Heading:
    column = schema.COLUMNS[name]
    return Heading(name, column.label, column.unit, column.help, spare=spare)


CLASS = _heading("type", spare=2)
_STATUS = Heading(
    "status",
    "Status",
    "text",
    "Slower or faster by over 5% (15% for a small row), the same, or unknown if the runs cannot "
    "tell.",
)

#: How readily a memory column gives up its space, by its label.
_MEMORY_SPARE = {"At peak": 1, "Held": 1, "Allocated": 3, "Peak": 2}


def time_metrics(device: str, name: str) -> list[Metric]:
    """`name` is what people call the device, here and below."""
    total, own = _heading(f"{device}_ms"), _heading(f"{device}_self_ms")
    phases = _heading(f"{device}_fwd_ms", spare=4), _heading(f"{device}_bwd_ms", spare=4)
    first = CLASS, _heading("calls", spare=3)
    parts = tuple(phase.key for phase in phases)
    columns = (*first, total, own, *phases)
    both = Metric(device, device, "Both", f"{name} time", "ms", total.key, own.key, columns, parts)

    def narrowed(phase: Heading) -> Metric:
        word, keys = phase.label.lower(), (phase.key, _own(phase.key))
        headings = (
            replace(
                heading, key=key, help=heading.help.replace(", with", f", in {word} only, with")
            )
            for heading, key in zip((total, own), keys, strict=True)
        )
        title = f"{name} {word} time"
        return Metric(device, device, phase.label, title, "ms", *keys, (*first, *headings))

    return [both, *map(narrowed, phases)]


def memory_metrics(device: str, name: str) -> list[Metric]:
    headings = {
        key: _heading(key, _MEMORY_SPARE.get(schema.COLUMNS[key].label, 4))
        for key in schema.MEMORY_COLUMNS
        if key.startswith(device)
    }
    params = _heading("param_bytes", spare=4)

    def drawn(total: Heading) -> Metric:
        word = total.label.lower()
        explanation = f"{total.label}, without children: what the row's own code allocated."
        own = Heading(_own(total.key), f"Self {word}", "bytes", explanation)
        columns = (CLASS, *(replace(h, spare=0) if h is total else h for h in headings.values()))
        title = f"{name} memory {word}"
        return Metric(
            "memory",
            device,
            total.label,
            title,
            "bytes",
            total.key,
            own.key,
            (*columns, own, params),
        )

    # Peaks of different calls do not add up, so they make no bars.
    return [drawn(headings[f"{device}_{part}_bytes"]) for part in ("at_peak", "held", "alloc")]


def _own(key: str) -> str:
    """The same figure without children, as in `cpu_self_fwd_ms`."""
    return key.replace("_", "_self_", 1)


def compared(metric: Metric, status: str, *, with_interval: bool) -> Metric:
    """The same metric on a comparison, whose columns end in one of `schema.SIDES`.

    The interval, and the verdict in the column `status`, stand only beside the time they are for.
    """
    measure, unit, title = metric.measure, metric.unit, metric.title
    columns: tuple[Heading, ...] = (
        replace(CLASS, spare=3),
        Heading(f"{measure}_before", "Before", unit, f"{title} before, with children.", spare=2),
        Heading(f"{measure}_after", "After", unit, f"{title} after, with children."),
        Heading(f"{measure}_delta", "Change", unit, "After minus before.", signed=True),
        Heading(f"{measure}_percent", "%", "percent", "The change as a share of before.", True, 1),
        Heading(f"{metric.own}_delta", "Self", unit, "The change without children.", True, 4),
    )
    if measure != f"{metric.device}_ms":
        return replace(metric, columns=columns, parts=())
    if with_interval:
        explanation = f"The 95% interval for the change in {title}, also drawn across the bar."
        columns += (
            Heading(f"{metric.device}_ratio", "Interval", "interval", explanation, spare=2),
        )
    return replace(metric, columns=(*columns, replace(_STATUS, key=status)), parts=())
