"""A throwaway profile, which warms Kineto up and measures what recording costs here."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch

from nbprof.capture import devices
from nbprof.capture.call_log import CallLog
from nbprof.capture.clock import now
from nbprof.capture.hooks.wrapper import Probe, Wrapper
from nbprof.capture.kineto.control import Kineto
from nbprof.capture.modules.models import Models
from nbprof.capture.modules.variables import Variables
from nbprof.capture.torch_state import without_torch_function

_ROUNDS, _REPEATS = 8, 20
#: Between a model's operators the profiler's code runs on cold caches, and costs about this many
#: times what it does in a tight loop. tests/benchmarks/overhead.py shows how well that holds.
COLD_FACTOR = 3.0
_this_thread = threading.local()


@dataclass(frozen=True)
class Costs:
    """Nanoseconds that the profiler adds to the cell for each of these."""

    call: float
    allocation: float
    range: float


def _best(action: Callable[[], object]) -> float:
    times = []
    for _ in range(_ROUNDS):
        start = now()
        for _ in range(_REPEATS):
            action()
        times.append((now() - start) * 1e9 / _REPEATS)
    return min(times)


def _allocate() -> None:
    torch.UntypedStorage(64, device="cpu")


@functools.cache
def costs(wrap: Callable[[CallLog], Wrapper]) -> Costs:
    """Time a module call, an allocation and a range, each with recording and without."""
    module = Probe()
    wrapper = wrap(CallLog(Models([module], Variables({})), lambda: None))
    call = _best(lambda: wrapper(module)) - _best(module.forward)

    with without_torch_function():
        tensor = torch.empty(1, device="cpu")
        actions = (_allocate, tensor.zero_)
        plain = [_best(action) for action in actions]
        recorder = Kineto(memory=True, ops=True, gpu=False)
        recorder.start()
        try:
            allocation, operator = (
                max(_best(a) - p, 0) for a, p in zip(actions, plain, strict=True)
            )
        finally:
            recorder.stop()
    return Costs(*(COLD_FACTOR * cost for cost in (max(call, 0), allocation / 2, operator)))


def warm_up(gpu: bool) -> int:
    """Get Kineto's and CUPTI's start-up over with. Returns Kineto's id for this thread."""
    warmed = (gpu, devices.used_gpus())
    if getattr(_this_thread, "warmed", None) != warmed:
        recorder = Kineto(memory=True, ops=False, gpu=gpu)
        recorder.start()
        try:
            _allocate()
            for index in warmed[1]:
                torch.zeros(1, device=f"cuda:{index}")
            devices.synchronize()
        finally:
            result = recorder.stop()
        first = next(event for event in result.events() if event.name() == "[memory]")
        _this_thread.kineto_id, _this_thread.warmed = first.start_thread_id(), warmed
    return int(_this_thread.kineto_id)
