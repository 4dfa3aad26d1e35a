"""What `Profile.forecast` and `Profile.fit` return, and how it reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from nbprof.model.summary import Summary
from nbprof.units import format_bytes, format_ms

_NAMED = 3
_LEAST_FACTOR = 1e-3
#: Blocks of other sizes leave other gaps, so only this share of a full device is offered again.
_USABLE = 0.8


@dataclass(frozen=True, repr=False)
class Forecast:
    """The memory and time of a step after a change."""

    #: "cuda" if a GPU allocated anything, and otherwise "cpu".
    device: str
    #: The paths of the checkpointed modules.
    checkpoint: tuple[str, ...]
    #: The factor on the batch size.
    batch: float
    #: The rise above the cell's starting level, as in the table's peak columns.
    peak_bytes: float
    #: The peak without the change.
    before_bytes: float
    #: The peak and all that is older than the cell, such as parameters. `None` if not known.
    total_bytes: float | None
    #: The time that the change adds to one forward and backward pass. NaN for a dry run.
    extra_ms: float
    #: Python that checkpoints the modules. It is empty if no variable leads to them.
    code: str
    #: What the forecast assumes, as sentences.
    notes: tuple[str, ...]
    #: The total without the change.
    total_before_bytes: float | None = None

    def __str__(self) -> str:
        changes = [f"checkpointing {listed(self.checkpoint)}"] if self.checkpoint else []
        changes += [f"{_plain(self.batch)} times the batch"] if self.batch != 1 else []
        lines = [f"Forecast for {' and '.join(changes) or 'no change'}", *self.figures()]
        code = [f"\n{self.code}"] if self.code else []
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes), *code])

    __repr__ = __str__

    def figures(self) -> list[str]:
        """A line each for the peak, the total and the time."""
        sizes = {"Peak": (self.before_bytes, self.peak_bytes)}
        if self.total_bytes is not None and self.total_before_bytes is not None:
            sizes["Total"] = self.total_before_bytes, self.total_bytes
        lines = [f"  {name:6} {shift(*pair)}" for name, pair in sizes.items()]
        if math.isnan(self.extra_ms):
            return lines
        return [
            *lines,
            f"  {'Time':6} {'+' * (self.extra_ms > 0)}{format_ms(self.extra_ms)} a step",
        ]


@dataclass(frozen=True, repr=False)
class Fit:
    """Two ways to stay within a budget: another batch size, or checkpointing at today's."""

    #: The total to stay within.
    budget_bytes: float
    #: The largest factor on the batch size. It is 0 if none fits, and infinite if nothing grows.
    batch: float
    #: The paths to checkpoint. Empty if today's step fits as it is, and `None` if no choice does.
    checkpoint: tuple[str, ...] | None
    #: For those paths or, if no choice fits, for the lowest peak that was found.
    forecast: Forecast
    #: What the answer assumes, as sentences.
    notes: tuple[str, ...]

    def __str__(self) -> str:
        if self.batch == 0:
            batch = "No batch size fits"
        elif math.isinf(self.batch):
            batch = "Nothing grows with the batch"
        elif self.batch < _LEAST_FACTOR:
            batch = "Less than a thousandth of the batch fits"
        else:
            batch = f"Up to {factor(self.batch)} times the batch fits"
        lines = [f"Within {format_bytes(self.budget_bytes)}", f"{batch} without checkpointing."]
        names = listed(self.forecast.checkpoint)
        if self.checkpoint == ():
            lines.append("Today's batch fits as it is.")
        elif self.checkpoint:
            lines += [f"Today's batch fits by checkpointing {names}:", *self.forecast.figures()]
        else:
            lines.append("No checkpointing was found that makes today's batch fit.")
            lines += [f"The lowest is with {names}:", *self.forecast.figures()] if names else []
        code = [f"\n{self.forecast.code}"] if self.checkpoint and self.forecast.code else []
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes), *code])

    __repr__ = __str__


def listed(paths: Sequence[str]) -> str:
    """A few paths in full, or else the first and last."""
    paths = [path if path.isprintable() else repr(path) for path in paths]
    if len(paths) <= _NAMED:
        return ", ".join(paths)
    return f"{len(paths):,} modules ({paths[0]}, …, {paths[-1]})"


def shift(before: float, after: float) -> str:
    """Such as "96.0 MiB → 24.0 MiB (-75%)"."""
    change = f" ({round(100 * (after / before - 1)):+,}%)" if before > 0 else ""
    return f"{format_bytes(before)} → {format_bytes(after)}{change}"


def factor(value: float) -> str:
    """To three figures and rounded down, so that what is printed fits too."""
    step = 10.0 ** (math.floor(math.log10(value)) - 2)
    return _plain(math.floor(value / step + 1e-9) * step)


def _plain(value: float) -> str:
    """To six figures, and without an exponent."""
    return f"{Decimal(f'{value:.6g}'):,f}"


def after_running_out(summary: Summary) -> str:
    """How to find what fits, which the step that ran out of memory cannot tell."""
    budget = summary.memory.get(summary.full_device())
    held = budget and budget.total_bytes
    what = "what the device held here"
    process = summary.process_memory
    if held and summary.full_device() == "cpu" and process and process.limit_source != "process":
        # One huge request fails with the machine nearly empty. A process's own limit is on
        # addresses, so resident memory does not tell the room under it.
        held += max(process.limit_bytes - process.peak_bytes, 0)
        what = f"what the {process.limit_source} has for tensors"
    size = f'"{factor(_USABLE * held / 2**20).replace(",", "")} MiB"' if held else ""
    why = f" That size is {what}, less room for its allocator."
    return (
        "How much the rest of the step needs is not known. Profile a batch small enough to "
        f"finish: that profile's fit({size}) gives the largest batch.{why * bool(size)} "
        "A dry run (--dry) tells what this batch needs."
    )
