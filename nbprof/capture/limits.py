"""A short benchmark of a device's arithmetic and memory, for the roofline."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from nbprof.analysis.limits import BANDWIDTH, Key
from nbprof.analysis.limits import THIS_PROCESS as THIS_PROCESS
from nbprof.capture.backend import accelerators
from nbprof.capture.backend.accelerators import precision
from nbprof.capture.backend.accelerators.base import Device
from nbprof.capture.backend.kineto import control
from nbprof.errors import ProfileError

#: Matrices double in size until their product takes this long.
_LONG_ENOUGH_S = 0.004
_SIDES = (128, 256, 512, 1024, 2048, 4096)
#: The buffer is gone through in parts, and is so large that none of them is found in a cache: at
#: least this many bytes, and this many times a GPU's cache.
_BUFFER_BYTES, _CACHES_IN_BUFFER = 128 * 2**20, 8
#: The best run counts, of at least this many and as many more as fit in this time.
_RUNS, _BUDGET_S = 3, 0.05


def measure(key: Key, env: dict[str, Any]) -> float:
    """FLOPs or bytes a second, under the settings in `env`. Each is measured once for them."""
    if control.is_running() or accelerators.capturing_graph():
        raise ProfileError("they cannot be measured while a profiler or a graph is recording")
    device_type, kind = key
    device, threads = None, torch.get_num_threads()
    if device_type == "cpu":
        threads = env.get("threads") or threads
    elif not (device := _first_device(env)):
        raise ProfileError("it lists no device but the CPU")
    setting = env.get("matmul_precision") if kind == "float32" else None
    return _measured(device, kind, threads, setting)


def _first_device(env: dict[str, Any]) -> Device | None:
    for entry in env.get("devices", ())[1:]:
        device_type, _, index = entry["device"].partition(":")
        return Device(accelerators.of_type(device_type), int(index))
    return None


@functools.cache
def _measured(device: Device | None, kind: str, threads: int, setting: str | None) -> float:
    """`device` is `None` for the host, here and below."""
    before = torch.get_num_threads()
    try:
        with (
            precision.applied(setting or precision.current()),
            # A new thread has none of the caller's modes, such as autocast or a FLOP counter.
            ThreadPoolExecutor(1, "nbprof", torch.set_num_threads, (threads,)) as pool,
        ):
            if kind == BANDWIDTH:
                return pool.submit(_bandwidth, device).result()
            return pool.submit(_peak_flops, device, getattr(torch, kind)).result()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ProfileError(f"the benchmark of {kind} on {_name(device)} failed: {cause}") from None
    finally:
        torch.set_num_threads(before)


def _name(device: Device | None) -> str:
    return str(device or "cpu")


def _peak_flops(device: Device | None, dtype: torch.dtype) -> float:
    rates = []
    for side in _SIDES:
        a, b, out = (torch.ones(side, side, dtype=dtype, device=_name(device)) for _ in range(3))
        seconds = _best(device, functools.partial(torch.mm, a, b, out=out))
        rates.append(2 * side**3 / seconds)
        if seconds > _LONG_ENOUGH_S:
            break
    return max(rates)


def _bandwidth(device: Device | None) -> float:
    # On the host, short runs escape the scheduler. On a GPU they would time the launch.
    count = 2 if device else 16
    cache_bytes = device.accelerator.properties(device.number).cache_bytes if device else None
    size = max(_BUFFER_BYTES, _CACHES_IN_BUFFER * (cache_bytes or 0))
    buffer = torch.ones(size // 4, dtype=torch.float32, device=_name(device))
    parts = itertools.cycle(buffer.chunk(count))
    # Writing in place is quicker on most processors, and copying on some.
    actions = lambda: next(parts).neg_(), lambda: next(parts).copy_(next(parts))
    return 2 * size / count / min(_best(device, action) for action in actions)


def _best(device: Device | None, action: Callable[[], object]) -> float:
    timed = functools.partial(device.accelerator.seconds, device.number) if device else _on_host
    times: list[float] = []
    end = time.perf_counter() + _BUDGET_S
    while len(times) < _RUNS or time.perf_counter() < end:
        times.append(timed(action))
    return min(times)


def _on_host(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start
