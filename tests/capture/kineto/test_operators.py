"""Operators and FLOPs."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import nbprof
from nbprof.model import schema
from tests.support.checks import rows
from tests.support.models import Does, mlp, noted


def flops(run):
    """Forward and backward FLOPs of `run`, which returns a tensor."""
    with nbprof.profile(ops=True) as p:
        output = run()
        if output.requires_grad:
            output.sum().backward()
    assert not noted(p, "no formula"), p.notes
    assert p.df.flops[0] == p.ops.flops.sum()
    return (
        p.ops.groupby("phase").flops.sum().reindex(["forward", "backward"], fill_value=0).tolist()
    )


def test_operators_explain_a_modules_self_time():
    model = mlp()
    with nbprof.profile(ops=True) as p:
        for _ in range(3):
            model(torch.ones(2, 8)).sum().backward()
    assert list(p.ops) == list(schema.OPS)
    ops = p.ops.set_index(["path", "op", "phase"])
    assert ops.calls["model.0", "aten::addmm", "forward"] == 3
    assert ops.calls["model.2", "aten::mm", "backward"] == 6
    explained = p.ops.groupby("path").cpu_self_ms.sum()
    assert (explained <= rows(p).cpu_self_ms[explained.index] + 1e-9).all()
    # The first layer needs no gradient for its input.
    assert (p.df.flops / (3 * 2 * 2 * 64)).tolist() == [5, 5, 2, 0, 3]


def test_there_are_no_operators_unless_asked_for():
    with nbprof.profile() as p:
        mlp()(torch.ones(8))
    assert p.ops.empty and list(p.ops) == list(schema.OPS)


@pytest.mark.parametrize(
    ("name", "multiply_adds", "params"),
    [
        ("alexnet", 0.714e9, 61_100_840),
        ("resnet50", 4.089e9, 25_557_032),
        ("mobilenet_v2", 0.301e9, 3_504_872),
        ("vit_b_16", 17.564e9, 86_567_656),
    ],
)
def test_torchvisions_published_figures(name, multiply_adds, params):
    model = pytest.importorskip("torchvision").models.get_model(name).eval()
    for grad in (False, True):  # Without gradients, attention takes a fused path.
        with nbprof.profile(ops=True) as p, torch.set_grad_enabled(grad):
            model(torch.ones(1, 3, 224, 224))
        assert rows(p).flops["model"] == pytest.approx(2 * multiply_adds, rel=0.01)
        assert not noted(p, "no formula")
    assert rows(p).params["model"] == params


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 3, stride=2, dilation=2), (2, 4, 19)),
        (lambda: nn.Conv2d(4, 6, (3, 1), padding="same"), (4, 9, 9)),
        (lambda: nn.Conv3d(2, 4, 3, padding=1), (1, 2, 5, 5, 5)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 5)),
        (lambda: nn.Linear(4, 6), (2, 3, 4)),
        (lambda: nn.GRU(4, 6), (5, 2, 4)),
    ],
)
def test_agrees_with_torchs_counter(make, shape):
    model, x = make(), torch.ones(shape, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        model(x)[0].sum().backward()
    assert sum(flops(lambda: model(x)[0])) == counter.get_total_flops()


def test_a_grouped_convolutions_backward_costs_two_forwards():
    model, x = nn.Conv2d(8, 8, 3, groups=8), torch.ones(1, 8, 6, 6, requires_grad=True)
    forward = 2 * 8 * 4 * 4 * 9
    assert flops(lambda: model(x)) == [forward, 2 * forward]


def test_attention():
    q, kv = torch.ones(2, 4, 5, 8, requires_grad=True), torch.ones(2, 4, 7, 8)
    product = 2 * 2 * 4 * 5 * 7 * 8
    assert flops(lambda: F.scaled_dot_product_attention(q, kv, kv)) == [2 * product, 5 * product]
    few = kv[:, :2]
    assert (
        flops(lambda: F.scaled_dot_product_attention(q, few, few, enable_gqa=True))[0]
        == 2 * product
    )


def test_the_fused_encoder_layer_counts_as_the_unfused_one():
    layer, x = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval(), torch.ones(3, 5, 8)
    with torch.no_grad():
        fused = flops(lambda: layer(x))[0]
    assert fused == flops(lambda: layer(x))[0] == 2 * 15 * 8 * (4 * 8 + 2 * 5 + 2 * 12)


def test_lstm():
    model, x = nn.LSTM(4, 6, bidirectional=True), torch.ones(5, 2, 4)
    assert flops(lambda: model(x)[0])[0] == 2 * 2 * 10 * 4 * 6 * (4 + 6)


def test_a_heavy_operator_without_a_formula_is_named():
    model = Does(lambda self, x: torch.fft.fft(x))
    with nbprof.profile(ops=True) as p:
        model(torch.ones(8))
    assert noted(p, "no formula here: aten::_fft_r2c")
