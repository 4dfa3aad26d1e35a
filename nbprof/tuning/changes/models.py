"""Changes to how a model's forward runs."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from nbprof.analysis.forecast.code import Address, Model, checkpoint_code
from nbprof.capture.backend import torch_state
from nbprof.capture.outputs import parameters
from nbprof.errors import ProfileError
from nbprof.tuning.change import AttributeChange, Change, ModelUse, Workload


class NoGrad(Change):
    name = "no_grad"

    def _models(self, work: Workload) -> list[nn.Module]:
        # A weight that one model leaves alone may be trained through another.
        trained = {id(p) for use in work.uses if use.has_backward for p in parameters(use.model)}
        return [
            use.model
            for use in work.uses
            if use.has_graph and not use.has_backward
            if trained.isdisjoint(map(id, parameters(use.model)))
        ]

    def why_not(self, work: Workload) -> str | None:
        return None if self._models(work) else "No model records gradients that go unused."

    def code(self, work: Workload) -> str:
        lines, weight = [], work.unused_name("weight")
        for model in self._models(work):
            if isinstance(model, torch.jit.ScriptModule):  # It lacks the method.
                lines.append(f"for {weight} in {work.name(model)}.parameters():")
                lines.append(f"    {weight}.requires_grad_(False)")
            else:
                lines.append(f"{work.name(model)}.requires_grad_(False)")
        remark = "# If the model is trained elsewhere, call it under torch.no_grad() here instead."
        return "\n".join([remark, *lines])

    def apply(self, work: Workload) -> None:
        found = (p for model in self._models(work) for p in parameters(model))
        self._frozen: list[Tensor] = [p for p in found if p.requires_grad]
        super().apply(work)

    def undo(self, work: Workload) -> None:
        for parameter in self._frozen:
            parameter.requires_grad_(True)


class Autocast(AttributeChange):
    """Only forward runs under it, as torch asks: not backward, and not the optimizer."""

    name = "autocast"
    redraws = True

    def _uses(self, work: Workload) -> list[ModelUse]:
        return [
            use
            for use in work.uses
            if not use.under_autocast and has_plain_forward(use.model)
            if any(p.dtype == torch.float32 for p in parameters(use.model))
        ]

    def _dtype(self, work: Workload) -> str:
        is_old = work.device == "cuda" and torch.cuda.get_device_properties(0).major < 8
        return "float16" if is_old else "bfloat16"

    def why_not(self, work: Workload) -> str | None:
        if not (uses := self._uses(work)):
            return "No model runs its own forward in float32."
        if self._dtype(work) == "float16" and any(use.has_backward for use in uses):
            return "This GPU has no bfloat16, and training in float16 needs a GradScaler."
        return None

    def code(self, work: Workload) -> str:
        autocast = f'torch.autocast("{work.device}", torch.{self._dtype(work)})'
        lines = ["import torch"]
        for use in self._uses(work):
            lines.append(decorated(work.name(use.model), autocast))
            if use.returns_float32:
                hook = "lambda module, args, output: output.float()"
                lines.append(f"{work.name(use.model)}.register_forward_hook({hook})")
        return "\n".join(lines)


class FusedAttention(AttributeChange):
    name = "fused_attention"
    redraws = True

    def _models(self, work: Workload) -> list[nn.Module]:
        """The outermost transformers models that have eager attention."""
        found: list[nn.Module] = []
        inside: set[int] = set()
        for module in work.modules():
            if id(module) not in inside and torch_state.has_eager_attention(module):
                found.append(module)
                inside.update(id(inner) for _, inner in torch_state.named_modules(module))
        return found

    def _layers(self, work: Workload) -> list[nn.Module]:
        """timm has a switch in each layer."""
        return [module for module in work.modules() if vars(module).get("fused_attn") is False]

    def why_not(self, work: Workload) -> str | None:
        if self._models(work) or self._layers(work):
            return None
        return "No model has a switch for it that is off."

    def code(self, work: Workload) -> str:
        lines = [f'{work.name(m)}.set_attn_implementation("sdpa")' for m in self._models(work)]
        lines += [f"{work.name(layer)}.fused_attn = True" for layer in self._layers(work)]
        return "\n".join(lines)


class Checkpoint(AttributeChange):
    """Checkpoints the modules for which the profile forecasts the lowest peak."""

    name = "checkpoint"
    _chosen: set[int]

    def why_not(self, work: Workload) -> str | None:
        if work.goal != "memory":
            return "It saves memory at the cost of time."
        if not any(use.has_backward for use in work.uses):
            return "No backward pass runs."
        try:
            paths = work.profile.fit(1).forecast.checkpoint
        except ProfileError as error:
            return str(error)
        self._chosen = {id(work.modules_by_path.get(path)) for path in paths}
        return None if self.code(work) else "No choice of modules would lower the peak."

    def code(self, work: Workload) -> str:
        chosen = []
        for model in work.models:
            modules: dict[str, Any] = dict(torch_state.named_modules(model))
            for path, module in modules.items():
                if id(module) in self._chosen:
                    outer = path.rpartition(".")[0]
                    is_listed = path and isinstance(modules[outer], nn.ModuleList)
                    siblings = (outer[1:], len(modules[outer])) if is_listed else ()
                    chosen.append(Address(Model(work.name(model), False, ""), path[1:], *siblings))
        return checkpoint_code(chosen)


def has_plain_forward(model: nn.Module) -> bool:
    """Whether its `forward` is a method, so that `decorated` works on it."""
    return not torch_state.sealed_kind(type(model)) and inspect.ismethod(model.forward)


def decorated(model: str, decorator: str) -> str:
    """Python that decorates a model's `forward`. It stays a method, so a deep copy runs itself."""
    return f"{model}.forward = {decorator}({model}.forward.__func__).__get__({model})"
