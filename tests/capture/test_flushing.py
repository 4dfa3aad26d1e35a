"""Long cells are flushed into totals as they run, and nothing may change for it."""

import os
import signal
import threading
import time

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint

import nbprof
from nbprof.attribution import backward_owners, timeline
from nbprof.attribution.memory import levels as memory
from nbprof.attribution.totals import Totals
from nbprof.capture import schedule
from nbprof.capture.session import Capture
from nbprof.model import schema
from tests.support.checks import assert_adds_up, rows
from tests.support.models import Does, Sleeper, calls, mlp, noted

HIDDEN_RANGE = torch._C._profiler._RecordFunctionFast


def epoch(ops):
    def loop(self):
        for batch in (4, 16, 8):
            with record_function("step"):
                optimizer.zero_grad()
                x = self.first(torch.ones(batch, 8))
                x = checkpoint(self.second, x, use_reentrant=True, preserve_rng_state=False)
                self.third(x).sum().backward()
                optimizer.step()

    trainer = Does(loop, first=mlp(8, 32), second=mlp(8, 64), third=mlp(8, 16))
    optimizer = torch.optim.Adam(trainer.parameters())
    with nbprof.profile(ops=ops) as p, record_function("epoch"):
        trainer()
    assert_adds_up(p)
    return p


