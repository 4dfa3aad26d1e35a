"""What keeps a leak alive, and tensors that wait for the collector."""

import gc
import weakref
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbprof
from nbprof.capture.process import search
from tests.support.models import Does

MIB = 2**20
X = torch.ones(256, 16)
shows_saved_tensors = pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "data"), reason="this torch hides saved tensors"
)


def network():
    """Each activation is 1 MiB."""
    return nn.Sequential(nn.Linear(16, 1024), nn.Tanh())


def advice(profile):
    return {found.rule: found for found in profile.findings}


def holders(profile):
    return [holder.name for holder in profile.summary.memory_causes.holders]


def test_an_attribute_of_a_module(either_recorder):
    model = Does(lambda self, x: self.tap(self.net(x)), net=network(), tap=nn.Identity())
    model.tap.history = []
    model.tap.register_forward_hook(lambda module, _, out: module.history.append(out.detach()))
    older = [torch.ones(20 * MIB)]
    with nbprof.profile() as p:
        for _ in range(8):
            model(X).sum().backward()
    assert holders(p) == ["model.tap.history"] and older
    assert "`model.tap.history` keeps 6.00 MiB." in advice(p)["memory_growth"].action


@shows_saved_tensors
@pytest.mark.parametrize("kind", ["list", "sum"])
def test_a_graph_that_a_small_tensor_keeps(kind):
    def run(keep):
        model, losses = network(), [] if kind == "list" else 0
        with nbprof.profile() as p:
            for _ in range(8):
                losses += [keep(model(X).sum())] if kind == "list" else keep(model(X).sum())
        return p

    p = run(lambda loss: loss)
    assert holders(p) == ["losses"] and "autograd graph" in advice(p)["memory_growth"].action
    assert "memory_growth" not in advice(run(lambda loss: loss.item()))


class Slotted:
    __slots__ = ("items",)


def closure():
    items = []
    return lambda value: items.append(value)


def test_other_kinds_of_holder():
    model, slotted, keep = network(), Slotted(), closure()
    slotted.items, logs, by_step, recent = [], {"secret": [], "other": []}, {}, deque()
    ways = {
        "slotted": lambda out: slotted.items.append(out),
        "keep": keep,
        "logs['secret']": lambda out: logs["secret"].append(out[0, 0]),
        "by_step": lambda out: by_step.update({len(by_step): out}),
        "recent": lambda out: recent.append(out.numpy()),
    }
    for name in list(ways):
        with nbprof.profile() as p, torch.no_grad():
            for _ in range(6):
                ways[name](model(X))
        assert holders(p) == [name]
        assert "secret" not in p.to_markdown()


def test_the_search_runs_no_code_of_the_users_and_keeps_nothing_alive():
    class Touchy:
        def __getattribute__(self, name):
            raise AssertionError(name)

    model, touchy, kept, calls = network(), Touchy(), [], []
    gc.disable()
    try:
        with nbprof.profile() as p:
            for _ in range(6):
                model(X[:1])
                kept.append(
                    checkpoint(lambda x: calls.append(1) or model(x), X, use_reentrant=False)
                )
        assert holders(p) == ["kept"] and len(calls) == 6 and touchy is not None
        references = list(map(weakref.ref, kept))
        kept.clear()
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_the_search_is_bounded(monkeypatch):
    monkeypatch.setattr(search, "MAX_OBJECTS", 100)
    chain = None
    for _ in range(10_000):
        chain = [chain, np.ones(1)]
    looking = search.Search()
    assert 10 < len(looking.follow([("chain", chain)])) <= 100 and looking.is_cut_short


def test_a_cell_that_does_not_leak_is_not_searched(monkeypatch):
    monkeypatch.delattr(search.Search, "follow")
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with nbprof.profile() as p:
        for _ in range(8):
            model(X).sum().backward()
            optimizer.step()
    assert not holders(p) and "garbage" not in advice(p)


class Record:
    def __init__(self, out, link):
        self.out, self.cycle = out, link(self)


@pytest.mark.parametrize("collected_every", [4, 100], ids=["collected", "still waiting"])
def test_tensors_in_cycles(collected_every):
    def run(link):
        model = network()
        gc.collect(1)
        with nbprof.profile() as p, torch.no_grad():
            for step in range(1, 13):
                Record(model(X), link)
                if step % collected_every == 0:
                    gc.collect(1)
        return advice(p)

    thresholds = gc.get_threshold()
    gc.set_threshold(10**6)
    try:
        found, mended = run(lambda record: record), run(weakref.ref)
    finally:
        gc.set_threshold(*thresholds)
    assert found["garbage"].path == "model.1" and "memory_growth" not in found
    assert found["garbage"].saving_bytes == min(collected_every, 10) * MIB
    assert not {"garbage", "memory_growth"} & mended.keys()
