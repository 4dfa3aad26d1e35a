"""MPS, XPU and other backends, on the simulated device without what makes it pass for CUDA."""

import os
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbprof
from nbprof import selfcheck
from nbprof.capture.backend import accelerators
from nbprof.model.completeness import CannotCheck
from nbprof.ui import packing
from nbprof.ui.view_model import ViewModel
from tests.support.checks import assert_adds_up, rows
from tests.support.models import Does, mlp, noted

if not os.environ.get("SIMULATE_WITHOUT_CUDA"):
    pytest.skip("test_simulated_gpu.py runs it in a process of its own", allow_module_level=True)

from tests.support import simulated_gpu
from tests.support.simulated_gpu import gpu, other_devices

MS, MIB = 1_000_000, 2**20
PLANTED = {"model.0": (40, 80), "model.1": (90, 30), "model.2": (30, 50)}
PLANTED_MS = [ms for times in PLANTED.values() for ms in times]
untraced = pytest.mark.parametrize("device", ["simulated", "mps"], indirect=True)
on_mps = pytest.mark.parametrize("device", ["mps"], indirect=True)
on_xpu = pytest.mark.parametrize("device", ["xpu"], indirect=True)


@pytest.fixture(params=["simulated", "mps", "xpu"])
def device(request):
    with other_devices.appearing_as(request.param):
        yield request.param


class Queue(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward_ms, backward_ms):
        ctx.ms, result = backward_ms, x.clone()
        gpu.launch(ns=forward_ms * MS)
        return result

    @staticmethod
    def backward(ctx, gradient):
        gpu.launch(ns=ctx.ms * MS)
        return gradient, None, None


def queues(forward_ms, backward_ms=0):
    return Does(lambda self, x: Queue.apply(x, forward_ms, backward_ms))


def planted(device):
    model = nn.Sequential(*(queues(*times) for times in PLANTED.values()))
    return model, torch.ones(8, device=device, requires_grad=True)


def assert_within_5_percent(measure, expected):
    """A wait ends late on a busy machine, so each figure has a few runs in which to be right."""
    right = np.zeros(len(expected), dtype=bool)
    for _ in range(6):
        right |= np.isclose(found := measure(), expected, rtol=0.05)
        if right.all():
            return
    pytest.fail(f"{found} for {expected}")


def layer_times(p):
    assert_adds_up(p)
    return rows(p).loc[list(PLANTED), ["cuda_fwd_ms", "cuda_bwd_ms"]].to_numpy().ravel().tolist()


@pytest.mark.parametrize("options", [{}, {"ops": True, "lines": True}])
def test_each_layers_time_lands_on_its_row(device, options, tmp_path):
    model, x = planted(device)

    def measure():
        gpu.launch(ns=50 * MS)  # An earlier cell's.
        with nbprof.profile(**options) as p:
            time.sleep(0.03)  # Preparing a batch.
            torch.autograd.grad(model(x).sum(), x)
        profiles.append(p)
        return [*layer_times(p), p.df.cuda_ms[0]]

    profiles = []
    assert_within_5_percent(measure, [*PLANTED_MS, sum(PLANTED_MS)])
    p = profiles[-1]
    p.save(tmp_path / "p.nbprof")
    for shown in (p, nbprof.load(tmp_path / "p.nbprof"), nbprof.compare(p, p)):
        text = str(shown) + shown.to_markdown()
        assert device.upper() in text and "CUDA" not in text
        assert ("overlap lost, peaks sampled" in text) == (device != "xpu")
    assert list(p.summary.gpu_busy_ms) == [f"{device}:0"] and "CUDA" not in " ".join(p.notes)
    assert packing.table(ViewModel(p._data()))["views"]["cuda"]["label"] == device.upper()
    assert p.env["devices"][1]["device"] == f"{device}:0"


@on_mps
def test_only_the_wanted_steps_lose_their_overlap(device, flush_always):
    model, x = planted(device)
    optimizer = torch.optim.SGD([x], lr=0.1)
    flush_always()

    def measure():
        with nbprof.profile(model, steps=slice(5, 6)) as p:
            for step in range(6):
                model(x).sum().backward() if step >= 4 else queues(1)(x).sum().backward()
                optimizer.step()
        return layer_times(p)

    assert_within_5_percent(measure, PLANTED_MS)


