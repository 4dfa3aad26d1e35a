"""What can go wrong on a GPU, staged on the simulated one."""

import threading

import pytest
import torch
from torch import nn

import nbprof
from nbprof.capture.backend.kineto import device_work, gpu_blocks
from nbprof.capture.gpu import source
from tests.support.checks import assert_adds_up, rows
from tests.support.models import Does, mlp, noted

pytestmark = pytest.mark.simulated_gpu
MIB = 2**20


@pytest.fixture(autouse=True)
def no_loss_so_far(monkeypatch):
    monkeypatch.setattr(device_work.DeviceWork, "_most_lost", 0)


def launching(gpu, count=1, **options):
    return Does(lambda self, x: [gpu.launch(**options) for _ in range(count)])


def test_every_kernel_of_a_training_step_is_charged_once(gpu):
    model, x = mlp(64, 256).cuda(), torch.ones(128, 64, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    gpu.reset()
    with nbprof.profile() as p:
        model(x).sum().backward()
        optimizer.step()
    assert_adds_up(p)
    theirs = [ns for name, ns in gpu.launched if name != "spin_kernel"]
    assert (p.details.launches[0], p.df.cuda_ms[0]) == (len(theirs), sum(theirs) / 1e6)
    product_ms = dict(gpu.launched)["aten.addmm.default"] / 1e6
    assert rows(p).cuda_fwd_ms[["model.0", "model.2"]].tolist() == [product_ms] * 2
    assert rows(p).cuda_bwd_ms["model.2"] == pytest.approx(2 * product_ms + 0.001)
    budget = p.summary.memory["cuda"]
    assert budget.gradient_bytes == budget.parameter_bytes == budget.optimizer_bytes / 2 > 0
    assert [note for note in p.notes if "overhead" not in note] == [p.summary.missing["flops"]]


def test_a_cell_may_be_the_first_to_use_the_gpu(gpu):
    gpu.initialised, earlier = False, gpu.allocated
    gpu.allocated = gpu.peak = 0
    with nbprof.profile() as p:
        nn.ReLU()(torch.ones(MIB // 4, device="cuda"))
    gpu.allocated += earlier
    assert (p.details.launches[0], p.df.cuda_peak_bytes[0]) == (2, 2 * MIB)
    assert not noted(p, "memory_allocated")


def test_a_lost_kernel_is_counted_and_placed_and_the_rest_stand(gpu):
    model = nn.Sequential(launching(gpu, 2000), launching(gpu, lost=True))
    with nbprof.profile() as p:
        model(None)
    assert_adds_up(p)
    assert p.df.cuda_ms[0] == 2.0
    assert noted(p, "1 of 2,001 launched kernels was never reported: 1 in model.1.")
    assert not noted(p, "again")


def test_when_no_kernel_is_reported_the_times_are_missing(gpu):
    with nbprof.profile() as p:
        launching(gpu, 3, lost=True)(None)
    assert p.df.cuda_ms.isna().all() and noted(p, "no kernel was reported")


def test_throwaways_absorb_the_loss_at_every_restart(gpu, flush_always):
    model = nn.Sequential(*[launching(gpu) for _ in range(5)])
    flush_always()
    # It grows by one for each session, and soon passes the number that nbprof starts with.
    for gpu.loses_first in range(0, 100, 10):
        with nbprof.profile() as p:
            model(None)
        assert p.details.launches.tolist() == [5, 5] + [1] * 5
        assert "spin_kernel" not in set(p.ops.op) and not noted(p, "never reported")


def test_a_gpu_restarts_less_often_than_the_host(gpu, fake_clock):
    sessions = []
    for work in (lambda: None, gpu.launch):
        model = Does(lambda self: work() or fake_clock.spend(100))  # noqa: B023
        with nbprof.profile():
            gpu.reset()
            gpu.begin_session(traced=True)
            for _ in range(300):
                model()
        sessions.append(gpu.sessions)
    assert sessions[0] >= 15 and sessions[1] == 4


def test_launches_that_a_graph_captured_are_not_lost(gpu):
    def forward(self):
        gpu.call("cudaStreamBeginCapture")
        gpu.call("cudaLaunchKernel")
        gpu.call("cudaStreamEndCapture")
        gpu.launch(ns=5_000, call="cudaGraphLaunch")

    model = Does(forward)
    with nbprof.profile() as p:
        model()
    assert rows(p).cuda_ms["model"] == 0.005 and not noted(p, "never reported")


def test_a_replayed_graph_has_no_forecast(gpu):
    def forward(self, x):
        gpu.launch(ns=5_000, call="cudaGraphLaunch")
        return x + 1

    model, x = Does(forward), torch.ones(8, device="cuda")
    with nbprof.profile() as p:
        model(x)
    assert p.summary.memory["cuda"].total_bytes is None and noted(p, "the peak leaves it out")
    with pytest.raises(nbprof.ProfileError, match="CUDA graph was replayed"):
        p.fit("1 GiB")


def test_an_allocator_that_reports_nothing_leaves_memory_missing(gpu):
    model, x = mlp().cuda(), torch.ones(2, 8, device="cuda")
    gpu.reports_blocks = False
    with nbprof.profile() as p:
        model(x)
    assert p.df.filter(regex="cuda.*bytes").isna().all().all() and "cuda" not in p.summary.memory
    assert noted(p, "cudaMallocAsync") and p.df.cuda_ms[0] > 0


def test_work_in_place_has_a_true_peak_of_zero(gpu):
    x = torch.ones(2, 8, device="cuda")
    with nbprof.profile() as p:
        nn.ReLU(inplace=True)(x)
    assert p.df.cuda_peak_bytes.tolist() == [0, 0]


@pytest.mark.parametrize(("kept", "source"), [(True, ".memory_allocated"), (False, "max_memory")])
def test_blocks_that_were_missed_get_a_note(gpu, kept, source):
    made = []

    def allocate_unseen():
        made.append(torch.ones(MIB, device="cuda"))
        kept or made.clear()

    with nbprof.profile() as p:
        torch.ones(4, device="cuda")
        worker = threading.Thread(target=allocate_unseen)
        worker.start()
        worker.join()
    assert noted(p, source) and noted(p, "4.00 MiB")
    assert torch.cuda.max_memory_allocated() >= 4 * MIB


def test_the_users_statistics_are_left_alone(gpu):
    torch.ones(MIB, device="cuda")
    before = torch.cuda.memory_stats()
    with nbprof.profile() as p:
        launching(gpu)(None)
    assert torch.cuda.memory_stats() == before and not noted(p, "memory_allocated")


def test_kernels_that_outlast_the_cell_get_a_note(gpu, fake_clock):
    with nbprof.profile() as p:
        fake_clock.spend(1)
        gpu.launch(ns=5_000_000)
    assert noted(p, "cover 5.00 ms, more than the 1.00 ms of wall time")


def test_blocks_that_cannot_be_read_cost_only_cuda_memory(
    gpu, kineto, monkeypatch, swallowed_faults
):
    monkeypatch.setattr(gpu_blocks, "read", lambda result: 1 / 0)
    with nbprof.profile() as p:
        nn.ReLU()(torch.ones(4, device="cuda"))
    assert p.df.cuda_peak_bytes.isna().all() and p.df.cuda_ms[0] == 0.002
    assert noted(p, "CUDA memory figures are missing: ZeroDivisionError")
    swallowed_faults.clear()


@pytest.mark.parametrize("batch", [4, 4096])
def test_a_workspace_is_not_taken_for_activations(gpu, batch):
    block = nn.Sequential(nn.Linear(8, 256), *[nn.Tanh() for _ in range(5)], nn.Linear(256, 8))
    model, x = nn.Sequential(block).cuda(), torch.ones(batch, 8, device="cuda")
    gpu.workspace_bytes = 32 * MIB
    with nbprof.profile() as p:
        model(x).sum().backward()
    assert "checkpoint" not in [finding.rule for finding in p.findings]
    assert p.summary.memory["cuda"].peak_activation_bytes < 21 * MIB
    assert p.forecast(batch=2).peak_bytes - p.forecast().peak_bytes < 32 * MIB
    assert p.details.cuda_lasting_bytes[1] == 32 * MIB


def test_a_pauses_wait_is_the_cells_time_and_not_the_open_rows(gpu, monkeypatch, fake_clock):
    capture, wait = nbprof.profile(), torch.cuda.synchronize

    def forward(self):
        fake_clock.spend(3)
        gpu.launch()
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "synchronize", lambda gpu: fake_clock.spend(200) or wait())
            capture.flush()

    model = Does(forward)
    with capture as p:
        model()
    assert p.df.cpu_self_ms.tolist() == pytest.approx([200, 3])


def test_a_pause_does_not_wait_for_a_receive_whose_peer_waits_for_us(
    gpu, monkeypatch, flush_always
):
    monkeypatch.setattr(source, "PAUSE_PATIENCE_S", 0.05)
    model = nn.Sequential(*[launching(gpu) for _ in range(5)])
    flush_always()
    with nbprof.profile() as p:
        gpu.peer_has_sent.clear()
        sessions = gpu.sessions
        model(None)
        assert gpu.sessions == sessions
        gpu.peer_has_sent.set()
        model(None)
    assert p.details.launches.tolist() == [10, 10] + [2] * 5
    assert p.details.syncs[0] == 0


def test_in_a_job_the_start_and_the_stop_give_up_too(gpu, monkeypatch):
    monkeypatch.setattr(source, "JOB_PATIENCE_S", 0.05)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    gpu.peer_has_sent.clear()
    try:
        with nbprof.profile() as p:
            launching(gpu)(None)
    finally:
        torch.distributed.destroy_process_group()
    assert p.details.launches[0] == 1
