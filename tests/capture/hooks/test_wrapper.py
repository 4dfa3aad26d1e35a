"""The wrapper round every module call."""

import gc
import sys
import threading
import weakref
from contextlib import nullcontext, suppress

import pandas as pd
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import nbprof
from tests.support.checks import assert_adds_up, rows
from tests.support.models import Does, calls, mlp, noted

X = torch.ones(2, 8)
MANY = 300


def call_often(module=None):
    module = module or nn.Identity()
    for _ in range(MANY):
        module(X)


def test_a_new_module_at_a_dead_ones_address_gets_its_own_row():
    model = Does(lambda self, layer: layer(X))
    with nbprof.profile() as p:
        old = [nn.Identity() for _ in range(MANY)]
        for layer in old * 2:
            model(layer)
        addresses = set(map(id, old))
        del old, layer
        new = [nn.ReLU() for _ in range(4 * MANY)]
        heirs = [layer for layer in new if id(layer) in addresses]
        for layer in heirs:
            model(layer)
    by_type = p.df.groupby("type").calls.sum()
    assert heirs and (by_type["Identity"], by_type["ReLU"]) == (2 * MANY, len(heirs))


def test_a_guest_that_becomes_a_child_moves_to_the_childs_row():
    loose, newcomer = nn.Identity(), nn.ReLU()
    model = Does(lambda self, layer: layer(X))
    with nbprof.profile() as p:
        for _ in range(MANY):
            model(loose)
        model.kept, model.new = loose, newcomer
        model(newcomer)
        model(loose)
    assert calls(p) == {"model": MANY + 2, "model.loose": MANY, "model.kept": 1, "model.new": 1}


def test_every_form_of_argument_arrives_and_has_its_shapes_read():
    class Echo(nn.Module):
        def forward(self, *args, **kwargs):
            return args, kwargs

    forms = {
        "none": ((), {}, None),
        "lone": ((X,), {}, "[2, 8]"),
        "boxed": (((X,),), {}, "[2, 8]"),
        "parameter": ((nn.Parameter(X),), {}, "[2, 8]"),
        "named": ((), {"mask": X}, "mask=[2, 8]"),
        "mixed": ((X[0], 3), {"module": X, "flag": None}, "[8], module=[2, 8]"),
    }
    model = nn.ModuleDict({name: Echo() for name in forms})
    with nbprof.profile() as p:
        for name, (args, kwargs, _) in forms.items():
            got, named = model[name](*args, **kwargs)
            assert list(map(id, got)) == list(map(id, args)) and list(named) == list(kwargs)
    for name, (_, _, text) in forms.items():
        shown = rows(p).input_shapes[f"model.{name}"]
        assert shown == text or (text is None and pd.isna(shown))


def test_a_torch_function_mode_sees_no_reading_of_shapes():
    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen[-1].append(function)
            return function(*args, **(kwargs or {}))

    model, seen = mlp(), []
    for around in (nullcontext(), nbprof.profile()):
        seen.append([])
        with around as p, Spy():
            model(X)
    assert seen[0] == seen[1]
    assert rows(p).output_shapes["model.0"] == "[2, 8]"


def test_calls_leak_no_reference():
    def forward(self, x, fails):
        if fails:
            raise KeyError
        return x

    def blocks_added(count):
        before = sys.getallocatedblocks()
        for step in range(count):
            with suppress(KeyError):
                model(x, step % 2)
            model.inner(input=x)
        return sys.getallocatedblocks() - before

    model, x = Does(forward, inner=nn.Identity()), torch.ones(1)
    references = [sys.getrefcount(value) for value in (model, model.inner, x)]
    with (capture := nbprof.profile(memory=False)):
        # Inside a module, as a call from outside is a step, whose mark waits for the next flush.
        loop = Does(lambda _, count: blocks_added(count))
        loop(MANY)
        assert loop(2_000) < 200
        row = weakref.ref(capture._run.structure.rows_of(model)[0])
    del capture
    gc.collect()
    assert row() is None
    assert [sys.getrefcount(value) for value in (model, model.inner, x)] == references


def test_an_error_keeps_its_chain_and_is_placed_under_its_real_caller():
    def fail_second(self, x):
        self.count += 1
        try:
            return [x][self.count - 1]
        except IndexError:
            raise KeyError("planted")  # noqa: B904  (the context is what is tested)

    shared = Does(fail_second)
    shared.count = 0
    model = nn.Sequential(nn.Sequential(shared), nn.Sequential(shared))
    with pytest.raises(KeyError) as error, nbprof.profile() as p:
        try:
            raise OSError
        except OSError:
            model(X)
    assert type(error.value.__context__) is IndexError
    assert p.summary.failure.path == "model.1.0"
    assert_adds_up(p)


def test_endless_recursion_is_an_error_and_not_a_crash():
    model = Does(lambda self, x: self(x))
    with pytest.raises(RecursionError), nbprof.profile() as p:
        model(X)
    assert p.summary.failure.path == "model"
    assert_adds_up(p)


def test_busy_threads_lose_no_call(flush_always):
    model = mlp()
    flush_always()
    with nbprof.profile() as p:
        threads = [threading.Thread(target=call_often, args=[model]) for _ in range(4)]
        for thread in threads:
            thread.start()
        for _ in range(5):
            model(X)
        for thread in threads:
            thread.join()
    assert set(calls(p).values()) == {4 * MANY + 5}


def test_a_large_overhead_gets_a_note(monkeypatch):
    monkeypatch.setattr("nbprof.capture.report.OVERHEAD_LIMIT", 0)
    with nbprof.profile() as p:
        call_often()
    assert noted(p, "overhead")
