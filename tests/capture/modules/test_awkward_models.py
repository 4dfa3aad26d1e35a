"""Models that break other profilers."""

import dataclasses
import itertools
import random
import sys
import threading
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import nbprof
from tests.support.checks import assert_adds_up, rows
from tests.support.models import Does, Sleeper, calls, mlp, noted

X = torch.ones(2, 8)


def top_level(profile):
    assert_adds_up(profile)
    return profile.df.path[profile.df.depth == 1].tolist()


def test_a_shared_module_has_a_row_under_each_caller():
    relu = nn.ReLU()
    model = nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), relu) for _ in range(3)])
    with nbprof.profile() as p:
        model(X)
    assert_adds_up(p)
    assert [calls(p)[f"model.{i}.1"] for i in range(3)] == [1, 1, 1]


def test_a_module_in_two_places_is_charged_to_the_one_that_ran():
    shared = nn.Linear(8, 8)
    model = Does(
        lambda self, x: self.items[0](x), chain=nn.Sequential(shared), items=nn.ModuleList([shared])
    )
    with nbprof.profile() as p:
        model(X)
    assert calls(p) == {"model": 1, "model.items.0": 1}


def test_calls_that_change_their_order_stay_with_their_callers():
    def block():
        parts = nn.ModuleDict({"own": nn.Tanh(), "shared": shared})
        return Does(lambda self, order: [self.parts[name](X) for name in order], parts=parts)

    shared, rng = nn.ReLU(), random.Random(0)
    steps = [(rng.choice("ab"), rng.choices(["own", "shared"], k=3)) for _ in range(40)]
    model = Does(lambda self: [getattr(self, b)(order) for b, order in steps], a=block(), b=block())
    with nbprof.profile() as p:
        model()
    leaves = Counter(f"model.{b}.parts.{name}" for b, order in steps for name in order)
    assert calls(p) == {"model": 1, **Counter(f"model.{b}" for b, _ in steps), **leaves}


def test_a_child_that_is_also_in_a_list_is_charged_as_the_child():
    shared = nn.Linear(8, 8)
    model = Does(lambda self, x: self.head(x), items=nn.ModuleList([shared]), head=shared)
    with nbprof.profile() as p:
        model(X)
    assert calls(p) == {"model": 1, "model.head": 1}


def test_a_module_passed_in_is_charged_to_its_real_caller():
    block = Does(lambda self, x, norm: norm(x))
    model = Does(lambda self, x: self.block(x, self.norm), block=block, norm=nn.LayerNorm(8))
    with nbprof.profile() as p:
        model(X)
    assert_adds_up(p)
    assert calls(p) == {"model": 1, "model.block": 1, "model.block.norm": 1}
    assert rows(p).params["model"] == 16


def test_lists_and_dicts_are_containers():
    parts = nn.ModuleDict({"a": nn.ModuleList([nn.Linear(8, 8), nn.ReLU()]), "b": nn.Tanh()})
    model = Does(lambda self, x: self.parts["a"][0](x), parts=parts)
    with nbprof.profile() as p:
        model(X)
    assert_adds_up(p)
    assert p.df.kind.tolist()[2:] == ["container", "container", "module", "uncalled", "uncalled"]
    assert rows(p).loc["model.parts", ["calls", "cpu_self_ms"]].tolist() == [0, 0]
    assert rows(p).cpu_ms["model.parts"] == rows(p).cpu_ms["model.parts.a.0"] > 0


