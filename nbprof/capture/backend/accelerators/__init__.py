"""The kinds of device that nbprof measures beside the host, and what it asks of all at once."""

from __future__ import annotations

import threading
from typing import Any

from nbprof.capture.backend.accelerators.base import Accelerator, Device
from nbprof.capture.backend.accelerators.cuda import Cuda
from nbprof.capture.backend.accelerators.untraced import Mps, Untraced, backend_type
from nbprof.capture.backend.accelerators.xla import Xla
from nbprof.capture.backend.accelerators.xpu import Xpu

CUDA, XLA = Cuda(), Xla()
#: The kinds that Kineto traces. The others count only once a model's tensors are seen on them.
ACCELERATORS: tuple[Accelerator, ...] = (CUDA, Xpu())
_BY_TYPE = {kind.type: kind for kind in (*ACCELERATORS, Mps(), XLA)}


def of_type(device_type: str) -> Accelerator:
    """The kind that a `torch.device.type` other than "cpu" and "meta" names."""
    return _BY_TYPE.get(device_type) or _BY_TYPE.setdefault(device_type, Untraced(device_type))


def untraced() -> list[Untraced]:
    """The kinds without a tracer that this build of torch may have, but for XLA."""
    kinds = map(of_type, dict.fromkeys(filter(None, ("mps", backend_type()))))
    return [kind for kind in kinds if isinstance(kind, Untraced)]


def present() -> Accelerator | None:
    """The kind that this machine has. Asking may start its runtime."""
    return next((kind for kind in (*ACCELERATORS, *untraced(), XLA) if kind.is_available()), None)


def in_use() -> list[Device]:
    """The traced devices that this process has started."""
    return [Device(kind, index) for kind in ACCELERATORS for index in kind.indexes_in_use()]


def capturing_graph() -> bool:
    """Whether this thread is capturing a graph, which a wait would ruin."""
    return any(kind.is_capturing_graph() for kind in ACCELERATORS)


def kineto_activities() -> set[Any]:
    """What Kineto must be asked for, beside the host's events."""
    return {activity for kind in ACCELERATORS for activity in kind.kineto_activities()}


def launch_throwaways(count: int) -> int:
    """Launch `count` empty kernels on each device that needs them, and return how many in all."""
    devices = [] if capturing_graph() else in_use()
    return sum(kind.launch_throwaways(index, count) for kind, index in devices)


class Synchroniser:
    """Waits for all work on the devices, and can give up.

    A receive that NCCL has posted ends only when its peer sends, which the peer may do only after
    this process has gone on. No device has a wait with a time limit, so another thread waits.
    """

    def __init__(self) -> None:
        self._waiter: threading.Thread | None = None

    @property
    def is_stuck(self) -> bool:
        """Whether the work that the last wait gave up on is still running."""
        return self._waiter is not None and self._waiter.is_alive()

    def wait(self, patience_s: float | None) -> bool:
        """Return whether the devices finished in time."""
        if not (devices := in_use()) or capturing_graph():
            return True
        self._waiter = threading.Thread(
            target=synchronise, args=[devices], name="nbprof", daemon=True
        )
        self._waiter.start()
        self._waiter.join(patience_s)
        return not self.is_stuck


def synchronise(devices: list[Device]) -> None:
    """Wait for all work on these devices, however long it takes."""
    for kind, index in devices:
        kind.synchronize(index)
