"""Checkpointing that would fail or do harm, and memory that was not seen."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import nbprof
from nbprof import ProfileError
from tests.support.changes import Residual, paste, peak, stack, train_step
from tests.support.models import Does, mlp

X = torch.ones(1000, 16)


class OverwritesItsInput(Residual):
    def forward(self, x):
        return self.down(self.act(self.up(F.relu(x, inplace=True))))


class KeepsAnActivation(Residual):
    def forward(self, x):
        self.last = self.act(self.up(x))
        return x + self.down(self.last)


class CountsItsCalls(Residual):
    def __init__(self, hidden):
        super().__init__(hidden)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count += 1
        return super().forward(x)


@pytest.mark.parametrize("evaluated_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (OverwritesItsInput, "changed in place"),
        (KeepsAnActivation, "keeps an activation"),
        (CountsItsCalls, "changes a buffer"),
    ],
)
def test_a_block_that_cannot_run_twice(kind, reason, evaluated_first):
    model = nn.Sequential(nn.Linear(16, 16), *(nn.Sequential(kind(128)) for _ in range(4)))
    with nbprof.profile() as p:
        with torch.no_grad():
            for _ in range(3 * evaluated_first):
                model(X[:1])
        model(X).sum().backward()
    for name in (kind.__name__, "model.2"):
        with pytest.raises(ProfileError, match=reason):
            p.forecast(name)
    assert not {"model.1", "model.1.0"}.intersection(p.fit(1).forecast.checkpoint)


def test_an_input_that_the_caller_overwrites_afterwards():
    def forward(self, x):
        x = self.first(x)
        x += self.block(x)
        return x

    block = nn.Sequential(Does(lambda _, x: x * 2), mlp(16))
    p = train_step(Does(forward, first=nn.Linear(16, 16), block=block), X)
    with pytest.raises(ProfileError, match="changed in place"):
        p.forecast("model.block")


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_norms_and_remade_weights_are_no_obstacle():
    def block():
        first = nn.utils.weight_norm(nn.Linear(16, 128))
        return nn.Sequential(first, nn.BatchNorm1d(128), nn.GELU(), nn.Linear(128, 16))

    model = nn.Sequential(*(block() for _ in range(4)))
    forecast = train_step(model, X).forecast([f"model.{i}" for i in range(4)])
    paste(forecast.code, model)
    assert forecast.peak_bytes == pytest.approx(peak(train_step(model, X)), rel=0.05)


@pytest.mark.parametrize("how", ["helper", "reentrant", "call", "method"])
def test_blocks_that_are_checkpointed_already(how):
    def forward(self, x):
        for at, layer in enumerate(self.layers):
            run = layer.forward if how == "method" else layer
            by_hand = at < 3 and how != "helper"
            x = checkpoint(run, x, use_reentrant=how == "reentrant") if by_hand else layer(x)
        return x

    model = Does(forward, layers=stack().layers)
    if how == "helper":
        nbprof.checkpoint(model, "layers.0", "layers.1", "layers.2")
    p = train_step(model, X.clone().requires_grad_())
    for name in ("model.layers.1", "model"):
        with pytest.raises(ProfileError, match="checkpointed already"):
            p.forecast(name)
    rest = tuple(f"model.layers.{i}" for i in (3, 4, 5))
    assert p.forecast("Residual").checkpoint == rest
    assert set(p.fit(1).forecast.checkpoint) <= set(rest)


def test_meta_inputs_to_a_model_with_no_weights():
    with torch.device("meta"):
        model, x = nn.GELU(), torch.ones(8, 16, requires_grad=True)
    with nbprof.profile() as p:
        model(x).sum().backward()
        torch.ones(10)
    assert p.summary.memory["cpu"].total_bytes is None
    for ask in (p.fit, p.forecast):
        with pytest.raises(ProfileError, match="meta or fake tensors"):
            ask()


def test_a_device_whose_memory_is_not_measured(monkeypatch):
    monkeypatch.setattr("nbprof.capture.backend.storage.device_type", lambda tensor: "mps")
    with pytest.raises(ProfileError, match="MPS does not tell whose each block"):
        train_step(mlp(16), X).fit("1 GiB")


def test_one_huge_request_is_not_taken_for_a_full_machine():
    model = mlp(16)
    with pytest.raises(RuntimeError), nbprof.profile() as p:
        model(X).new_empty(2**50)
    with pytest.raises(ProfileError, match="ran out of memory") as refusal:
        p.fit()
    offered = float(re.search(r'fit\("([\d.]+) MiB"\)', str(refusal.value))[1]) * 2**20
    process = p.summary.process_memory
    assert 0.7 * (process.limit_bytes - process.peak_bytes) < offered < process.limit_bytes