def test_loops_and_recursion_make_one_row(fake_clock):
    cell = fake_clock.layer(2)
    model = Does(lambda self, x, n: self(self.cell(x), n - 1) if n else x, cell=cell)
    with nbprof.profile() as p:
        model(X, 100)
    assert_adds_up(p)
    assert calls(p) == {"model": 101, "model.cell": 100}
    assert [rows(p).cpu_ms["model"], p.details.span_ms[1]] == pytest.approx([200, 200])


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    label: str


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda x: {"a": x, "b": [x[0]]}, "a=[2, 8], b=[8]"),
        (lambda x: None, None),
        (lambda x: Output(x, "text"), "logits=[2, 8]"),
        (lambda x: torch.distributions.Normal(x, 1), "loc=[2, 8], scale=[2, 8]"),
        (lambda x: (y for y in x), None),
        (lambda x: x.to_sparse(), "[2, 8]"),
    ],
)
def test_any_output_is_passed_on(make, shapes):
    output = make(X)
    model = Does(lambda self, x: output)
    with nbprof.profile() as p:
        assert model(X) is output
    assert p.df.output_shapes.fillna("none")[1] == (shapes or "none")


@pytest.mark.parametrize(
    "run",
    [
        lambda model: model.forward(X),
        lambda model: model.encoder(X),
        lambda model: [layer(X) for layer in model.encoder],
        lambda model: model.encoder[:2](X),
    ],
)
def test_children_keep_their_full_paths_when_the_model_is_not_called(run):
    model = Does(lambda self, x: self.encoder(x), encoder=mlp())
    with nbprof.profile() as p:
        run(model)
    assert top_level(p) == ["model"]
    assert rows(p).kind["model"] == "container"
    assert calls(p)["model.encoder.0"] == 1


def test_a_nameless_model_is_found_through_its_method():
    with nbprof.profile() as p:
        Does(lambda self, x: self.encoder(x), encoder=nn.ReLU()).forward(X)
    assert calls(p) == {"Does.encoder": 1}


def test_models_are_named_by_what_holds_them():
    teacher, student, listed, keyed = mlp(), mlp(), [mlp(), mlp()], {"ema": mlp()}
    trainer = Output(mlp(), "")
    with nbprof.profile() as p:
        for net in (teacher, student, *listed, keyed["ema"], trainer.logits):
            net(X)
    expected = ["teacher", "student", "listed[0]", "listed[1]", "keyed['ema']", "trainer.logits"]
    assert top_level(p) == expected


def test_a_model_that_dies_in_the_cell_keeps_its_name_and_parameters():
    def train():
        net = mlp()
        net(X)

    with nbprof.profile() as p:
        train()
        train()
    assert top_level(p) == ["net", "net#2"]
    assert p.df.params[0] == 2 * rows(p).params["net"] == 2 * 144


def test_a_model_is_not_filed_under_an_idle_wrapper():
    model = mlp()
    wrapper = nn.DataParallel(model)
    with nbprof.profile() as p:
        model(X.to(next(wrapper.parameters()).device))
    assert top_level(p) == ["model"]


def test_a_part_called_first_joins_its_model():
    encoder = mlp()
    model = nn.Sequential(encoder)
    with nbprof.profile() as p:
        model(encoder(X))
    assert top_level(p) == ["model"]
    assert calls(p)["model.0"] == 2


def test_modules_made_for_one_call_share_a_row():
    model = Does(lambda self, x: self.hidden[0](nn.ReLU()(x)), hidden=[nn.Tanh()])
    with nbprof.profile() as p:
        for _ in range(50):
            nn.MSELoss()(model(X), X)
    assert calls(p) == {"model": 50, "model.ReLU": 50, "model.hidden[0]": 50, "MSELoss": 50}


def test_layers_added_or_replaced_in_the_cell():
    model = mlp()
    with nbprof.profile() as p:
        model(X)
        model[2] = nn.Tanh()
        model.append(nn.Linear(8, 1))
        model(X)
    assert_adds_up(p)
    assert calls(p) == {
        "model": 2,
        "model.0": 2,
        "model.1": 2,
        "model.2": 1,
        "model.2#2": 1,
        "model.3": 1,
    }
    assert rows(p).params["model"] == sum(q.numel() for q in model.parameters())


