"""A call's operators as torch's own event objects, which is what torchprof handed out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch.autograd.profiler_util import EventList, FunctionEvent, FunctionEventAvg

from nbprof.attribution.ops.calls import OpEvent


class Events(EventList):
    """An `EventList` that is nested already. torch only averages lists that it nested itself."""

    def __init__(self, events: Iterable[Any], **options: Any) -> None:
        super().__init__(events, **options)
        self._options = options

    def key_averages(self, *args: Any, **kwargs: Any) -> EventList:
        """Totals by operator name. No shapes or stacks are recorded to group them further."""
        totals: dict[str, FunctionEventAvg] = defaultdict(FunctionEventAvg)
        for event in self:
            totals[event.key].add(event)
        return EventList(totals.values(), **self._options)


def as_events(operators: Iterable[OpEvent], use_cuda: bool, profile_memory: bool) -> Events:
    """Convert one call's entry in `Capture.op_calls`."""
    device = "cuda" if use_cuda else None
    events: list[FunctionEvent] = []
    around: list[FunctionEvent] = []
    for number, op in enumerate(sorted(operators, key=lambda op: (op.start_us, -op.cpu_us))):
        end_us = op.start_us + op.cpu_us
        event = FunctionEvent(number, op.name, 0, op.start_us, end_us, stack=[], use_device=device)
        while around and around[-1].time_range.end <= op.start_us + op.cpu_us / 2:
            around.pop()
        if around:
            around[-1].append_cpu_child(event)
            event.set_cpu_parent(around[-1])
        if use_cuda and op.cuda_us:
            event.append_kernel(op.name, 0, op.cuda_us)
        around.append(event)
        for enclosing in around if profile_memory else ():
            enclosing.cpu_memory_usage += op.self_cpu_bytes
            enclosing.device_memory_usage += op.self_cuda_bytes
        events.append(event)
    return Events(events, use_device=device, profile_memory=profile_memory)
