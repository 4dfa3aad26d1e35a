"""The figures of a device without a tracer, against waits and readings placed by hand."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from nbprof.capture.backend.accelerators.untraced import Untraced
from nbprof.capture.backend.accelerators.xla import Xla
from nbprof.capture.session import Capture
from nbprof.selfcheck.any_device import heavy_model
from nbprof.selfcheck.outcome import ATTEMPTS, Outcome, all_pass, close, exact

#: A product takes this long, so that the time to launch it is lost in the tolerance.
_PRODUCT_S = 0.03
_STEPS = 3
_XLA_WIDTH = 2048


def row_times(kind: Untraced) -> Iterator[Outcome]:
    """Each layer's passes in a step, against the same passes run one at a time."""
    model, x = heavy_model(kind.type, _PRODUCT_S)
    seed = torch.ones(len(x), len(x) // 2, device=kind.type)
    for _ in range(ATTEMPTS + 1):
        expected = [_alone(kind, layer, x) for layer in model]
        with Capture({"model": model}) as p:
            torch.autograd.grad(model(x), [x, *model.parameters()], seed)
        rows = p.df.set_index("path")
        outcomes = [
            close(f"{kind.name} {word}, layer {n}", ms, rows[column][f"model.{n}"], p)
            for n, times in enumerate(expected)
            for word, column, ms in zip(
                ("forward", "backward"), ("cuda_fwd_ms", "cuda_bwd_ms"), times, strict=True
            )
        ]
        if all_pass(outcomes):
            break
    yield from outcomes


def _alone(kind: Untraced, layer: nn.Module, x: torch.Tensor) -> tuple[float, float]:
    """The milliseconds of its forward and its backward pass."""
    output = layer(x)
    seed, inputs = torch.ones_like(output), [x, *layer.parameters()]
    forward = kind.seconds(0, lambda: layer(x))
    return 1e3 * forward, 1e3 * kind.seconds(0, lambda: torch.autograd.grad(output, inputs, seed))


def memory(kind: Untraced) -> Iterator[Outcome]:
    # Each sigmoid keeps its output for backward, so the level is at its highest at the end.
    model = nn.Sequential(*(nn.Sigmoid() for _ in range(4)))
    x = torch.ones(2**18, device=kind.type, requires_grad=True)
    kind.wait(0)
    if (before := kind.allocated_bytes(0)) is None:
        note = f"{kind.name} does not tell its allocated bytes."
        yield Outcome(f"{kind.name} peak", "-", "-", "skipped", (note,))
        return
    with Capture({"model": model}) as p:
        output = model(x)
    rise = (kind.allocated_bytes(0) or 0) - before
    del output
    yield exact(f"{kind.name} peak", rise, p.df["cuda_peak_bytes"][0], "B", p)
    yield exact(f"{kind.name} peak, one layer", rise / 4, p.df["cuda_peak_bytes"][2], "B", p)


def xla_steps(kind: Xla) -> Iterator[Outcome]:
    """Each step's graph is also timed from the host, which waits for it."""
    model = nn.Sequential(*(nn.Linear(_XLA_WIDTH, _XLA_WIDTH, device="cpu") for _ in range(4)))
    model, x = model.to(kind.type), torch.ones(_XLA_WIDTH, _XLA_WIDTH, device=kind.type)

    def step(batch: torch.Tensor) -> float:
        output = model(batch)
        seconds = kind.seconds(0, kind.send_graph)
        del output
        return 1e3 * seconds

    kind.send_graph()
    step(x)
    for _ in range(ATTEMPTS):
        before = kind.graphs_sent()
        with Capture({"model": model}) as p:
            expected = [step(x) for _ in range(_STEPS)]
        outcomes = [
            close(f"XLA time, step {n}", ms, p.steps["cuda_ms"][n], p)
            for n, ms in enumerate(expected)
        ]
        if all_pass(outcomes):
            break
    yield from outcomes
    yield exact("XLA graphs run", _STEPS, kind.graphs_sent() - before, "graphs", p)

    before = kind.graphs_compiled()
    with Capture({"model": model}) as p:
        for size in range(1, _STEPS + 1):
            step(torch.ones(size, _XLA_WIDTH, device="cpu").to(kind.type))
    yield exact("XLA compilations", kind.graphs_compiled() - before, len(p.compiles), "graphs", p)