def test_tied_frozen_and_lazy_parameters():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.LazyLinear(3))
    model[0].requires_grad_(False)
    model[2].weight = model[1].weight
    with nbprof.profile() as p:
        model(X).sum().backward()
    assert p.df.params.tolist() == [179, 179, 72, 72, 72, 27]
    assert (p.df.cpu_bwd_ms[2:] > 0).tolist() == [False, True, True, True]
    assert p.df.type.iloc[-1] == "Linear"


def test_in_place_layers_and_a_first_layer_have_backward_time():
    model = nn.Sequential(nn.Conv1d(2, 2, 3), nn.ReLU(inplace=True))
    (expected,) = torch.autograd.grad(model(X).sum(), model[0].weight)
    with nbprof.profile() as p:
        (found,) = torch.autograd.grad(model(X).sum(), model[0].weight)
    assert torch.equal(found, expected)
    assert (p.df.cpu_bwd_ms > 0).all()


def test_backward_of_an_older_forward_is_unattributed():
    model = nn.Sequential(nn.Linear(8, 8), Sleeper(0, 20))
    loss = model(X).sum()
    with nbprof.profile() as p:
        model(X)
        loss.backward()
    assert_adds_up(p)
    assert rows(p).cpu_bwd_ms["(unattributed)"] >= 20
    assert rows(p).cpu_bwd_ms["model"] == 0
    assert noted(p, "before profiling began")


@pytest.mark.parametrize("ops", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_backward_time_of_the_same_rows(reentrant, ops):
    block = nn.Sequential(nn.Linear(8, 8), Sleeper(20, 10), nn.Linear(8, 8))
    model = Does(lambda self, x: checkpoint(self.block, x, use_reentrant=reentrant), block=block)
    with nbprof.profile(model, ops=ops) as p:
        model(X.clone().requires_grad_()).sum().backward()
    assert_adds_up(p)
    assert list(calls(p).values()) == [1] * 5
    sleeper = rows(p).loc["model.block.1"]
    assert sleeper.cpu_fwd_ms >= 20 and sleeper.cpu_bwd_ms >= 30
    assert rows(p).cpu_bwd_ms["model.block.0"] > 0
    assert "unattributed" not in set(p.df.kind)


def test_the_fused_transformer_path_is_still_taken():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with nbprof.profile(ops=True) as p, torch.no_grad():
        layer(X[None])
    assert "aten::_transformer_encoder_layer_fwd" in set(p.ops.op)
    assert set(p.df.kind[2:]) == {"uncalled"}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda m: torch.jit.trace(m, X)])
def test_a_scripted_module_is_one_row(convert):
    model = nn.Sequential(nn.Linear(8, 8), convert(mlp()))
    with nbprof.profile() as p:
        for _ in range(4):
            model(X).sum().backward()
    assert_adds_up(p)
    last = p.df.iloc[-1]
    assert (last.path, last.kind, last.calls, last.params) == ("model.1", "scripted", 4, 144)
    assert last.cpu_bwd_ms > 0


