"""Throwaway recordings, which warm the recorder up and measure what it costs here."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch

from nbprof.capture.backend.hooks.wrapper import Probe, wrap
from nbprof.capture.backend.kineto.control import Kineto
from nbprof.capture.backend.native.library import Library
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


class EventCosts(NamedTuple):
    """Nanoseconds that the recorder adds to the cell for each of these."""

    allocation: float
    range: float


class KinetoWarmUp(NamedTuple):
    #: Kineto's id for the thread.
    thread: int
    costs: EventCosts


def _best(action: Callable[[], object]) -> float:
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter_ns()
        for _ in range(_REPEATS):
            action()
        times.append((time.perf_counter_ns() - start) / _REPEATS)
    return min(times)


def _in_a_model(cost_ns: float) -> float:
    return COLD_FACTOR * max(cost_ns, 0)


@functools.cache
def call_ns() -> float:
    """What logging a call adds. Global hooks, where they are needed, cost at least as much."""
    module = Probe()
    log = CallLog(Models([module], Variables({})), Faults(), lambda thread: None)
    wrapper = wrap(log)
    wrapper(module)
    log.main.push(log.tree.root)
    inside = _best(lambda: wrapper(module))
    return _in_a_model(inside - _best(module.forward))


def _event_costs(recording: AbstractContextManager[None]) -> EventCosts:
    with without_torch_function():
        tensor = torch.empty(1, device="cpu")
        actions = (lambda: torch.UntypedStorage(64, device="cpu"), tensor.zero_)
        plain = [_best(action) for action in actions]
        with recording:
            pair, operator = (_best(a) - p for a, p in zip(actions, plain, strict=True))
    return EventCosts(_in_a_model(pair / 2), _in_a_model(operator))


@functools.cache
def native_costs(library: Library) -> EventCosts:
    @contextmanager
    def recording() -> Iterator[None]:
        library.start(memory=True, ops=True)
        try:
            yield
        finally:
            library.stop()

    return _event_costs(recording())


def warm_up_kineto() -> KinetoWarmUp:
    """It runs once on each thread."""

    @contextmanager
    def recording() -> Iterator[None]:
        kineto = Kineto(memory=True, ops=True)
        # After a session with no kernel in it, CUPTI has been seen to report none again.
        kineto.start(throwaways=1)
        try:
            yield
        finally:
            events.extend(kineto.stop().events())

    if not hasattr(_this_thread, "found"):
        events: list[Any] = []
        costs = _event_costs(recording())
        first = next(event for event in events if event.name() == "[memory]")
        _this_thread.found = KinetoWarmUp(first.start_thread_id(), costs)
    found: KinetoWarmUp = _this_thread.found
    return found
