"""The total that a device has to hold, and its parts."""

from __future__ import annotations

from typing import NamedTuple

from nbprof.model.summary import MemoryBudget
from nbprof.ui.view_model import ViewModel
from nbprof.units import format_bytes


class Part(NamedTuple):
    label: str
    bytes: float | None
    help: str


def main_device(model: ViewModel) -> str:
    """The kind of device whose total the header gives."""
    return "cuda" if "cuda" in model.profile.summary.memory else "cpu"


def parts(model: ViewModel, device: str) -> list[Part]:
    """The total, then what it is made of. Empty where it is not known."""
    budget = None if model.is_comparison else model.profile.summary.memory.get(device)
    if budget is None or not budget.total_bytes:
        return []
    named = [
        Part("Parameters", budget.peak_parameter_bytes, "The models' parameters."),
        Part(
            "Gradients",
            budget.peak_gradient_bytes,
            f"Those that existed at that moment, of {format_bytes(budget.gradient_bytes)} in all.",
        ),
        Part("Optimizer state", budget.peak_optimizer_bytes, "Such as Adam's two moments."),
        Part(
            "Activations",
            budget.peak_activation_bytes,
            "What that step's forward pass had made and not yet freed.",
        ),
    ]
    rest = max(budget.total_bytes - sum(part.bytes or 0 for part in named), 0)
    return [
        Part("Total", budget.total_bytes, _meaning(budget, device)),
        *named,
        Part("Rest", rest, "Such as data, workspaces and the gradients of activations."),
    ]


def _meaning(budget: MemoryBudget, device: str) -> str:
    older = "the older parameters, gradients and optimizer state"
    older = "all older tensors" if device == "cuda" else older
    where = f" The peak was reached in {budget.peak_path}." if budget.peak_path else ""
    return f"The most that the device had to hold: the peak, and {older}.{where}"


def line(model: ViewModel, separator: str = "  ·  ") -> str:
    """The parts of the header's total, or nothing."""
    found = parts(model, main_device(model))[1:]
    texts = [f"{part.label.lower()} {format_bytes(part.bytes)}" for part in found]
    return "Of the total: " + separator.join(texts) if texts else ""