def in_threads(count, function):
    threads = [threading.Thread(target=function) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def test_kineto_gives_a_worker_thread_forward_times_and_no_made_up_memory(fake_clock, kineto):
    model = nn.Sequential(nn.Linear(8, 8), fake_clock.layer(30))
    with nbprof.profile() as p:
        in_threads(1, lambda: model(X))
    assert_adds_up(p)
    assert rows(p).cpu_ms["model.1"] == p.df.cpu_ms[0] == p.summary.wall_ms == pytest.approx(30)
    assert p.df.cpu_alloc_bytes[1:].isna().all()
    assert noted(p, "other threads")


def test_overlapping_threads_add_up_to_more_than_the_wall_time(fake_clock):
    together = threading.Barrier(3, action=lambda: fake_clock.spend(30))
    model = nn.Sequential(Does(lambda self, x: together.wait()))
    with nbprof.profile() as p:
        in_threads(3, lambda: model(X))
    assert_adds_up(p)
    assert calls(p) == {"model": 3, "model.0": 3}
    assert [p.df.cpu_ms[0], p.summary.wall_ms] == pytest.approx([90, 30])
    assert noted(p, "Threads overlapped")


def test_backward_finds_a_forward_made_on_another_thread():
    model, losses = nn.Sequential(nn.Linear(8, 8), Sleeper(0, 20)), []
    with nbprof.profile() as p:
        in_threads(1, lambda: losses.append(model(X).sum()))
        losses[0].backward()
    assert rows(p).cpu_bwd_ms["model.1"] >= 20


def test_data_parallel_replicas_share_the_original_rows():
    def forward(self, x):
        replicas = [self.module._replicate_for_data_parallel() for _ in range(2)]
        for replica in replicas:
            replica._modules["0"] = self.module[0]._replicate_for_data_parallel()
        in_threads(2, lambda: replicas.pop()(x))

    model = Does(forward, module=nn.Sequential(nn.ReLU()))
    with nbprof.profile() as p:
        model(X)
        model(X)
    assert calls(p) == {"model": 2, "model.module": 4, "model.module.0": 4}


class Reports(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        recording = nn.Module._compiled_call_impl is not None or torch.autograd._profiler_enabled()
        return nn.ReLU()(torch.full((8,), float(index))), recording


def test_loader_workers_run_unharmed_and_record_nothing():
    model = mlp()
    with nbprof.profile() as p:
        batches = [(model(x), x, flag) for x, flag in DataLoader(Reports(), 2, num_workers=2)]
    assert torch.cat([x for _, x, _ in batches])[:, 0].tolist() == [0, 1, 2, 3]
    assert not any(flag.any() for _, _, flag in batches)
    assert rows(p).calls["DataLoader"] == 2


def test_an_error_in_a_layer_passes_through_and_is_located():
    model = nn.Sequential(nn.Linear(8, 4), nn.Sequential(nn.Linear(5, 5)), nn.ReLU())
    with pytest.raises(RuntimeError, match="shapes cannot") as error, nbprof.profile() as p:
        model(X)
    assert error.value.__context__ is None
    assert_adds_up(p)
    assert p.summary.failure.path == "model.1.0"
    assert noted(p, "RuntimeError in model.1.0")
    assert rows(p).kind["model.2"] == "uncalled"


def test_an_error_in_backward_is_located():
    model = nn.Sequential(nn.Linear(8, 8), Sleeper(0, -1), nn.ReLU())
    with pytest.raises(ValueError, match="sleep length"), nbprof.profile() as p:
        model(X).sum().backward()
    assert p.summary.failure.path == "model.1"


@pytest.mark.parametrize("given", [False, True])
def test_modules_that_are_unhashable_equal_and_falsy(given):
    class Bag(nn.Linear):
        __hash__, __eq__, __len__ = None, lambda *_: True, lambda _: 0

    model = nn.Sequential(Bag(2, 2), Bag(2, 2))
    with nbprof.profile(*[model] * given) as p:
        model(torch.ones(2)).sum().backward()
    assert_adds_up(p)
    assert calls(p) == {"model": 1, "model.0": 1, "model.1": 1}
    assert p.df.params[0] == 12 and p.summary.memory["cpu"].gradient_bytes == 48


@pytest.mark.parametrize("inside", [False, True])
def test_the_work_for_unregistered_modules_grows_in_step_with_their_number(inside):
    def python_lines(count):
        layers, lines = [nn.ReLU() for _ in range(count)], itertools.count()
        model = Does(lambda self, x: [layer(x) for layer in layers])

        def trace(*_):
            next(lines)
            return trace

        sys.settrace(trace)
        try:
            with nbprof.profile() as p:
                (model if inside else model.forward)(torch.ones(1))
        finally:
            sys.settrace(None)
        assert (p.df.type == "ReLU").sum() == count
        return next(lines)

    python_lines(1)
    small, medium, large = map(python_lines, (300, 600, 900))
    assert large - medium < 1.1 * (medium - small)