@pytest.mark.parametrize("ops", [False, True])
def test_counts_and_memory_are_exact_across_flushes_inside_one_outer_call(
    ops, flush_always, monkeypatch
):
    epoch(ops)
    whole = epoch(ops)
    flush_always()
    flushes, add = [], Totals.add
    monkeypatch.setattr(Totals, "add", lambda *args: flushes.append(0) or add(*args))
    flushed = epoch(ops)
    assert len(flushes) > 25
    exact = [column for column in whole.df if column not in schema.TIME_COLUMNS]
    pd.testing.assert_frame_equal(flushed.df[exact], whole.df[exact])
    assert ((flushed.df.cpu_bwd_ms > 0) == (whole.df.cpu_bwd_ms > 0)).all()
    assert flushed.details.graph_nodes.equals(whole.details.graph_nodes)
    key = ["path", "op", "phase"]
    assert flushed.ops.groupby(key).calls.sum().equals(whole.ops.groupby(key).calls.sum())
    assert rows(flushed).kind["trainer.Adam.step"] == "optimizer"


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_with_ops_no_flush_falls_inside_an_autograd_function(mode, flush_always, monkeypatch):
    inner, place, flushes, add = mlp(), ["outside"], [], Totals.add

    class Calls(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            place.append("inside")
            return inner(x), place.pop()

    flush_always()
    monkeypatch.setattr(Totals, "add", lambda *args: flushes.append(place[-1]) or add(*args))
    with nbprof.profile(ops=True), mode():
        Calls.apply(inner(torch.ones(2, 8)))
    assert set(flushes) == {"outside"} and len(flushes) > 2


def test_with_ops_flushes_wait_for_a_fast_range_that_the_code_names(flush_always):
    def step():
        with torch._C._profiler._RecordFunctionFast("step"):
            model(torch.ones(2, 8))

    model = mlp()
    flush_always()
    with nbprof.profile(ops=True) as p:
        step()
        model(torch.ones(2, 8))
    assert p.df.flops[0] == 2 * 2 * (2 * 2 * 8 * 8)
    assert p.ops.calls[p.ops.op == "step"].tolist() == [1]
    assert not p.ops.op.str.contains("nbprof").any()


def test_with_ops_kineto_is_not_restarted_inside_any_other_open_range(flush_always, kineto):
    model = mlp()
    flush_always()
    with nbprof.profile(ops=True) as p, HIDDEN_RANGE("step"):
        model(torch.ones(2, 8))
        assert not torch._C._autograd._profiler_enabled()
    assert set(calls(p).values()) == {1}
    assert p.df.flops.isna().all() and noted(p, "range opened from C++")
    assert_adds_up(p)


def test_the_pause_is_left_out_of_the_times(flush_always, monkeypatch, fake_clock):
    flush_always()
    add = Totals.add
    monkeypatch.setattr(Totals, "add", lambda *args: fake_clock.spend(100) or add(*args))
    model = nn.Sequential(fake_clock.layer(10), fake_clock.layer(20))
    with nbprof.profile() as p:
        fake_clock.spend(1)
        model(None)
    assert fake_clock.ms >= 331
    assert p.df.cpu_ms.tolist() == pytest.approx([31, 30, 10, 20])
    assert p.details.span_ms[1] == pytest.approx(30)


def test_an_interrupt_during_a_flush_waits_for_it(flush_always, monkeypatch):
    flush_always()
    add, flushes = Totals.add, []

    def interrupted(*args):
        flushes.append(0)
        if len(flushes) == 9:
            os.kill(os.getpid(), signal.SIGINT)
        return add(*args)

    monkeypatch.setattr(Totals, "add", interrupted)
    model = mlp()
    with pytest.raises(KeyboardInterrupt), nbprof.profile() as p:
        for _ in range(5):
            model(torch.ones(8))
    assert_adds_up(p)
    assert list(calls(p).values()) == [2] * 4
    assert rows(p).cpu_alloc_bytes["model.0"] == 2 * 32
    assert noted(p, "interrupted")


def test_calls_on_other_threads_survive_flushes(flush_always):
    flush_always()
    here, there = nn.ReLU(), nn.Sequential(Sleeper(0.1))
    with nbprof.profile() as p:
        worker = threading.Thread(target=lambda: [there(torch.ones(1)) for _ in range(200)])
        worker.start()
        while worker.is_alive():
            here(torch.ones(1))
    assert_adds_up(p)
    assert calls(p)["there"] == calls(p)["there.0"] == 200


def test_timelines_keep_a_stated_sample(monkeypatch, flush_always):
    monkeypatch.setattr(timeline, "KEPT_SPANS", 10)
    monkeypatch.setattr(memory, "MAX_POINTS", 20)
    flush_always()
    model = Does(
        lambda self, step: time.sleep(0.3) or torch.ones(999) if step == 40 else torch.ones(1)
    )
    with nbprof.profile() as p:
        for step in range(60):
            model(step)
    assert len(p.timeline) == 20 and p.timeline.duration_ms.max() >= 300
    assert noted(p, "keeps 20 of 60 spans")
    assert len(p.memory_timeline) <= 21 and p.memory_timeline.bytes.max() == 4 * 999
    assert np.all(np.diff(p.memory_timeline.time_ms) >= 0)


def test_a_graph_older_than_the_memory_of_it_is_unattributed(monkeypatch, flush_always):
    monkeypatch.setattr(backward_owners, "MAX_RUNS", 10)
    flush_always()
    model = nn.Linear(2, 2)
    with nbprof.profile() as p:
        sum(model(torch.ones(2)).sum() for _ in range(20)).backward()
    assert_adds_up(p)
    assert (rows(p).cpu_bwd_ms[["model", "(unattributed)"]] > 0).all()


def test_progress_names_the_hottest_modules_so_far(fake_clock):
    model = nn.Sequential(fake_clock.layer(1), fake_clock.layer(100))
    capture, seen = Capture(), []
    with capture:
        model(None)
        model(None)
        asker = threading.Thread(target=lambda: seen.append(capture.progress()))
        asker.start()
        asker.join()
    assert seen[0].steps == 2 and seen[0].elapsed_s == pytest.approx(0.202)
    assert seen[0].hottest[:2] == [("model.1", pytest.approx(200)), ("model.0", pytest.approx(2))]


@pytest.mark.parametrize("inside_one_call", [False, True])
def test_a_workers_calls_are_summed_away_while_the_main_thread_waits(
    inside_one_call, fake_clock, monkeypatch
):
    monkeypatch.setattr(schedule, "EVENTS_PER_FLUSH", 100)
    step, backlog = nn.Sequential(fake_clock.layer(2), fake_clock.layer(3)), []

    def loop(self):
        for _ in range(1000):
            fake_clock.spend(1)
            self.step(None)
            backlog.append(capture._run.recorder.log.workers()[0].backlog)

    model, capture = Does(loop, step=step), Capture()
    with capture as p:
        worker = threading.Thread(target=model if inside_one_call else lambda: loop(model))
        worker.start()
        worker.join()
    assert max(backlog) < 200
    assert_adds_up(p)
    assert p.df.calls.tolist() == [1, inside_one_call, 1000, 1000, 1000]
    own = [0, 1000] if inside_one_call else [1000, 0]
    assert p.df.cpu_self_ms.tolist() == pytest.approx([*own, 0, 2000, 3000], abs=0.01)
    assert p.details.span_ms[2] == pytest.approx(5000)


def test_threads_that_keep_building_modules_change_nothing_that_is_being_summed(
    flush_always, monkeypatch
):
    model, add, workers = mlp(), Totals.add, []

    def build():
        with record_function(f"request {len(workers)}"):
            mlp()(torch.ones(8))

    def add_beside_a_worker(totals, recording):
        rows_before = len(totals.tree.rows)
        workers.append(threading.Thread(target=build))
        workers[-1].start()
        workers[-1].join(0.02)
        assert len(totals.tree.rows) == rows_before
        return add(totals, recording)

    flush_always()
    monkeypatch.setattr(Totals, "add", add_beside_a_worker)
    with nbprof.profile() as p:
        model(torch.ones(8))
    for worker in workers:
        worker.join()
    assert_adds_up(p)
    assert calls(p)["model.2"] == 1 and len(workers) > 3
