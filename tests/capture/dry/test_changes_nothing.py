"""What existed before a dry run is as it was after it."""

import copy
import functools
import os
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

import nbprof
from tests.capture.dry.support import dry, mlp, said, train


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.drop = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()
        self.gain = nn.Parameter(torch.ones(8))
        self.register_buffer("seen", torch.zeros(()))
        self.count, self.history = 0, []

    def forward(self, x):
        self.seen += len(x)
        self.count += 1
        self.history.append(x.mean())
        return self.drop(self.norm(self.layer(x))) * Doubled.apply(self.gain)


def trajectory(interlude):
    """All that training leads to, with something done in the middle of it."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model, x, own = Stateful(), torch.randn(4, 8), torch.Generator().manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    train(model, optimizer, x)
    pending = model(x).sum()
    interlude(model, optimizer, schedule, x, own)
    pending.backward()
    optimizer.step(), schedule.step()
    train(model, optimizer, x)
    draws = random.random(), np.random.rand(), torch.rand(1), torch.rand(1, generator=own)
    groups = optimizer.state_dict()
    return (
        model.state_dict(),
        groups["state"],
        groups["param_groups"][0]["lr"],
        x,
        draws,
        model.count,
        model.history,
    )


@pytest.mark.parametrize("device", [None, "T4"])
@pytest.mark.parametrize("fails", [False, True])
def test_training_goes_on_as_if_the_dry_run_had_not_been(device, fails):
    def interlude(model, optimizer, schedule, x, own):
        def meddle():
            torch.manual_seed(5), random.random(), np.random.rand(), torch.rand(2, generator=own)
            train(model, optimizer, x)
            schedule.step()
            x.mul_(0).unsqueeze_(0)
            model.layer.weight.data.zero_()
            model.layer.bias.detach().cpu().numpy()[:] = 0
            model.gain.register_hook(lambda gradient: 0 * gradient)
            model.to("cuda").half().eval().requires_grad_(False)
            model.layer = nn.Linear(8, 2)
            if fails:
                raise KeyError

        try:
            dry(meddle, device=device)
        except KeyError:
            assert fails

    torch.testing.assert_close(trajectory(interlude), trajectory(lambda *_: None), rtol=0, atol=0)


def test_no_gradient_or_state_appears():
    model, x = Stateful(), torch.randn(4, 8, requires_grad=True)
    optimizer = torch.optim.Adam(model.parameters())
    p = dry(lambda: train(model, optimizer, x))
    assert p.summary.memory["cpu"].gradient_bytes == sum(q.nbytes for q in model.parameters())
    assert [q.grad for q in (x, *model.parameters())] == [None] * 6
    assert not optimizer.state


@pytest.mark.filterwarnings("ignore:.*(jit|TorchScript)")
def test_torchscript_and_threads_do_not_reach_the_weights():
    model = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    optimizer, before = torch.optim.SGD(model.parameters(), 1), copy.deepcopy(model.state_dict())

    def on_thread():
        thread = threading.Thread(target=train, args=(model, optimizer, torch.randn(4, 8)))
        thread.start(), thread.join()
        assert next(model.parameters()).grad is not None

    dry(on_thread)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())


def test_a_lazy_module_stays_lazy():
    model = nn.LazyLinear(4)
    p = dry(lambda: (model(torch.ones(2, 8)), nn.LazyLinear(3)(torch.ones(2, 8))))
    assert p.df["params"][0] == 36 + 27
    assert model(torch.ones(2, 5)).shape == (2, 4)


def test_variables_containers_and_caches_keep_nothing_hollow():
    cached = functools.cache(lambda n: torch.ones(n))
    model = first = mlp(8)
    losses, kept, plain = [1.5], {}, []
    with nbprof.profile(dry=True):
        model = mlp(16)
        new = model(cached(16)).sum()
        losses.append(new.item())
        kept["loss"] = new
        plain.append(new.shape)
    assert model is first
    assert (losses, kept, plain) == ([1.5], {}, [()])
    assert cached(16).sum() == 16
    with pytest.raises(nbprof.ProfileError, match="left over from a dry run"):
        new + 1


def test_torch_is_left_as_it_was():
    def state():
        owners = (torch, torch.cuda, torch.Tensor, nn.Module, torch.autograd, os, threading.Thread)
        settings = torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()
        return [dict(vars(owner)) for owner in owners], settings, open

    def meddle():
        torch.set_default_device("cuda"), torch.set_default_dtype(torch.bfloat16)
        assert torch.ones(1).is_cuda
        torch.set_grad_enabled(False)

    dry(lambda: None)
    before = state()
    dry(meddle, device="L4")
    assert state() == before
    assert type(torch.ones(1) + 1) is torch.Tensor


def test_no_checkpoint_is_written_replaced_or_removed(tmp_path):
    model, old = mlp(8), tmp_path / "best.pt"
    torch.save(model.state_dict(), old)
    (tmp_path / "latest").write_bytes(b"weights")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def save():
        model.load_state_dict(torch.load(old, weights_only=True))
        torch.save(model.state_dict(), tmp_path / "new.tmp")
        os.replace(tmp_path / "new.tmp", old)
        with open(tmp_path / "latest", "wb") as file:
            torch.save(model, file)
        torch.save({"model": model.state_dict(), "rng": torch.get_rng_state()}, tmp_path / "2.pt")
        loaded = torch.load(tmp_path / "2.pt", weights_only=True)
        model.load_state_dict(loaded["model"]), torch.set_rng_state(loaded["rng"])
        old.unlink()

    assert "test_changes_nothing.py" in said(dry(save), "Nothing was written")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
