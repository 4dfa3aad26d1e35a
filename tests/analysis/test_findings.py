"""Each rule finds its planted fault, and falls silent once that is fixed."""

import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import nbprof
from tests.support.models import Does, mlp
from tests.support.traces import Builder

X = torch.ones(4, 8)


def found(profile):
    for finding in profile.findings:
        assert finding.path in set(profile.df.path)
        assert (finding.saving_ms or finding.saving_bytes or finding.cost_ms) > 0
        assert (finding.saving_ms or finding.cost_ms or 0) <= profile.summary.wall_ms
    # These tests plant time in modules' own code. test_lines.py has the finding for that.
    return [(f.rule, f.path) for f in profile.findings if f.rule != "self_time"]


@pytest.fixture
def train(fake_clock):
    def train(load_ms=0, step_ms=0):
        model = nn.Sequential(mlp(), fake_clock.layer(60))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer.register_step_pre_hook(lambda *_: fake_clock.spend(step_ms))
        loader = DataLoader([X] * 4, collate_fn=lambda batch: fake_clock.spend(load_ms) or batch[0])
        with nbprof.profile() as p, torch.no_grad():
            for batch in loader:
                model(batch)
                optimizer.step()
        return p

    return train


def test_a_healthy_loop_has_no_findings(train):
    assert found(train()) == []


def test_waiting_on_the_loader(train):
    p = train(load_ms=60)
    assert found(p) == [("data_wait", "loader")]
    assert p.findings[0].saving_ms == pytest.approx(240)


def test_a_dominant_optimizer_ranks_above_a_smaller_fault(train):
    assert found(train(step_ms=150)) == [("optimizer", "SGD.step")]
    assert [rule for rule, _ in found(train(110, 260))] == ["optimizer", "data_wait"]


@pytest.mark.parametrize(
    ("kind", "options", "advice"),
    [
        ("Adam", {}, "fused=True"),
        ("Adagrad", {}, "fused=True"),
        ("Adam", {"fused": True}, None),
        ("RMSprop", {}, "step less often"),
        ("LBFGS", {}, None),
    ],
)
def test_fusing_is_advised_only_where_it_can_be_done(fake_clock, kind, options, advice):
    optimizer = getattr(torch.optim, kind)(mlp().parameters(), **options)
    optimizer.register_step_pre_hook(lambda *_: fake_clock.spend(100))
    with nbprof.profile() as p:
        optimizer.step(lambda: 0.0)
    assert len(p.findings) == bool(advice)
    for finding in p.findings:
        assert advice in finding.action and "Its 1 step took" in finding.evidence
        assert finding.stake == ("saves up to 100 ms" if "fused" in advice else "takes 100 ms")


def loader_finding(clock, dataset, cores, wait=lambda step: 30, **options):
    """The finding for a loop that waits this long for each batch, on a machine of this size."""
    model, batches = clock.layer(10), iter(DataLoader(dataset, **options))
    fetch, steps = batches._next_data, iter(range(100))
    batches._next_data = lambda: (fetch(), clock.spend(wait(next(steps))))[0]
    with nbprof.profile() as p:
        for batch in batches:
            model(batch)
    p.env["cores"] = cores
    return next((finding for finding in p.findings if finding.rule == "data_wait"), None)


@pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")
@pytest.mark.parametrize(
    ("workers", "cores", "raised"), [(0, 1, False), (0, 8, True), (2, 2, False), (2, 8, True)]
)
def test_more_workers_are_advised_only_while_cores_are_left(fake_clock, workers, cores, raised):
    finding = loader_finding(fake_clock, range(8), cores, num_workers=workers)
    assert (f"Raise num_workers from {workers} to at most 8" in finding.action) == raised
    assert ("num_workers" in finding.action) == (finding.saving_ms is not None) == raised