@on_mps
@pytest.mark.parametrize("reentrant", [False, True])
def test_sections_optimizers_lines_and_recomputation_get_their_own_work(
    device, reentrant, monkeypatch
):
    monkeypatch.setattr(simulated_gpu, "NS_PER_FLOP", MS / 2)
    wide, narrow = torch.ones(1, 50, device=device), torch.ones(1, 25, device=device)

    class Slow(torch.optim.Optimizer):
        def step(self):
            gpu.launch(ns=30 * MS)

    model = Does(
        lambda self, x: checkpoint(self.a, x, use_reentrant=reentrant),
        a=nn.Sequential(queues(30, 40), nn.Sigmoid()),
    )
    x = torch.ones(8, device=device, requires_grad=True)

    def measure():
        with nbprof.profile(model, lines=True) as p:
            model(x).sum().backward()
            with torch.profiler.record_function("metrics"):
                wide @ wide.T
                narrow @ narrow.T
            Slow([x], {}).step()
        assert_adds_up(p)
        by_kind = dict(zip(p.df.kind, p.df.cuda_ms, strict=True))
        line = p.lines.cuda_fwd_ms[p.lines.source.str.contains("wide @", na=False)].sum()
        return by_kind["section"], by_kind["optimizer"], rows(p).cuda_bwd_ms["model.a.0"], line

    assert_within_5_percent(measure, [75, 30, 70, 50])


