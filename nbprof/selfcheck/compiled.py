"""The rows inside torch.compile, on a model for which it is known where each kernel belongs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nbprof.capture.session import Capture
from nbprof.model.schema import device_of
from nbprof.selfcheck.outcome import Outcome, judged

_NAME = "Compiled"


def kernels(device: str) -> Iterator[Outcome]:
    """On a GPU, Inductor writes the GELU's kernels in Triton, and calls torch for the products."""
    first, last = (nn.Linear(*size, bias=False, device="cpu") for size in ((64, 256), (256, 64)))
    model = nn.Sequential(first, nn.GELU(), last).to(device)
    x, seed = torch.randn(2, 128, 64, device="cpu").to(device)
    fast: Any = torch.compile(model)

    def step() -> list[torch.Tensor]:
        output = fast(x)
        grads = torch.autograd.grad(output, list(model.parameters()), seed)
        return [tensor.detach().cpu() for tensor in (output, *grads)]

    try:
        plain = step()
    except Exception as error:  # It is torch's own, with no profiler running.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        yield Outcome(f"{_NAME} kernels", "-", "-", "skipped", (f"torch.compile failed: {cause}",))
        return
    with Capture({"model": fast}) as p:
        profiled = step()
    same = all(map(torch.equal, plain, profiled)) and p.compiles.empty
    got = "identical" if same else "different"
    yield judged(f"{_NAME} outputs, gradients and graphs", "identical", got, same, p)

    rows, ops = p.df.set_index("path"), p.ops
    if "model.0" not in rows.index:
        yield Outcome(f"{_NAME} kernels", "-", "-", "skipped", tuple(p.notes[:1]))
        return
    column = device_of(device)
    timed = int(
        (rows.loc[rows["depth"] == 2, [f"{column}_fwd_ms", f"{column}_bwd_ms"]] > 0).sum().sum()
    )
    yield judged(f"{_NAME} layers, both passes", "6 timed", f"{timed} timed", timed == 6, p)
    time = "cuda_ms" if column == "cuda" else "cpu_self_ms"
    paths = ops["path"][ops["op"].str.contains("fused.*gelu") & (ops[time] > 0)].tolist()
    passed = paths == ["model.1"] * 2
    got = ", ".join(paths) or "none"
    yield judged(f"{_NAME} GELU kernels", "model.1, model.1", got, passed, p)
