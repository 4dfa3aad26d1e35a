"""Live capture on a GPU, real or simulated. tests/selfcheck holds it against CUDA's own figures."""

import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbprof
from tests.support.checks import assert_adds_up, rows
from tests.support.models import Does, Sleeper, mlp, noted

pytestmark = pytest.mark.gpu
MIB = 2**20


def sigmoids(count):
    """The model, and an input. Each layer launches one kernel each way, and makes a MiB."""
    x = torch.ones(MIB // 4, device="cuda", requires_grad=True)
    return nn.Sequential(*[nn.Sigmoid() for _ in range(count)]), x


def backward_kernels(p):
    kernels = p.ops[(p.ops.phase == "backward") & p.ops.cuda_ms.notna()]
    return kernels.groupby("path").calls.sum().to_dict()


@pytest.mark.parametrize("ops", [False, True])
def test_the_memory_of_inference_and_of_a_training_step(ops):
    model, x = sigmoids(7)
    with nbprof.profile(ops=ops) as p, torch.no_grad():
        model(x)
    assert_adds_up(p)
    assert p.df.cuda_peak_bytes.tolist() == [2 * MIB] * 2 + [MIB] * 7
    assert p.df.cuda_alloc_bytes[0] == p.df.cuda_freed_bytes[0] == 7 * MIB

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with nbprof.profile(ops=ops) as p:
        model(x).sum().backward()
    assert p.df.cuda_peak_bytes[0] == torch.cuda.max_memory_allocated() - before
    assert p.df.cuda_held_bytes[1:].tolist() == [7 * MIB] + [MIB] * 7
    assert p.summary.memory["cuda"].activation_bytes == 7 * MIB
    assert not noted(p, "memory_allocated")


def test_the_release_of_an_older_tensor_counts():
    older = [torch.ones(MIB // 4, device="cuda")]
    model = Does(lambda self: older.clear() or torch.ones(3 * MIB // 4, device="cuda"))
    with nbprof.profile() as p:
        model()
    assert rows(p).loc["model", ["cuda_freed_bytes", "cuda_peak_bytes"]].tolist() == [MIB, 2 * MIB]


@pytest.mark.parametrize("memory", [False, True])
@pytest.mark.parametrize("ops", [False, True])
def test_a_cpu_branch_that_runs_beside_the_device_takes_nothing_from_it(ops, memory):
    net, x = sigmoids(4)
    # The device's thread waits for the host's to be well inside its own node.
    net[3].register_full_backward_pre_hook(lambda *_: time.sleep(0.01))
    model = Does(lambda self, y: (self.net(x).sum(), self.side(y)), net=net, side=Sleeper(0, 100))
    with nbprof.profile(ops=ops, memory=memory) as p:
        torch.autograd.backward(model(torch.ones((), requires_grad=True)))
    assert_adds_up(p)
    assert [backward_kernels(p)[f"model.net.{n}"] for n in range(4)] == [1] * 4
    assert rows(p).cuda_bwd_ms["model.side"] == 0
    assert rows(p).cpu_bwd_ms["model.side"] >= model.side.slept["backward"] * 0.99


@pytest.mark.parametrize("ops", [False, True])
def test_a_loss_on_the_cpu(ops):
    model, x = sigmoids(4)
    with nbprof.profile(ops=ops) as p:
        for _ in range(5):
            x.grad = None
            model(x).cpu().pow(2).sum().backward()
    assert_adds_up(p)
    assert [backward_kernels(p)[f"model.{n}"] for n in range(4)] == [5] * 4


def test_a_device_that_waits_for_the_hosts_backward_is_not_charged_for_it():
    first, x = sigmoids(1)
    model = Does(
        lambda self: self.last(self.host(self.first(x).cpu()).cuda()),
        first=first,
        host=Sleeper(0, 200),
        last=nn.Sigmoid(),
    )
    with nbprof.profile() as p:
        model().sum().backward()
    slept = model.host.slept["backward"]
    assert slept * 0.99 <= rows(p).cpu_bwd_ms["model.host"] <= p.summary.wall_ms
    assert p.df.cpu_ms[0] - p.summary.wall_ms < slept / 2


@pytest.mark.parametrize("ops", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_final_callbacks_kernels_belong_to_the_wrapper_or_the_pass(wrapped, ops):
    class Wrapper(nn.parallel.DistributedDataParallel):
        __init__ = nn.Module.__init__

        def forward(self, x):
            return self.module(x)

    net, x = sigmoids(3)
    model = Wrapper() if wrapped else Does(lambda self, x: self.module(x))
    model.module = net
    engine = torch.autograd.Variable._execution_engine
    x.register_hook(lambda grad: engine.queue_callback(lambda: [grad * 2 for _ in range(5)]))
    with nbprof.profile(ops=ops) as p:
        torch.autograd.grad(model(x).sum(), x)
    assert_adds_up(p)
    layers = {f"model.module.{n}": 1 for n in range(3)}
    assert backward_kernels(p) == layers | {"model" if wrapped else "(cell)": 5}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_leaves_backward_complete(reentrant):
    block, x = sigmoids(2)
    model = Does(lambda self: checkpoint(self.block, x, use_reentrant=reentrant), block=block)
    with nbprof.profile() as p:
        model().sum().backward()
    assert_adds_up(p)
    assert not p.summary.backward_incomplete and not noted(p, "other threads")
    assert rows(p).calls["model.block.0"] == 1
    assert [backward_kernels(p)[f"model.block.{n}"] for n in range(2)] == [2, 2]


def test_a_second_derivative_is_not_taken_for_an_unrecorded_forward():
    model, x = sigmoids(2)
    with nbprof.profile() as p:
        (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        grad.pow(2).sum().backward()
    assert_adds_up(p)
    assert "unattributed" not in set(p.df.kind)


def test_a_copy_to_the_host_is_a_wait():
    x = torch.ones(4, device="cuda")
    model = nn.Sequential(
        Does(lambda self, x: torch.cuda._sleep(10**8) or x), Does(lambda _, x: x.cpu())
    )
    with nbprof.profile() as p:
        model(x)
    waits = p.details.set_index("path")
    assert waits.syncs["model.0"] == 0 and waits.syncs["(cell)"] == waits.syncs["model.1"] > 0
    assert 0 < waits.sync_ms["model.1"] <= rows(p).cpu_ms["model.1"]


def test_flushes_change_no_count_or_size(flush_always):
    model, x = mlp(64, 256).cuda(), torch.ones(128, 64, device="cuda")
    optimizer = torch.optim.Adam(model.parameters())

    def epoch():
        optimizer.zero_grad()
        with nbprof.profile() as p:
            for _ in range(3):
                optimizer.zero_grad()
                model(x).sum().backward()
                optimizer.step()
        assert_adds_up(p)
        assert not noted(p, "memory_allocated") and p.details.syncs[0] == 0
        return p.df.filter(regex="calls|cuda.*bytes").assign(launches=p.details.launches)

    epoch()
    whole = epoch()
    flush_always()
    assert epoch().equals(whole)
