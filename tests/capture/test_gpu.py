"""Live capture on a real GPU: `pytest -m gpu tests/engine`."""

import pytest
import torch
from torch import nn

import nbprof
from tests.support.checks import assert_adds_up, rows

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm GPU"),
]


def timed(function):
    """The result of `function` and its milliseconds on the GPU, by CUDA events."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    filler = torch.ones(8192, 8192, device="cuda")
    filler @ filler  # It keeps the GPU busy, so that no launch gap is timed.
    start.record()
    result = function()
    end.record()
    end.synchronize()
    return result, start.elapsed_time(end)


def test_kernel_time_is_within_five_percent_of_cuda_events():
    widths = [(4096, 8192), (8192, 2048)]
    model = nn.Sequential(*[nn.Linear(*pair, bias=False) for pair in widths]).cuda()
    x = torch.randn(8192, 4096, device="cuda", requires_grad=True)
    seed = torch.ones(8192, 2048, device="cuda")

    def step():
        torch.autograd.grad(model(x), [x, *model.parameters()], seed)

    for _ in range(10):
        step()
    with nbprof.profile() as p:
        for _ in range(5):
            step()
    assert_adds_up(p)
    for index, layer in enumerate(model):
        given = torch.randn(8192, layer.in_features, device="cuda", requires_grad=True)
        grad = torch.ones(8192, layer.out_features, device="cuda")
        forward = backward = 0
        for _ in range(5):
            output, ms = timed(lambda: layer(given))  # noqa: B023
            forward += ms
            backward += timed(lambda: torch.autograd.grad(output, [given, layer.weight], grad))[1]  # noqa: B023
        row = rows(p).loc[f"model.{index}"]
        assert row.cuda_fwd_ms == pytest.approx(forward, rel=0.05)
        assert row.cuda_bwd_ms == pytest.approx(backward, rel=0.05)


@pytest.mark.parametrize("flushes", [False, True])
def test_the_peak_is_the_rise_in_max_memory_allocated(flushes, flush_always):
    model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)).cuda()
    x = torch.randn(1024, 512, device="cuda")
    with nbprof.profile():
        model(x).sum().backward()
    if flushes:
        flush_always()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with nbprof.profile() as p:
        model.zero_grad()
        model(x).sum().backward()
    assert p.df.cuda_peak_bytes[0] == torch.cuda.max_memory_allocated() - before


def test_ten_profiles_in_a_row_lose_no_kernel():
    model = nn.Sequential(*[nn.ReLU() for _ in range(50)])
    x = torch.randn(1024, device="cuda")
    for _ in range(10):
        with nbprof.profile() as p:
            model(x)
        assert p.details.launches.tolist() == [50, 50] + [1] * 50, p.notes
