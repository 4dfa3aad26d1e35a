"""The user's own words for models and optimizers, for code that is to be pasted."""

from __future__ import annotations

import keyword
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nbprof.capture.backend import torch_state
from nbprof.capture.modules.variables import held_values, is_module, is_name
from nbprof.capture.python_stack import is_users, local_variables, outward


class Names:
    """Called with a module or an optimizer, it gives the Python that reaches it.

    The variables are those of `namespace` or, without one, those of the callers and of `function`.
    """

    def __init__(self, function: object, namespace: Mapping[str, Any] | None) -> None:
        #: By id, the expression and the remark that it needs, if any.
        self._found: dict[int, tuple[str, str]] = {}
        self._taken: set[str] = set()
        #: The remarks on the names that have been asked for.
        self.remarks: dict[str, None] = {}
        frames = [] if namespace is not None else list(filter(is_users, outward(sys._getframe())))
        self._search([namespace or {}, *(frame.f_globals for frame in frames)], is_global=True)
        own = [_closure(function), getattr(function, "__globals__", {})]
        own = own if namespace is None else []
        self._search([*map(local_variables, frames), *own], is_global=False)

    def _search(self, scopes: list[Mapping[str, Any]], is_global: bool) -> None:
        distinct = {id(scope): scope for scope in scopes}.values()
        variables = [pair for scope in distinct for pair in list(scope.items()) if is_name(pair[0])]
        self._taken.update(name for name, _ in variables)
        named = [pair for pair in variables if _is_wanted(pair[1])]
        named += held_values(variables, _is_wanted)
        inside = [
            (_member(expression, path[1:]), module)
            for expression, model in named
            if is_module(model)
            for path, module in torch_state.named_modules(model)
        ]
        attributes = [
            (f"{expression}.{name}", value)
            for expression, module in inside
            for name, value in vars(module).items()
            if _is_wanted(value) and name.isidentifier()
        ]
        for expression, value in (*named, *inside, *attributes):
            variable = expression.replace("[", ".").partition(".")[0]
            remark = "" if is_global else f"# Put this in the function or file that has {variable}."
            self._found.setdefault(id(value), (expression, remark))

    def __call__(self, value: object) -> str:
        if id(value) not in self._found:
            name = self.unused("model" if is_module(value) else "optimizer")
            self._taken.add(name)
            remark = f"# No variable leads to your {type(value).__name__}. Here it is {name}."
            self._found[id(value)] = name, remark
        expression, remark = self._found[id(value)]
        if remark:
            self.remarks[remark] = None
        return expression

    def unused(self, name: str) -> str:
        """A variable that the code may set without taking one of the user's."""
        return self.unused(f"{name}_") if name in self._taken else name


def _is_wanted(value: object) -> bool:
    return issubclass(type(value), nn.Module | Optimizer)


def _member(model: str, path: str) -> str:
    if not path:
        return model
    is_plain = all(part.isidentifier() and not keyword.iskeyword(part) for part in path.split("."))
    return f"{model}.{path}" if is_plain else f"{model}.get_submodule({path!r})"


def _closure(function: Any) -> dict[str, Any]:
    variables = {}
    for number, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with suppress(ValueError):  # It has not been assigned yet.
            variables[function.__code__.co_freevars[number]] = cell.cell_contents
    return variables
