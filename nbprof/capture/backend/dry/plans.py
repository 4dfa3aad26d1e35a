"""What an operator returns and how much work it is, told by its meta kernel."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbprof.attribution.ops.work import single
from nbprof.attribution.ops.work.operands import Operand
from nbprof.capture.backend.dry.hollow import DEVICES, Layout, mapped

_native: Any = torch._C
COMPOSITE = _native.DispatchKey.CompositeImplicitAutograd


class Traits(NamedTuple):
    """What an operator's schema tells."""

    name: str
    #: Whether it is only a series of other operators.
    is_composite: bool
    #: The positions and names of the arguments that it writes.
    writes: tuple[tuple[int, str], ...]
    #: Whether it needs the shapes of its inputs, but not their values.
    ignores_values: bool


@cache
def traits(op: Any) -> Traits:
    schema, has = op._schema, _native._dispatch_has_kernel_for_dispatch_key
    short = schema.name.partition("::")[2]
    return Traits(
        schema.name,
        _native._dispatch_has_kernel(op.name())
        and has(op.name(), "CompositeImplicitAutograd")
        and not has(op.name(), "CPU"),
        tuple(
            (position, argument.name)
            for position, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ),
        short.endswith("_like") or short.startswith("new_"),
    )


class Output(NamedTuple):
    layout: Layout
    #: The position among the input tensors of the one whose storage it shares, if any.
    base: int | None = None
    #: Whether it is that very input.
    is_input: bool = False


class Plan(NamedTuple):
    #: The result, with an `Output` for each tensor.
    result: Any
    #: What becomes of the inputs whose layouts it changes, by their positions.
    changed: dict[int, Output]
    work: single.Work | None


_plans: dict[Any, Plan] = {}
_MAX_PLANS = 20_000


def plan(op: Any, args: Any, kwargs: dict[str, Any], device: str) -> Plan:
    """The arguments have a `Layout` for each tensor. Raises what the meta kernel raises."""
    # A step size differs at each step, but shapes no result that is written in place.
    key: tuple[Any, ...] = op, device, torch.get_default_dtype(), tuple(kwargs)
    key += (_hashable([*args, *kwargs.values()], floats_count=not traits(op).writes),)
    try:
        return _plans[key]
    except TypeError:  # Some argument cannot be hashed.
        return _new_plan(op, args, kwargs, device)
    except KeyError:
        if len(_plans) > _MAX_PLANS:
            _plans.clear()
    found = _plans[key] = _new_plan(op, args, kwargs, device)
    return found


def _hashable(value: Any, floats_count: bool) -> Any:
    kind = type(value)
    if kind in (list, tuple):
        return tuple([_hashable(member, floats_count) for member in value])
    if kind is float:
        return kind, floats_count and value
    return value if kind in (Layout, int) else (kind, value)


def _new_plan(op: Any, args: Any, kwargs: dict[str, Any], device: str) -> Plan:
    if op.name() == "aten::_grouped_mm" and args[0].dtype is torch.float32:
        # Its meta kernel takes only 16 bits, although the real ones also take float32.
        narrow = [x._replace(dtype=torch.bfloat16) for x in args[:2]]
        layout = _new_plan(op, [*narrow, *args[2:]], kwargs, device).result.layout
        wide = layout._replace(dtype=torch.float32, storage_bytes=2 * layout.storage_bytes)
        return Plan(Output(wide), {}, work(op, args, kwargs, device))
    layouts: list[Layout] = []
    twins: list[Tensor] = []

    def twin(layout: Layout) -> Tensor:
        layouts.append(layout)
        twins.append(layout.over(torch.UntypedStorage(layout.storage_bytes, device="meta")))
        return twins[-1]

    meta_args = mapped(args, twin, Layout)
    options = {name: mapped(value, twin, Layout) for name, value in kwargs.items()}
    if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
        options["device"] = DEVICES["meta"]
    storages = [tensor.untyped_storage() for tensor in twins]
    bases = {id(storage): position for position, storage in enumerate(storages)}
    positions = {id(tensor): position for position, tensor in enumerate(twins)}

    def output(tensor: Tensor) -> Output:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise NotImplementedError
        if id(tensor) in positions:
            return Output(Layout.of(tensor), positions[id(tensor)], True)
        return Output(Layout.of(tensor), bases.get(id(tensor.untyped_storage())))

    result = mapped(op(*meta_args, **options), output)
    changed = {
        position: Output(Layout.of(tensor), bases.get(id(tensor.untyped_storage()), position))
        for position, tensor in enumerate(twins)
        if Layout.of(tensor) != layouts[position]
        or tensor.untyped_storage() is not storages[position]
    }
    return Plan(result, changed, work(op, args, kwargs, device))


def work(op: Any, args: Any, kwargs: dict[str, Any], device: str) -> single.Work | None:
    """The FLOPs and bytes of one call, or `None` for a view."""
    if not (kind := single.kind_of(traits(op).name)):
        return None

    def argument(value: Any) -> Any:
        if isinstance(value, Layout):
            return _operand(value, device)
        if isinstance(value, list | tuple):
            if any(isinstance(member, Layout) for member in value):
                return tuple(argument(member) for member in value if member is not None)
            return tuple(value) if kind.needs_lists else None
        return int(value) if isinstance(value, int) else 0 if isinstance(value, float) else None

    rest = op._schema.arguments[len(args) :]
    given = [*args, *(kwargs.get(formal.name, formal.default_value) for formal in rest)]
    return single.work_of(traits(op).name, tuple(map(argument, given)))


@lru_cache(maxsize=4096)
def _operand(layout: Layout, device: str) -> Operand:
    dtype = str(layout.dtype).removeprefix("torch.")
    return Operand(layout.shape, dtype, layout.dtype.itemsize, layout.strides, device)
