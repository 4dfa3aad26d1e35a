"""The tree inside code that Inductor really compiled.

Most models here are products alone, for which it compiles no C++.
"""

import cProfile
import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import nbprof
from nbprof.capture.session import Capture
from nbprof.selfcheck import compiled as check
from tests.support.checks import assert_adds_up, rows, torch_state
from tests.support.models import Does, noted

output_code = pytest.importorskip("torch._inductor.output_code")
X = torch.randn(32, 16, requires_grad=True)
SEED = torch.ones(32, 16)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch._dynamo.reset()


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64, bias=False), nn.Linear(64, 16, bias=False)
        self.breaks = breaks

    def __call__(self, x):
        """As the layers in transformers do. Dynamo then guards on torch's own."""
        return super().__call__(x)

    def forward(self, x):
        x = self.up(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.down(x)


class Net(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.blocks = nn.ModuleList([Block(breaks), Block(breaks)])
        self.head = nn.Linear(16, 16, bias=False)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def wrapped(net):
    return torch.compile(net)


def in_place(net):
    net.compile()
    return net


def by_block(net):
    net.blocks[0] = torch.compile(net.blocks[0])
    net.blocks[1].compile()
    return net


def function(net):
    def step(x):
        return net(x)

    return torch.compile(step)


def trained(run, net, **options):
    with Capture(namespace={"net": run if isinstance(run, nn.Module) else net}, **options) as p:
        output = run(X)
        gradients = torch.autograd.grad(output, [X, *net.parameters()], SEED)
    assert_adds_up(p)
    return p, [output, *gradients]


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("form", [wrapped, in_place, by_block, function])
def test_the_rows_are_those_of_eager_and_nothing_is_compiled_again(form, breaks):
    net = Net(breaks)
    eager, _ = trained(net, net, ops=True)
    run = form(net)
    cold, _ = trained(run, net, ops=True)
    graphs, before = counters["stats"]["unique_graphs"], torch_state(net)
    output = run(X)
    plain = [output, *torch.autograd.grad(output, [X, *net.parameters()], SEED)]
    warm, profiled = trained(run, net, ops=True)
    assert counters["stats"]["unique_graphs"] == graphs and warm.compiles.empty
    assert all(map(torch.equal, plain, profiled))
    assert torch_state(net) == before and sys.getprofile() is None

    layers = rows(eager)[rows(eager).type == "Linear"]
    for p in (cold, warm):
        found = rows(p).drop(index="step", errors="ignore")
        assert found.index.tolist() == eager.df.path.tolist()
        assert found.calls.tolist() == eager.df.calls.tolist()
        assert found.params.tolist() == eager.df.params.tolist()
        assert found.flops[layers.index].tolist() == layers.flops.tolist()
        assert (found.loc[layers.index, ["cpu_fwd_ms", "cpu_bwd_ms"]] > 0).all(axis=None)
        compiled = {by_block: ["net.blocks.0", "net.blocks.1"], function: ["step"]}
        assert p.df.path[p.df.kind == "compiled"].tolist() == compiled.get(form, ["net"])
        assert (
            p.details.path[p.details.graph_breaks.notna()].tolist()
            == ["net.blocks.0", "net.blocks.1"] * breaks
        )
    assert rows(warm).cpu_held_bytes["net.blocks.1.up"] == 32 * 64 * 4
    assert (rows(warm).parent["net"] == "step") == (form is function)


def test_from_the_disk_cache_and_warm_before_any_profile():
    net = Net()
    torch.compile(net)(X).sum().backward()
    torch._dynamo.reset()
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    run = torch.compile(net)
    run(X).sum().backward()
    assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
    p, _ = trained(run, net)
    layers = p.df[p.df.type == "Linear"]
    assert len(layers) == 5 and (layers.cpu_bwd_ms > 0).all() and (layers.calls == 1).all()


def test_generated_cpp_kernels_and_the_check():
    assert [outcome.verdict for outcome in check.kernels("cpu")] == ["pass"] * 3


def test_the_check_fails_if_kernels_are_misplaced(monkeypatch):
    monkeypatch.setattr("nbprof.capture.compiled.spans.members", lambda nodes: ())
    assert [outcome.verdict for outcome in check.kernels("cpu")] == ["pass", "FAIL", "FAIL"]


def test_code_that_dynamo_is_kept_out_of_has_its_own_time(fake_clock):
    slow = torch.compiler.disable(Does(lambda self, x: self.inner(x), inner=fake_clock.layer(7)))
    model = torch.compile(Does(lambda self, x: self.slow(self.block(x)), block=Block(), slow=slow))
    with nbprof.profile() as p:
        model(X)
    assert rows(p).cpu_self_ms["model.slow.inner"] == pytest.approx(7)
    assert p.df.path[p.df.kind == "compiled"].tolist() == ["model"]


def test_a_model_that_is_given_moves_under_the_function_that_runs_it():
    net, other = Net(), nn.Linear(16, 16, bias=False)
    step = torch.compile(lambda x: other(net(x)))
    with nbprof.profile(net) as p:
        step(X)
    assert p.df.path[p.df.depth <= 2].tolist() == ["(cell)", "<lambda>", "net"]
    assert rows(p).calls["net.head"] == 1


def test_a_comparison_with_eager_pairs_the_layers():
    net = Net()
    eager = nbprof.measure(lambda: net(X), repeat=2, progress=False)
    for run in (wrapped(net), function(net)):
        fast = nbprof.measure(lambda: run(X), repeat=2, progress=False)  # noqa: B023
        df = nbprof.compare(eager, fast).df
        layers = df[df.type == "Linear"]
        assert len(layers) == 5 and (layers[["cpu_ms_before", "cpu_ms_after"]] > 0).all(axis=None)
        assert df.path[df.status.isin(["added", "removed"])].tolist() in ([], ["step"])
        below = df.groupby("parent").cpu_ms_delta.sum().reindex(df.path, fill_value=0).to_numpy()
        assert (df.cpu_self_ms_delta + below).tolist() == pytest.approx(df.cpu_ms_delta.tolist())


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"cudagraphs": True}, "it replays a CUDA graph"),
        ({"cpp_wrapper": True}, "launched by a C++ wrapper"),
        ({}, "does not know how this torch runs"),
    ],
)
def test_what_cannot_be_opened_is_one_row_with_the_reason(change, why, monkeypatch):
    net = Net(breaks=True)
    run = torch.compile(net)
    expected = run(X)
    for graph in gc.get_objects():
        if type(graph) is output_code.CompiledFxGraph:
            call = graph.current_callable
            monkeypatch.setattr(graph, "current_callable", lambda inputs, call=call: call(inputs))
            monkeypatch.setattr(graph, "fx_kwargs", graph.fx_kwargs | change)
    p, (output, *_) = trained(run, net)
    assert torch.equal(output, expected)
    assert p.df.kind.tolist() == ["root", "compiled"] and noted(p, why)


