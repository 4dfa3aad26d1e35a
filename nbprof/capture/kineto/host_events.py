"""Reads backward nodes, allocations and operators out of Kineto's event tree.

Every attribute of an event costs a call into C++, which is most of the time to a table. So this
reads as few as it can, and builds no Python object per event.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from nbprof.attribution.recording import HOST, NODE_PREFIX, UNKNOWN, Names
from nbprof.capture.kineto import control

_CPU = torch.device("cpu")


def _getters(cls: type, *names: str) -> list[Callable[[Any], Any]]:
    return [getattr(cls, name).fget for name in names]


class HostEvents:
    """Flat lists of the fields of `NODE`, `MEMORY` and `OP`, with Kineto's times and thread ids.

    The tree hangs a backward node under whatever is open on its forward's thread, so a parent says
    nothing of an event's thread. It also leaves out most GPU blocks, so only the host's are read.
    """

    def __init__(self, result: Any, names: Names, *, ops: bool) -> None:
        self.nodes: list[int] = []
        self.memory: list[int] = []
        self.ops: list[int] = []
        #: Heavy operators whose FLOPs are not in the count.
        self.uncounted: set[str] = set()
        #: Whether a range was open round `Kineto.mark`.
        self.left_open = False
        #: Whether there were events of neither kind, such as calls of a GPU's runtime.
        self.has_others = False
        self._result = result
        self._read(result.experimental_event_tree(), names, ops)

    def _read(self, tree: list[Any], names: Names, with_ops: bool) -> None:
        allocation, operator = control.Allocation, control.Operator
        fields_of, start_of, end_of, thread_of, children_of, name_of = _getters(
            control.TreeEvent,
            *("extra_fields", "start_time_ns", "end_time_ns", "start_tid", "children", "name"),
        )
        size_of, address_of, device_of = _getters(allocation, "alloc_size", "ptr", "device")
        add_node, add_memory, add_op = self.nodes.extend, self.memory.extend, self.ops.extend
        if with_ops:
            from nbprof.capture.kineto.flops import formula, may_be_heavy
        # Most operators are ATen's and have no FLOPs. Their name alone tells what they are.
        light: dict[str, int] = {}

        def walk(events: list[Any], outer_thread: int | None, in_counted: bool) -> bool:
            """Return whether anything in `events` was counted or reported as uncounted."""
            any_counted = False
            for event in events:
                name, thread = name_of(event) if with_ops else NODE_PREFIX, thread_of(event)
                counted = in_counted and thread == outer_thread
                if name in light:
                    add_op((thread, start_of(event), end_of(event), light[name], 0))
                    if inner := children_of(event):
                        any_counted |= walk(inner, thread, counted)
                    continue
                fields = fields_of(event)
                kind = type(fields)
                if kind is allocation:
                    if device_of(fields) == _CPU:
                        time = start_of(event)
                        add_memory((thread, time, size_of(fields), address_of(fields), HOST))
                    continue
                if kind is not operator:
                    self.has_others = True
                    walk(children_of(event), outer_thread, in_counted)
                    continue
                if name == control.MARK:
                    self.left_open = outer_thread is not None
                    continue
                if name.startswith(NODE_PREFIX):
                    seq = fields.sequence_number
                    add_node((thread, start_of(event), end_of(event), seq, UNKNOWN))
                    if inner := children_of(event):
                        any_counted |= walk(inner, thread, counted)
                    continue
                if name.startswith("aten::") and not (formula(name) or may_be_heavy(name)):
                    light[name] = names[name]
                # An operator with a formula stands for all that it calls.
                flops = None if counted or not formula(name) else self._flops(name, event, fields)
                add_op((thread, start_of(event), end_of(event), names[name], flops or 0))
                inner = children_of(event)
                done = flops is not None
                done |= bool(inner) and walk(inner, thread, counted or done)
                if not (done or counted) and may_be_heavy(name):
                    self.uncounted.add(name)
                    done = True
                any_counted |= done
            return any_counted

        walk(tree, None, False)
        # `walk` refers to itself and to this object, which would keep Kineto's events for the
        # garbage collector.
        self._result = None
        self.__dict__.pop("_flat_events", None)

    def _flops(self, name: str, event: Any, fields: Any) -> int | None:
        from nbprof.capture.kineto.flops import formula, needs_lists

        try:
            args = [_shape(value) for value in fields.inputs]
            if needs_lists(name):
                lists = self._flat_events[event.correlation_id].concrete_inputs()
                args = [b if a is None else a for a, b in zip(args, lists, strict=True)]
            count = formula(name)(args)  # type: ignore[misc]
        except (AssertionError, LookupError, TypeError, ValueError):
            return None  # A nested tensor has no shape.
        return count if 0 <= count < 2**63 else None

    @cached_property
    def _flat_events(self) -> dict[int, Any]:
        return {e.correlation_id(): e for e in self._result.events() if "convolution" in e.name()}


def _shape(value: Any) -> Any:
    if isinstance(value, list):
        return [item.sizes for item in value]
    return getattr(value, "sizes", value) if value is not None else None
