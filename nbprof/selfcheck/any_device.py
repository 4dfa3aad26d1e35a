"""What must hold on the host and on a GPU alike: the same results, at a small cost."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
from torch import nn

from nbprof.capture.backend import accelerators
from nbprof.capture.backend.accelerators.base import Device
from nbprof.capture.session import Capture
from nbprof.selfcheck.outcome import Outcome, judged

#: A step of large products may take this many times as long under nbprof.
MAX_SLOWDOWN = 1.25
_ROUNDS = 7


def label(device: str) -> str:
    """What the report calls a type of device."""
    return {"cpu": "Host", "cuda": "GPU"}.get(device, device.upper())


def _seconds(action: Callable[[], object], device: str) -> float:
    devices = []
    if device != "cpu":
        kind = accelerators.of_type(device)
        devices = [Device(kind, index) for index in kind.indexes_in_use()]
    accelerators.synchronise(devices)
    start = time.perf_counter()
    action()
    accelerators.synchronise(devices)
    return time.perf_counter() - start


def heavy_model(device: str, product_s: float = 0.003) -> tuple[nn.Sequential, torch.Tensor]:
    """Two layers and an input, so large that a product takes this long here, or 256 MiB each."""
    for width in (256, 512, 1024, 2048, 4096, 8192):
        x = torch.ones(width, width, device=device)
        if min(_seconds(lambda: x @ x, device) for _ in range(3)) >= product_s:  # noqa: B023
            break
    sizes = (width, width), (width, width // 2)
    model = nn.Sequential(*(nn.Linear(*size, bias=False, device="cpu") for size in sizes))
    return model.to(device), x.requires_grad_()


def same_results(device: str) -> Iterator[Outcome]:
    model = nn.Sequential(nn.Linear(64, 64, device="cpu"), nn.GELU()).to(device)
    x = torch.randn(32, 64, device="cpu").to(device)

    def step() -> list[torch.Tensor]:
        output = model(x)
        grads = torch.autograd.grad(output.sum(), list(model.parameters()))
        return [tensor.detach().cpu() for tensor in (output, *grads)]

    plain = step()
    with Capture({"model": model}) as p:
        profiled = step()
    same = all(map(torch.equal, plain, profiled))
    got = "identical" if same else "different"
    yield judged(f"{label(device)} outputs and gradients", "identical", got, same, p)


def overhead(device: str) -> Iterator[Outcome]:
    model, x = heavy_model(device)
    plain: list[float] = []
    profiled: list[float] = []
    # Noise only adds time, so each side's best run is compared, and more are made while it fails.
    for number in range(3 * _ROUNDS):
        for times, around in ((plain, nullcontext()), (profiled, Capture({"model": model}))):
            with around:
                times.append(_seconds(lambda: model(x).sum().backward(), device))
        ratio = min(profiled) / min(plain)
        if number + 1 >= _ROUNDS and ratio <= MAX_SLOWDOWN:
            break
    name, expected = f"{label(device)} overhead, training step", f"at most {MAX_SLOWDOWN}x"
    yield judged(name, expected, f"{ratio:.2f}x", ratio <= MAX_SLOWDOWN, None)
