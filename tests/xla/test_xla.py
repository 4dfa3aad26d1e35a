"""On real torch_xla. scripts/test-xla makes its environment and runs this."""

import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import nbprof
from nbprof.capture.backend import accelerators
from nbprof.model.completeness import CannotCheck
from nbprof.ui.charts import steps
from nbprof.ui.view_model import ViewModel
from tests.support.checks import assert_adds_up
from tests.support.models import mlp, noted

torch_xla = pytest.importorskip("torch_xla", reason="scripts/test-xla runs it")
metrics = pytest.importorskip("torch_xla.debug.metrics")


class Training:
    def __init__(self, width=64):
        self.width, self.model = width, mlp(width).to("xla")
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        torch_xla.sync(wait=True)

    def run(self, sizes, prepare_s=0.0):
        for size in sizes:
            time.sleep(prepare_s)
            x = torch.ones(size, self.width).to("xla")
            self.optimizer.zero_grad()
            self.model(x).mean().backward()
            self.optimizer.step()
            torch_xla.sync()
        accelerators.XLA.wait(0)


def execution_ms(count):
    return [ns / 1e6 for _, ns in metrics.metric_data("ExecuteTime")[2][-count:]]


@pytest.mark.parametrize("options", [{}, {"steps": slice(2, 4)}, {"ops": True, "lines": True}])
def test_each_step_has_the_time_of_its_own_graph(options, tmp_path):
    training, sizes = Training(512), [8, 8, 4096, 8, 8]
    training.run(sizes)
    counters = lambda: [metrics.counter_value(n) for n in ("CachedCompile", "UncachedCompile")]  # noqa: E731
    before = counters()
    with nbprof.profile(**options) as p:
        training.run(sizes)
    assert counters() == [before[0] + len(sizes), before[1]]
    # torch_xla's own figure includes any wait for the graph before, which nbprof leaves out.
    theirs = execution_ms(5)
    assert (p.steps.cuda_ms <= [ms + 1e-6 for ms in theirs]).all()
    assert p.steps.cuda_ms[2] == pytest.approx(theirs[2], abs=theirs[1] + 0.05 * theirs[2])
    assert p.steps.cuda_ms.idxmax() == 2 and p.compiles.empty
    assert_adds_up(p)
    assert p.df.cuda_ms.isna().all() and p.df.param_bytes[0] == 2 * 513 * 512 * 4
    p.save(tmp_path / "p.nbprof")
    for shown in (p, nbprof.load(tmp_path / "p.nbprof"), p.select(steps=2)):
        assert "rows show tracing" in str(shown) and "CUDA" not in str(shown)
        assert shown.steps.cuda_ms.max() == p.steps.cuda_ms[2]
    assert p.select(steps=2).summary.gpu_busy_ms == {"xla": p.steps.cuda_ms[2]}
    with pytest.raises(nbprof.ProfileError, match="XLA"):
        p.forecast()
    with pytest.raises(CannotCheck, match="no XLA peak memory"):
        p.check(peak="1 GiB")
    with pytest.raises(CannotCheck, match="no XLA peak memory"):
        nbprof.compare(p, p).check(peak=0.1)
    nbprof.compare(p, p).check(time=0.1)


def test_changing_shapes_raise_recompilation_and_padding_ends_it():
    training = Training(48)
    with nbprof.profile() as p:
        training.run([3, 3, 5, 7, 3, 9])
    assert p.compiles.kind.tolist() == ["compile", *["recompile"] * 3]
    assert [reason.split()[1] for reason in p.compiles.reason] == ["0", "2", "3", "5"]
    assert len(p.select(steps=3).compiles) == 1
    assert [(f.rule, f.action[:3]) for f in p.findings] == [("recompilation", "Pad")]
    with nbprof.profile() as padded:
        training.run([9] * 6)
    assert padded.compiles.empty and not padded.findings


def test_the_host_is_not_blamed_for_the_devices_time():
    training = Training(512)
    training.run([4096])
    with nbprof.profile() as p:
        training.run([4096] * 6, prepare_s=0.002)
    assert not p.findings and "XLA busy" in str(p)
    drawn = steps.chart(ViewModel(p._data()), "cpu")["data"]
    (line,) = (trace["y"] for trace in drawn if trace.get("name") == "on XLA")
    assert line == pytest.approx(p.steps.cuda_ms.tolist())


def test_a_result_that_is_read_back_counts_for_its_own_step():
    model = nn.Linear(256, 256).to("xla")
    batches = [torch.ones(size, 256).to("xla") for size in (4, 8192, 4)]
    torch_xla.sync(wait=True)
    with nbprof.profile() as p, torch.no_grad():
        for x in batches:
            model(x).tanh().sum().item()
    assert p.steps.cuda_ms.tolist() == pytest.approx(execution_ms(3))


def test_a_long_run_outlasts_the_samples_that_torch_xla_keeps():
    model, x = nn.ReLU(), torch.ones(4).to("xla")
    with nbprof.profile() as p:
        for _ in range(1200):
            x = model(x)
            torch_xla.sync()
    assert (p.steps.cuda_ms > 0).all() and p.steps.steps.sum() == 1200


def test_times_that_are_not_known_are_missing():
    training = Training()
    training.run([2])
    with nbprof.profile() as p:
        training.model(torch.ones(2, 64).to("xla"))
    assert p.steps.cuda_ms.isna().all() and noted(p, "No graph ran")
    with nbprof.profile() as p:
        training.run([2, 2])
        metrics.clear_all()
        training.run([2])
    assert p.steps.cuda_ms.isna().all() and noted(p, "do not list every graph")


def test_the_self_check_finds_the_device_by_itself():
    done = subprocess.run([sys.executable, "-m", "nbprof", "check"], capture_output=True, text=True)
    verdicts = [line.split()[-1] for line in done.stdout.splitlines() if line.startswith("XLA ")]
    assert verdicts == ["pass"] * 6, done.stdout + done.stderr
