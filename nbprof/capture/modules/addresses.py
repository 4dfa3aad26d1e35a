"""How the user's code reaches each module, which is not always by the path of its calls."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from nbprof.capture.backend import torch_state
from nbprof.capture.modules import shapes
from nbprof.capture.modules.structure import LiveRow
from nbprof.capture.modules.variables import Variables, held_modules, is_module


def find(rows: list[LiveRow], variables: Variables) -> None:
    """Set the `variable` and `submodule` of those rows that their parents do not register."""
    wanted: dict[int, list[LiveRow]] = {}
    for row in rows:
        is_registered = row.parent is not None and row.parent.facts and not row.guest
        if row.facts is None or is_registered:
            continue
        row.variable_scope = "none"
        if (module := row.ref()) is not None:
            wanted.setdefault(id(module), []).append(row)
    for scope, named in variables.reaching() if wanted else ():
        # A model is reached by the name that its row has, if that is one of its names.
        shown = {row.name for found in wanted.values() for row in found}
        named.sort(key=lambda pair: (pair[0] not in shown, id(pair[1]) not in wanted))
        for variable, submodule, module in _within(named):
            for row in wanted.pop(id(module), ()):
                row.variable, row.variable_scope, row.submodule = variable, scope, submodule
            if not wanted:
                return


def _within(named: list[tuple[str, nn.Module]]) -> Iterator[tuple[str, str, nn.Module]]:
    """These modules, then those registered in them, then those in their plain lists and dicts."""
    yield from ((variable, "", module) for variable, module in named)
    seen, registered = set(), []
    for variable, model in named:
        for name, module in () if id(model) in seen else torch_state.named_modules(model):
            seen.add(id(module))
            registered.append((variable, name[1:], module))
            yield registered[-1]
    for variable, name, module in registered:
        holder = f"{variable}.get_submodule({name!r})" if name else variable
        attributes = shapes.own_attributes(module)
        plain = [pair for pair in attributes if is_module(pair[1])]
        for expression, held in [*plain, *held_modules(attributes)]:
            for inner_name, inner in torch_state.named_modules(held):
                yield f"{holder}.{expression}", inner_name[1:], inner
