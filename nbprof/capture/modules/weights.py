"""Each row's parameters: how many this process has, and what they take."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from nbprof.attribution.rows import Parameter
from nbprof.capture.backend import storage, torch_state
from nbprof.capture.backend.extents import UNKNOWN, Extent, shared_pieces, size_of
from nbprof.capture.modules import shapes

_REMARKS = {
    "sharded": "Parameters are sharded across processes in {}. The counts and sizes are those of "
    "this process's shards.",
    "packed": "Quantised weights are packed in {}. They count as parameters, at the size of their "
    "values, without scales or padding.",
    "imaginary": "Parameters are meta or fake tensors in {}. Their sizes and any FLOPs are what "
    "real ones would take: this process holds no such memory and did no such work.",
    "unknown": "The size of the parameters is missing for {} and the rows above. They are packed, "
    "frozen or of a layout or subclass that nbprof cannot look into, or their model was gone "
    "before it could.",
}

#: A parameter, or one of the tensors that hold its values: its identity, elements, memory and kind
#: of device, and any key of `_REMARKS`.
Weight = tuple[Any, float, Extent, str, str | None]


def parameters_of(module: nn.Module, recurse: bool) -> list[Any]:
    """The parameters that the module holds itself or, with `recurse`, all in its subtree."""
    found = torch_state.own_parameters(module)
    if recurse:
        modules = torch_state.named_modules(module)
        found = [p for _, inner in modules for p in torch_state.own_parameters(inner)]
    return list({id(p): p for p in found}.values()) if found else found


def buffers_of(module: nn.Module, recurse: bool) -> tuple[storage.Placement, ...]:
    """Where the tensors are that it holds besides its parameters, registered or not."""
    tensors = []
    for _, inner in torch_state.named_modules(module) if recurse else [("", module)]:
        tensors += storage.own_buffers(inner) + shapes.attribute_tensors(inner)
    return tuple(filter(None, map(storage.placement, tensors))) if tensors else ()


def of_module(module: nn.Module, recurse: bool, thorough: bool) -> list[Weight]:
    """While the cell runs, `thorough` is off, so that no operator is run."""
    found: list[Weight] = []
    for p in parameters_of(module, recurse):
        if address := storage.plain_address(p):
            found.append((id(p), p.numel(), (address, p.nbytes, ()), p.device.type, None))
        elif not nn.parameter.is_lazy(p):
            found += _of_unusual(p, thorough)
    return found


def _of_unusual(parameter: Any, thorough: bool) -> Iterator[Weight]:
    parameter = storage.as_it_counts(parameter)
    local = storage.local_shard(parameter)
    elements, device = local.numel(), parameter.device.type
    remark = "sharded" if elements < parameter.numel() else None
    if storage.is_imaginary(local):
        device = storage.device_type(local)
        remark = "imaginary" if local.is_meta or device == "meta" else None
    for number, extent in enumerate(storage.extents(local, thorough=thorough)):
        yield (id(parameter), number), 0 if number else elements, extent, device, remark


def of_packed(module: nn.Module, recurse: bool, thorough: bool) -> Iterator[Weight]:
    """The weights that a quantised, converted or frozen module has in place of parameters."""
    if storage.is_frozen(module):
        yield id(module), math.nan, UNKNOWN, "cpu", None
        return
    for _, inner in torch_state.named_modules(module) if recurse else [("", module)]:
        for tensor in storage.converted_weights(inner):
            yield from _of_unusual(tensor, thorough)
        for number, packed in enumerate(storage.packed_objects(inner)):
            elements, size = storage.unpacked_sizes(packed) if thorough else (math.nan, math.nan)
            yield (id(inner), number), elements, (0, size, ()), "cpu", "packed"


def settle(rows: list[Any]) -> None:
    """Turn the rows' `weights` into their `params`, in which shared memory has one identity."""
    spaces: dict[Any, list[tuple[Any, Weight]]] = defaultdict(list)
    for row in rows:
        if row.weights:
            row.params = ()
            # Later parameters may have been given the ids and addresses of a dead model's.
            model = None if row.ref() is not None else list(row.lineage())[-2].index
            for weight in row.weights:
                spaces[model, weight[3]].append((row, weight))
    for space, held in spaces.items():
        shared = shared_pieces([weight[2] for _, weight in held])
        for at, (row, (identity, elements, extent, device, _)) in enumerate(held):
            # Either is NaN where it is not known.
            count: Any = elements
            own_bytes: Any = 0 if at in shared else size_of(extent)
            row.params += (
                Parameter((space, identity), count, own_bytes, device),
                *(
                    Parameter((space, "at", start), 0, size, device)
                    for start, size in shared.get(at, ())
                ),
            )


def remarks(rows: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    """Each sentence that the sizes call for, with a gap for the rows that it is about."""
    found: dict[str, dict[int, Any]] = defaultdict(dict)
    for row in rows:
        for _, _, (_, size, _), _, remark in row.weights:
            if remark := "unknown" if math.isnan(size) else remark:
                found[remark][row.index] = row
    return ((_REMARKS[remark], list(about.values())) for remark, about in found.items())
