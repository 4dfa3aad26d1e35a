"""Changes to how weights and optimizer state are laid out and updated."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nbprof.capture.outputs import parameters
from nbprof.tuning.change import Change, Workload
from nbprof.tuning.changes.settings import SAVES_NO_MEMORY

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)
_STATE_FOLLOWS = """\
for {weight}, {state} in {optimizer}.state.items():  # Its state takes the same layout.
    for {key}, {value} in {state}.items():
        if torch.is_tensor({value}) and {value}.dim() == 4 and {value}.shape == {weight}.shape:
            {state}[{key}] = torch.empty_like({weight}, dtype={value}.dtype).copy_({value})"""


class FusedOptimizer(Change):
    name = "fused_optimizer"

    def _optimizers(self, work: Workload) -> list[Optimizer]:
        return [
            optimizer
            for optimizer in work.optimizers
            if isinstance(optimizer, _FUSABLE) and _is_laid_out_alike(optimizer)
            if not any(g.get("fused") or g.get("differentiable") for g in optimizer.param_groups)
        ]

    def why_not(self, work: Workload) -> str | None:
        if not work.optimizers:
            return "No optimizer from before the run steps in it."
        return None if self._optimizers(work) else "No optimizer is left that can be fused."

    def code(self, work: Workload) -> str:
        lines, group = [], work.unused_name("group")
        for name in map(work.name, self._optimizers(work)):
            lines += [f"for {group} in {name}.param_groups:"]
            lines += [f"    {group}.update(fused=True, foreach=False)"]
            if work.device != "cpu":
                lines += [f"{name}.load_state_dict({name}.state_dict())  # moves the step counts"]
        return "\n".join(lines)

    def apply(self, work: Workload) -> None:
        self._before = [
            (optimizer, [{key: g.get(key) for key in ("fused", "foreach")} for g in groups])
            for optimizer in self._optimizers(work)
            for groups in [optimizer.param_groups]
        ]
        super().apply(work)

    def undo(self, work: Workload) -> None:
        for optimizer, options in self._before:
            for group, was in zip(optimizer.param_groups, options, strict=False):
                group.update(was)
                for state in filter(None, map(optimizer.state.get, group["params"])):
                    if "step" in state and not group.get("capturable"):
                        state["step"] = state["step"].cpu()


class ChannelsLast(Change):
    """The optimizer's state follows the weights, since a fused step takes their layouts for one."""

    name = "channels_last"
    redraws = True

    def _models(self, work: Workload) -> list[nn.Module]:
        return [model for model in work.models if any(map(_is_channels_first, parameters(model)))]

    def why_not(self, work: Workload) -> str | None:
        if not self._models(work):
            return "No model has a 2-D convolution that is channels-first."
        return SAVES_NO_MEMORY if work.goal == "memory" else None

    def code(self, work: Workload) -> str:
        lines = ["import torch"]
        lines += [
            f"{work.name(m)}.to(memory_format=torch.channels_last)" for m in self._models(work)
        ]
        words = {word: work.unused_name(word) for word in ("weight", "state", "key", "value")}
        lines += [_STATE_FOLLOWS.format(optimizer=work.name(o), **words) for o in work.optimizers]
        return "\n".join(lines)

    def apply(self, work: Workload) -> None:
        self._strides = [
            (module, name, tensor.stride())
            for module in work.modules()
            for name, tensor in _own_tensors(module).items()
            if tensor.dim() == 4
        ]
        super().apply(work)

    def undo(self, work: Workload) -> None:
        for module, name, strides in self._strides:
            tensor = _own_tensors(module)[name]
            if tensor.stride() == strides or 0 in strides:
                continue
            for each in (tensor, tensor.grad):
                if each is not None:
                    each.data = _with_strides(each.data, strides)
            for state in (optimizer.state.get(tensor, {}) for optimizer in work.optimizers):
                for key, value in _like(tensor, state).items():
                    state[key] = _with_strides(value, strides)


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def _is_channels_first(weight: Tensor) -> bool:
    # With one input channel or a 1 x 1 kernel, only the strides tell.
    return weight.dim() == 4 and weight.stride(3) == 1 and weight.stride(1) * weight.size(1) > 1


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _like(weight: Tensor, state: dict[str, Any]) -> dict[str, Tensor]:
    """The optimizer's tensors that have an element for each of the weight's."""
    return {k: v for k, v in state.items() if isinstance(v, Tensor) and v.shape == weight.shape}


def _is_laid_out_alike(optimizer: Optimizer) -> bool:
    return all(
        value.stride() == weight.stride()
        for weight, state in optimizer.state.items()
        for value in _like(weight, state).values()
    )
