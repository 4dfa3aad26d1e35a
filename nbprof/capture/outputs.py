"""What a run computed, and how far that is from what another run computed."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nbprof.capture.backend import accelerators, storage, torch_state
from nbprof.capture.backend.hooks.outermost import watch_outermost_calls
from nbprof.capture.modules.shapes import tensors_in

#: Of a larger tensor, about this many evenly spaced elements are kept.
MAX_ELEMENTS = 2**22
#: Outputs that come after this many elements have been kept are left out.
MAX_ELEMENTS_IN_ALL = 2**26
#: So many elements of so many parameters tell whether a model's weights have moved.
_PROBED = 16


class Sample(NamedTuple):
    """A tensor's shape, and a flat copy of its values on the host."""

    shape: tuple[int, ...]
    values: NDArray[Any]


def sample(tensor: Tensor, most: int = MAX_ELEMENTS) -> Sample | None:
    """`None` for a tensor whose values cannot be read, such as a meta tensor or one in `vmap`."""
    if torch_state.jit_tracing() or accelerators.capturing_graph():
        return None
    with suppress(RuntimeError, TypeError):
        dense = storage.local_shard(tensor).detach().to_dense()
        dense = dense.dequantize() if dense.is_quantized else dense
        # An odd stride does not fall into step with the width of a layer.
        flat = dense.reshape(-1)[:: max(math.ceil(dense.numel() / most), 1) | 1].cpu()
        if flat.is_floating_point() and flat.itemsize < 4:
            flat = flat.float()
        return Sample(tuple(dense.shape), flat.numpy(force=True).copy())
    return None


def can_pair(first: Sequence[Sample], second: Sequence[Sample]) -> bool:
    return [found.shape for found in first] == [found.shape for found in second]


def finite_parts(first: Sample, second: Sample) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Both without their infinities and NaNs, or `None` if they differ in those."""
    kind = np.result_type(first.values, second.values, np.float64)
    was, now = first.values.astype(kind), second.values.astype(kind)
    finite = np.isfinite(was) & np.isfinite(now)
    if finite.all():
        return was, now
    is_alike = np.array_equal(was[~finite], now[~finite], equal_nan=True)
    return (was[finite], now[finite]) if is_alike else None


def output_error(before: Iterable[Sample], after: Iterable[Sample]) -> float:
    """The largest difference in any pair, as a share of the largest value in that pair's first.

    For whole numbers, such as tokens, it is the share of them that differ.
    """
    errors = [0.0]
    for first, second in zip(before, after, strict=True):
        if (parts := finite_parts(first, second)) is None:
            return math.inf
        was, now = parts
        if not (difference := np.abs(now - was)).any():
            continue
        if first.values.dtype.kind in "biu":
            errors.append(float(np.mean(difference > 0)))
        else:
            errors.append(float(difference.max() / (np.abs(was).max() or difference.max())))
    return max(errors)


class Outputs:
    """The outputs of one run's models, and the tensors in the value that it returned."""

    def __init__(self) -> None:
        self.returned: list[Sample] = []
        #: Keyed by whether the module has parameters, which a loss or a transform has not.
        self._outputs: dict[bool, list[Sample]] = {True: [], False: []}
        self._room = MAX_ELEMENTS_IN_ALL
        #: By each model's id, a few of its weights at its first call.
        self._weights: dict[int, list[Sample]] = {}

    @property
    def of_models(self) -> list[Sample]:
        return self._outputs[True] or self._outputs[False]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            watch_outermost_calls(undo, self.before_call, self.after_call)
            yield

    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if id(model := torch_state.unwrapped(module)) not in self._weights:
            trained = [p for p in parameters(model) if p.requires_grad and not is_lazy(p)]
            probes = (sample(weights, _PROBED) for weights in trained[-_PROBED:])
            self._weights[id(model)] = list(filter(None, probes))

    def after_call(self, module: nn.Module, output: Any) -> None:
        kept = self._outputs[bool(parameters(module))]
        for tensor in tensors_in(output):
            if self._room > 0 and (found := sample(tensor)):
                kept.append(found)
                self._room -= found.values.size

    def see_returned(self, value: Any) -> None:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            self.returned = [Sample(value.shape, value.flatten())]
        else:
            self.returned = list(filter(None, map(sample, tensors_in(value))))

    def error_to(self, other: Outputs) -> float | None:
        """How far the other run's results are from these, or `None` if they cannot be paired.

        They cannot if one run has trained a model that the other then used.
        """
        for model in self._weights.keys() & other._weights.keys():
            was, now = self._weights[model], other._weights[model]
            if can_pair(was, now) and output_error(was, now):
                return None
        for was, now in ((self.returned, other.returned), (self.of_models, other.of_models)):
            if was and can_pair(was, now):
                return min(output_error(was, now), sys.float_info.max)  # JSON has no infinity.
        return None


def parameters(model: nn.Module) -> list[Tensor]:
    """As `Module.parameters`, which fails on a module that cannot be hashed."""
    modules = torch_state.named_modules(model)
    found = (p for _, module in modules for p in torch_state.own_parameters(module))
    return list({id(p): p for p in found}.values())
