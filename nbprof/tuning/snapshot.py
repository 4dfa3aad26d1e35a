"""A copy of the state that trials would change, and the way back to it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from nbprof.capture.backend import accelerators, storage, torch_state
from nbprof.capture.backend.accelerators import precision
from nbprof.capture.backend.accelerators.base import Device
from nbprof.capture.classes import per_class
from nbprof.capture.guard import signals_held
from nbprof.capture.random_state import GENERATORS, RandomState
from nbprof.errors import ProfileError
from nbprof.tuning.reach import reachable
from nbprof.units import format_bytes

#: The copy may take this share of the free memory. The runs and their checks need the rest.
_USABLE = 0.6
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Snapshot:
    """The models, optimizers, schedulers and generators that `roots` reach, and torch's settings.

    Tensors are copied to the host, and their values go back into the same objects and memory.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.random_state = RandomState()
        self._settings = _settings()
        #: What has been saved, by id. Holding it keeps the ids from being used again.
        self._saved: dict[int, Any] = {}
        self._contents: list[_Contents] = []
        self._schedules: list[_Contents] = []
        self._tensors: list[_SavedTensor] = []
        self.add(*roots)
        #: The tensors that can get a gradient.
        self.trainable = [saved.tensor for saved in self._tensors if saved.tensor.requires_grad]

    @property
    def devices(self) -> list[Device]:
        """The accelerators that the tensors are on."""
        places = {saved.tensor.device for saved in self._tensors}
        return [
            Device(accelerators.of_type(place.type), place.index or 0)
            for place in places
            if place.type not in ("cpu", "meta")
        ]

    def add(self, *roots: Any) -> None:
        """Save what these reach, but for what is saved already."""
        found = reachable(root for root in roots if id(root) not in self._saved)
        tensors: list[Tensor] = []
        loose = [value for value in found if issubclass(type(value), Tensor)]
        for value in found:
            if id(value) not in self._saved:
                tensors += self._save_object(value)
        # A tensor with a parameter's shape may be a moving average of it.
        shapes = {t.shape for t in tensors if isinstance(t, nn.Parameter) and not is_lazy(t)}
        tensors += [t for t in loose if t.requires_grad or (_has_shape(t) and t.shape in shapes)]
        self._save_tensors(tensors)
        self.random_state.add_devices(self.devices)

    def _save_object(self, value: Any) -> list[Tensor]:
        """Save it if it is of a kind that is saved, and return the tensors that are its state."""
        cls, tensors = type(value), []
        if issubclass(cls, GENERATORS):
            self.random_state.add(value)
        elif issubclass(cls, nn.Module | Optimizer):
            tensors = self._save_contents(vars(value), self._contents)
            if issubclass(cls, torch.jit.ScriptModule):  # It keeps these in C++.
                tensors += torch_state.own_parameters(value) + storage.own_buffers(value)
                self._settings.append(
                    partial(_set_training, value, getattr(value, "training", False))
                )
        elif _is_scheduler(value):
            held = self._save_contents(vars(value), self._schedules)
            tensors = [tensor for tensor in held if tensor.numel() == 1]
        else:
            return []
        self._saved[id(value)] = value
        return tensors

    def _save_contents(self, value: Any, saved: list[_Contents]) -> list[Tensor]:
        """Save a container and those inside it, and return the tensors in them."""
        cls = type(value)
        if issubclass(cls, Tensor):
            return [value]
        if not issubclass(cls, dict | list | tuple | set | deque) or id(value) in self._saved:
            return []
        self._saved[id(value)] = value
        members = list(value.values() if issubclass(cls, dict) else value)
        if cls.__module__ in ("builtins", "collections") and cls is not tuple:
            saved.append(_Contents(value))
        return [tensor for member in members for tensor in self._save_contents(member, saved)]

    def _save_tensors(self, tensors: list[Tensor]) -> None:
        if any(map(is_lazy, tensors)):
            raise ProfileError(
                "A lazy module has not made its parameters yet, and that could not be undone. "
                "Run the model once before tuning."
            )
        leaves = [tensor for tensor in tensors if tensor.is_leaf]
        leaves += [tensor.grad for tensor in leaves if tensor.grad is not None]
        new = {id(t): t for t in leaves if id(t) not in self._saved and not storage.is_imaginary(t)}
        size = sum(t.numel() * t.itemsize for t in new.values() if t.layout is torch.strided)
        needs = (
            f"Tuning needs a copy of the weights, gradients and optimizer state, which take "
            f"{format_bytes(size)}"
        )
        if size > _USABLE * (free := free_bytes()):
            raise ProfileError(
                f"{needs}. That leaves too little of the {format_bytes(free)} that the host has "
                "free. Free some memory, or tune a model with fewer layers."
            )
        try:
            self._tensors += [_SavedTensor(tensor) for tensor in new.values()]
        except (RuntimeError, MemoryError) as error:
            raise ProfileError(f"{needs}, and could not make it: {error}") from None
        self._saved |= new

    def rewind(self) -> None:
        """Put back the random state and the schedulers, so that another run does the same work."""
        for contents in self._schedules:
            contents.restore()
        self.random_state.restore()

    def restore(self, thorough: bool = True) -> None:
        """Put everything back. A step that fails does not keep the others from being taken.

        Without `thorough`, tensors whose values were never found changed are taken to be as saved.
        """
        steps: list[Callable[[], object]] = [
            *self._settings,
            *(contents.restore for contents in self._contents),
            *(partial(saved.restore_values, thorough) for saved in self._tensors),
            *(saved.restore_gradient for saved in self._tensors),
            self.rewind,
        ]
        errors = []
        with signals_held():
            for step in steps:
                try:
                    step()
                except Exception as error:
                    errors.append(error)
        if errors:
            raise ProfileError(f"Not all state could be put back: {errors[0]}") from errors[0]


