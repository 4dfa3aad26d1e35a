"""The sizes of parameters, gradients and optimizer state, by kind of device."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from nbprof.capture import torch_state
from nbprof.capture.modules.structure import parameters_of
from nbprof.summary import MemoryBudget


def _bytes(tensors: Iterable[Any]) -> Counter[str]:
    sizes: dict[str, int] = defaultdict(int)
    with torch_state.unobserved():
        for tensor in {id(t): t for t in tensors if isinstance(t, torch.Tensor)}.values():
            if tensor.is_sparse:
                tensor = torch_state.sparse_values(tensor)
            sizes[tensor.device.type] += tensor.nbytes
    return Counter(sizes)


def _gradient_bytes(parameters: Iterable[Any]) -> Counter[str]:
    with torch_state.unobserved():
        return _bytes([p.grad for p in parameters if p is not None and p.is_leaf])


def _state_bytes(optimizer: torch.optim.Optimizer) -> Counter[str]:
    entries = [entry for entry in optimizer.state.values() if isinstance(entry, dict)]
    values = [value for entry in entries for value in entry.values()]
    return _bytes(t for value in values for t in (value if isinstance(value, list) else [value]))


class OptimizerSizes:
    """Measures each optimizer after its first step, when its state and the gradients both exist."""

    def __init__(self) -> None:
        self._seen: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._pending = False
        self._state: Counter[str] = Counter()
        self._gradients: Counter[str] = Counter()

    def watch(self, optimizer: object) -> None:
        """Take note of an optimizer that is about to step."""
        if isinstance(optimizer, torch.optim.Optimizer) and optimizer not in self._seen:
            self._seen.add(optimizer)
            self._pending = True

    def stepped(self) -> None:
        """Measure, if a new optimizer has just made its first step."""
        if not self._pending:
            return
        self._pending = False
        optimizers = [o for o in self._seen if hasattr(o, "state") and hasattr(o, "param_groups")]
        self._state |= sum(map(_state_bytes, optimizers), Counter())
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._gradients |= _gradient_bytes(p for group in groups for p in group["params"])

    def fill(self, budgets: dict[str, MemoryBudget], rows: list[Any], trained: bool) -> None:
        """Set the sizes in each device's budget. Gradients are looked for only if `trained`."""
        if not budgets:
            return
        parameters: dict[str, int] = defaultdict(int)
        for _, _, size, device in {param for row in rows for param in row.params}:
            parameters[device] += size
        gradients = self._gradients
        if trained and not gradients:
            held = [(row.ref(), row.facts) for row in rows if row.params]
            alive = (parameters_of(module, facts) for module, facts in held if module is not None)
            gradients = _gradient_bytes(p for parameters in alive for p in parameters)
        for device, budget in budgets.items():
            budget.parameter_bytes = float(parameters[device])
            budget.gradient_bytes = float(gradients[device]) if gradients or not trained else None
            budget.optimizer_bytes = (
                float(self._state[device]) if self._state or gradients or not trained else None
            )
