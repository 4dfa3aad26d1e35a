"""The `checkpoint` finding, tested by following it."""

import pytest
import torch
from torch import nn

import nbprof
from nbprof.analysis.findings import checkpoint
from tests.support.changes import paste, peak, stack, train_step
from tests.support.models import Does, mlp

X = torch.ones(1000, 16)


@pytest.fixture
def small(monkeypatch):
    """Lets these models' few megabytes count."""
    monkeypatch.setattr(checkpoint, "MIN_SAVING_BYTES", 2**20)


def advice(profile):
    return [finding for finding in profile.findings if finding.rule == "checkpoint"]


def test_its_code_saves_what_it_says_and_keeps_the_gradients(small):
    model = stack()
    before = train_step(model, X)
    gradients = [parameter.grad for parameter in model.parameters()]
    [finding] = advice(before)
    assert "5 modules (model.layers.0, …, model.layers.4)" in finding.evidence
    assert finding.code in str(finding)
    paste(finding.code, model)
    after = train_step(model, X)
    assert finding.saving_bytes == pytest.approx(peak(before) - peak(after), rel=0.01)
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], gradients)
    assert not advice(after)


def test_a_small_saving_is_not_worth_a_finding(stacked):
    assert not advice(stacked)


def test_one_heavy_block_needs_it_all_again(small):
    heavy = nn.Sequential(nn.Linear(16, 512), nn.GELU(), nn.Tanh(), nn.Linear(512, 16))
    p = train_step(Does(lambda m, x: m.heavy(m.light(x)), light=mlp(16), heavy=heavy), X)
    assert p.forecast("model.heavy").peak_bytes == pytest.approx(peak(p), rel=0.01)
    assert not advice(p)


@pytest.mark.parametrize("fault", [None, "leak", "oversized batch"])
def test_a_peak_that_most_steps_do_not_have(small, fault):
    model, kept = stack(), []
    optimizer = torch.optim.Adam(model.parameters())
    with nbprof.profile() as p:
        for step in range(6):
            if fault == "leak":
                kept.append(model(X[:300]).mean())
            optimizer.zero_grad()
            model(
                X.repeat(3, 1) if step == 3 and fault == "oversized batch" else X
            ).sum().backward()
            optimizer.step()
    assert bool(advice(p)) == (fault is None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "block"), [("gpt2", "GPT2Block"), ("densenet", "_DenseLayer"), ("t5", "T5Block")]
)
def test_code_for_blocks_that_change_their_arguments(name, block):
    from tests.capture.test_zoo import ZOO

    make, inputs = ZOO[name]
    model = make().train()
    for module in model.modules():
        module.memory_efficient = False  # The zoo's DenseNet would checkpoint itself.
    before = train_step(model, inputs)
    gradients = [parameter.grad for parameter in model.parameters()]
    forecast = before.forecast(block)
    paste(forecast.code, model)
    assert peak(train_step(model, inputs)) == pytest.approx(forecast.peak_bytes, rel=0.05)
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], gradients)
