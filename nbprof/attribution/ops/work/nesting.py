"""Counts each piece of work once, at the operator that really did it.

Operators call operators. A product stands for all that it calls, and a composite such as `linear`
for nothing. Autocast, function transforms, dispatch modes and tensor subclasses hand an operator
on, and only the innermost call has the real shapes and dtypes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nbprof.attribution.ops.work.operands import Arguments, Operand
from nbprof.attribution.ops.work.single import HIDDEN, Kind, Work, kind_of, work_of
from nbprof.attribution.recording import OP, Events, Ints, Names, from_columns

#: Gives the arguments of the operator at a position, with lists of numbers if asked for them.
Inputs = Callable[[int, bool], Arguments]

#: An operator before its work is counted.
SPAN = np.dtype([(name, np.int64) for name in ("thread", "start", "end", "name")])

_MODE, _SUBCLASS = "PythonDispatchMode", "PythonSubclass"
#: In forward-mode autograd, one of these comes between an operator's work and its tangent's.
_TANGENT = ("aten::_fw_primal", "aten::_efficientzerotensor")
_SIGNS = (_MODE, _SUBCLASS, *_TANGENT)
_MAX_DEPTH = 64
#: An odd number with well-mixed bits: 2**64 divided by the golden ratio.
_ODD = np.uint64(0x9E3779B97F4A7C15)

_Counted = list[tuple[int, Work]]


@dataclass(slots=True)
class _Open:
    """An operator, while those inside it are being counted."""

    position: int
    name: str
    kind: Kind
    #: Its thread and its end.
    until: tuple[int, int]
    #: The position of the outermost call that handed it on, or its own.
    origin: int
    #: Where the work inside it begins in the count, and where its tangent's does.
    first: int
    tangent: int | None = None
    calls_itself: bool = False
    in_mode: bool = False
    in_subclass: bool = False


def count(
    ops: Events, names: Names, inputs: Inputs | None, signatures: Ints | None = None
) -> Events:
    """`OP` events from `SPAN` events. With no `inputs`, they have no work.

    Operators with the same number in `signatures` have the same name and arguments, so a call
    that repeats an earlier one, with all that is inside it, is not worked out again.
    """
    columns = {name: ops[name] for name in SPAN.names or ()}
    counted = from_columns(OP, **columns, flops=0, bytes=0, type=names[""], device=names[""])
    if inputs is None or not len(ops):
        return counted
    known = list(names)
    tells = np.array([bool(kind_of(name)) or name in _SIGNS for name in known])
    order = np.flatnonzero(tells[ops["name"]])
    order = order[np.lexsort((-ops["end"][order], ops["start"][order], ops["thread"][order]))]
    like = order if signatures is None else order[_first_alike(ops[order], signatures[order])]
    if found := _Counter(inputs).run(ops, order[like == order], known):
        positions = [position for position, _ in found]
        figures = [(w.flops, w.size, names[w.dtype], names[w.device]) for _, w in found]
        for field, values in zip(
            ("flops", "bytes", "type", "device"), np.array(figures).T, strict=True
        ):
            counted[field][positions] = values
            counted[field][order] = counted[field][like]
    return counted


def _first_alike(ops: Events, signatures: Ints) -> Ints:
    """For each operator, its twin in the first outermost call that is like the one that holds it.

    They are given by thread and start. Calls are told apart by a 64-bit hash.
    """
    if not len(ops):
        return signatures
    base = ops["thread"] * (int(ops["end"].max()) + 1)
    start, end, index = base + ops["start"], base + ops["end"], np.arange(len(ops))
    is_outermost = np.append(True, start[1:] >= np.maximum.accumulate(end)[:-1])
    heads, call = np.flatnonzero(is_outermost), is_outermost.cumsum() - 1
    place, inner = index - heads[call], start.searchsorted(end) - index
    mixed = np.zeros(len(ops), np.uint64)
    for part in (signatures, place, inner):
        mixed = (mixed + part.astype(np.uint64) + np.uint64(1)) * _ODD
        mixed ^= mixed >> np.uint64(32)
    _, first, kind = np.unique(np.add.reduceat(mixed, heads), True, True)
    twins: Ints = heads[first][kind][call] + place
    return twins


class _Counter:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._counted: _Counted = []

    def run(self, ops: Events, order: Ints, names: list[str]) -> _Counted:
        """Count the operators at these positions, which are by thread and start."""
        stack: list[_Open] = []
        for position, (thread, start, end, code) in zip(
            order.tolist(), ops[order].tolist(), strict=True
        ):
            while stack and stack[-1].until <= (thread, start):
                self._close(stack.pop())
            name, outer = names[code], stack[-1] if stack else None
            if name in _SIGNS:
                if outer:
                    self._take_sign(outer, name)
            elif (kind := kind_of(name)) and len(stack) < _MAX_DEPTH:
                origin = position
                if outer and outer.name == name:
                    outer.calls_itself, origin = True, outer.origin
                stack.append(_Open(position, name, kind, (thread, end), origin, len(self._counted)))
        while stack:
            self._close(stack.pop())
        return self._counted

    def _take_sign(self, op: _Open, sign: str) -> None:
        op.in_mode |= sign == _MODE
        op.in_subclass |= sign == _SUBCLASS
        if sign in _TANGENT and op.kind.formula and op.tangent is None:
            op.tangent = len(self._counted)

    def _close(self, op: _Open) -> None:
        inside = slice(op.first, op.tangent)
        inner = self._counted[inside]
        # Older torch does not show that a subclass is at work.
        ran = op.calls_itself and any(w.is_product and w.device != "meta" for _, w in inner)
        if op.in_subclass or ran:
            # DTensor tries an operator on fake tensors of the whole size before it runs it.
            inner = [entry for entry in inner if entry[1].device != "meta"]
        settle = self._settle_product if op.kind.formula else self._settle_other
        self._counted[inside] = settle(op, inner)

    def _settle_product(self, op: _Open, inner: _Counted) -> _Counted:
        own = self._work(op)
        inner_flops = sum(work.flops for _, work in inner if work.flops > 0)
        handed_on = op.calls_itself or op.in_mode or op.in_subclass or own.is_wrapped
        if (handed_on or inner_flops > own.flops) and (
            inner_flops or any(work.flops == HIDDEN for _, work in inner)
        ):
            return inner
        return _unexplained(op, own, inner)

    def _settle_other(self, op: _Open, inner: _Counted) -> _Counted:
        calls_others = any(not work.is_helper for _, work in inner)
        handed_on = op.calls_itself or op.in_mode or op.in_subclass
        if (inner and handed_on) or (calls_others and not op.kind.rule):
            if op.kind.other_flops and not any(w.flops or w.is_product for _, w in inner):
                return [*inner, (op.position, Work(op.kind.other_flops, HIDDEN))]
            return inner
        own = self._work(op)
        if calls_others and own.is_wrapped:
            return inner
        # Such as padding, which is only a fill and a copy.
        if not op.kind.rule and 0 <= own.size < sum(work.size for _, work in inner):
            return inner
        return _unexplained(op, own, inner)

    def _work(self, op: _Open) -> Work:
        args = self._inputs(op.position, op.kind.needs_lists)
        if op.origin != op.position:
            args = _unstacked(args, len(self._inputs(op.origin, False)))
        return work_of(op.name, args)


def _unexplained(op: _Open, own: Work, inner: _Counted) -> _Counted:
    """The count for an operator whose work is not that of any operator inside it."""
    if own.is_wrapped and op.in_subclass:
        return [*inner, (op.position, own._replace(flops=own.flops and HIDDEN, size=HIDDEN))]
    if own.is_wrapped and op.in_mode:
        return [(op.position, own._replace(device="meta"))]  # A fake tensor.
    if op.in_mode:
        # The mode had the answer, as selective checkpointing does.
        return [*inner, (op.position, own._replace(flops=0, size=0))]
    return [(op.position, own)]


def _unstacked(args: Arguments, arity: int) -> Arguments:
    """A function transform records the arguments that it got, and then those that it passes on."""
    if not arity or len(args) <= arity or len(args) % arity:
        return args
    for got, passed in zip(args[:arity], args[-arity:], strict=True):
        if isinstance(got, Operand) and not (
            isinstance(passed, Operand) and passed.elements >= got.elements
        ):
            return args  # It is another overload.
    return args[-arity:]
