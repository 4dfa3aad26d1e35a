"""The sizes of parameters, gradients and optimizer state, by kind of device."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from nbprof.capture.backend import storage, torch_state
from nbprof.capture.backend.extents import Extent, total_size
from nbprof.capture.classes import container_lister
from nbprof.capture.modules.weights import parameters_of
from nbprof.capture.weak_map import WeakMap
from nbprof.model.schema import device_of
from nbprof.model.summary import MemoryBudget

#: Bytes by kind of device. NaN where some tensor's size cannot be told.
Sizes = dict[str, float]
_MAX_DEPTH = 4


def _bytes(tensors: Iterable[Any]) -> Sizes:
    extents: dict[str, list[Extent]] = defaultdict(list)
    with torch_state.unobserved():
        for tensor in {id(t): t for t in tensors if t is not None}.values():
            if address := storage.plain_address(tensor):
                extents[device_of(tensor.device.type)].append((address, tensor.nbytes, ()))
            elif (device := storage.device_type(tensor)) != "meta":
                extents[device_of(device)] += storage.extents(storage.as_it_counts(tensor))
    return {device: total_size(found) for device, found in extents.items()}


def _gradient_bytes(parameters: Iterable[Any]) -> Sizes:
    return _bytes(storage.as_it_counts(p).grad for p in parameters if p is not None and p.is_leaf)


def _tensors_in(value: Any, depth: int = _MAX_DEPTH) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and (lister := container_lister(type(value))):
        for _, member in lister(value):
            yield from _tensors_in(member, depth - 1)


def _raise_to(sizes: Sizes, found: Sizes) -> None:
    for device, size in found.items():
        sizes[device] = size if math.isnan(size) else max(sizes.get(device, 0), size)


class OptimizerSizes:
    """Measures each optimizer after its first step, when its state and the gradients both exist.

    One that steps inside a backward pass is measured when the cell ends.
    """

    def __init__(self) -> None:
        self._seen: WeakMap[torch.optim.Optimizer, bool] = WeakMap()
        self._unmeasured: list[weakref.ref[torch.optim.Optimizer]] = []
        #: Whether an optimizer was gone before it could be measured.
        self._missed = False
        self._state: Sizes = {}
        self._gradients: Sizes = {}

    def watch(self, optimizer: object) -> None:
        """Take note of an optimizer that is about to step."""
        if isinstance(optimizer, torch.optim.Optimizer) and not self._seen.get(optimizer):
            self._seen.put(optimizer, True)
            self._unmeasured.append(weakref.ref(optimizer))

    def living(self) -> list[torch.optim.Optimizer]:
        """Those that have begun a step, and are still there."""
        return self._seen.living()

    @property
    def has_unmeasured(self) -> bool:
        return bool(self._unmeasured)

    def stepped(self) -> None:
        """Measure, if a new optimizer has made its first step."""
        if not self.has_unmeasured:
            return
        self._missed |= any(ref() is None for ref in self._unmeasured)
        self._unmeasured.clear()
        optimizers = self._measure_state()
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        _raise_to(self._gradients, _gradient_bytes(p for group in groups for p in group["params"]))

    def _measure_state(self) -> list[torch.optim.Optimizer]:
        optimizers = [
            o for o in self.living() if hasattr(o, "state") and hasattr(o, "param_groups")
        ]
        _raise_to(self._state, _bytes(t for o in optimizers for t in _tensors_in(o.state)))
        return optimizers

    def fill(self, budgets: dict[str, MemoryBudget], rows: list[Any], trained: bool) -> None:
        """Set the sizes in each device's budget. Gradients are looked for only if `trained`."""
        if not budgets:
            return
        self.stepped()
        # A parameter gets its state at the first step in which it has a gradient.
        self._measure_state()
        parameters: Sizes = defaultdict(float)
        for _, _, size, device in {param for row in rows for param in row.params}:
            parameters[device_of(device)] += size
        gradients, state = self._gradients, self._state
        if trained and not gradients:
            held = [(row.ref(), bool(row.facts.sealed_kind)) for row in rows if row.params]
            alive = (
                parameters_of(module, recurse) for module, recurse in held if module is not None
            )
            gradients = _gradient_bytes(p for parameters in alive for p in parameters)
        has_gradients = bool(gradients) or not trained
        has_state = (bool(state) or has_gradients) and not self._missed
        for device, budget in budgets.items():
            budget.parameter_bytes = _known(parameters, device)
            budget.gradient_bytes = _known(gradients, device) if has_gradients else None
            budget.optimizer_bytes = _known(state, device) if has_state else None


def _known(sizes: Sizes, device: str) -> float | None:
    size = float(sizes.get(device, 0))
    return None if math.isnan(size) else size
