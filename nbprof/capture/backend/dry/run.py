"""Switches torch into a dry run, and back."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import _bootstrap_external
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from nbprof.analysis.forecast.cards import Card
from nbprof.capture.backend.dry import cuda_api, cuda_rules, modes
from nbprof.capture.backend.dry.calls import Calls
from nbprof.capture.backend.dry.hollow import DEVICES, Hollow, kind_of
from nbprof.capture.backend.dry.machine import Machine, Operators
from nbprof.capture.backend.dry.patches import Patches
from nbprof.capture.backend.torch_state import named_modules, own_parameters
from nbprof.capture.python_stack import is_installed

_native: Any = torch._C
_EAGER: Any = getattr(torch.compiler, "set_stance", None)


def install(
    undo: ExitStack, machine: Machine, card: Card, patch_more: Callable[[Patches], None]
) -> None:
    """Run this thread, and those that it starts, dry until `undo` closes.

    `patch_more` is called now, and again whenever a package has been imported.
    """
    import torch._dynamo  # Dispatch modes and optimizers import it at their first call.

    patches = Patches(undo, machine)
    _keep_settings(undo)
    if _EAGER:
        undo.enter_context(_EAGER("force_eager"))
    cuda_rules.install(undo, card.capability)
    cuda_api.install(patches, card)
    patch_more(patches)

    def execute(real: Any, loader: Any, module: Any) -> None:
        """A package is imported for real, since it keeps what it makes."""
        __tracebackhide__ = True
        if not is_installed(str(getattr(module, "__file__", ""))):
            real(loader, module)
            return
        with machine.suspended():
            real(loader, module)
        patch_more(patches)

    patches.wrap(vars(_bootstrap_external)["_LoaderBasics"], "exec_module", execute)
    patches.wrap(threading.Thread, "start", lambda real, thread: _start(machine, real, thread))
    patches.wrap(nn.Module, "__call__", _Placer(machine).call)
    patches.wrap(DataLoader, "__iter__", _iterate_here)
    patches.wrap(torch.autograd, "_engine_run_backward", _Backward(machine).run)
    _patch_tensors(patches)
    Hollow.machine = machine
    undo.callback(setattr, Hollow, "machine", None)
    undo.callback(setattr, machine.ledger, "is_open", False)
    undo.enter_context(_on_this_thread(machine))


def _keep_settings(undo: ExitStack) -> None:
    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())

    def default() -> Any:
        return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)

    before = default()

    @undo.callback
    def restore_default() -> None:
        if default() is not before:
            torch.set_default_device(before and before.device)
            if before is None:  # With `None` there, torch 2.5's `get_default_device` raises.
                del torch._GLOBAL_DEVICE_CONTEXT.device_context


@contextmanager
def _on_this_thread(machine: Machine) -> Iterator[None]:
    with ExitStack() as undo:
        # Otherwise `torch.tensor` copies to the device where no mode sees it.
        undo.callback(_native._set_only_lift_cpu_tensors, _native._only_lift_cpu_tensors())
        _native._set_only_lift_cpu_tensors(True)
        undo.enter_context(cuda_rules.switched_on())
        modes.add_dispatch_mode(undo, Operators(machine))
        modes.add_function_mode(undo, Calls(machine))
        machine.thread.is_dry = True
        undo.callback(setattr, machine.thread, "is_dry", False)
        yield


def _start(machine: Machine, real: Any, thread: threading.Thread) -> None:
    """A thread that the code starts could train the user's model, or read all the weights."""
    if thread.name != "nbprof":
        run = thread.run

        def run_dry() -> None:
            del thread.run
            with _on_this_thread(machine):
                run()

        thread.run = run_dry  # type: ignore[method-assign]
    real(thread)


def _iterate_here(real: Any, loader: Any) -> Any:
    """Worker processes would load for real, and could not send hollow tensors."""
    if loader.num_workers or loader.pin_memory:
        loader = copy.copy(loader)
        vars(loader).update(num_workers=0, timeout=0, pin_memory=False, persistent_workers=False)
        vars(loader).update(prefetch_factor=None)
    return real(loader)


