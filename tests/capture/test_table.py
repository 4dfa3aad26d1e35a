"""The table's shape and its times."""

import subprocess
import sys
import time

import pytest
import torch
from torch import nn
from torch.profiler import record_function
from torch.utils.data import DataLoader

import nbprof
from nbprof import schema
from nbprof.capture.session import Capture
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


def test_root_is_the_wall_time():
    model = Sleeper(20)
    outside = time.perf_counter()
    with nbprof.profile() as p:
        start = time.perf_counter()
        time.sleep(0.03)
        model(torch.ones(1))
        inside = time.perf_counter() - start
    outside = time.perf_counter() - outside
    assert inside <= p.df.cpu_ms[0] / 1e3 <= outside
    assert p.df.cpu_ms[0] == pytest.approx(p.summary.wall_ms)
    assert p.df.cpu_self_ms[0] >= 30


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
    found = rows(p).loc[["DataLoader", "step", "step/forward", "model", "SGD.step"]]
    assert found.kind.tolist() == ["data", "section", "section", "module", "optimizer"]
    assert found.calls.tolist() == [3] * 5
    assert found.depth.tolist() == [1, 1, 2, 1, 1]
    assert p.summary.steps == 3


def test_a_range_inside_a_module_is_part_of_the_module():
    def forward(self, x):
        with record_function("inner"):
            return self.net(x)

    model = Does(forward, net=mlp())
    with nbprof.profile() as p:
        model(torch.ones(8))
    assert "section" not in set(p.df.kind)


def test_a_decorated_function_may_call_itself():
    @record_function("descend")
    def descend(depth):
        return depth and descend(depth - 1)

    with nbprof.profile() as p:
        descend(1)
        with record_function("after"):
            pass
    assert p.df.path.tolist() == ["(cell)", "descend", "descend/descend", "after"]


def test_a_closure_keeps_the_model_out_of_the_optimizer():
    model = nn.Sequential(nn.Linear(4, 4), Sleeper(30))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with nbprof.profile() as p:
        optimizer.step(lambda: model(torch.ones(4)).sum().backward())
    assert rows(p).loc["model", "parent"] == "(cell)"
    assert rows(p).loc["model", "cpu_ms"] >= 30
    assert p.details.set_index("path").span_ms["SGD.step"] - rows(p).cpu_ms["SGD.step"] >= 30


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


def test_tiny_modules_get_an_overhead_note_and_slow_ones_do_not():
    tiny, slow = nn.Sequential(*[nn.Identity() for _ in range(2000)]), Sleeper(300)
    with nbprof.profile() as busy:
        tiny(torch.ones(1))
    with nbprof.profile() as calm:
        slow(torch.ones(1))
    for p in (busy, calm):
        assert 0 < p.summary.overhead_ms <= p.summary.wall_ms
        assert noted(p, "overhead") == (p.summary.overhead_ms > 0.1 * p.summary.wall_ms)
    assert busy.summary.overhead_ms / busy.summary.wall_ms > calm.summary.overhead_ms / 300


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
