"""The table's shape and its times."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.profiler import record_function
from torch.utils.data import DataLoader

import nbprof
from nbprof.capture.modules import weights
from nbprof.capture.session import Capture
from nbprof.model import schema
from tests.support.checks import assert_adds_up, rows
from tests.support.models import Does, Sleeper, calls, mlp, noted


def test_columns_names_and_shapes():
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU())
    with nbprof.profile() as p:
        model(torch.ones(2, 4))
    assert_adds_up(p)
    assert list(p.df) == list(schema.TABLE)
    assert list(p.details) == list(schema.DETAILS)
    assert p.df.path.tolist() == ["(cell)", "model", "model.0", "model.1"]
    linear = rows(p).loc["model.0"]
    assert (linear["name"], linear.type, linear.depth) == ("0", "Linear", 2)
    assert (linear.input_shapes, linear.output_shapes) == ("[2, 4]", "[2, 6]")
    assert (linear.params, linear.param_bytes) == (30, 120)
    details = p.details.iloc[2]
    assert details.extra_repr == model[0].extra_repr()
    assert details.source_line == nn.Linear.forward.__code__.co_firstlineno
    assert p.env["torch"] == torch.__version__
    assert p.env["threads"] == torch.get_num_threads()


def test_planted_sleeps_are_reported_within_five_percent_plus_two_ms():
    model = nn.Sequential(Sleeper(60, 20), nn.Sequential(Sleeper(10, 80)), Sleeper(30, 0))
    x = torch.ones(4, requires_grad=True)
    model(x).sum().backward(torch.ones(()))
    sleepers = {f"model.{n}": m for n, m in model.named_modules() if isinstance(m, Sleeper)}
    # The system can stall any one run, but cannot make a wrong attribution right.
    for _ in range(4):
        for sleeper in sleepers.values():
            sleeper.slept.clear()
        with nbprof.profile() as p:
            model(x).sum().backward()
        errors = [
            abs(rows(p).loc[path, column] - sleeper.slept[phase]) - 0.05 * sleeper.slept[phase]
            for path, sleeper in sleepers.items()
            for phase, column in (("forward", "cpu_fwd_ms"), ("backward", "cpu_bwd_ms"))
        ]
        if max(errors) <= 2:
            break
    assert max(errors) <= 2
    assert_adds_up(p)


def test_forward_times_are_exact(fake_clock):
    def forward(self, x):
        fake_clock.spend(2)
        return self.b(self.a(self.a(x)))

    model = Does(forward, a=fake_clock.layer(5), b=nn.Sequential(fake_clock.layer(20)))
    with nbprof.profile() as p:
        fake_clock.spend(30)
        model(None)
    assert_adds_up(p)
    assert p.df.cpu_ms.tolist() == pytest.approx([62, 32, 10, 20, 20])
    assert p.df.cpu_self_ms.tolist() == pytest.approx([30, 2, 10, 0, 20], abs=1e-5)
    assert p.summary.wall_ms == pytest.approx(62)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_what_is_not_measured_is_missing_with_a_reason():
    with nbprof.profile(memory=False) as p:
        mlp()(torch.ones(8))
    unmeasured = [c for c in p.df if c.startswith("cuda") or c in schema.MEMORY_COLUMNS]
    assert p.df[[*unmeasured, "flops"]].isna().all().all()
    assert noted(p, "No CUDA GPU") and noted(p, "--no-memory") and noted(p, "--ops")


def test_optimizer_loader_and_sections_stand_beside_the_model():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(torch.ones(12, 8), batch_size=4)
    with nbprof.profile() as p:
        for batch in loader:
            with record_function("step"), record_function("forward"):
                loss = model(batch).sum()
            loss.backward()
            optimizer.step()
    assert_adds_up(p)
    found = rows(p).loc[["loader", "step", "step/forward", "model", "SGD.step"]]
    assert found.kind.tolist() == ["data", "section", "section", "module", "optimizer"]
    assert found.calls.tolist() == [3] * 5
    assert found.depth.tolist() == [1, 1, 2, 1, 1]
    assert p.summary.steps == 3


def test_a_decorated_function_may_call_itself():
    @record_function("descend")
    def descend(depth):
        return depth and descend(depth - 1)

    with nbprof.profile() as p:
        descend(1)
        with record_function("after"):
            pass
    assert p.df.path.tolist() == ["(cell)", "descend", "descend/descend", "after"]


def test_a_closure_keeps_the_model_out_of_the_optimizer(fake_clock):
    model = nn.Sequential(nn.Linear(4, 4), fake_clock.layer(30))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with nbprof.profile() as p:
        optimizer.step(lambda: model(torch.ones(4)))
    assert rows(p).loc["model", "parent"] == "(cell)"
    assert rows(p).cpu_ms[["model", "SGD.step"]].tolist() == pytest.approx([30, 0], abs=1e-5)
    assert p.details.set_index("path").span_ms["SGD.step"] == pytest.approx(30)


def test_sections_may_close_out_of_order_or_not_at_all():
    capture = Capture()
    with capture as p:
        a, b = capture.open_section("a"), capture.open_section("b")
        capture.close_section(a)
        capture.close_section(b)
        capture.open_section("c")
    assert_adds_up(p)
    assert p.df.path.tolist() == ["(cell)", "a", "a/b", "c"]


def test_given_models_limit_the_tree():
    wanted, other, idle = mlp(), mlp(), mlp()
    wrapper = Does(lambda self, x: self.wanted(x), wanted=wanted)
    with nbprof.profile(wanted, idle) as p:
        other(wrapper(torch.ones(8)))
    assert set(calls(p)) == {"wanted", "wanted.0", "wanted.1", "wanted.2"}
    assert rows(p).kind["idle"] == "uncalled"
    assert noted(p, "No module ran in idle")


def test_a_given_part_keeps_its_full_name():
    model = Does(lambda self, x: self.encoder(x), encoder=nn.Linear(8, 8))
    with nbprof.profile(model.encoder) as p:
        model(torch.ones(8))
    assert calls(p) == {"model.encoder": 1}


def test_a_cell_without_modules_says_so():
    with nbprof.profile() as p:
        torch.ones(3).sum()
    assert p.df.path.tolist() == ["(cell)"]
    assert noted(p, "No module ran")


def test_misuse_gets_a_clear_error():
    with pytest.raises(nbprof.ProfileError, match="not a str"):
        nbprof.profile("model")
    capture = nbprof.profile()
    with capture as p, pytest.raises(nbprof.ProfileError, match="not ready"):
        p.df  # noqa: B018
    with pytest.raises(nbprof.ProfileError, match="records once"):
        capture.start()


@pytest.mark.parametrize(("ms", "warned"), [(0.001, True), (10, False)])
def test_tiny_modules_get_an_overhead_note_and_slow_ones_do_not(ms, warned, fake_clock):
    layer = fake_clock.layer(ms)
    with nbprof.profile() as p:
        for _ in range(200):
            fake_clock.spend(ms)  # The estimate is at most the caller's own time.
            layer(None)
    assert 0 < p.summary.overhead_ms <= p.summary.wall_ms
    assert noted(p, "overhead") == warned


@pytest.mark.parametrize("device", ["mps", "xpu", "cuda"])
def test_a_model_on_a_device_that_reports_nothing(device, monkeypatch):
    monkeypatch.setattr(weights, "of_module", lambda *_: [(1, 1, (0, 4, ()), device, None)])
    with nbprof.profile() as p:
        mlp()(torch.ones(8))
    assert p.df.filter(like="cuda").isna().all().all()
    assert noted(p, "no kernel was reported" if device != "mps" else "on MPS")
    assert noted(p, device.upper())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a process that has not started CUDA")
def test_a_profile_on_the_cpu_asks_nothing_of_cuda(monkeypatch, flush_always):
    asked = []
    for name in ("is_available", "device_count", "_lazy_init", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *args, name=name: asked.append(name))
    monkeypatch.setattr(torch._C._autograd, "_supported_activities", lambda: asked.append("them"))
    flush_always()
    with nbprof.profile() as p:
        mlp()(torch.ones(8)).sum().backward()
    assert not asked and not torch.cuda.is_initialized() and len(p.df) == 5


def test_profiling_is_silent_and_imports_no_ui_package():
    code = """
import sys, torch, nbprof
old = torch.ones(1000)
with nbprof.profile(ops=True) as p:
    del old
    torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
str(p), p.findings
print(sorted({"IPython", "ipywidgets", "anywidget", "plotly"} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")