@untraced
def test_memory_is_sampled_and_what_needs_owners_is_refused(device):
    model = nn.Sequential(nn.Linear(8, 8), *(nn.Sigmoid() for _ in range(3))).to(device)
    x = torch.ones(MIB // 32, 8, device=device)
    with nbprof.profile() as p:
        output = model(x)
    assert p.df.cuda_peak_bytes.tolist() == [3 * MIB] * 2 + [MIB] * 4
    assert p.df.cuda_alloc_bytes[0] - p.df.cuda_freed_bytes[0] == 3 * output.nbytes
    assert p.df[["cuda_at_peak_bytes", "cuda_held_bytes"]].isna().all().all()
    assert p.details.launches.isna().all() and noted(p, "dry run")
    assert p.summary.memory["cuda"].parameter_bytes == 72 * 4
    for question in (p.forecast, lambda: p.fit("1 GiB")):
        with pytest.raises(nbprof.ProfileError, match=f"{device.upper()}.*dry run"):
            question()
    with nbprof.profile() as less, torch.no_grad():
        model(x)
    change = nbprof.compare(less, p)
    assert noted(change, f"{device.upper()} peak of")
    with pytest.raises(AssertionError, match=f"{device.upper()} peak memory"):
        change.check(peak=0.1)


@on_mps
def test_a_leak_is_found_and_no_row_is_blamed(device):
    model, kept = nn.Sequential(nn.Sigmoid(), nn.Tanh()), []
    x = torch.ones(MIB // 4, device=device)
    with nbprof.profile() as p:
        kept += [model(x) for _ in range(8)]
    (found,) = (finding for finding in p.findings if finding.rule == "memory_growth")
    assert found.path == "(cell)" and found.evidence == "1.00 MiB more stays alive per step."


@on_mps
def test_running_out_of_memory_names_the_row_and_the_level(device):
    model = nn.Sequential(*(nn.Sigmoid() for _ in range(5)))
    x = torch.ones(MIB // 4, device=device, requires_grad=True)
    gpu.capacity = gpu.allocated + 3 * MIB
    with pytest.raises(RuntimeError, match="out of memory"), nbprof.profile() as p:
        model(x)
    assert p.summary.failure.out_of_memory and p.summary.failure.path == "model.3"
    assert p.df.cuda_peak_bytes[0] == 3 * MIB and noted(p, "1.00 MiB of mps:0's 16.0 GiB")


@on_mps
def test_an_error_that_a_wait_meets_reaches_the_user(device, monkeypatch):
    errors = []

    def wait():
        if errors:
            raise errors.pop()

    monkeypatch.setattr(torch.mps, "synchronize", wait)
    model, x = nn.Identity(), torch.ones(1, device=device)
    with pytest.raises(IndexError), nbprof.profile():
        model(x)
        with torch.profiler.record_function("lookup"):
            errors.append(IndexError("out of range"))
        model(x)


@on_mps
def test_training_is_unchanged_and_no_hook_stays(device):
    model, x = mlp().to(device), torch.ones(4, 8, device=device)

    def gradients():
        model.zero_grad()
        (loss := model(x).sum()).backward(retain_graph=True)
        return loss, [p.grad.cpu() for p in model.parameters()]

    gpu.launched.clear()
    _, plain = gradients()
    launched, gpu.launched = gpu.launched, []
    with nbprof.profile():
        loss, profiled = gradients()
    assert all(map(torch.equal, plain, profiled)) and gpu.launched == launched
    gpu.launch(ns=100 * MS)
    loss.backward()
    assert gpu.free_at > time.time_ns()


@on_mps
def test_a_model_on_the_cpu_is_not_waited_for(device):
    kept = torch.ones(8, device=device)  # noqa: F841
    with nbprof.profile() as p:
        mlp()(torch.ones(2, 8))
    assert p.df.cuda_ms.isna().all() and "overlap" not in str(p) and len(p.env["devices"]) == 1


@pytest.mark.parametrize("device", ["simulated"], indirect=True)
def test_what_a_backend_cannot_tell_is_missing(device, monkeypatch):
    model = Does(lambda self, x: time.sleep(0.03) or x, unused=nn.ReLU())
    x = torch.ones(8, device=device)
    monkeypatch.delattr(torch.simulated, "memory_allocated")
    with nbprof.profile() as p:
        model(x)
    assert p.df.cuda_ms.notna().all() and p.df.cuda_peak_bytes.isna().all()
    assert noted(p, "does not tell its allocated bytes") and p.findings

    other_devices.can_be_waited_for(False)
    with nbprof.profile() as p:
        model(x)
    assert p.df.cuda_ms.isna().all() and "SIMULATED not measured" in str(p) and not p.findings
    with pytest.raises(nbprof.ProfileError, match="SIMULATED"):
        p.forecast()
    for limit in ("time", "peak"):
        with pytest.raises(CannotCheck, match=f"no SIMULATED {limit}"):
            nbprof.compare(p, p).check(**{limit: 0.1})


@pytest.mark.parametrize("device", ["mps", "xpu"], indirect=True)
def test_the_roofline_uses_the_devices_time(device, monkeypatch):
    monkeypatch.setattr(simulated_gpu, "NS_PER_FLOP", 100)
    model, x = nn.Linear(64, 64).to(device), torch.ones(64, 64, device=device)

    def measure():
        with nbprof.profile(ops=True) as p:
            model(x)
        found = p.roofline(peak_flops=2e7, bandwidth=1e12).iloc[1]
        assert found.bound == "compute"
        return [found.efficiency]

    assert_within_5_percent(measure, [0.5])


@on_xpu
def test_an_xpu_has_all_that_cuda_has_live_and_in_a_trace(device, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid(), Does(lambda self, x: x.sum()))
    model, x = model.to(device), torch.ones(MIB // 32, 8, device=device)

    def step():
        model.zero_grad()
        model(x).backward()
        gpu.launch(lost=True)
        torch.xpu.synchronize()

    step()
    model.zero_grad()
    gpu.launched.clear()
    torch.xpu.reset_peak_memory_stats()
    before = torch.xpu.memory_allocated()
    with nbprof.profile() as p:
        step()
    count, peak = len(gpu.launched) - 1, torch.xpu.max_memory_allocated() - before
    model.zero_grad()
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.XPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as theirs:
        step()
    theirs.export_chrome_trace(str(tmp_path / "trace.json"))
    trace = nbprof.load(tmp_path / "trace.json")
    for found in (p, trace):
        assert_adds_up(found)
        assert (found.details.launches[0], found.df.cuda_peak_bytes[0]) == (count, peak)
        assert found.details.syncs[0] >= 1 and "XPU" in str(found) and "CUDA" not in str(found)
    assert rows(p).cuda_held_bytes["model.1"] == MIB and noted(p, "1 in (cell)")
    assert p.summary.memory["cuda"].parameter_bytes == 72 * 4
    assert p.forecast(batch=2).peak_bytes == pytest.approx(2 * peak, rel=0.01)
    assert "XPU's context" in str(p.fit()) and "16.0 GiB" in str(p.fit())


@pytest.mark.parametrize("device", ["mps", "xpu"], indirect=True)
def test_the_self_check_covers_the_device_that_is_present(device, monkeypatch):
    monkeypatch.setattr(simulated_gpu, "NS_PER_FLOP", 4 if device != "xpu" else 0.2)
    monkeypatch.setattr(selfcheck.gpu, "IDLE_GAPS_S", (0,))
    kind = accelerators.present()
    assert kind.type == device
    for name, function in selfcheck.device_checks(kind).items():
        # The first is a matter of speed, and Inductor has no backend for a simulated device.
        if not name.endswith(("overhead", "Compiled kernels")):
            outcomes = [outcome[:4] for outcome in function()]
            assert {outcome[3] for outcome in outcomes} == {"pass"}, outcomes
