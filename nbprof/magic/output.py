"""The variable that gets a cell's profile, which must not cost the user what it holds."""

from __future__ import annotations

import gc
import sys
from types import FunctionType, ModuleType
from typing import Any

from nbprof.result import Views
from nbprof.tuning.result import Tuning

DEFAULT = "_modprof"
#: How far a value is searched: a trainer's list of models is found, and a large data set is quick.
_LEVELS, _OBJECTS_PER_LEVEL = 5, 10_000
#: These lead to everything else in the process.
_SHARED = (type, ModuleType, FunctionType)
#: A tuning holds the user's models, but only beside their own variables.
_Result = Views | Tuning


def torch_content(value: object) -> str | None:
    """The first of "a model", "an optimizer" and "a tensor" found in `value`, itself included."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    kinds = {
        "a model": torch.nn.Module,
        "an optimizer": torch.optim.Optimizer,
        "a tensor": torch.Tensor,
    }
    level = [value]
    for _ in range(_LEVELS):
        # Types and referents, since `isinstance` and iterating could run the user's code.
        for name, kind in kinds.items():
            if any(issubclass(type(held), kind) for held in level):
                return name
        holders = [held for held in level if not issubclass(type(held), (_Result, *_SHARED))]
        level = gc.get_referents(*holders)[:_OBJECTS_PER_LEVEL]
    return None


class Output:
    """Made before the cell runs, so that it can tell what the cell has assigned."""

    def __init__(self, name: str, namespace: dict[str, Any]) -> None:
        self._name, self._namespace = name, namespace
        self._before = namespace.get(name)

    def store(self, result: Views | Tuning) -> str:
        """Assign `result` to the variable or, if the cell took that, to another. Returns which."""
        name, value = self._name, self._namespace.get(self._name)
        assigned = value is not self._before and not isinstance(value, _Result | None)
        if assigned or torch_content(value):
            name = DEFAULT
            while name == self._name or torch_content(self._namespace.get(name)):
                name += "_"
            print(
                f"%%modprof left {self._name} as the cell set it. The profile is in {name}.",
                file=sys.stderr,
            )
        self._namespace[name] = result
        return name