def free_bytes() -> int:
    """The host's free memory, within a container's limit."""
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):
        return min(
            free, int(_CONTAINER_LIMIT.read_text()) - int(psutil.Process().memory_info().rss)
        )
    return free


class _Contents:
    """What a dict, list, set or deque holds."""

    def __init__(self, container: Any) -> None:
        self._container, self._members = container, _listed(container)

    def restore(self) -> None:
        container, was = self._container, self._members
        if list(map(id, _listed(container))) == list(map(id, was)):
            return
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(was[: len(was) // 2], was[len(was) // 2 :], strict=True):
                container[key] = value
        elif isinstance(container, set):
            container.update(was)
        else:
            container.extend(was)


def _listed(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class _SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._requires_grad, self._grad = tensor.requires_grad, tensor.grad
        #: The memory that it has now, which a change of format or dtype would give up.
        self._data = tensor.data
        self._values = _on_host(self._data, copy=True)
        self._was_changed = False

    def restore_values(self, thorough: bool) -> None:
        if _place(self.tensor) != _place(self._data):
            self.tensor.grad = None
            self.tensor.data = self._data
        # What no run writes to is only read, since its memory may be a file's.
        if thorough and not self._was_changed:
            self._was_changed = not _same_bits(_on_host(self._data), self._values)
        if self._was_changed:
            with torch.inference_mode(self._data.is_inference()), torch.no_grad():
                storage.local_shard(self.tensor.data).copy_(self._values)

    def restore_gradient(self) -> None:
        if self.tensor.grad is not self._grad:
            self.tensor.grad = self._grad
        if self.tensor.requires_grad != self._requires_grad:
            self.tensor.requires_grad_(self._requires_grad)


def _on_host(tensor: Tensor, copy: bool = False) -> Tensor:
    return storage.local_shard(tensor).to("cpu", copy=copy)


def _has_shape(tensor: Tensor) -> bool:
    return not (tensor.is_nested or is_lazy(tensor))


def _place(tensor: Tensor) -> object:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    with suppress(RuntimeError):
        return tensor.data_ptr(), tensor.stride(), tensor.shape, tensor.dtype, tensor.device
    return None


def _same_bits(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, this tells -0 from 0, and takes a NaN for itself."""
    with suppress(RuntimeError, KeyError):
        if first.is_quantized:
            return torch.equal(first, second)
        bits = _BITS[first.itemsize]
        return torch.equal(first.view(bits), second.view(bits))
    return False


def _is_scheduler(value: Any) -> bool:
    """Whether it has a `state_dict`, as a gradient scaler does too, or steps an optimizer."""
    cls = type(value)
    if not (_has_method(cls) and type(getattr(value, "__dict__", None)) is dict):
        return False
    held = [type(member) for member in vars(value).values()]
    drives = any(issubclass(kind, Optimizer) for kind in held)
    return hasattr(cls, "state_dict") or (
        drives and not any(issubclass(kind, nn.Module) for kind in held)
    )


@per_class
def _has_method(cls: type) -> bool:
    return any("state_dict" in vars(base) or "step" in vars(base) for base in cls.__mro__)


def _set_training(module: nn.Module, training: bool) -> None:
    if getattr(module, "training", training) != training:
        module.training = training


def _settings() -> list[Callable[[], object]]:
    """For each of torch's settings, a function that sets it to what it is now."""
    accessors: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
        (torch.get_num_threads, torch.set_num_threads),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (precision.settings, precision.set_settings),
    ]
    cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
    flags = [(cudnn, "enabled"), (cudnn, "benchmark"), (cudnn, "deterministic")]
    for owner, name in [*flags, (torch.backends.mkldnn, "enabled")]:
        accessors.append((partial(getattr, owner, name), partial(setattr, owner, name)))
    for name in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp"):
        accessors.append((getattr(cuda, f"{name}_enabled"), getattr(cuda, f"enable_{name}")))
    return [partial(_put_back, read, write, read()) for read, write in accessors]


def _put_back(read: Callable[[], Any], write: Callable[[Any], object], value: Any) -> None:
    if read() != value:
        write(value)
