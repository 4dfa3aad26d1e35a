"""The GPU's figures, against its events, the allocator's statistics and known launch counts."""

from __future__ import annotations

import time
from collections.abc import Iterator

import torch
from torch import nn

from nbprof.capture.backend.accelerators.base import Accelerator
from nbprof.capture.session import Capture
from nbprof.selfcheck.any_device import heavy_model, label
from nbprof.selfcheck.outcome import ATTEMPTS, Outcome, all_pass, close, exact

#: Idle seconds before each profile of launches. CUPTI loses kernels after 15.
IDLE_GAPS_S = (0, 0, 1, 15)
_LAYERS, _RESTARTS = 50, 5


def kernel_times(kind: Accelerator) -> Iterator[Outcome]:
    model, x = heavy_model(kind.type)
    model(x).sum().backward()
    for _ in range(ATTEMPTS):
        outcomes = _timed_step(kind, model, x)
        if all_pass(outcomes):
            break
    yield from outcomes


def _timed_step(kind: Accelerator, model: nn.Sequential, x: torch.Tensor) -> list[Outcome]:
    """Both clocks time the same kernels, so that a change in the GPU's speed reaches both."""
    marks = [kind.module.Event(enable_timing=True) for _ in range(5)]
    seed = torch.ones(len(x), len(x) // 2, device=kind.type)
    with Capture({"model": model}) as p:
        kind.keep_busy()  # So that the events time no gap between kernels.
        marks[0].record()
        hidden = model[0](x)
        marks[1].record()
        output = model[1](hidden)
        marks[2].record()
        hidden.register_hook(lambda _: marks[3].record())
        torch.autograd.grad(output, [x, *model.parameters()], seed)
        marks[4].record()
    rows = p.df.set_index("path")
    parts = (
        (0, "fwd", "forward"),
        (1, "fwd", "forward"),
        (1, "bwd", "backward"),
        (0, "bwd", "backward"),
    )
    return [
        close(
            f"Kernel time {word}, layer {layer}",
            start.elapsed_time(end),
            rows[f"cuda_{phase}_ms"][f"model.{layer}"],
            p,
        )
        for (layer, phase, word), start, end in zip(parts, marks, marks[1:], strict=False)
    ]


def memory(kind: Accelerator) -> Iterator[Outcome]:
    layers = nn.Linear(256, 1024, device="cpu"), nn.GELU(), nn.Linear(1024, 256, device="cpu")
    model, x = nn.Sequential(*layers).to(kind.type), torch.ones(256, 256, device=kind.type)
    for name in ("inference", "training", "training, with a restart"):
        kind.module.reset_peak_memory_stats()
        before = kind.module.memory_allocated()
        capture = Capture({"model": model})
        with capture as p, torch.set_grad_enabled(name != "inference"):
            model.zero_grad()
            loss = model(x).sum()
            if "restart" in name:
                capture.flush()
            if loss.requires_grad:
                loss.backward()
            del loss
        rise = kind.module.max_memory_allocated() - before
        yield exact(f"{label(kind.type)} peak, {name}", rise, p.df["cuda_peak_bytes"][0], "B", p)


def launch_counts(kind: Accelerator) -> Iterator[Outcome]:
    model = nn.Sequential(*(nn.ReLU() for _ in range(_LAYERS)))
    x = torch.ones(1024, device=kind.type)

    def counted(name: str, passes: int) -> Outcome:
        capture = Capture({"model": model})
        with capture as p:
            for _ in range(passes - 1):
                model(x)
                capture.flush()
            model(x)
        launches = p.details["launches"]
        # A kernel under the wrong layer is as wrong as one that is missing or extra.
        misplaced = (launches[2 : 2 + _LAYERS] - passes).clip(lower=0).sum()
        return exact(name, _LAYERS * passes, launches[0] - misplaced, "kernels", p)

    for number, gap in enumerate(IDLE_GAPS_S, 1):
        time.sleep(gap)
        yield counted(f"Launches, profile {number} after {gap} s idle", 1)
    yield counted(f"Launches across {_RESTARTS} restarts", _RESTARTS + 1)
