"""What one run did and computed, and whether another run agrees with it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbprof.capture.backend import storage, torch_state
from nbprof.capture.modules import shapes
from nbprof.capture.outputs import (
    Outputs,
    Sample,
    can_pair,
    finite_parts,
    output_error,
    parameters,
    sample,
)
from nbprof.tuning.change import ModelUse

#: How many elements are kept of each gradient, and of each weight round a step.
_GRADIENT_ELEMENTS, _WEIGHT_ELEMENTS = 2**18, 2**12
#: A gradient that should be 0 is all rounding. So none is taken to be smaller than this share of
#: the largest.
_LEAST_GRADIENT = 0.1
#: Nor is an update taken to be smaller than this many roundings of the weights.
_LEAST_UPDATE = 1000


class Difference(NamedTuple):
    error: float
    #: What differs the most, such as "outputs".
    what: str


class Observation(Outputs):
    """The outputs up to the first optimizer step, each weight's first gradient, and its update.

    Later steps are left out, since training makes any rounding grow. `on_use` is told of each model
    and optimizer before it first runs. With `no_dropout`, models run as in evaluation, but for
    their norms and recurrent layers.
    """

    def __init__(
        self, trainable: Sequence[Tensor], on_use: Callable[[Any], None], no_dropout: bool = False
    ) -> None:
        super().__init__()
        self._trainable, self._on_use, self._no_dropout = trainable, on_use, no_dropout
        self.uses: dict[int, ModelUse] = {}
        self.optimizers: dict[int, Optimizer] = {}
        #: Each model call with its input shapes, and each optimizer step, in order.
        self.work: list[str] = []
        self.gradients: dict[Hashable, Sample] = {}
        self._hooked: set[int] = set()
        #: For each optimizer, the weights before its first step, and those after it.
        self._before_step: dict[int, list[Sample]] = {}
        self._after_step: dict[int, list[Sample]] = {}
        self._roundoff = 0.0
        self._undo = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._undo, super().watching():
            self._undo.callback(register_optimizer_step_pre_hook(self._will_step).remove)
            self._undo.callback(register_optimizer_step_post_hook(self._has_stepped).remove)
            for tensor in self._trainable:
                self._hook(tensor, id(tensor))
            yield

    def _hook(self, tensor: Tensor, key: Hashable) -> None:
        if tensor.requires_grad and id(tensor) not in self._hooked:
            self._hooked.add(id(tensor))
            self._undo.callback(tensor.register_hook(partial(self._see_gradient, key)).remove)

    def _see_gradient(self, key: Hashable, gradient: Tensor | None) -> None:
        is_first = key not in self.gradients
        if is_first and gradient is not None and (found := sample(gradient, _GRADIENT_ELEMENTS)):
            self.gradients[key] = found

    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs, _ = shapes.as_text(shapes.of(args, kwargs)) or ("no tensor", "")
        self.work.append(f"{type(module).__name__} on {inputs}")
        weights = parameters(module)
        if id(module) not in self.uses:
            self._on_use(module)
            self.uses[id(module)] = ModelUse(module)
            # Those of a model that each run builds anew are known by their place.
            for number, tensor in enumerate(weights):
                self._hook(tensor, (len(self.uses), number))
        places = {storage.device_type(tensor) for tensor in weights[:1]} - {"meta"}
        self.uses[id(module)].under_autocast |= any(map(torch.is_autocast_enabled, places))
        for _, inner in torch_state.named_modules(module) if self._no_dropout else ():
            if not (isinstance(inner, nn.RNNBase) or hasattr(inner, "track_running_stats")):
                inner.training = False

    def after_call(self, module: nn.Module, output: Any) -> None:
        use = self.uses[id(module)]
        use.returns_float32 &= isinstance(output, Tensor) and output.dtype == torch.float32
        for tensor in shapes.tensors_in(output):
            if tensor.grad_fn is not None:
                use.has_graph = True
                tensor.register_hook(partial(_see_backward, use))
        if not self._before_step:
            super().after_call(module, output)

    def _will_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not is_dynamo_compiling():
            self._note_step(optimizer, self._before_step)

    def _has_stepped(self, optimizer: Optimizer, *_: Any) -> None:
        if not is_dynamo_compiling():
            self._note_step(optimizer, self._after_step)

    @torch_state.hidden_from_dynamo
    def _note_step(self, optimizer: Optimizer, kept: dict[int, list[Sample]]) -> None:
        if kept is self._before_step:
            self.work.append(f"a step of {type(optimizer).__name__}")
        if id(optimizer) not in kept:
            self._on_use(optimizer)
            self.optimizers[id(optimizer)] = optimizer
            weights = [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]
            self._roundoff = max([self._roundoff, *(torch.finfo(p.dtype).eps for p in weights)])
            kept[id(optimizer)] = list(filter(None, (sample(p, _WEIGHT_ELEMENTS) for p in weights)))

    @property
    def results(self) -> list[Sample]:
        """A returned loss is left out: it follows from the outputs, and may be all rounding."""
        if self._before_step and (self.of_models or self.gradients):
            return self.of_models
        return self.of_models + [
            s for s in self.returned if s.values.size > 1 or not self.of_models
        ]

    def difference_to(self, other: Observation) -> Difference:
        """How far the other run is from this one."""
        if not can_pair(self.results, other.results):
            return Difference(math.inf, "shapes of the outputs")
        found = [Difference(output_error(self.results, other.results), "outputs")]
        found.append(Difference(_gradient_error(self.gradients, other.gradients), "gradients"))
        # Adam makes much of any difference in a small gradient, so updates are held only to the
        # same gradients.
        if not found[-1].error:
            found.append(Difference(self._update_error(other), "updated weights"))
        return max(found, key=lambda difference: difference.error)

    def _update_error(self, other: Observation) -> float:
        start, was, now = (
            [found for samples in kept.values() for found in samples]
            for kept in (self._before_step, self._after_step, other._after_step)
        )
        if not can_pair(was, now):
            return math.inf
        if not was or not can_pair(start, was):
            return 0.0
        apart = math.hypot(*map(_distance, was, now))
        least = _LEAST_UPDATE * self._roundoff * math.hypot(*map(_norm, was))
        return apart and apart / (max(math.hypot(*map(_distance, start, was)), least) or apart)


def _see_backward(use: ModelUse, _gradient: Tensor) -> None:
    use.has_backward = True


def _norm(found: Sample) -> float:
    sizes = np.abs(found.values).astype(np.float64)
    return float(np.linalg.norm(sizes[np.isfinite(sizes)]))


def _distance(first: Sample, second: Sample) -> float:
    parts = finite_parts(first, second) if first.shape == second.shape else None
    return math.inf if parts is None else float(np.linalg.norm(parts[1] - parts[0]))


def _gradient_error(was: Mapping[Hashable, Sample], now: Mapping[Hashable, Sample]) -> float:
    """The largest norm of a gradient's change, as a share of that gradient's norm."""
    if was.keys() != now.keys():
        return math.inf
    norms = {key: _norm(found) for key, found in was.items()}
    least = _LEAST_GRADIENT * max(norms.values(), default=0)
    distances = {key: _distance(was[key], now[key]) for key in was}
    errors = (apart / (max(norms[key], least) or 1) for key, apart in distances.items())
    return max(errors, default=0.0)