def _patch_tensors(patches: Patches) -> None:
    """The few ways to a tensor that no mode sees."""
    machine = patches.machine

    def make_subclass(
        real: Any, cls: type, data: Tensor, require_grad: bool = False, **more: Any
    ) -> Any:
        if more:
            return real(cls, data, require_grad, **more)
        stand_in = machine.stand_in(data).detach().requires_grad_(require_grad)
        with machine.suspended():
            made = real(cls, torch.empty(0, dtype=stand_in.dtype), require_grad)
        machine.bind(made, machine.stand_in(stand_in))
        return made

    def swap(real: Any, first: Tensor, second: Tensor) -> None:
        first.data, second.data = second.data, first.data

    def address(real: Any, self: Any) -> Any:
        return self.block.address if hasattr(self, "block") else real(self)

    def set_state(real: Any, state: Tensor) -> None:
        if isinstance(state, Hollow):
            state, is_assumed = machine.read(state)
            if is_assumed:
                return
        real(state)

    patches.wrap(Tensor, "_make_subclass", make_subclass)
    patches.wrap(torch.utils, "swap_tensors", swap)
    patches.wrap(torch.UntypedStorage, "data_ptr", address)
    patches.wrap(torch, "set_rng_state", set_state)


class _Placer:
    """Moves a model and its inputs to where they count, if the code has left them elsewhere."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def call(self, real: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        machine, thread = self._machine, self._machine.thread
        if thread.in_module:
            return real(module, *args, **kwargs)
        with _native.DisableTorchFunction():
            parameters = (p for _, inner in named_modules(module) for p in own_parameters(inner))
            kinds = {kind_of(machine.stand_in(p).device) for p in parameters}
        if not kinds:
            return real(module, *args, **kwargs)
        target = "cuda" if "cuda" in kinds else machine.target
        if kinds in ({"meta"}, {"cpu"}) and kinds != {target}:
            module._apply(lambda tensor: tensor.to(DEVICES[target]))
        try:
            thread.in_module, thread.placed_on = True, target
            args, kwargs = self._inputs((args, kwargs), target)
            return real(module, *args, **kwargs)
        finally:
            thread.in_module, thread.placed_on = False, None

    def _inputs(self, value: Any, target: str) -> Any:
        if isinstance(value, Tensor):
            return value.to(DEVICES[target]) if value.is_meta or target == "cuda" else value
        if type(value) in (list, tuple, dict):
            old = list(value.values() if isinstance(value, dict) else value)
            new = [self._inputs(member, target) for member in old]
            if any(a is not b for a, b in zip(old, new, strict=True)):
                return type(value)(zip(value, new, strict=True) if isinstance(value, dict) else new)
        return value


class _Backward:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def run(self, real: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        """TorchScript and autograd functions reach the user's own tensors, and so their `grad`."""
        __tracebackhide__ = True
        machine = self._machine
        with ExitStack() as undo:
            with _native.DisableTorchFunction():
                for leaf in _leaves(roots):
                    if (stand_in := machine.stand_in(leaf)) is not leaf:
                        undo.callback(self._hand_over, leaf, stand_in, leaf.grad)
                        leaf.grad = None
            # `backward` has been through the mode, which checkpointing needs again.
            modes.add_function_mode(undo, Calls(machine))
            return real(roots, *args, **kwargs)

    def _hand_over(self, leaf: Tensor, stand_in: Hollow, before: Tensor | None) -> None:
        with _native.DisableTorchFunction():
            found, leaf.grad = leaf.grad, before
            if found is not None and stand_in.grad is None:
                stand_in.grad = found.detach().to(stand_in.device, stand_in.dtype)


def _leaves(roots: Any) -> Iterator[Tensor]:
    tensors = [root for root in roots if isinstance(root, Tensor)]
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [operand for operand, _ in node.next_functions]
            if type(node).__name__ == "AccumulateGrad":
                yield node.variable


def belongs_with_model(tensor: Tensor) -> bool:
    """Whether a tensor that a model or an optimizer holds would be on the model's device.

    An optimizer keeps its count of steps on the host, and a scalar there mixes with any device.
    """
    return isinstance(tensor, nn.Parameter) or tensor.ndim > 0
