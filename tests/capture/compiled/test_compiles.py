"""`Profile.compiles`, its findings and its marks. The backend is the quickest one."""

import inspect

import pytest
import torch
from torch import nn

import nbprof
from nbprof.capture.session import Capture
from tests.support.checks import assert_adds_up, rows
from tests.support.models import Does, mlp, noted

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.11", reason="dynamo tells less, or otherwise"
)
X = torch.ones(2, 8)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch._dynamo.reset()
    with torch.no_grad():
        yield


def finding(profile, rule):
    return next((found for found in profile.findings if found.rule == rule), None)


def branch(self, x):
    x = self.net(x)
    if x.sum() > 0:
        x = -x
    return x


def no_branch(self, x):
    x = self.net(x)
    return torch.where(x.sum() > 0, -x, x)


class Counter(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.net, self.count = mlp(), count

    def forward(self, x):
        self.count += 1
        return self.net(x) * self.count


def test_a_graph_break_has_one_row_and_its_line_and_the_advice_mends_it():
    line = inspect.getsourcelines(branch)[1] + 2
    model = torch.compile(Does(branch, net=mlp()), backend="eager")
    with nbprof.profile() as cold:
        model(X)
    with nbprof.profile() as warm:
        model(X)
    breaks = cold.compiles[cold.compiles.kind == "graph_break"]
    assert breaks[["path", "file", "line"]].values.tolist() == [["model", __file__, line]]
    assert "branching" in breaks.reason.item() and warm.compiles.empty
    for p in (cold, warm):
        assert f"{__file__}:{line}" in finding(p, "graph_break").evidence
        assert "model [compiled] [graph break]" in str(p)

    torch._dynamo.reset()
    model = torch.compile(Does(no_branch, net=mlp()), backend="eager")
    with nbprof.profile() as p:
        model(X)
    assert p.compiles.kind.tolist() == ["compile"] and not finding(p, "graph_break")


def test_one_time_of_compilation_is_given(tmp_path):
    model = torch.compile(mlp(), backend="aot_eager")
    with nbprof.profile() as p, torch.enable_grad():
        model(X)
    (event,) = p.compiles.itertuples()
    assert event.ms == p.summary.compile_ms and event.start_ms + event.ms <= p.summary.wall_ms
    assert finding(p, "compilation").cost_ms == event.ms
    assert not p.df.cpu_bwd_ms.any(), "tracing the backward graph is no backward pass"
    p.save(tmp_path / "saved.nbprof", verbatim=True)
    assert nbprof.load(tmp_path / "saved.nbprof").compiles.fillna("").equals(p.compiles.fillna(""))


def test_a_model_that_recompiles_on_every_run_is_not_told_to_warm_up():
    model = torch.compile(Counter(0), backend="eager")
    p = nbprof.measure(lambda: model(X), warmup=1, repeat=2, progress=False)
    assert p.compiles.kind.tolist() == ["recompile"] * 2
    assert p.summary.compile_ms == pytest.approx(p.compiles.ms.mean())
    found = finding(p, "recompilation")
    assert "self.count == 1" in found.evidence and "in a tensor" in found.action
    assert "warmup" not in str(p) and "[recompiled ×2]" in str(p)

    torch._dynamo.reset()
    model = torch.compile(Counter(torch.zeros(())), backend="eager")
    assert not nbprof.measure(lambda: model(X), warmup=1, repeat=2, progress=False).findings


def test_changing_sizes_are_found_in_their_steps_and_the_advice_mends_them():
    def profiled(dynamic):
        torch._dynamo.reset()
        model = torch.compile(mlp(), backend="eager", dynamic=dynamic)
        with nbprof.profile() as p:
            for size in (2, 2, 3):
                model(torch.ones(size, 8))
        return p

    p = profiled(dynamic=False)
    assert "size mismatch at index 0" in p.compiles.reason[1]
    assert [p.select(steps=n).compiles.kind.tolist() for n in range(3)] == [
        ["compile"],
        [],
        ["recompile"],
    ]
    assert "dynamic=True" in finding(p, "recompilation").action
    assert not finding(profiled(dynamic=True), "recompilation")


def test_code_that_fell_back_to_eager_is_not_called_compiled():
    model = torch.compile(Counter(0), backend="eager")
    with torch._dynamo.config.patch(cache_size_limit=2), nbprof.profile() as p:
        for _ in range(4):
            model(X)
    assert p.compiles.kind.tolist() == ["compile", "recompile", "fallback"]
    assert "recompile limit" in finding(p, "recompilation").evidence
    assert noted(p, "model in 2 of 4 calls") and "[fell back to eager]" in str(p)
    with nbprof.profile() as p:
        model(X)
    assert_adds_up(p)
    assert p.df.kind.tolist() == ["root"] + ["module"] * 5 and set(p.df.calls) == {1}


@pytest.mark.parametrize("form", ["wrapped", "in place", "function"])
def test_under_force_eager_the_table_is_eagers(form):
    net = mlp()
    with Capture(namespace={"net": net}) as eager:
        net(X)
    run = {"wrapped": torch.compile(net), "function": torch.compile(lambda x: net(x))}.get(
        form, net
    )
    if run is net:
        net.compile()
    named = {"net": net if form == "function" else run}
    with torch.compiler.set_stance("force_eager"), Capture(namespace=named) as p:
        run(X)
    columns = ["path", "kind", "calls", "params"]
    assert p.df[columns].equals(eager.df[columns]) and not noted(p, "no breakdown")


def test_two_functions_with_one_name_have_a_row_each():
    first = torch.compile(lambda x: x + 1, backend="eager")
    second = torch.compile(lambda x: x * 2, backend="eager")
    with nbprof.profile() as p:
        second(first(first(X)))
    assert rows(p).calls[1:].to_dict() == {"<lambda>": 2, "<lambda>#2": 1}
    assert noted(p, "its backend is not Inductor")


def called_with(model, inputs, **options):
    torch._dynamo.reset()
    model = torch.compile(model, backend="eager", **options)
    with nbprof.profile() as p, torch.enable_grad():
        for x in inputs:
            model(x)
    return p


@pytest.mark.parametrize("order", [(False, True), (True, False)])
@pytest.mark.parametrize("last", [False, True])
def test_the_guard_is_that_of_the_nearest_graph(order, last):
    inputs = [torch.ones(2, 8, requires_grad=grad) for grad in order]
    inputs.append(torch.ones(3, 8, requires_grad=last))
    p = called_with(mlp(), inputs)
    assert "requires_grad" in p.compiles.reason[1] and "size mismatch" in p.compiles.reason[2]
    found = finding(p, "recompilation")
    assert "dynamic=True" in found.action and found.saving_ms == p.compiles.ms[2]
    mended = called_with(mlp(), inputs, dynamic=True)
    assert len(mended.compiles) == 2 and not finding(mended, "recompilation")


def test_a_size_is_not_blamed_for_a_number_that_changed():
    def scaled(x, factor):
        return x * factor

    run = torch.compile(scaled, backend="eager", dynamic=False)
    with nbprof.profile() as p:
        for size, factor in [(2, 1), (3, 1), (4, 1), (2, 5)]:
            run(torch.ones(size), factor)
    assert "factor == 1" in p.compiles.reason[3]


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_last_batch_of_one_is_not_told_to_be_dynamic(dynamic):
    p = called_with(mlp(), [torch.ones(size, 8) for size in (4, 1)], dynamic=dynamic)
    action = finding(p, "recompilation").action
    assert "Pad" in action and "dynamic" not in action


def test_a_transposed_input_is_told_to_be_contiguous():
    inputs = [torch.ones(8, 8), torch.ones(8, 8).T]
    assert "contiguous" in finding(called_with(mlp(), inputs), "recompilation").action
    assert len(called_with(mlp(), [x.contiguous() for x in inputs]).compiles) == 1


def test_evaluation_and_layers_of_other_sizes_are_no_fault():
    model = nn.Sequential(*(Does(no_branch, net=nn.Linear(8, width)) for width in (8, 4)))
    for block in model:
        block.compile(backend="eager")
    with nbprof.profile() as p:
        model(X)
        with torch.enable_grad():
            model(X)
    assert (p.compiles.kind == "recompile").sum() == 3
    assert not finding(p, "recompilation") and finding(p, "compilation").saving_ms is None


def test_a_graph_break_gives_no_saving():
    found = finding(called_with(Does(branch, net=mlp()), [X]), "graph_break")
    assert found.saving_ms is None and found.cost_ms >= 0
