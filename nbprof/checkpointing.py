"""Turns activation checkpointing on and off for some of a model's modules."""

from __future__ import annotations

import copy
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from nbprof.errors import ProfileError

_MAX_DEPTH = 6


def checkpoint(model: nn.Module, *names: str) -> None:
    """Have these modules of `model` run again in backward, and not keep their activations.

    A module that is named a second time stays checkpointed once. A transformers model stops making
    a KV cache by default, since that would keep the activations. `undo_checkpoint` takes all of
    this back.

    Args:
        model: The model to change, in place.
        *names: Submodules' names, as `model.get_submodule` takes them, or classes' names. A
            `ModuleList` stands for its members. With no name, `model` itself is checkpointed.
    """
    _check_model(model)
    chosen = [module for name in names or ("",) for module in _named(model, name)]
    configs = {id(c): c for m in model.modules() if (c := vars(m).get("config")) is not None}
    caching = [config for config in configs.values() if getattr(config, "use_cache", None) is True]
    for config in caching:
        config.use_cache = False
    for module in chosen:
        if type(vars(module).get("forward")) is not CheckpointedForward:
            vars(module)["forward"] = CheckpointedForward(module)
        vars(module)["forward"].configs += caching


def undo_checkpoint(model: nn.Module) -> None:
    """Take back what `checkpoint` did.

    Args:
        model: The model to restore, with all the modules in it.
    """
    _check_model(model)
    for module in model.modules():
        if isinstance(forward := vars(module).get("forward"), CheckpointedForward):
            forward.remove()


def is_checkpointed(module: nn.Module) -> bool:
    """Whether its `forward` was replaced by `checkpoint`, or by a partial of torch's function."""
    forward = vars(module).get("forward")
    is_partial = type(forward) is partial and forward.func is torch.utils.checkpoint.checkpoint
    return is_partial or type(forward) is CheckpointedForward


class CheckpointedForward:
    """Stands in for a module's `forward`. It is copied and pickled with the module."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._replaced: Callable[..., Any] | None = vars(module).get("forward")
        #: The transformers configs whose KV cache was switched off for it.
        self.configs: list[Any] = []

    @property
    def __wrapped__(self) -> Any:
        """The real `forward`, which is also where `inspect.signature` looks."""
        return self._replaced or type(self._module).forward.__get__(self._module)

    def remove(self) -> None:
        del vars(self._module)["forward"]
        if self._replaced is not None:
            vars(self._module)["forward"] = self._replaced
        for config in self.configs:
            config.use_cache = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            return torch.utils.checkpoint.checkpoint(forward, *args, use_reentrant=False, **kwargs)
        first, as_given = [(args, kwargs)], _snapshot((args, kwargs))

        def run(*_: torch.Tensor) -> Any:
            if first:
                args, kwargs = first.pop()
                return forward(*args, **kwargs)
            args, kwargs = _snapshot(as_given)
            with _running_statistics_kept(self._module):
                return forward(*args, **kwargs)

        # From these torch learns whose random state to restore, and that nothing overwrote them.
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        return torch.utils.checkpoint.checkpoint(run, *tensors, use_reentrant=False)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ProfileError(f"The model must be an nn.Module, not {reprlib.repr(model)}.")


def _named(model: nn.Module, name: str) -> list[nn.Module]:
    if not isinstance(name, str):
        raise ProfileError(
            f"Give each submodule's or class's name as text, not {reprlib.repr(name)}."
        )
    try:
        found = list(_outermost(model.get_submodule(name), _has_forward))
    except AttributeError:
        of_class = _outermost(model, lambda module: type(module).__name__ == name)
        found = [inner for module in of_class for inner in _outermost(module, _has_forward)]
    if not found:
        raise ProfileError(f"{type(model).__name__} has no submodule or class {name!r} to call.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in found):
        raise ProfileError(f"{name or 'The model'} is TorchScript, which cannot be checkpointed.")
    return found


def _has_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not nn.Module.forward


def _outermost(module: nn.Module, wanted: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    if wanted(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, wanted)


def _snapshot(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """The value with containers of its own, since a DenseNet's list or a KV cache grows later."""
    if not depth:
        return value
    if type(value) in (list, tuple):
        return type(value)(_snapshot(member, depth - 1) for member in value)
    if type(value) is dict:
        return {key: _snapshot(member, depth - 1) for key, member in value.items()}
    if type(value).__module__ == "transformers.cache_utils":
        value = copy.copy(value)
        vars(value).update({key: _snapshot(v, depth - 1) for key, v in vars(value).items()})
    return value


@contextmanager
def _running_statistics_kept(module: nn.Module) -> Iterator[None]:
    """Let batch norms update copies of their statistics, so that a batch counts once."""
    norms = [m for m in module.modules() if m.training and vars(m).get("track_running_stats")]
    real = [(norm, *named) for norm in norms for named in norm.named_buffers(recurse=False)]
    try:
        for norm, name, buffer in real:
            setattr(norm, name, buffer.clone())
        yield
    finally:
        for norm, name, buffer in real:
            setattr(norm, name, buffer)
