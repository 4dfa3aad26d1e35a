"""The machine that the cell runs on: its devices, versions and place in a job."""

from __future__ import annotations

import functools
import os
import platform
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from nbprof.capture.backend import accelerators
from nbprof.capture.backend.accelerators import precision
from nbprof.capture.backend.accelerators.base import Device


def place_in_job() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, under torch.distributed."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def environment(untraced: Iterable[Device] = ()) -> dict[str, Any]:
    """The contents of `Profile.env`, with these devices beside the traced ones in use."""
    devices = [dict(_host())]
    for device in (*untraced, *accelerators.in_use()):
        name, memory_bytes, _ = device.accelerator.properties(device.number)
        devices.append({"device": str(device), "name": name, "memory_bytes": memory_bytes})
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{key: x for kind in accelerators.ACCELERATORS for key, x in kind.versions().items()},
        "matmul_precision": precision.current(),
        "threads": torch.get_num_threads(),
        "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "devices": devices,
    }


@functools.cache
def _host() -> dict[str, Any]:
    name, memory = None, None
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(
            (x.partition(":")[2].strip() for x in lines if x.startswith("model name")), None
        )
    with suppress(AttributeError, OSError, ValueError):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    name = name or platform.processor() or platform.machine()
    return {"device": "cpu", "name": name, "memory_bytes": memory}
