"""A throwaway profile, which warms Kineto up and measures what recording costs here."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from nbprof.capture.backend.hooks.wrapper import Probe, wrap
from nbprof.capture.backend.kineto.control import Kineto
from nbprof.capture.backend.torch_state import without_torch_function
from nbprof.capture.call_log import CallLog
from nbprof.capture.modules.models import Models
from nbprof.capture.modules.variables import Variables
from nbprof.faults import Faults

_ROUNDS, _REPEATS = 8, 20
#: Between a model's operators the profiler's code runs on cold caches, and costs about this many
#: times what it does in a tight loop. tests/benchmarks/overhead.py shows how well that holds.
COLD_FACTOR = 3.0
_this_thread = threading.local()


class Costs(NamedTuple):
    """Nanoseconds that the profiler adds to the cell for each of these."""

    call: float
    #: A call from outside any module, which the step counter is told of.
    step: float
    allocation: float
    range: float


def costs() -> Costs:
    """What recording costs. Global hooks, where they are needed, cost at least as much."""
    _, allocation, operator = _warm_up()
    call, step = _call_costs()
    return Costs(*(COLD_FACTOR * max(cost, 0) for cost in (call, step, allocation, operator)))


def kineto_thread() -> int:
    """Kineto's id for this thread."""
    return _warm_up()[0]


def _best(action: Callable[[], object]) -> float:
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter_ns()
        for _ in range(_REPEATS):
            action()
        times.append((time.perf_counter_ns() - start) / _REPEATS)
    return min(times)


@functools.cache
def _call_costs() -> tuple[float, float]:
    """Of a call inside a row, and of what a call from outside any costs more."""
    module = Probe()
    log = CallLog(Models([module], Variables({})), Faults(), lambda thread: None)
    wrapper = wrap(log)
    outside = _best(lambda: wrapper(module))
    log.main.push(log.tree.root)
    inside = _best(lambda: wrapper(module))
    return inside - _best(module.forward), outside - inside


def _warm_up() -> tuple[int, float, float]:
    """Once on each thread: its id, and the cost of an allocation and of an operator."""
    if not hasattr(_this_thread, "found"):
        with without_torch_function():
            tensor = torch.empty(1, device="cpu")
            actions = (lambda: torch.UntypedStorage(64, device="cpu"), tensor.zero_)
            plain = [_best(action) for action in actions]
            kineto = Kineto(memory=True, ops=True)
            # After a session with no kernel in it, CUPTI has been seen to report none again.
            kineto.start(throwaways=1)
            try:
                pair, operator = (_best(a) - p for a, p in zip(actions, plain, strict=True))
            finally:
                result = kineto.stop().events
        first = next(event for event in result.events() if event.name() == "[memory]")
        _this_thread.found = first.start_thread_id(), pair / 2, operator
    found: tuple[int, float, float] = _this_thread.found
    return found