def test_another_profile_function_is_left_alone():
    net = Net()
    run = torch.compile(net)
    run(X)
    with cProfile.Profile():
        before = sys.getprofile()
        p, _ = trained(run, net)
        assert sys.getprofile() is before
    assert (p.df.cpu_bwd_ms > 0).all()


def test_the_generated_code_and_the_model_are_let_go():
    net = Net()
    p, _ = trained(torch.compile(net), net)
    graphs = [g for g in gc.get_objects() if type(g) is output_code.CompiledFxGraph]
    codes = [getattr(graph.current_callable, "__code__", None) for graph in graphs]
    assert not any("take" in code.co_names for code in codes if code)
    alive = weakref.ref(net)
    del net, _
    torch._dynamo.reset()
    gc.collect()
    assert alive() is None and len(p.df) == 10


def test_a_break_before_any_operation_is_marked_on_each_block():
    def early(self, x):
        torch._dynamo.graph_break()
        return self.layer(x)

    net = Net()
    net.blocks = nn.ModuleList(Does(early, layer=nn.Linear(16, 16, bias=False)) for _ in range(2))
    run = torch.compile(net)
    for _ in ("cold", "warm"):
        p, _ = trained(run, net)
        marked = p.details.path[p.details.graph_breaks.notna()]
        assert marked.tolist() == ["net.blocks.0", "net.blocks.1"]
