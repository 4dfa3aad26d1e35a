"""What each view shows: its columns, their explanations, and the figure that its bars draw.

A view has several lenses: forward, backward or both for time, and one for each memory figure and
device. The text tree, the static tree, the charts and the browser all read these definitions.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

DEVICE_NAMES = {"cpu": "CPU", "cuda": "CUDA"}
SIDES = ("before", "after", "delta")


@dataclass(frozen=True)
class Column:
    key: str
    label: str
    #: "text", "calls", "ms", "bytes" or "percent".
    unit: str
    help: str
    signed: bool = False
    #: When space is short, the columns with the highest number go first. 0 always stays.
    spare: int = 0


@dataclass(frozen=True)
class Lens:
    view: str
    device: str
    #: The lens's name among those of its view.
    label: str
    #: What the bars and charts measure, such as "CPU time".
    title: str
    unit: str
    #: The column that the bars draw, and the same figure without children.
    measure: str
    own: str
    columns: tuple[Column, ...]
    #: The forward and backward columns, when the bar is split into them.
    parts: tuple[str, ...] = ()


CLASS = Column("type", "Class", "text", "The module's class, or the kind of row.", spare=2)
_CALLS = Column("calls", "Calls", "calls", "Forward calls. Recomputation is not one.", spare=3)
_STATUS = Column(
    "status",
    "Status",
    "text",
    "Slower or faster beyond the noise between repeats. Unknown when single runs cannot tell.",
)

_TIME_HELP = {
    "cpu": "Wall time on the host",
    "cuda": "GPU time of the kernels, copies and memsets that the row launched",
}
_BACKWARD_HELP = "Time in the backward pass, recomputation included."
_FORWARD_HELP = "Time outside the backward pass."

# Part of the column's name: label, explanation, and how readily it gives up its space.
_MEMORY = {
    "alloc": ("Allocated", "Tensor memory taken over all calls, with children.", 1),
    "freed": ("Freed", "Tensor memory given back over all calls, with children.", 3),
    "peak": ("Peak", "The highest rise within one call, above that call's starting level.", 1),
    "at_peak": ("At peak", "What the row allocated that was live at the cell's peak.", 0),
    "held": ("Held", "What its forward allocated that was still live when backward began.", 0),
}
_PARAMS = Column(
    "param_bytes", "Params", "bytes", "Size of the parameters, with children.", spare=4
)


def time_lenses(device: str) -> list[Lens]:
    forward, backward = f"{device}_fwd_ms", f"{device}_bwd_ms"
    split = (
        Column(forward, "Forward", "ms", _FORWARD_HELP, spare=4),
        Column(backward, "Backward", "ms", _BACKWARD_HELP, spare=4),
    )
    lenses = []
    for label, part in (("Both", ""), ("Forward", "_fwd"), ("Backward", "_bwd")):
        measure, own = f"{device}{part}_ms", f"{device}_self{part}_ms"
        phase = f" {label.lower()}" if part else ""
        what = _TIME_HELP[device] + (f", in{phase} only" if part else "")
        columns = (
            CLASS,
            _CALLS,
            Column(measure, "Total", "ms", f"{what}, with children."),
            Column(own, "Self", "ms", f"{what}, without children."),
        )
        lens = Lens(
            device,
            device,
            label,
            f"{DEVICE_NAMES[device]}{phase} time",
            "ms",
            measure,
            own,
            columns,
        )
        lenses.append(
            lens if part else replace(lens, columns=columns + split, parts=(forward, backward))
        )
    return lenses


def memory_lenses(device: str) -> list[Lens]:
    columns = tuple(
        Column(f"{device}_{part}_bytes", label, "bytes", explanation, spare=spare)
        for part, (label, explanation, spare) in _MEMORY.items()
    )
    # Peaks of different calls do not add up, so they make no bars.
    return [
        Lens(
            "memory",
            device,
            _MEMORY[part][0],
            f"{DEVICE_NAMES[device]} memory {_MEMORY[part][0].lower()}",
            "bytes",
            f"{device}_{part}_bytes",
            f"{device}_self_{part}_bytes",
            (CLASS, *columns, _PARAMS),
        )
        for part in ("at_peak", "held", "alloc")
    ]


def compared(lens: Lens) -> Lens:
    """The same lens on a comparison, whose columns end in one of `SIDES`."""
    measure, unit, title = lens.measure, lens.unit, lens.title
    columns = (
        replace(CLASS, spare=3),
        Column(f"{measure}_before", "Before", unit, f"{title} before, with children.", spare=1),
        Column(f"{measure}_after", "After", unit, f"{title} after, with children."),
        Column(f"{measure}_delta", "Change", unit, "After minus before.", signed=True),
        Column(f"{measure}_percent", "%", "percent", "The change as a share of before.", True, 2),
        Column(f"{lens.own}_delta", "Self", unit, "The change without children.", True, 4),
    )
    return replace(lens, columns=(*columns, _STATUS) if unit == "ms" else columns, parts=())
