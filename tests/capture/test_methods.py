"""A model's method that is called from outside it is a row under that model."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import nbprof
from nbprof.capture.session import Capture
from tests.support.checks import rows
from tests.support.loops import assert_steps_add_up

X = torch.ones(4, 8)


class Vae(nn.Module):
    def __init__(self, spend=lambda ms: None):
        super().__init__()
        self.enc, self.dec, self.spend = nn.Linear(8, 8), nn.Linear(8, 8), spend
        self.reset()

    def reset(self):
        nn.init.ones_(self.enc.bias)

    def encode(self, x):
        self.spend(30)
        return self.enc(x).exp()

    def decode(self, z):
        self.spend(2)
        return self.dec(z)

    def forward(self, x):
        self.spend(1)
        return self.decode(self.encode(x))

    @torch.no_grad()
    def generate(self, x, count):
        for _ in range(count):
            x = self(x)
            self.spend(5)
        return x


def methods(profile):
    found = profile.df[profile.df.kind == "method"]
    return {row.path: (row.calls, round(row.cpu_ms, 3)) for row in found.itertuples()}


@pytest.mark.parametrize("steps", [None, slice(1, 3)])
def test_methods_have_their_own_time_and_modules_keep_their_paths(fake_clock, steps, tmp_path):
    vae = Vae(fake_clock.spend)
    with nbprof.profile(steps=steps) as p, torch.no_grad():
        for _ in range(6):
            vae.decode(vae.encode(X))
    assert_steps_add_up(p)
    count = 2 if steps else 6
    assert methods(p) == {"vae.encode": (count, 30 * count), "vae.decode": (count, 2 * count)}
    assert rows(p).parent[["vae.enc", "vae.encode"]].tolist() == ["vae", "vae"]
    assert rows(p).cpu_ms["vae"] == pytest.approx(32 * count)
    assert p.steps.cpu_ms.round(3).tolist() == [32] * 6
    assert "between_steps" not in [found.rule for found in p.findings]
    p.save(tmp_path / "vae.nbprof")
    assert methods(nbprof.load(tmp_path / "vae.nbprof").select(steps=1))["vae.encode"] == (1, 30)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_method_has_the_backward_memory_and_lines_of_its_own_code(device):
    vae, x = Vae().to(device), torch.ones(16, 8, device=device)
    with nbprof.profile(lines=True) as p:
        vae.encode(x).sum().backward()
    assert_steps_add_up(p)
    row = rows(p).loc["vae.encode"]
    assert row[f"{device}_bwd_ms"] > 0 and row[f"{device}_held_bytes"] == 16 * 8 * 4
    assert row.input_shapes == "[16, 8]"
    assert (
        "return self.enc(x).exp()"
        in p.lines.source[p.lines.path == "vae.encode"].str.strip().tolist()
    )


def test_only_the_outermost_method_is_a_row_and_none_in_a_modules_call(fake_clock):
    vae = Vae(fake_clock.spend)
    with nbprof.profile() as p:
        vae.forward(X), vae(X)
    assert methods(p) == {"vae.forward": (1, 33)} and rows(p).calls["vae"] == 1


def test_generate_keeps_a_step_for_each_call_of_the_model(fake_clock):
    vae = Vae(fake_clock.spend)
    with nbprof.profile() as p:
        vae.generate(X, 4)
    assert methods(p) == {"vae.generate": (1, 20)} and len(p.steps) == 4


@pytest.mark.parametrize("place", ["built", "held", "submodule", "given"])
def test_the_first_call_is_seen_wherever_the_model_is(fake_clock, place):
    class Fresh(Vae):
        def sample(self):
            self.spend(7)
            return self.dec(X)

    space = {
        "held": {"pipe": SimpleNamespace(vae=Fresh(fake_clock.spend))},
        "submodule": {"pipe": nn.ModuleDict({"vae": Fresh(fake_clock.spend)})},
    }.get(place, {})
    given = [Fresh(fake_clock.spend)] if place == "given" else []
    with Capture(given, namespace=space) as p:
        if "pipe" not in space:
            space["pipe"] = SimpleNamespace(vae=given[0] if given else Fresh(fake_clock.spend))
        space["pipe"].vae.sample()
    assert list(methods(p).values()) == [(1, 7)]


def test_a_holder_of_a_known_model_does_not_change_its_path():
    class Average(nn.Module):
        def update(self):
            pass

    net, average = nn.Linear(8, 8), Average()
    average.net = net
    with nbprof.profile() as p:
        net(X), average.update()
    assert p.df.path.tolist() == ["(cell)", "net"]


def test_nothing_is_left_on_the_model_or_its_class():
    vae = Vae(abs)
    before = dict(vars(Vae)), set(vars(vae))
    with pytest.raises(RuntimeError, match="shapes") as raised, nbprof.profile():
        kept, clone = vae.encode, pickle.loads(pickle.dumps(copy.deepcopy(vae)))
        assert Vae.encode is before[0]["encode"] and set(vars(vae)) == before[1]
        assert torch.equal(torch.fx.symbolic_trace(vae)(X), clone(X))
        vae.decode(X[:, :3])
    assert not any("nbprof/capture" in str(entry.path) for entry in raised.traceback)
    assert (dict(vars(Vae)), set(vars(vae))) == before
    assert not nn.modules.module._global_module_registration_hooks
    assert torch.equal(kept(X), vae.encode(X))


@pytest.mark.parametrize("form", ["module", "function", "method"])
@pytest.mark.parametrize("first_inside", [False, True])
def test_nothing_is_compiled_again(form, first_inside):
    torch._dynamo.reset()
    vae, graphs = Vae(), []

    def compiled():
        target = {"module": vae, "function": lambda x: vae.encode(x), "method": vae.encode}[form]
        return torch.compile(target, backend=backend, fullgraph=True)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    if not first_inside:
        (run := compiled())(X)
    with nbprof.profile() as p:
        run = compiled() if first_inside else run
        run(X), vae.decode(X), run(X)
    run(X)
    assert len(graphs) == 1 and [path.rpartition(".")[2] for path in methods(p)] == ["decode"]
