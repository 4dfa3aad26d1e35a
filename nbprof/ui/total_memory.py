"""The total that a device has to hold, and what it is made of."""

from __future__ import annotations

from typing import NamedTuple

from nbprof.model.summary import MemoryBudget
from nbprof.ui.view_model import ViewModel
from nbprof.units import format_bytes


class Share(NamedTuple):
    label: str
    bytes: float | None
    help: str


def main_device(model: ViewModel) -> str:
    """The kind of device whose total the header gives."""
    return "cuda" if "cuda" in model.profile.summary.memory else "cpu"


def shares(model: ViewModel, device: str) -> list[Share]:
    """The total, then what it is made of. Empty where it is not known."""
    budget = None if model.is_comparison else model.profile.summary.memory.get(device)
    if budget is None or not budget.total_bytes:
        return []
    named = [
        Share("Parameters", budget.peak_parameter_bytes, "The models' parameters."),
        Share(
            "Gradients",
            budget.peak_gradient_bytes,
            f"Those that existed at that moment, of {format_bytes(budget.gradient_bytes)} in all.",
        ),
        Share("Optimizer state", budget.peak_optimizer_bytes, "Such as Adam's two moments."),
        Share(
            "Activations",
            budget.peak_activation_bytes,
            "What that step's forward pass had made and not yet freed.",
        ),
    ]
    rest = max(budget.total_bytes - sum(share.bytes or 0 for share in named), 0)
    return [
        Share("Total", budget.total_bytes, _meaning(budget, device)),
        *named,
        Share("Rest", rest, "Such as data, workspaces and the gradients of activations."),
    ]


def _meaning(budget: MemoryBudget, device: str) -> str:
    older = "the older parameters, gradients, optimizer state, buffers and inputs"
    older = "all older tensors" if device == "cuda" else older
    where = f" The peak was reached in {budget.peak_path}." if budget.peak_path else ""
    return f"The most that the device had to hold: the peak, and {older}.{where}"


def line(model: ViewModel, separator: str = "  ·  ") -> str:
    """The shares of the header's total, or nothing."""
    found = shares(model, main_device(model))[1:]
    texts = [f"{share.label.lower()} {format_bytes(share.bytes)}" for share in found]
    return "Of the total: " + separator.join(texts) if texts else ""
