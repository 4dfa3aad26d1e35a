"""Reads backward nodes, allocations and operators out of Kineto's event tree.

Every attribute of an event costs a call into C++, which is most of the time to a table. So this
reads as few as it can, and builds no Python object per event.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nbprof.attribution.recording import HOST, NODE_PREFIX, UNKNOWN, Names
from nbprof.capture.backend.kineto import control

_CPU = torch.device("cpu")


def _getters(cls: type, *names: str) -> list[Callable[[Any], Any]]:
    return [getattr(cls, name).fget for name in names]


class HostEvents:
    """Flat lists of the fields of `NODE`, `MEMORY` and `SPAN`, with Kineto's times and thread ids.

    The tree hangs a backward node under whatever is open on its forward's thread, so a parent says
    nothing of an event's thread. It also leaves out most GPU blocks, so only the host's are read.
    """

    def __init__(self, result: Any, names: Names, *, ops: bool) -> None:
        self.nodes: list[int] = []
        self.memory: list[int] = []
        self.ops: list[int] = []
        #: Kineto's event for each of `ops`.
        self.op_events: list[Any] = []
        #: Whether a range was open round `Kineto.mark`.
        self.left_open = False
        #: Whether there were events of neither kind, such as calls of a GPU's runtime.
        self.has_others = False
        self._read(result.experimental_event_tree(), names, ops)

    def _read(self, tree: list[Any], names: Names, with_ops: bool) -> None:
        allocation, operator = control.Allocation, control.Operator
        fields_of, start_of, end_of, thread_of, children_of, name_of = _getters(
            control.TreeEvent,
            *("extra_fields", "start_time_ns", "end_time_ns", "start_tid", "children", "name"),
        )
        size_of, address_of, device_of = _getters(allocation, "alloc_size", "ptr", "device")
        add_node, add_memory, add_op = self.nodes.extend, self.memory.extend, self.ops.extend
        add_op_event = self.op_events.append
        # The siblings that are left at each level, and whether a range is open round them.
        pending = [(iter(tree), False)]
        while pending:
            siblings, in_range = pending[-1]
            for event in siblings:
                name, thread = name_of(event) if with_ops else NODE_PREFIX, thread_of(event)
                # Most operators are ATen's, and their name alone tells what they are.
                fields = None if name.startswith("aten::") else fields_of(event)
                kind = operator if fields is None else type(fields)
                if kind is allocation:
                    if device_of(fields) == _CPU:
                        time = start_of(event)
                        add_memory((thread, time, size_of(fields), address_of(fields), HOST))
                    continue
                if kind is not operator:
                    self.has_others = True
                elif name == control.MARK:
                    self.left_open = in_range
                elif fields is not None and name.startswith(NODE_PREFIX):
                    seq = fields.sequence_number
                    add_node((thread, start_of(event), end_of(event), seq, UNKNOWN))
                else:
                    add_op((thread, start_of(event), end_of(event), names[name]))
                    add_op_event(event)
                if inner := children_of(event):
                    pending.append((iter(inner), in_range or kind is operator))
                    break
            else:
                pending.pop()
