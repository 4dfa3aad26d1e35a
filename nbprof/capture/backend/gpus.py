"""The GPUs that this process uses. Nothing here starts CUDA, or makes a context on a GPU."""

from __future__ import annotations

import threading
from contextlib import suppress

import torch

from nbprof.capture.backend import torch_state


def in_use() -> list[int]:
    """The CUDA or ROCm devices that this process has started."""
    if not torch.cuda.is_initialized():
        return []
    return [gpu for gpu in range(torch.cuda.device_count()) if torch_state.has_cuda_context(gpu)]


def capturing_graph() -> bool:
    """Whether a CUDA graph is being captured, which a synchronisation would ruin."""
    return bool(in_use()) and torch.cuda.is_current_stream_capturing()


def launch_throwaways(count: int) -> int:
    """Launch `count` empty kernels on each GPU in use, and return how many that made."""
    launched = 0
    # A GPU that has failed raises here too. That is the user's error, and theirs to see.
    with suppress(RuntimeError):
        for gpu in [] if capturing_graph() else in_use():
            with torch.cuda.device(gpu):
                for _ in range(count):
                    torch_state.launch_idle_kernel()
                    launched += 1
    return launched


class Synchroniser:
    """Waits for all work on the GPUs, and can give up.

    A receive that NCCL has posted ends only when its peer sends, which the peer may do only after
    this process has gone on. CUDA has no wait with a time limit, so another thread waits.
    """

    def __init__(self) -> None:
        self._waiter: threading.Thread | None = None

    @property
    def is_stuck(self) -> bool:
        """Whether the work that the last wait gave up on is still running."""
        return self._waiter is not None and self._waiter.is_alive()

    def wait(self, patience_s: float | None) -> bool:
        """Return whether the GPUs finished in time."""
        if not (gpus := in_use()) or capturing_graph():
            return True
        self._waiter = threading.Thread(
            target=_synchronise, args=[gpus], name="nbprof", daemon=True
        )
        self._waiter.start()
        self._waiter.join(patience_s)
        return not self.is_stuck


def _synchronise(gpus: list[int]) -> None:
    for gpu in gpus:
        with suppress(RuntimeError):
            torch.cuda.synchronize(gpu)
