"""`Change`, the base of everything that a trial can try, and the `Workload` that it is told of."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nbprof.capture.backend import torch_state
from nbprof.result import Profile

_ABSENT = object()


@dataclass
class ModelUse:
    """What a run did with one model."""

    model: nn.Module
    #: Whether an output had an autograd graph, and whether a backward pass went through one.
    has_graph: bool = False
    has_backward: bool = False
    under_autocast: bool = False
    #: Whether every call returned one float32 tensor.
    returns_float32: bool = True


@dataclass
class Workload:
    """The code that is being tuned, as one run of it showed."""

    #: "time" or "memory".
    goal: str
    profile: Profile
    uses: list[ModelUse]
    #: Those that stepped.
    optimizers: list[Optimizer]
    #: The kind of device that does the work, as in `torch.device.type`.
    device: str
    #: The module behind each of the profile's paths.
    modules_by_path: dict[str, nn.Module]
    #: Gives the Python that reaches a module or an optimizer, such as "trainer.model".
    name: Callable[[object], str]
    #: Makes a word into a variable that the user does not have.
    unused_name: Callable[[str], str]

    @property
    def models(self) -> list[nn.Module]:
        """The modules with parameters that the code calls itself, or those that were given."""
        return [use.model for use in self.uses]

    def modules(self) -> Iterator[nn.Module]:
        """The models, and all modules in them."""
        found = (pair[1] for model in self.models for pair in torch_state.named_modules(model))
        yield from {id(module): module for module in found}.values()


class Change:
    """Something to try. A subclass needs `code` and `undo`, and may override the rest.

    It is applied and undone once for each round of its trial. The methods' argument `work`
    describes the code that is being tuned: its `models`, `optimizers`, `profile`, `device` and
    `goal`. `work.name(model)` gives the user's variable for a module or an optimizer.
    """

    #: Its name in the result. The default is that of the class.
    name = ""
    #: Of the changes that have the same group, a combination takes only the best.
    group = ""
    #: Whether dropout may draw other masks after it. It is then also checked with dropout off.
    redraws = False

    def why_not(self, work: Workload) -> str | None:
        """A sentence on why it is not worth a trial, or `None` if it is."""
        return None

    def code(self, work: Workload) -> str:
        """Python that makes the change when it is run once, with `work.name` for each object."""
        raise NotImplementedError(f"{type(self).__name__} has no code().")

    def apply(self, work: Workload) -> None:
        """Make the change. The default runs `code`, so what is timed is what will be pasted."""
        namespace: dict[str, Any] = {}

        def name(value: object) -> str:
            namespace[variable := f"object_{id(value)}"] = value
            return variable

        exec(self.code(replace(work, name=name)), namespace)

    def undo(self, work: Workload) -> None:
        """Take the change back, and keep whatever the models have learnt since."""
        raise NotImplementedError(f"{type(self).__name__} has no undo().")

    def wrap(self, fn: Callable[[], Any]) -> Callable[[], Any]:
        """The function to call in place of `fn`, for a change such as a `with` block round it."""
        return fn

    def set_up_seconds(self, work: Workload) -> float:
        """About how long its first run takes. With less time left, it is skipped."""
        return 0.0


class AttributeChange(Change):
    """A change whose code only sets attributes of modules and of their configs, or adds hooks.

    Applied again, it sets the very same objects, since new ones would have torch compile anew.
    """

    def __init__(self) -> None:
        #: A dict, a key and a value: what the code set, and what that replaced.
        self._set: list[tuple[dict[Any, Any], Any, Any]] = []
        self._replaced: list[tuple[dict[Any, Any], Any, Any]] = []

    def apply(self, work: Workload) -> None:
        if self._set:
            self._replaced = [(place, key, place.get(key, _ABSENT)) for place, key, _ in self._set]
            for place, key, value in self._set:
                place[key] = value
            return
        before = [(place, place.copy()) for place in _places(work)]
        try:
            super().apply(work)
        finally:
            self._replaced = [
                (place, key, was.get(key, _ABSENT))
                for place, was in before
                for key, value in place.items()
                if value is not was.get(key, _ABSENT)
            ]
        self._set = [(place, key, place[key]) for place, key, _ in self._replaced]

    def undo(self, work: Workload) -> None:
        while self._replaced:
            place, key, value = self._replaced.pop()
            if value is _ABSENT:
                place.pop(key, None)
            else:
                place[key] = value


def _places(work: Workload) -> list[dict[Any, Any]]:
    modules = list(work.modules())
    owners: dict[int, Any] = {id(module): module for module in modules}
    configs = [vars(module).get("config") for module in modules]
    while configs:
        if hasattr(config := configs.pop(), "__dict__") and id(config) not in owners:
            owners[id(config)] = config
            configs += [getattr(config, name, None) for name in getattr(config, "sub_configs", ())]
    return [vars(owner) for owner in owners.values()] + [*map(torch_state.forward_hooks, modules)]
