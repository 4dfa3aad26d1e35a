"""The work of one operator, taken by itself and at the face value of its inputs."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from nbprof.attribution.ops.work import flops, traffic
from nbprof.attribution.ops.work.operands import Arguments, read, tensors
from nbprof.model.schema import device_of

#: In place of FLOPs: the operator has no formula, so the totals leave it out.
NO_FORMULA = -1
#: In place of FLOPs or bytes: its inputs do not tell them.
HIDDEN = -2

_NOT_OPERATORS = ("autograd", "torch", "profiler", "prim")
_MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Kind(NamedTuple):
    """What an operator's name tells."""

    formula: flops.Formula | None
    rule: traffic.Rule | None
    #: Its FLOPs if neither a formula nor anything that it calls gives them.
    other_flops: int
    is_helper: bool
    needs_lists: bool


class Work(NamedTuple):
    flops: int
    size: int
    dtype: str = ""
    device: str = ""
    #: Whether an input has no memory of its own.
    is_wrapped: bool = False
    is_helper: bool = False
    is_product: bool = False


@lru_cache(maxsize=4096)
def kind_of(name: str) -> Kind | None:
    """`None` for what does no work of its own: views, and ranges that are not operators."""
    space, colons, short = name.partition("::")
    if not (colons and space.isidentifier()) or space in _NOT_OPERATORS:
        return None
    other = HIDDEN if flops.hides_its_work(name) else NO_FORMULA * flops.may_be_heavy(name)
    if space != "aten":
        return Kind(None, None, other, False, False)
    stem = short.removesuffix("_")
    formula = flops.FORMULAS.get(stem)
    rule = traffic.RULES.get(short)
    if not (formula or rule) and traffic.PASSIVE.fullmatch(stem):
        return None
    if not (formula or rule or other) and stem != short and not short.endswith("__"):
        rule = traffic.in_place
    needs_lists = short in traffic.WITH_LISTS or bool(formula and "convolution" in short)
    return Kind(formula, rule, other, stem in traffic.HELPERS, needs_lists)


@lru_cache(maxsize=4096)
def work_of(name: str, args: Arguments) -> Work:
    kind, inputs = kind_of(name), tensors(args)
    assert kind is not None
    count, size = HIDDEN if kind.formula else kind.other_flops, HIDDEN
    # A nested tensor is recorded as `None`, and in a trace a long list as an empty one.
    if inputs and args[0] not in (None, ()) and not any(tensor.is_sparse for tensor in inputs):
        count, size = _figures(name, kind, args) or (count, size)
    if not inputs:
        return Work(count, size, "", "", False, kind.is_helper, bool(kind.formula))
    main = max(inputs, key=lambda tensor: ("float" in tensor.dtype, tensor.elements))
    if kind.formula and len(inputs[0].shape) > 1:
        main = inputs[0]
    device = next((tensor.device for tensor in inputs if tensor.device != "cpu"), "cpu")
    # On XLA an operator only adds to a graph, so it must not pass for work on a device.
    device = device if device == "xla" else device_of(device)
    wrapped = any(tensor.is_wrapper for tensor in inputs)
    return Work(count, size, main.dtype, device, wrapped, kind.is_helper, bool(kind.formula))


def _figures(name: str, kind: Kind, args: Arguments) -> tuple[int, int] | None:
    space, _, short = name.partition("::")
    try:
        if kind.formula:
            count, written = kind.formula(args)
            size = read(args) + written
        elif kind.rule:
            count, size = 0, kind.rule(args)
        elif space in flops.OWN and not kind.other_flops:
            count, size = 0, traffic.elementwise(short, args)
        else:
            return None
        return (int(count), int(size)) if 0 <= count < 2**63 and 0 <= size < 2**63 else None
    except _MISFITS:
        return None
