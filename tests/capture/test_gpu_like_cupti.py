"""How real GPUs and their tracer behave: backlogs, full queues, thread handles and failures."""

import threading
import time

import pytest
import torch
from torch import nn

import nbprof
from nbprof.capture import limits
from nbprof.capture.backend import accelerators
from nbprof.capture.gpu import source
from tests.support.checks import assert_adds_up, rows
from tests.support.models import Does, mlp, noted

pytestmark = pytest.mark.simulated_gpu
MS = 1_000_000


def launching(gpu, count=1, ns=1_000):
    return Does(lambda self, x=None: [gpu.launch(ns=ns) for _ in range(count)])


def on_a_new_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()
    time.sleep(0.002)  # The C library frees the handle a moment after `join` returns.
    return thread.ident


def train(model, count, **options):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1)
    with nbprof.profile(model, **options) as p:
        for _ in range(count):
            model()
            optimizer.step()
    return p


@pytest.mark.parametrize(("steps", "wanted"), [(slice(2, 5), [2, 3, 4]), (5, [5]), (0, [0])])
def test_the_wanted_steps_are_recorded_however_far_behind_the_gpu_is(
    gpu, monkeypatch, steps, wanted
):
    monkeypatch.setattr(source, "PAUSE_PATIENCE_S", 0.001)
    p = train(launching(gpu, ns=60 * MS), 7, steps=steps)
    assert_adds_up(p)
    assert p.steps.step[p.steps.cuda_ms.notna()].tolist() == wanted
    assert p.steps.cuda_ms.dropna().tolist() == [60] * len(wanted)
    assert rows(p).loc["model", ["calls", "cuda_ms"]].tolist() == [len(wanted), 60 * len(wanted)]


def test_in_a_job_the_wanted_steps_are_cut_out_even_if_the_gpu_never_finishes(gpu, monkeypatch):
    monkeypatch.setattr(source, "JOB_PATIENCE_S", 0.01)
    monkeypatch.setattr(source.devices, "place_in_job", lambda: (0, 2))
    gpu.peer_has_sent.clear()
    p = train(launching(gpu), 7, steps=slice(2, 5))
    assert p.summary.steps == rows(p).calls["model"] == p.details.launches[0] == 3


@pytest.mark.parametrize("reported", [False, True])
def test_a_full_queue_is_not_blamed_on_the_row_that_met_it(gpu, tmp_path, reported):
    class Light(torch.optim.Optimizer):
        def step(self):
            for _ in range(40):
                gpu.launch()

    model, optimizer = launching(gpu, 20, 3 * MS), Light([torch.ones(1)], {})

    def loop():
        for _ in range(6):
            model()
            optimizer.step()

    gpu.queue_size, gpu.reports_full_queue = 32, reported
    with nbprof.profile() as p:
        loop()
    with torch.profiler.profile() as theirs:
        loop()
    theirs.export_chrome_trace(str(tmp_path / "trace.json"))
    for profile in (p, nbprof.load(tmp_path / "trace.json")):
        row = profile.df.join(profile.details[["syncs", "sync_ms"]]).query("kind == 'optimizer'")
        cpu_ms, sync_ms, syncs = row[["cpu_ms", "sync_ms", "syncs"]].iloc[0]
        assert cpu_ms > 200 and syncs == 0
        assert 0.8 * cpu_ms < sync_ms <= cpu_ms if reported else sync_ms == 0
        assert not {"optimizer", "synchronisation"} & {found.rule for found in profile.findings}


@pytest.mark.parametrize("flushing", [False, True])
def test_a_launch_belongs_to_the_thread_that_held_the_handle_then(gpu, flushing):
    layers, handles = nn.Sequential(*[launching(gpu) for _ in range(3)]), []
    model = Does(lambda self: handles.append(on_a_new_thread(lambda: self.net(None))), net=layers)
    capture = nbprof.profile(model)
    with capture as p:
        for step in range(10):
            model()
            if flushing and step % 3 == 0:
                capture.flush()
    assert len(set(handles)) < 10
    assert p.details.launches[p.df.calls == 10].tolist()[-3:] == [10] * 3


def test_a_profile_on_a_thread_whose_handle_an_earlier_profiles_thread_had(gpu):
    model, launches = launching(gpu, 3), []

    def profile():
        with nbprof.profile() as p:
            torch.ones(4)
            model()
        launches.append(p.details.launches[1])

    handles = [on_a_new_thread(profile) for _ in range(4)]
    assert len(set(handles)) < 4 and launches == [3] * 4


@pytest.mark.parametrize("flushing", [False, True])
def test_a_device_side_assert_keeps_the_profile_and_later_ones_start(gpu, flush_always, flushing):
    def fail(self, x):
        gpu.failed = True
        return x

    if flushing:
        flush_always()
    model = nn.Sequential(nn.ReLU(), Does(fail), nn.Identity(), nn.Tanh())
    x = torch.ones(128, device="cuda")
    with pytest.raises(RuntimeError, match="device-side assert"), nbprof.profile() as p:
        model(x)
    assert p.summary.failure.path == "model.3"
    assert rows(p).loc["model.0", ["cuda_ms", "cuda_alloc_bytes"]].tolist() == [0.001, 512]
    assert p.env["devices"][1]["name"] == "Simulated GPU" and noted(p, "cuda:0 failed")

    host = mlp()
    with nbprof.profile(ops=True) as later:
        host(torch.ones(2, 8)).sum().backward()
    assert_adds_up(later)
    assert later.df.cuda_ms.isna().all() and not noted(later, "failed")
    assert later.roofline().bound.notna().any()


def test_a_coarse_unix_clock_leaves_the_throwaways_out(gpu, monkeypatch):
    exact, tick = time.time_ns, 15_625_000
    monkeypatch.setattr(time, "time_ns", lambda: exact() // tick * tick)
    model = launching(gpu, 3)
    for _ in range(4):
        with nbprof.profile() as p:
            model()
        assert p.details.launches[0] == 3


def test_the_limits_are_those_of_the_cells_tf32_setting(gpu, monkeypatch):
    monkeypatch.setattr(limits, "_SIDES", (128,))
    monkeypatch.setattr("tests.support.simulated_gpu.NS_PER_FLOP", 20)
    limits._measured.cache_clear()
    model, x, profiles = nn.Linear(8, 8).cuda(), torch.ones(8, 8, device="cuda"), []
    matmul = torch.backends.cuda.matmul
    for allowed in (True, False):
        matmul.allow_tf32 = allowed
        with nbprof.profile(ops=True) as p:
            model(x)
        profiles.append(p)
    fast, slow = (p.roofline(bandwidth=1e12).attrs["limits"]["cuda float32"] for p in profiles)
    assert fast / slow == pytest.approx(8, rel=0.1) and not matmul.allow_tf32
    limits._measured.cache_clear()


def test_the_bandwidths_buffer_is_far_larger_than_the_cache(gpu, monkeypatch):
    monkeypatch.setattr(limits, "_BUFFER_BYTES", 2**20)
    gpu.cache_bytes, before = 2**21, gpu.allocated
    (device,) = accelerators.in_use()
    limits._bandwidth(device)
    # The two halves are gone through in turn, and each pushes the other out several times over.
    assert (gpu.peak - before) / 2 >= 4 * gpu.cache_bytes
