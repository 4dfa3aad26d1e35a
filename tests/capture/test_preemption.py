import os
import sys
import time

import pytest
import torch
from torch import nn

import nbprof
from nbprof.analysis.busy import preempted_ms, running_table
from nbprof.capture import preemption
from tests.support.busy import spinning
from tests.support.models import Does

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the waits")
X = torch.ones(1)


def waits(profile):
    return profile.details.set_index("path").preempted_ms


def stalling(clock, stall, step):
    """Two layers of 10 ms. The second also stalls for 300 ms in one call."""
    calls = iter(range(99))
    slow = Does(lambda _, x: clock.spend(10) or stall(300 * (next(calls) == step)) or x)
    return nn.Sequential(clock.layer(10), slow)


def loop(model, **options):
    with nbprof.profile(model, **options) as p:
        for _ in range(8):
            model(X)
    return p


def test_a_wait_is_charged_to_its_row_and_step_and_survives_selection_and_saving(
    fake_clock, tmp_path
):
    model = stalling(fake_clock, fake_clock.wait, 3)
    loop(model).save(tmp_path / "p")
    p = nbprof.load(tmp_path / "p")
    assert waits(p).tolist() == pytest.approx([300, 300, 0, 300], abs=1e-3)
    assert p.df.cpu_ms.tolist() == pytest.approx([460, 460, 80, 380])
    assert running_table(p).cpu_ms.tolist() == pytest.approx([160, 160, 80, 80], abs=1e-3)
    assert p.steps.preempted_ms.round().tolist() == [0, 0, 0, 300, 0, 0, 0, 0]
    assert "busy machine (65% waiting)" in str(p)
    assert preempted_ms(p.select(steps=3)) == pytest.approx(300, abs=1e-3)
    assert "busy machine" not in str(p.select(steps=4))


def test_a_wait_between_calls_is_the_callers(fake_clock):
    def forward(self, x):
        self.inner(x)
        fake_clock.wait(20)
        return self.inner(x)

    model = Does(forward)
    model.inner = fake_clock.layer(5)
    with nbprof.profile(model) as p:
        model(X)
    assert waits(p).tolist() == pytest.approx([20, 20, 0], abs=1e-3)


@pytest.mark.parametrize("steps", [None, slice(0, 3)])
def test_a_stall_is_a_slow_step_only_if_the_code_had_a_core(fake_clock, steps):
    def rules(stall):
        return {f.rule for f in loop(stalling(fake_clock, stall, 5), steps=steps).findings}

    assert "slow_step" in rules(fake_clock.spend)
    assert "slow_step" not in rules(fake_clock.wait)


def test_waiting_is_not_a_cold_start_or_dominant_self_time(fake_clock):
    def rules(stall):
        slow = Does(lambda _, x: stall(300 * next(first, 0)) or x)
        first, model = iter([1]), nn.Sequential(nn.Identity(), slow)
        model[0].forward = lambda x: fake_clock.spend(10) or x
        with nbprof.profile(model) as p:
            model(X), model(X), stall(400)
        return {finding.rule for finding in p.findings}

    assert rules(fake_clock.spend) == {"cold_start", "self_time"}
    assert rules(fake_clock.wait) == set()


def test_time_that_a_worker_thread_may_have_cost_is_no_finding(fake_clock):
    p = loop(nn.Sequential(fake_clock.layer(10)))
    assert [finding.rule for finding in p.findings] == ["self_time"]
    p.summary.worker_preempted_share = 0.8
    assert p.findings == [] and "busy machine (80%" in str(p)


def test_where_the_system_cannot_tell_it_is_missing(monkeypatch, tmp_path):
    monkeypatch.setattr(preemption, "THREADS", tmp_path)
    p = loop(nn.Linear(1, 1))
    assert waits(p).isna().all() and p.steps.preempted_ms.isna().all()
    assert preemption.NOT_REPORTED in p.notes and "core" not in str(p)


def test_a_real_wait_is_the_time_without_a_core_and_sleep_is_none():
    def burn(_, x):
        start = time.thread_time()
        while time.thread_time() < start + 0.05:
            pass
        return x

    model = nn.Sequential(Does(burn), Does(lambda _, x: time.sleep(0.1) or x))
    cores, found = os.sched_getaffinity(0), []
    os.sched_setaffinity(0, [min(cores)])
    try:
        # The real scheduler decides these figures, so one right run of three is enough.
        with spinning(3):
            for _ in range(3):
                with nbprof.profile(model) as p:
                    model(X)
                found.append((waits(p)["model.0"], *running_table(p).cpu_ms[2:], p.df.cpu_ms[2]))
    finally:
        os.sched_setaffinity(0, cores)
    assert any(
        waited > 25 and 45 < burning < whole - 25 and sleeping > 95
        for waited, burning, sleeping, whole in found
    ), found
