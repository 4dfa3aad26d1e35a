"""The host's figures, against sleeps and tensors of known size."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nbprof.capture.session import Capture
from nbprof.selfcheck.outcome import ATTEMPTS, Outcome, all_pass, close, exact

_MIB = 2**20


class _Sleeper(nn.Module):
    """Sleeps in both directions, and keeps how long that really took."""

    def __init__(self, forward_ms: float, backward_ms: float) -> None:
        super().__init__()
        self.ms = {"fwd": forward_ms, "bwd": backward_ms}

    def sleep(self, phase: str) -> None:
        start = time.perf_counter()
        time.sleep(self.ms[phase] / 1e3)
        self.ms[phase] = (time.perf_counter() - start) * 1e3

    def forward(self, x: torch.Tensor) -> Any:
        self.sleep("fwd")
        return _SleepInBackward.apply(x, self)


class _SleepInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, sleeper: _Sleeper) -> torch.Tensor:
        ctx.sleeper = sleeper
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        ctx.sleeper.sleep("bwd")
        return grads[0], None


def times() -> Iterator[Outcome]:
    for _ in range(ATTEMPTS):
        layers = _Sleeper(60, 120), _Sleeper(100, 80)
        model = nn.Sequential(*layers)
        with Capture({"model": model}) as p:
            model(torch.ones(1, device="cpu", requires_grad=True)).sum().backward()
        rows = p.df.set_index("path")
        outcomes = [
            close(
                f"Host {word}, layer {n}", layer.ms[phase], rows[f"cpu_{phase}_ms"][f"model.{n}"], p
            )
            for n, layer in enumerate(layers)
            for phase, word in (("fwd", "forward"), ("bwd", "backward"))
        ]
        if all_pass(outcomes):
            break
    yield from outcomes


def memory() -> Iterator[Outcome]:
    # Each output is a MiB. A sigmoid keeps its own for backward, and the tanh's is the result.
    model = nn.Sequential(nn.Sigmoid(), nn.Sigmoid(), nn.Tanh())
    x = torch.ones(_MIB // 4, dtype=torch.float32, device="cpu", requires_grad=True)
    with Capture({"model": model}) as p, torch.no_grad():
        model(x)
    yield exact("Host peak, inference", 2 * _MIB, p.df["cpu_peak_bytes"][0], "B", p)
    with Capture({"model": model}) as p:
        model(x).sum().backward()
    yield exact("Host memory held for backward", 3 * _MIB, p.df["cpu_held_bytes"][1], "B", p)
