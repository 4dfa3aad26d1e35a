"""`nbprof check` passes where nbprof is right, and fails where it is not."""

import subprocess
import sys

import pytest
import torch

import nbprof
from nbprof import selfcheck
from nbprof.attribution.backward_owners import BackwardOwners
from nbprof.cli import main

# As on a server with a checkout, and only the packages that docs/gpu.md names.
BARE = """
import runpy, sys
for name in "msgspec IPython ipywidgets anywidget plotly traitlets bs4".split():
    sys.modules[name] = None
import nbprof, torch
with nbprof.profile() as p:
    torch.nn.ReLU()(torch.ones(1))
assert "ReLU" in str(p)
sys.argv[1:] = ["check"]
runpy.run_module("nbprof", run_name="__main__")
"""


def failures(outcomes):
    """Overhead is left out: it is a matter of speed, which a busy machine can fail."""
    return [o.name for o in outcomes if o.verdict == "FAIL" and "overhead" not in o.name]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_notebook_or_file_packages_it_checks_the_host_and_names_what_it_skipped():
    done = subprocess.run([sys.executable, "-c", BARE], capture_output=True, text=True)
    lines = done.stdout.splitlines()
    failed = [line for line in lines if line.endswith("FAIL")]
    assert done.returncode == bool(failed) and all("overhead" in line for line in failed), done
    assert f"torch   {torch.__version__}" in done.stdout
    assert sum(line.endswith("pass") for line in lines) + len(failed) == 9
    assert sum(line.endswith("skipped") for line in lines) == len(selfcheck.GPU_CHECKS)
    assert "No CUDA or ROCm GPU is available." in lines


def test_a_wrong_attribution_exits_with_1(monkeypatch, capsys):
    monkeypatch.setattr(selfcheck, "HOST_CHECKS", {"Host times": selfcheck.host.times})
    monkeypatch.setattr(selfcheck, "GPU_CHECKS", {})
    monkeypatch.setattr(selfcheck.host, "ATTEMPTS", 1)
    monkeypatch.setattr(BackwardOwners, "rows_of", lambda self, nodes, threads: 0)
    assert main(["check"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-1] for line in lines if line.startswith("Host backward")] == ["FAIL"] * 2


def test_an_error_is_a_failure_and_the_users_state_is_kept(monkeypatch, capsys):
    checks = {"Broken": lambda: 1 / 0, "Results": selfcheck.HOST_CHECKS["Host results"]}
    monkeypatch.setattr(selfcheck, "HOST_CHECKS", checks)
    monkeypatch.setattr(selfcheck, "GPU_CHECKS", {})
    random = torch.get_rng_state()
    with torch.inference_mode():
        report = nbprof.check()
    assert not report and [outcome.verdict for outcome in report.outcomes] == ["FAIL", "pass"]
    assert capsys.readouterr().out == f"{report}\n" and "division by zero" in str(report)
    assert torch.equal(random, torch.get_rng_state())


@pytest.mark.gpu
@pytest.mark.parametrize("name", selfcheck.GPU_CHECKS)
def test_the_gpu_checks_pass(name, monkeypatch):
    if "Simulated" in torch.cuda.get_device_properties(0).name:
        # It has none of CUDA's own rules for attention and autocast.
        monkeypatch.setitem(selfcheck.dry.STEPS, "cuda", selfcheck.dry.STEPS["cpu"])
        monkeypatch.setattr(selfcheck.gpu, "IDLE_GAPS_S", (0, 0))
    outcomes = list(selfcheck.GPU_CHECKS[name]())
    assert outcomes and not failures(outcomes), outcomes


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("name", "fault", "value"),
    [
        ("Launch counts", "loses_first", 2000),
        ("Kernel times", "loses_first", 2000),
        ("GPU memory", "reports_blocks", False),
    ],
)
def test_the_gpu_checks_fail_on_a_faulty_gpu(name, fault, value, gpu, monkeypatch):
    monkeypatch.setattr(selfcheck.gpu, "IDLE_GAPS_S", (0,))
    monkeypatch.setattr(selfcheck.gpu, "ATTEMPTS", 1)
    monkeypatch.setattr("nbprof.capture.backend.kineto.device_work.DeviceWork._most_lost", 0)
    setattr(gpu, fault, value)
    outcomes = list(selfcheck.GPU_CHECKS[name]())
    assert len(failures(outcomes)) == len(outcomes) > 0 and outcomes[0].notes
