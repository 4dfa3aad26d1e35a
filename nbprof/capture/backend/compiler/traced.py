"""Dynamo's graph as plain data: its operations, and the module calls that they were traced in."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import fx, nn

#: These return their input when they have nothing to do. Any other that does so works in place.
_MAY_PASS = ("to", "contiguous", "float", "half", "bfloat16", "type", "type_as", "flatten", "cpu")


class Work(Enum):
    """What a node does with its input."""

    NONE = auto()
    VIEW = auto()
    COMPUTES = auto()


class Scope(NamedTuple):
    """One call of a module. Scope 0 is the traced frame itself."""

    parent: int
    #: How that frame reaches the module, such as `L['self'].blocks.0`.
    path: str
    #: The `id` of the module that was traced, with "@" and a number from its second call on.
    call: str = ""


class Node(NamedTuple):
    name: str
    inputs: tuple[int, ...] = ()
    scope: int = 0
    work: Work = Work.COMPUTES
    is_parameter: bool = False
    #: The name of the function or method that it calls.
    function: str = ""


@dataclass(eq=False)
class Traced:
    """Nodes and scopes refer to each other by position, and only to earlier ones."""

    nodes: list[Node] = field(default_factory=list)
    scopes: list[Scope] = field(default_factory=lambda: [Scope(0, "")])
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)


def read(module: fx.GraphModule) -> Traced:
    """The graph, with its subgraphs, such as checkpointed blocks, laid out in line."""
    traced = Traced()
    traced.outputs = _add_graph(traced, {}, module, None)
    return traced


def _add_graph(
    traced: Traced, scopes: dict[Any, int], module: fx.GraphModule, given: list[int] | None
) -> list[int]:
    """Add the nodes, and return the outputs. A subgraph is `given` its caller's arguments."""
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    places: dict[fx.Node, int] = {}
    subgraphs: dict[fx.Node, fx.GraphModule] = {}
    # Under freezing, torch 2.11 drops the values, and then any operation may compute.
    has_values = any("example_value" in node.meta for node in module.graph.nodes)
    for node in module.graph.nodes:
        arguments: list[fx.Node] = []
        fx.map_arg((node.args, node.kwargs), arguments.append)
        inputs = [places[argument] for argument in arguments if argument in places]
        value = node.meta.get("example_value")
        if node.op == "output":
            return inputs
        if node.op == "get_attr" and isinstance(
            inner := operator.attrgetter(node.target)(module), fx.GraphModule
        ):
            subgraphs[node] = inner
            continue
        is_operation = node.op.startswith("call")
        function = getattr(node.target, "__name__", str(node.target)) if is_operation else ""
        may_compute = is_operation and not has_values
        work = Work.COMPUTES if may_compute else _work(node, function, value, arguments)
        if node.op == "placeholder" and given is None:
            traced.inputs.append(len(traced.nodes))
        elif node.op == "placeholder" and given is not None:
            inputs = [given[placeholders.index(node)]] if len(given) == len(placeholders) else given
        elif called := [subgraphs[a] for a in arguments if a in subgraphs and "bwd" not in a.name]:
            inputs = [out for inner in called for out in _add_graph(traced, scopes, inner, inputs)]
            work = Work.NONE
        if isinstance(value, int | torch.SymInt | torch.SymBool):
            inputs = []  # No kernel follows from asking for a size.
        scope = _scope(traced, scopes, node.meta.get("nn_module_stack", {})) if is_operation else 0
        places[node] = len(traced.nodes)
        is_parameter = node.op == "placeholder" and isinstance(value, nn.Parameter)
        traced.nodes.append(Node(node.name, tuple(inputs), scope, work, is_parameter, function))
    return []


def _scope(traced: Traced, scopes: dict[Any, int], stack: dict[str, tuple[str, Any]]) -> int:
    scope = 0
    for call, (path, _) in stack.items():
        key = scope, call, path
        if key not in scopes:
            scopes[key] = len(traced.scopes)
            traced.scopes.append(Scope(scope, path, call))
        scope = scopes[key]
    return scope


def _work(node: fx.Node, name: str, value: Any, arguments: list[fx.Node]) -> Work:
    values = [argument.meta.get("example_value") for argument in arguments]
    if name == "setitem":
        return Work.COMPUTES
    results = value if isinstance(value, tuple | list) else [value]
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    if not (name and tensors) or name == "detach":
        return Work.NONE
    if name == "getitem" and isinstance(values[0], tuple | list):
        return Work.NONE
    if any(value is other for other in values):
        drops_none = "dropout" in name and not all(node.args[1:3])
        return Work.NONE if name in _MAY_PASS or drops_none else Work.COMPUTES
    memory = {_memory(other) for other in values if isinstance(other, torch.Tensor)}
    return Work.VIEW if memory.issuperset(map(_memory, tensors)) else Work.COMPUTES


def _memory(tensor: torch.Tensor) -> int:
    """A number that a tensor shares with its views."""
    return id(tensor.untyped_storage() if tensor.layout is torch.strided else tensor)
