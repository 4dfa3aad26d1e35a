"""torch.compile, in each of its forms."""

import subprocess
import sys
from types import CodeType, FunctionType

import pytest
import torch
from torch import nn

import nbprof
from nbprof.capture.backend.compiler import calls
from tests.support.checks import assert_adds_up
from tests.support.models import mlp, noted

X = torch.ones(2, 8)


class OwnCall(nn.Linear):
    """Overrides `__call__`, as the layers in transformers do, so dynamo traces torch's."""

    def __call__(self, *args):
        return super().__call__(*args)


class Net(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.a, self.b, self.breaks = mlp(), OwnCall(8, 8), breaks

    def forward(self, x):
        x = self.a(x)
        if self.breaks:
            torch._dynamo.graph_break()
        with torch.profiler.record_function("inside"):
            return self.b(x)


class Counting:
    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def wrapped(net, backend):
    return torch.compile(net, backend=backend)


def in_place(net, backend):
    net.compile(backend=backend)
    return net


def function(net, backend):
    def step(x):
        return net(x) * 2

    return torch.compile(step, backend=backend)


def forward_only(net, backend):
    net.forward = torch.compile(net.forward, backend=backend)
    return net


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("form", [wrapped, in_place, function, forward_only])
def test_compiled_code_is_one_row_and_is_compiled_no_more_often(form, breaks, warm):
    torch._dynamo.reset()
    plain = Counting()
    torch.manual_seed(0)
    expected = form(Net(breaks), plain)(X)

    torch._dynamo.reset()
    backend = Counting()
    torch.manual_seed(0)
    model = form(Net(breaks), backend)
    if warm:
        model(X).sum().backward()
    with nbprof.profile() as p:
        for _ in range(2):
            output = model(X)
            output.sum().backward()
    model(X).sum().backward()
    assert backend.graphs == plain.graphs
    assert torch.equal(output, expected)
    assert_adds_up(p)
    (row,) = p.df[1:].itertuples()
    assert (row.path, row.kind, row.calls) == (
        "step" if form is function else "model",
        "compiled",
        2,
    )
    assert row.cpu_fwd_ms > 0 and row.cpu_bwd_ms > 0
    assert noted(p, "eager breakdown")
    assert noted(p, "of compilation") != warm


@pytest.mark.parametrize("form", [wrapped, in_place])
def test_a_compiled_block_inside_an_eager_model(form):
    torch._dynamo.reset()
    model = nn.Sequential(nn.Linear(8, 8), form(Net(False), "aot_eager"), nn.ReLU())
    with nbprof.profile() as p:
        model(X).sum().backward()
    assert p.df.kind.tolist() == ["root", "module", "module", "compiled", "module"]
    assert p.df.type[3] == "Net"
    assert p.df.params[3] == 216
    assert (p.df.cpu_bwd_ms > 0).all()


def test_a_compiled_training_step_has_a_row_for_its_optimizer():
    torch._dynamo.reset()
    model, backend = mlp(), Counting()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend=backend)
    def train(x):
        model(x).sum().backward()
        optimizer.step()

    train(X)
    train(X)
    graphs = backend.graphs
    with nbprof.profile() as p:
        train(X)
    assert backend.graphs == graphs
    assert_adds_up(p)
    assert p.df.path.tolist() == ["(cell)", "train", "SGD.step"]
    assert p.df.cpu_bwd_ms[1] > 0


def test_a_profile_may_start_inside_compiled_code():
    def step(x):
        with nbprof.profile():
            y = net(x)
            kinds.append(type(vars(nn.Module)["_compiled_call_impl"]))
        return y

    torch._dynamo.reset()
    net, kinds = Net(breaks=False), []
    assert torch.equal(torch.compile(step, backend="eager")(X), net(X))
    assert kinds == [FunctionType]


def test_a_torch_that_is_not_recognised_still_compiles_and_gets_a_note(monkeypatch):
    monkeypatch.setattr(calls, "_entries", set)
    torch._dynamo.reset()
    net = Net(breaks=False)
    with nbprof.profile() as p:
        result = torch.compile(net, backend="eager", fullgraph=True)(X)
    assert torch.equal(result, net(X))
    assert noted(p, "does not recognise how this torch starts compiled code")


def test_no_name_in_dynamos_wrapper_matters(monkeypatch):
    def renamed(code):
        if not isinstance(code, CodeType) or "cleanups" not in code.co_varnames:
            return code
        return code.replace(co_varnames=tuple(f"{name}_" for name in code.co_varnames))

    maker = torch._dynamo.eval_frame._TorchDynamoContext.__call__
    constants = tuple(map(renamed, maker.__code__.co_consts))
    assert constants != maker.__code__.co_consts
    monkeypatch.setattr(maker, "__code__", maker.__code__.replace(co_consts=constants))
    torch._dynamo.reset()
    with nbprof.profile() as p:
        function(Net(breaks=False), "eager")(X)
    assert p.df[1:][["path", "kind", "input_shapes"]].values.tolist() == [
        ["step", "compiled", "[2, 8]"]
    ]


def test_dynamo_may_be_imported_inside_the_cell():
    code = """
import sys, torch, nbprof
class Model(torch.nn.Module):  # torch 2.5 compiles nothing for one of its own layers.
    def forward(self, x):
        return x + 1
model = Model()
with nbprof.profile() as p:
    assert "torch._dynamo" not in sys.modules
    model.compile(backend="eager")
    model(torch.ones(2))
print(p.df.kind.tolist(), "nbprof" in torch._dynamo.eval_frame._maybe_set_eval_frame.__module__)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "['root', 'compiled'] False\n", done.stderr
