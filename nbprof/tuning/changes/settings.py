"""Changes to torch's own settings."""

from __future__ import annotations

import psutil
import torch
from torch import nn

from nbprof.capture.backend.accelerators import precision
from nbprof.tuning.change import Change, Workload

SAVES_NO_MEMORY = "It saves time, not memory."
_NEEDS_CUDA = "The code does not run on a CUDA GPU."
_CONVOLUTIONS = tuple(getattr(nn, f"Conv{kind}{n}d") for kind in ("", "Transpose") for n in "123")


class TF32(Change):
    name = "tf32"

    def why_not(self, work: Workload) -> str | None:
        if work.device != "cuda":
            return _NEEDS_CUDA
        if precision.current() != "highest":
            return "It is on already."
        return SAVES_NO_MEMORY if work.goal == "memory" else None

    def code(self, work: Workload) -> str:
        return 'import torch\ntorch.set_float32_matmul_precision("high")'

    def apply(self, work: Workload) -> None:
        self._before = precision.settings()
        super().apply(work)

    def undo(self, work: Workload) -> None:
        precision.set_settings(self._before)


class CudnnBenchmark(Change):
    name = "cudnn_benchmark"

    def why_not(self, work: Workload) -> str | None:
        if work.device != "cuda":
            return _NEEDS_CUDA
        if not any(isinstance(module, _CONVOLUTIONS) for module in work.modules()):
            return "No model has a convolution."
        if torch.backends.cudnn.benchmark:
            return "It is on already."
        if torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
            return "Deterministic results were asked for."
        return SAVES_NO_MEMORY if work.goal == "memory" else None

    def code(self, work: Workload) -> str:
        return "import torch\ntorch.backends.cudnn.benchmark = True"

    def undo(self, work: Workload) -> None:
        torch.backends.cudnn.benchmark = False


class _Threads(Change):
    group = "threads"
    #: Why the count cannot move this way.
    at_limit: str

    def count(self, now: int, cores: int) -> int:
        raise NotImplementedError

    def _count(self, work: Workload) -> int:
        env = work.profile.env
        return self.count(env["threads"], min(env["cores"], psutil.cpu_count(logical=False) or 1))

    def why_not(self, work: Workload) -> str | None:
        if work.device != "cpu":
            return "The code does not run on the CPU."
        if work.profile.env["threads"] == self._count(work):
            return self.at_limit
        return SAVES_NO_MEMORY if work.goal == "memory" else None

    def code(self, work: Workload) -> str:
        return f"import torch\ntorch.set_num_threads({self._count(work)})"

    def apply(self, work: Workload) -> None:
        self._before = torch.get_num_threads()
        super().apply(work)

    def undo(self, work: Workload) -> None:
        torch.set_num_threads(self._before)


class FewerThreads(_Threads):
    name = "fewer_threads"
    at_limit = "There is only one thread."

    def count(self, now: int, cores: int) -> int:
        return max(min(now // 2, cores), 1)


class MoreThreads(_Threads):
    name = "more_threads"
    at_limit = "Each core has a thread already."

    def count(self, now: int, cores: int) -> int:
        return max(now, cores)
