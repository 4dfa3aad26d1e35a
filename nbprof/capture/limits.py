"""A short benchmark of a device's arithmetic and memory, for the roofline."""

from __future__ import annotations

import functools
import itertools
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from nbprof.analysis.limits import BANDWIDTH, BENCHMARKS, Key
from nbprof.capture.backend import gpus
from nbprof.capture.backend.kineto import control
from nbprof.errors import ProfileError

#: For `Summary.process`.
THIS_PROCESS = uuid.uuid4().hex
#: Matrices double in size until their product takes this long.
_LONG_ENOUGH_S = 0.004
_SIDES = (128, 256, 512, 1024, 2048, 4096)
#: Larger than most caches, so that going through its parts in turn finds none of them there.
_BUFFER_BYTES = 128 * 2**20
#: The best run counts, of at least this many and as many more as fit in this time.
_RUNS, _BUDGET_S = 3, 0.05


def measure(key: Key, env: dict[str, Any]) -> float:
    """FLOPs or bytes a second. Each is measured once for a device and its settings."""
    if control.is_running() or gpus.capturing_graph():
        raise ProfileError("they cannot be measured while a profiler or a CUDA graph is recording")
    kind_of_device, kind = key
    devices = (entry["device"] for entry in env.get("devices", ()))
    device = next((name for name in devices if name.startswith(kind_of_device)), kind_of_device)
    threads = env.get("threads") if device == "cpu" else None
    return _measured(device, kind, threads or torch.get_num_threads())


@functools.cache
def _measured(device: str, kind: str, threads: int) -> float:
    before = torch.get_num_threads()
    try:
        # A new thread has none of the caller's modes, such as autocast or a FLOP counter.
        with ThreadPoolExecutor(1, "nbprof", torch.set_num_threads, (threads,)) as pool:
            if kind == BANDWIDTH:
                return pool.submit(_bandwidth, device).result()
            return pool.submit(_peak_flops, device, getattr(torch, kind)).result()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ProfileError(f"the benchmark of {kind} on {device} failed: {cause}") from None
    finally:
        torch.set_num_threads(before)


def _peak_flops(device: str, dtype: torch.dtype) -> float:
    rates = []
    for side in _SIDES:
        a, b, out = (torch.ones(side, side, dtype=dtype, device=device) for _ in range(3))
        seconds = _best(device, functools.partial(torch.mm, a, b, out=out))
        rates.append(2 * side**3 / seconds)
        if seconds > _LONG_ENOUGH_S:
            break
    return max(rates)


def _bandwidth(device: str) -> float:
    # On the host, short runs escape the scheduler. On a GPU they would time the launch.
    count = 16 if device == "cpu" else 2
    buffer = torch.ones(_BUFFER_BYTES // 4, dtype=torch.float32, device=device)
    parts = itertools.cycle(buffer.chunk(count))
    # Writing in place is quicker on most processors, and copying on some.
    actions = lambda: next(parts).neg_(), lambda: next(parts).copy_(next(parts))
    return 2 * _BUFFER_BYTES / count / min(_best(device, action) for action in actions)


def _best(device: str, action: Callable[[], object]) -> float:
    timed = _on_host if device == "cpu" else functools.partial(_on_gpu, device)
    times: list[float] = []
    end = time.perf_counter() + _BUDGET_S
    while len(times) < _RUNS or time.perf_counter() < end:
        times.append(timed(action))
    return min(times)


def _on_host(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _on_gpu(device: str, action: Callable[[], object]) -> float:
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        action()  # It keeps the GPU busy while the host launches the one that is timed.
        start.record()
        action()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3


BENCHMARKS[THIS_PROCESS] = measure
