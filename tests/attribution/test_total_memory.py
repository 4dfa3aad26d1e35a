"""The total that a device holds and its shares, and the steps that are kept to tell them."""

import pytest
import torch
from torch import nn

import nbprof
from nbprof.attribution.memory import peak_steps
from tests.support.changes import peak, stack
from tests.support.models import Does, mlp

SHARES = ("parameter", "gradient", "optimizer", "activation")
WEIGHTS = 4 * 2 * (200 * 200 + 200)


def shares(profile, device="cpu"):
    budget = profile.summary.memory[device]
    found = {name: getattr(budget, f"peak_{name}_bytes") for name in SHARES}
    assert 0 <= sum(found.values()) <= budget.total_bytes
    return found | {"total": budget.total_bytes}


def trainer(device="cpu", keep_gradients=False):
    model = mlp(200).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def train(x, steps):
        for _ in range(steps):
            optimizer.zero_grad(set_to_none=not keep_gradients)
            model(x).sum().backward()
            optimizer.step()

    return train


@pytest.mark.parametrize("keep_gradients", [False, True])
def test_the_total_is_the_same_wherever_the_state_was_made(keep_gradients):
    x = torch.ones(3000, 200)
    with nbprof.profile() as script:
        train = trainer(keep_gradients=keep_gradients)
        train(x, 2)
    with nbprof.profile() as warm:
        train(x, 1)
    train = trainer(keep_gradients=keep_gradients)
    with nbprof.profile() as cold:
        train(x, 2)
    train = trainer(keep_gradients=keep_gradients)
    with nbprof.profile(steps=slice(None, None, 3)) as sampled:
        train(x, 5)

    found = shares(script)
    # Only the input is older than the cell.
    assert found["total"] - x.nbytes == peak(script) > peak(cold) > peak(warm)
    assert found["parameter"] == WEIGHTS
    assert found["optimizer"] == pytest.approx(2 * WEIGHTS, abs=64)
    assert found["gradient"] == (WEIGHTS if keep_gradients else WEIGHTS / 2)
    assert found["activation"] == pytest.approx(x.nbytes, abs=64)
    for other in (warm, cold, sampled):
        assert shares(other) == pytest.approx(found, abs=64)
        assert other.forecast().total_bytes == shares(other)["total"]


def test_data_of_a_weights_size_is_not_taken_for_it():
    model = nn.Linear(200, 200)
    with nbprof.profile() as p, torch.no_grad():
        x = torch.ones(200, 200)
        model(x)
    assert shares(p)["total"] == WEIGHTS / 2 + 2 * x.nbytes
    assert p.forecast(batch=2).peak_bytes == 4 * x.nbytes


def test_a_closure_is_not_the_optimizers_own():
    def run(rows):
        model, x = mlp(16), torch.ones(rows, 16)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with nbprof.profile() as p:
            optimizer.step(lambda: model(x).repeat(1, 20).exp().sum().backward())
        return p

    assert shares(run(500))["optimizer"] == 0
    assert run(500).forecast(batch=2).peak_bytes == pytest.approx(peak(run(1000)), rel=0.01)


@pytest.mark.gpu
def test_a_gpus_total_is_torchs_own():
    train, x = trainer("cuda"), torch.ones(3000, 200, device="cuda")
    train(x, 1)
    torch.cuda.reset_peak_memory_stats()
    with nbprof.profile() as p:
        train(x, 2)
    found = shares(p, "cuda")
    assert found["total"] == torch.cuda.max_memory_allocated()
    assert (found["parameter"], found["optimizer"]) == pytest.approx(
        (WEIGHTS, 2 * WEIGHTS), rel=0.01
    )
    assert p.forecast().peak_bytes == peak(p, "cuda")


def test_a_long_cell_keeps_its_highest_step_and_no_more(monkeypatch, flush_always):
    model, waiting = stack([32, 32]), []
    add = peak_steps.PeakSteps.add

    def counted(self, *args):
        add(self, *args)
        waiting.append(sum(len(chunk) for chunks in self._waiting.values() for chunk in chunks))

    def run():
        with nbprof.profile() as p:
            for rows in (10, 20, 30, 400, 10, 20, 10, 30, 10, 20, 10, 20):
                model.zero_grad()
                model(torch.ones(rows, 16)).sum().backward()
        return p

    at_once = run()
    monkeypatch.setattr(peak_steps, "MAX_EVENTS", 120)
    monkeypatch.setattr(peak_steps.PeakSteps, "add", counted)
    flush_always()
    pieces = run()
    assert max(waiting) < 4 * 120
    assert pieces.step_calls.path.tolist().count("model") == 1
    for options in ({}, {"checkpoint": "Residual", "batch": 3}):
        assert pieces.forecast(**options).peak_bytes == at_once.forecast(**options).peak_bytes


@pytest.mark.parametrize("flushing", [False, True])
def test_a_step_that_is_too_large_is_refused(flushing, monkeypatch, flush_always):
    monkeypatch.setattr(peak_steps, "MAX_EVENTS", 20)
    if flushing:
        flush_always()
    model = Does(lambda self, x: self.inner(x), inner=stack([16] * 8))
    with nbprof.profile() as p:
        model(torch.ones(10, 16)).sum().backward()
    assert p.summary.memory["cpu"].total_bytes is None
    with pytest.raises(nbprof.ProfileError, match="a step of over"):
        p.forecast()
