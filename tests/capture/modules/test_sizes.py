"""Sizes are what this process stores, or are missing with a note."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.ao.nn import quantized
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.mkldnn import to_mkldnn

import nbprof
from tests.support.checks import rows
from tests.support.models import Does, mlp, noted
from tests.support.sharding import mesh_of_two

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def holding(tensor):
    return Does(lambda _, x: x, weight=nn.Parameter(tensor, requires_grad=False))


def profiled(*layers):
    model = Does(lambda _: None, **{f"m{n}": layer for n, layer in enumerate(layers)})
    with nbprof.profile(model, ops=True) as p:
        model()
    assert p.ops.empty, "reading sizes must run no operator in the cell"
    return p


def sizes(p, path="model"):
    return rows(p).loc[path, ["params", "param_bytes"]].tolist()


class Wrapper(torch.Tensor):
    def __new__(cls, values):
        self = cls._make_wrapper_subclass(cls, (8, 8))
        self.values_inside = values
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return cls(args[0].values_inside)


EYE = torch.eye(8)
STORED = {
    "coo": (lambda: EYE.to_sparse(), 8 * 4 + 16 * 8),
    "csr": (lambda: EYE.to_sparse_csr(), 8 * 4 + 17 * 8),
    "bsc": (lambda: EYE.to_sparse_bsc(2), 16 * 4 + 9 * 8),
    "mkldnn": (lambda: EYE.to_mkldnn(), 256),
    "nested": (lambda: torch.nested.nested_tensor([EYE[:3], EYE[:5]]), 256),
    "expanded": (lambda: EYE[0].expand(8, 8), 32),
    "int4": (lambda: torch.quantize_per_tensor(EYE, 1.0, 0, torch.quint4x2), 32),
    "two inside": (lambda: TwoTensor(EYE.clone(), EYE.clone()), 512),
    "int8 inside": (lambda: Wrapper(EYE.char()), 64),
}


@pytest.mark.parametrize(("make", "size"), STORED.values(), ids=STORED)
def test_a_parameter_weighs_what_it_stores(make, size):
    p = profiled(holding(make()))
    assert sizes(p) == [64, size] and p.summary.memory["cpu"].parameter_bytes == size


def test_a_size_that_cannot_be_told_is_missing():
    p = profiled(holding(Wrapper("elsewhere")), holding(EYE))
    assert math.isnan(sizes(p)[1]) and sizes(p, "model.m1") == [64, 256]
    assert p.summary.memory["cpu"].parameter_bytes is None
    assert noted(p, "size of the parameters is missing for model.m0")


_SLICES = st.builds(slice, st.integers(0, 5), st.integers(0, 6), st.integers(1, 3))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(_SLICES, _SLICES, st.booleans()), min_size=1, max_size=4))
def test_views_of_one_storage_count_each_byte_once(cuts):
    whole = torch.arange(36.0).view(6, 6)
    views = [(whole.T if turned else whole)[down, across] for down, across, turned in cuts]
    p = profiled(*map(holding, views))
    covered = 4 * len({value for view in views for value in view.flatten().tolist()})
    assert rows(p).param_bytes[1:].tolist() == [covered, *(view.nbytes for view in views)]
    assert p.summary.memory["cpu"].parameter_bytes == covered
    assert sizes(p)[0] == sum(view.numel() for view in views)


PACKED = {
    "linear": (lambda: quantized.dynamic.Linear(8, 4), 36, 32 + 16),
    "float16": (lambda: quantized.dynamic.Linear(8, 4, dtype=torch.float16), 36, 64 + 16),
    "conv": (lambda: quantized.Conv2d(3, 4, 3), 112, 108 + 16),
    "embedding": (lambda: quantized.Embedding(10, 8), 80, 80),
    "lstm": (lambda: quantized.dynamic.LSTM(8, 4), 224, 192 + 128),
    "scripted": (lambda: torch.jit.script(quantized.dynamic.Linear(8, 4)), 36, 32 + 16),
}


@pytest.mark.parametrize(("make", "count", "size"), PACKED.values(), ids=PACKED)
def test_packed_weights_are_parameters(make, count, size):
    p = profiled(make())
    assert sizes(p) == [count, size] and noted(p, "Quantised weights are packed")


def test_weights_converted_for_mkldnn_are_parameters():
    assert sizes(profiled(to_mkldnn(nn.Linear(16, 16).eval()))) == [272, 1088]


def test_weights_out_of_reach_are_missing():
    frozen = profiled(torch.jit.freeze(torch.jit.script(nn.Linear(8, 4).eval())))
    with nbprof.profile() as gone:
        nn.Sequential(quantized.dynamic.Linear(8, 4))(EYE)
    for p in (frozen, gone):
        assert p.df.loc[1, ["params", "param_bytes"]].isna().all() and noted(p, "is missing for")


def test_meta_parameters_count_as_real_ones_would():
    p = profiled(nn.Linear(8, 4, device="meta"))
    assert sizes(p) == [36, 144] and p.summary.memory["cpu"].parameter_bytes == 144
    assert noted(p, "meta or fake")


def budget(p):
    found = p.summary.memory["cpu"]
    return [found.parameter_bytes, found.gradient_bytes, found.optimizer_bytes]


def test_shards_count_as_this_process_holds_them():
    fsdp = pytest.importorskip("torch.distributed.fsdp._fully_shard")
    with mesh_of_two() as mesh:
        model = fsdp.fully_shard(mlp(), mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        with nbprof.profile(model) as p:
            model(EYE).sum().backward()
            optimizer.step()
    assert sizes(p) == [72, 288] and budget(p) == [288] * 3 and noted(p, "sharded")


def test_a_sparse_gradient_is_its_values_and_indices():
    model = nn.Embedding(1000, 8, sparse=True)
    with nbprof.profile(model) as p:
        model(torch.arange(3)).sum().backward()
    assert budget(p) == [32_000, 3 * (32 + 8), 0]


@pytest.mark.parametrize("kept", [True, False])
def test_optimizers_that_step_in_backward(kept):
    model = mlp()
    each = {w: torch.optim.SGD([w], momentum=0.9) for w in model.parameters()}
    for weight in each:
        weight.register_post_accumulate_grad_hook(lambda w: each[w].step())
    with nbprof.profile(model) as p:
        model(EYE).sum().backward()
        if not kept:
            each.clear()
    assert budget(p) == [576, 576, 576 if kept else None]


def test_an_optimizer_inside_another():
    class Outer(torch.optim.Optimizer):
        def step(self):
            inner.step()

    model = mlp()
    inner, outer = torch.optim.SGD(model.parameters(), momentum=0.9), Outer(model.parameters(), {})
    with nbprof.profile(model) as p:
        model(EYE).sum().backward()
        outer.step()
    assert budget(p) == [576] * 3