@pytest.mark.filterwarnings("ignore:.*fork")
def test_more_workers_are_not_advised_for_the_wait_as_they_start(fake_clock):
    def finding(*slow):
        return loader_finding(fake_clock, range(16), 8, lambda s: 200 * (s in slow), num_workers=1)

    assert finding(0) is None
    assert "persistent_workers=True" in finding(0, 8).action


def test_workers_are_not_advised_blindly(fake_clock):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(8))

    for cores in (1, 8):
        assert "get_worker_info" in loader_finding(fake_clock, Stream(), cores).action
    model = fake_clock.layer(0.5)
    with nbprof.profile() as p:
        for batch in DataLoader(range(40), collate_fn=lambda _: fake_clock.spend(0.5)):
            model(batch)
    assert "too cheap to gain from workers" in p.findings[0].action


def test_a_cold_first_call(fake_clock):
    def forward(self, x):
        fake_clock.spend(20 if hasattr(self, "warm") else 300)
        self.warm = True
        return x

    model = nn.Sequential(nn.ReLU(), Does(forward))
    for expected in ([("cold_start", "model.1")], []):
        with nbprof.profile() as p:
            for _ in range(4):
                model(X)
        assert found(p) == expected


def test_a_larger_first_input_is_not_a_cold_call(fake_clock):
    model = Does(lambda self, x: fake_clock.spend(len(x)))
    with nbprof.profile() as p:
        for length in (200, 5, 5):
            model(torch.ones(length))
    assert found(p) == []


def test_compilation():
    torch._dynamo.reset()
    model = torch.compile(mlp(), backend=lambda graph, _: time.sleep(0.5) or graph)
    for expected in ([("compilation", "model")], []):
        with nbprof.profile() as p, torch.no_grad():
            model(X)
        assert found(p) == expected


@pytest.mark.parametrize("fixed", [False, True])
def test_gradients_that_are_never_used(fixed):
    teacher, student = mlp(), mlp()
    with nbprof.profile() as p:
        with torch.set_grad_enabled(not fixed):
            target = teacher(X)
        (student(X) - target.detach()).sum().backward()
    assert found(p) == ([] if fixed else [("unused_gradients", "teacher")])
    assert not any("inference_mode" in finding.action for finding in p.findings)


@pytest.mark.parametrize("fixed", [False, True])
def test_launch_overhead(fixed, tmp_path):
    trace = Builder()
    trace.module("Net_0", 0, 10_000)
    for start in range(0, 10_000, 20):
        trace.kernel(start + 2, start + 5, 19 if fixed else 2)
    assert found(trace.load(tmp_path)) == ([] if fixed else [("launch_overhead", "Net")])


@pytest.mark.parametrize("fixed", [False, True])
def test_a_forced_synchronisation(fixed, tmp_path):
    trace = Builder()
    trace.module("Net_0", 0, 10_000)
    trace.module("Router_0", 100, 6_000)
    trace.kernel(110, 200, 5_000)
    if not fixed:
        trace.span("cuda_runtime", "cudaStreamSynchronize", 300, 4_900)
    trace.span("cuda_runtime", "cudaDeviceSynchronize", 10_100, 2_000)  # Outside any module.
    assert found(trace.load(tmp_path)) == ([] if fixed else [("synchronisation", "Net.Router")])


@pytest.mark.parametrize(("target", "waited_ms"), [("Pageable", 4.9), ("Pinned", 0)])
def test_a_copy_to_pageable_memory_is_a_synchronisation(target, waited_ms, tmp_path):
    trace = Builder()
    trace.module("Net_0", 0, 10_000)
    trace.span("cuda_runtime", "cudaMemcpyAsync", 300, 4_900, correlation=9)
    trace.span("gpu_memcpy", f"Memcpy DtoH (Device -> {target})", 5_100, 50, 7, correlation=9)
    p = trace.load(tmp_path)
    assert p.details.sync_ms[1] == waited_ms
    assert found(p) == ([("synchronisation", "Net")] if waited_ms else [])
