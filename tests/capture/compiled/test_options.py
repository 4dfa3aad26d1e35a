"""Each option and stance of torch.compile, in each way of applying it."""

import inspect

import pytest
import torch
from torch import nn

from nbprof.capture.session import Capture
from tests.capture.compiled.test_inductor import Net, X
from tests.support.checks import assert_adds_up, rows
from tests.support.models import Does, noted

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="it has fewer of them")
OPTIONS = inspect.signature(torch.compile).parameters


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch._dynamo.reset()


def wrapped(net, **options):
    return torch.compile(net, **options)


def in_place(net, **options):
    net.compile(**options)
    return net


def function(net, **options):
    return torch.compile(lambda x: net(x), **options)


def decorated(net, **options):
    @torch.compile(**options)
    def step(x):
        return net(x)

    return step


FORMS = [wrapped, in_place, function, decorated]


def own_backend(graph, inputs):
    return graph


def profiled(run, *inputs):
    with Capture(namespace={"model": run}) as p:
        for x in inputs:
            run(x)
    assert_adds_up(p)
    assert not noted(p, "fault")
    return p


def assert_ran_compiled(p, calls):
    assert p.df.calls[p.df.kind == "compiled"].tolist() == [calls]
    assert "uncalled" not in set(p.df.kind) and not noted(p, "fell back")


def label(value):
    if isinstance(value, dict):
        return "-".join(f"{name}={label(setting)}" for name, setting in value.items())
    return getattr(value, "__name__", str(value))


OTHER_BACKENDS = [
    *((form, {"fullgraph": True}) for form in FORMS),
    (wrapped, {"fullgraph": True, "backend": "aot_eager"}),
    (function, {"fullgraph": True, "backend": own_backend}),
    (in_place, {"dynamic": True}),
    (decorated, {"dynamic": False}),
    (wrapped, {"name": "named"}),
    (function, {"recompile_limit": 1}),
    (in_place, {"isolate_recompiles": True}),
]
INDUCTOR = [
    *((form, {"fullgraph": True}) for form in FORMS),
    (wrapped, {"dynamic": True}),
    (wrapped, {"mode": "reduce-overhead", "fullgraph": True}),
    (wrapped, {"options": {"epilogue_fusion": False}}),
]


def test_every_option_is_tried():
    tried = {name for _, options in OTHER_BACKENDS + INDUCTOR for name in options}
    assert set(OPTIONS) <= tried | {"model", "disable", "dynamic_shapes"}


@pytest.mark.parametrize(("form", "options"), OTHER_BACKENDS, ids=label)
def test_other_backends_give_one_compiled_row_cold_and_warm(form, options):
    if not options.keys() <= OPTIONS.keys():
        pytest.skip("this torch does not have the option")
    run = form(Net(), **{"backend": "eager"} | options)
    for events in (["compile"], []):
        p = profiled(run, X, X)
        assert_ran_compiled(p, 2)
        assert len(p.df) == 2 and noted(p, "its backend is not Inductor")
        assert p.compiles.kind.tolist() == events


@pytest.mark.parametrize(("form", "options"), INDUCTOR, ids=label)
def test_inductor_gives_the_layers_their_rows(form, options):
    run = form(Net(), **options)
    for _ in ("cold", "warm"):
        p = profiled(run, X, X)
        assert_ran_compiled(p, 2)
        layers = p.df[p.df.type == "Linear"]
        assert layers.calls.tolist() == [2] * 5 and (layers.cpu_fwd_ms > 0).all()


@pytest.mark.skipif("dynamic_shapes" not in OPTIONS, reason="this torch does not have the option")
def test_dynamic_shapes_give_one_graph_for_every_size():
    from torch.fx.experimental.dynamic_spec import ParamsSpec, ShapeVar, TensorSpec

    shapes = ParamsSpec({"x": TensorSpec([ShapeVar("batch"), 16])})
    p = profiled(wrapped(Net(), dynamic_shapes=shapes), torch.ones(4, 16), torch.ones(3, 16))
    assert_ran_compiled(p, 2)
    assert p.compiles.kind.tolist() == ["compile"] and rows(p).calls["model.head"] == 2


@pytest.mark.parametrize("form", FORMS)
def test_disable_gives_the_table_of_eager(form):
    columns = ["type", "kind", "calls"]
    eager = profiled(Net(), X).df[columns]
    if form is in_place:  # It has the module bypass the slot in which its calls are seen.
        eager.loc[1, ["kind", "calls"]] = "container", 0
    assert profiled(form(Net(), disable=True), X).df[columns].equals(eager)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(
    ("stance", "eager_calls"),
    [
        ({"stance": "eager_then_compile"}, 1),
        ({"stance": "aot_eager_then_compile"}, 0),
        ({"force_backend": "aot_eager"}, 0),
    ],
    ids=str,
)
def test_stances_that_compile(stance, eager_calls, fullgraph, monkeypatch):
    monkeypatch.setattr(torch._dynamo.eval_frame, "_EXAMPLE_INPUTS", None)  # `reset` keeps them.
    run = wrapped(Does(lambda self, x: x + 1), backend="eager", fullgraph=fullgraph)
    with torch.compiler.set_stance(**stance):
        p = profiled(run, X, X, X)
    assert_ran_compiled(p, 3)
    assert noted(p, "kept torch.compile out of model in 1 of 3 calls") == bool(eager_calls)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(
    "stance",
    [
        {"stance": "eager_on_recompile"},
        {"stance": "fail_on_recompile"},
        {"skip_guard_eval_unsafe": True},
    ],
    ids=str,
)
def test_stances_for_a_warm_model(stance, fullgraph):
    run = wrapped(Net(breaks=not fullgraph), fullgraph=fullgraph)
    run(X)
    expected = profiled(run, X).df[["path", "kind", "calls"]]
    with torch.compiler.set_stance(**stance):
        assert profiled(run, X).df[expected.columns].equals(expected)


def test_a_stance_is_named_where_it_kept_a_call_eager():
    run, x = wrapped(Net(), backend="eager", dynamic=False), torch.ones(4, 16)
    run(x)
    with torch.compiler.set_stance("eager_on_recompile"):
        p = profiled(run, x, x[:3])
    assert_ran_compiled(p, 2)
    assert noted(p, '"eager_on_recompile" kept torch.compile out of model in 1 of 2 calls')


def test_layers_after_a_full_graph_inside_other_compiled_code_are_seen():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.after = torch.compile(Net(), fullgraph=True), nn.Identity()

        @torch.compiler.disable(recursive=False)
        def forward(self, x):
            return self.after(self.inner(x))

    run = wrapped(Outer())
    run(X)
    assert rows(profiled(run, X)).calls[["model.inner.head", "model.after"]].tolist() == [1, 1]
