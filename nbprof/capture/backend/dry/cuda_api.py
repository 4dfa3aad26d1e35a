"""`torch.cuda`, as training code uses it, for a GPU that is not there or must not be touched."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils, checkpoint

from nbprof.analysis.forecast.cards import Card
from nbprof.capture.backend.dry.hollow import CUDA, GPU, Hollow, mapped
from nbprof.capture.backend.dry.patches import Patches
from nbprof.capture.python_stack import outward
from nbprof.errors import ProfileError

_DO_NOTHING = """synchronize empty_cache set_device init ipc_collect set_stream manual_seed
    manual_seed_all seed seed_all set_rng_state set_rng_state_all set_per_process_memory_fraction
    reset_accumulated_memory_stats"""
#: A cache this many calls above a question about the GPU is taken to hold the answer.
_CACHE_DISTANCE = 6


class _Idle:
    """A stream or an event, with no work behind it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.device = CUDA

    def _nothing(self, *args: Any, **kwargs: Any) -> None: ...

    record = wait = synchronize = wait_stream = wait_event = __enter__ = __exit__ = _nothing

    def record_event(self, event: Any = None) -> _Idle:
        return self

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Any) -> float:
        return 1.0


def install(patches: Patches, card: Card) -> None:
    cuda, machine, ledger = torch.cuda, patches.machine, patches.machine.ledger
    major, minor = card.capability
    size = int(card.memory_bytes or 0)
    properties = SimpleNamespace(name=card.name, total_memory=size, major=major, minor=minor)
    answers = dict.fromkeys(_DO_NOTHING.split()) | {
        "current_device": 0,
        "get_device_name": card.name,
        "get_device_capability": card.capability,
        "get_device_properties": properties,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "get_rng_state_all": [],
        "current_stream": _Idle(),
        "default_stream": _Idle(),
        "stream": nullcontext(),
        "memory_summary": "A dry run has no allocator.",
    }
    for name, value in answers.items():
        patches.answer(cuda, name, value)
    for name in ("memory_allocated", "memory_reserved"):
        patches.wrap(cuda, name, lambda *_, **__: ledger.gpu_bytes)
        patches.wrap(cuda, f"max_{name}", lambda *_, **__: ledger.gpu_peak_bytes)
    patches.wrap(cuda, "mem_get_info", lambda *_, **__: (max(size - ledger.gpu_bytes, 0), size))
    patches.wrap(
        cuda,
        "reset_peak_memory_stats",
        lambda *_, **__: setattr(ledger, "gpu_peak_bytes", ledger.gpu_bytes),
    )
    for name in ("Event", "Stream"):
        if "__new__" in vars(kind := getattr(cuda, name)):
            patches.wrap(kind, "__new__", lambda *_, **__: _Idle())
    for name in ("__enter__", "__exit__"):
        patches.answer(cuda.device, name, None)
    patches.wrap(cuda, "_lazy_init", _refuse)
    # `torch.manual_seed` seeds these too, whose states are not put back.
    patches.answer(torch.mps, "manual_seed", None)
    patches.answer(torch.xpu, "manual_seed_all", None)
    patches.answer(cuda.amp.common, "amp_definitely_not_available", False)
    patches.answer(torch.nn.RNNBase, "flatten_parameters", None)

    if machine.target == "cuda":
        patches.wrap(cuda, "is_available", lambda real: _told(patches, True))
        patches.wrap(cuda, "device_count", lambda real: _told(patches, 1))
        for name in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
            patches.answer(torch.optim.Optimizer, name, None)
    patches.wrap(torch.autocast, "__init__", lambda *a, **k: _autocast(machine.target, *a, **k))

    # Checkpointing compares devices that it reads inside and outside of `Calls`.
    checks = checkpoint._allowed_determinism_checks_to_fns
    patches.undo.callback(checks.update, dict(checks))
    checks["default"] = lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}

    def grouped(real: Any, lists: Any, *args: Any) -> Any:
        found = real(mapped(lists, machine.stand_in), *args)
        return {(CUDA if at == GPU else at, dtype): x for (at, dtype), x in found.items()}

    patches.wrap(torch._C, "_group_tensors_by_device_and_dtype", grouped)
    # Optimizers and clipping take their `foreach` kernels only for these types.
    for types in (optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types):
        types.append(Hollow)
        patches.undo.callback(types.remove, Hollow)


def _refuse(real: Any) -> None:
    raise ProfileError("A dry run cannot go on: the code needs a real GPU here.")


def _told(patches: Patches, answer: Any) -> Any:
    """The answer, which a library that has cached it must forget when the run ends."""
    for frame in islice(outward(sys._getframe()), _CACHE_DISTANCE + 3):
        if clear := getattr(frame.f_globals.get(frame.f_code.co_name), "cache_clear", None):
            patches.undo.callback(clear)
    return answer


def _autocast(
    target: str, real: Any, self: Any, device_type: str, *args: Any, **kwargs: Any
) -> None:
    """A region for another device becomes one for the GPU, if its tensors count there."""
    is_torchs = sys._getframe(3).f_globals.get("__name__") == "torch.utils.checkpoint"
    if device_type != "cuda" and (target == "cuda" or device_type != "cpu") and not is_torchs:
        if not args and kwargs.get("dtype") is None and device_type == "cpu":
            kwargs["dtype"] = torch.bfloat16
        device_type = "cuda"
    real(self, device_type, *args, **kwargs)
