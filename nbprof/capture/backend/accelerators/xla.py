"""TPUs and the other devices of torch_xla, where operators only add to a graph that runs later."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from nbprof.capture.backend.accelerators.base import Properties
from nbprof.capture.backend.accelerators.untraced import UNSUPPORTED, Untraced
from nbprof.capture.backend.hooks.replace import replace

#: One of these rises, before the call returns, for each graph that is sent to the device.
_SENT = ("CachedCompile", "UncachedCompile", "RunCachedGraph")
#: A graph's time is added to one of these when it ends. The second is for SPMD.
EXECUTIONS = ("ExecuteTime", "ExecuteReplicatedTime")
COMPILATIONS = ("CompileTime",)


class Sample(NamedTuple):
    """An execution or a compilation. Both figures are seconds, and `end` is a Unix time."""

    end: float
    duration: float


class Xla(Untraced):
    """All is read from torch_xla's metrics, which are left as they are. Nothing cuts a graph."""

    def __init__(self) -> None:
        super().__init__("xla")

    @property
    def module(self) -> Any:
        return sys.modules["torch_xla"]

    def is_available(self) -> bool:
        """It starts the runtime, without which a first backward pass leaves XLA out for good."""
        try:
            importlib.import_module("torch_xla").device()
        except ImportError:
            return False
        return True

    def indexes_in_use(self) -> list[int]:
        with suppress(KeyError, *UNSUPPORTED):
            return [0] if self.module._XLAC._xla_runtime_is_initialized() else []
        return []

    def wait(self, index: int) -> None:
        """For the graphs that were sent. What has only been traced stays pending."""
        self.module._XLAC._xla_wait_device_ops(devices=[])

    def properties(self, index: int) -> Properties:
        with suppress(*UNSUPPORTED):
            return Properties(f"{self.module._XLAC._xla_device_kind(f'xla:{index}')} through XLA")
        return Properties()

    def allocated_bytes(self, index: int) -> int | None:
        return None

    def send_graph(self) -> None:
        """Have the device run all that has been traced."""
        self.module.sync()

    def graphs_sent(self) -> int:
        """How many graphs the process has sent to its devices."""
        return sum(self.module._XLAC._xla_counter_value(name) or 0 for name in _SENT)

    def graphs_compiled(self) -> int:
        return int(self.module._XLAC._xla_counter_value("UncachedCompile") or 0)

    def samples(self, metrics: tuple[str, ...]) -> tuple[int, list[Sample]]:
        """How many there have been, and the latest in order. torch_xla keeps about a thousand."""
        found = list(filter(None, map(self.module._XLAC._xla_metric_data, metrics)))
        latest = [Sample(end, ns / 1e9) for _, _, kept in found for end, ns in kept]
        return sum(count for count, _, _ in found), sorted(latest)

    def after_each_sync(self, undo: ExitStack, action: Callable[[], None]) -> None:
        """Call `action` whenever `torch_xla.sync` has sent a graph, until `undo` closes."""
        mark = self.module._XLAC._xla_step_marker

        @functools.wraps(mark)
        def profiled_mark(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            mark(*args, **kwargs)
            action()

        replace(undo, self.module._XLAC, "_xla_step_marker", profiled_mark)
