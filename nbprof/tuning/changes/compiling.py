"""`torch.compile`, of whole models or of the block that they repeat."""

from __future__ import annotations

from torch import nn

from nbprof.capture.backend import torch_state
from nbprof.capture.outputs import parameters
from nbprof.tuning.change import AttributeChange, Workload
from nbprof.tuning.changes.models import decorated, has_plain_forward

#: A compilation cannot be cut short, so none is begun without about this much time: some seconds
#: for the compiler to start, and some for each module's forward and backward.
_START_S, _PER_MODULE_S = 30.0, 0.25


class _Compiling(AttributeChange):
    group = "compile"
    redraws = True

    def why_not(self, work: Workload) -> str | None:
        if work.profile.df["kind"].isin(("compiled", "scripted")).any():
            return "The code is compiled already."
        return None

    def _seconds(self, work: Workload, modules: list[nn.Module]) -> float:
        count = sum(len(list(torch_state.named_modules(module))) for module in modules)
        passes = 1 + any(use.has_backward for use in work.uses)
        return _START_S + _PER_MODULE_S * passes * count


class Compile(_Compiling):
    name = "compile"

    def _models(self, work: Workload) -> list[nn.Module]:
        return [m for m in work.models if not _is_torchs(m) or has_plain_forward(m)]

    def why_not(self, work: Workload) -> str | None:
        return super().why_not(work) or (None if self._models(work) else "No model can be reached.")

    def code(self, work: Workload) -> str:
        return "\n".join(["import torch", *(_line(m, work.name(m)) for m in self._models(work))])

    def set_up_seconds(self, work: Workload) -> float:
        return self._seconds(work, self._models(work))


class CompileBlocks(_Compiling):
    """Blocks of one class share their compiled code, so this is the quicker to compile."""

    name = "compile_blocks"

    def _stacks(self, work: Workload) -> list[nn.ModuleList | nn.Sequential]:
        """The outermost lists of several blocks of one class."""
        found, inside = [], set()
        for module in work.modules():
            if isinstance(module, nn.ModuleList | nn.Sequential) and id(module) not in inside:
                blocks = list(module)
                is_repeated = len(blocks) > 1 and len(set(map(type, blocks))) == 1
                is_called = is_repeated and type(blocks[0]).forward is not nn.Module.forward
                if is_called and torch_state.submodules(blocks[0]) and parameters(module):
                    found.append(module)
                    inside |= {id(inner) for _, inner in torch_state.named_modules(module)}
        return found

    def why_not(self, work: Workload) -> str | None:
        return super().why_not(work) or (None if self._stacks(work) else "No block is repeated.")

    def code(self, work: Workload) -> str:
        lines, block = ["import torch"], work.unused_name("block")
        for stack in self._stacks(work):
            lines += [f"for {block} in {work.name(stack)}:", f"    {_line(stack[0], block)}"]
        return "\n".join(lines)

    def set_up_seconds(self, work: Workload) -> float:
        return self._seconds(work, [stack[0] for stack in self._stacks(work)])


def _is_torchs(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith("torch.")


def _line(module: nn.Module, name: str) -> str:
    """`Module.compile` passes over a `forward` that is torch's own, such as a `Sequential`'s."""
    return decorated(name, "torch.compile") if _is_torchs(module) else f"{name}.compile()"
