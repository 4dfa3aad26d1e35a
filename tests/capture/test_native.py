"""The native recorder: that it agrees with Kineto, sees every thread and leaves no trace."""

import ctypes
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import nbprof
from nbprof.capture import schedule
from nbprof.capture.backend import torch_state
from nbprof.capture.backend.native import library
from tests.support.checks import assert_adds_up, rows
from tests.support.models import Does, Sleeper, mlp, noted

pytestmark = pytest.mark.skipif(not library.load(), reason="needs a C++ compiler")

LAYERS = {
    "linear": lambda: nn.Linear(8, 8),
    "norm": lambda: nn.LayerNorm(8),
    "relu": lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True)),
    "dropout": nn.Dropout,
    "conv": lambda: nn.Conv1d(4, 4, 3, padding=1),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "cat": lambda: Does(lambda _, x: torch.cat([x, x], -1)[..., ::2]),
    "resize": lambda: Does(lambda _, x: nn.functional.interpolate(x, scale_factor=2.0)[..., :8]),
    "checkpoint": lambda: Does(lambda _, x: checkpoint(torch.tanh, x, use_reentrant=False)),
}


def recorded(recorder, run, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBPROF_NATIVE", "1" if recorder == "native" else "0")
        with nbprof.profile(**options) as p:
            run()
    assert p.env["recorder"] == recorder
    return p


def untimed(frame):
    """Without what differs from run to run: times, rates and the process's size."""
    varying = ("_ms", "_per_s", "peak_flops_share", "rss_bytes")
    return frame[[name for name in frame if not name.endswith(varying)]]


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(list(LAYERS)), max_size=4), *[st.booleans()] * 3)
def test_both_recorders_give_the_same_table(kinds, trains, ops, autocast):
    model = nn.Sequential(nn.Linear(8, 8), *(LAYERS[kind]() for kind in kinds))
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(2, 4, 8)

    def run():
        for _ in range(2):
            with torch.set_grad_enabled(trains), torch.autocast("cpu", enabled=autocast):
                loss = model(x).float().sum()
            if trains:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    run()
    native, kineto = (recorded(name, run, ops=ops) for name in ("native", "kineto"))
    assert_adds_up(native)
    for name in ("df", "details", "steps"):
        pd.testing.assert_frame_equal(*(untimed(getattr(p, name)) for p in (native, kineto)))
    ours, theirs = (
        untimed(p.ops).sort_values(["path", "op", "phase"], ignore_index=True)
        for p in (native, kineto)
    )
    pd.testing.assert_frame_equal(ours, theirs)
    assert list(native.df.cpu_bwd_ms > 0) == list(kineto.df.cpu_bwd_ms > 0)


def test_an_older_tensor_that_is_resized_and_a_workers_batch_are_seen():
    grows, loader = torch.empty(0), DataLoader(torch.ones(2, 500), 2, num_workers=1)
    model = Does(lambda _: grows.resize_(1000))
    with nbprof.profile() as p:
        model()
        (batch,) = loader
    assert rows(p).cpu_alloc_bytes["model"] == 4000
    assert p.df.cpu_at_peak_bytes[p.df.kind == "data"].item() >= batch.nbytes


def dropped_by_a_writer():
    model, x, box = nn.Linear(64, 1024), torch.randn(512, 64), []
    with ThreadPoolExecutor(1) as pool, torch.no_grad():
        for step in range(40):
            box.append(model(x[: 128 + 4 * step]))
            pool.submit(box.clear).result()


def test_outputs_that_another_thread_drops_are_no_leak():
    p = recorded("native", dropped_by_a_writer)
    assert rows(p).cpu_at_peak_bytes["model"] == (128 + 4 * 39) * 1024 * 4
    assert "memory_growth" not in [finding.rule for finding in p.findings]


def test_kineto_has_no_memory_figures_once_it_has_missed_a_release():
    p = recorded("kineto", dropped_by_a_writer)
    assert p.df.cpu_peak_bytes.isna().all() and noted(p, "Another thread released tensors")
    assert "memory_growth" not in [finding.rule for finding in p.findings]


def test_a_worker_thread_has_its_memory_operators_and_backward():
    model = nn.Sequential(nn.Linear(8, 16, bias=False), Sleeper(0, 20))
    with ThreadPoolExecutor(1) as pool, nbprof.profile(model, ops=True) as p:
        pool.submit(lambda: model(torch.ones(4, 8)).sum().backward()).result()
    assert_adds_up(p)
    table = rows(p)
    assert table.flops["model.0"] == 2 * (2 * 4 * 8 * 16)
    assert table.cpu_alloc_bytes["model.0"] >= 4 * (4 * 16 + 8 * 16)
    assert table.cpu_bwd_ms["model.1"] >= 20 and not p.summary.backward_incomplete


def test_a_worker_flushes_while_the_cell_waits_for_it(monkeypatch):
    monkeypatch.setattr(schedule, "EVENTS_PER_FLUSH", 50)
    monkeypatch.setattr(schedule, "LOOK_S", 0)
    model, x, backlogs = nn.Linear(8, 8), torch.ones(8), []

    @torch.no_grad()
    def work():
        for _ in range(150):
            model(x)
            backlogs.append(library.load().backlog)

    with nbprof.profile(model) as p:
        worker = threading.Thread(target=work)
        worker.start()
        worker.join()
    assert_adds_up(p)
    assert max(backlogs) < 100
    assert rows(p).loc["model", ["calls", "cpu_alloc_bytes"]].tolist() == [150, 150 * 32]


def test_work_that_an_operator_shares_among_threads_counts_once():
    torch.set_num_threads(2)
    model, x = nn.Conv2d(4, 4, 3, bias=False).double(), torch.ones(8, 4, 34, 34).double()
    with torch.no_grad(), nbprof.profile(model, ops=True) as p:
        model(x)
    assert p.df.flops.tolist() == [2 * 8 * 4 * 32 * 32 * 36] * 2


def allocator_functions():
    find = torch_state.library("c10")._ZN3c1022GetDefaultCPUAllocatorEv
    find.restype = ctypes.POINTER(ctypes.c_void_p)
    return find()[0]


def test_torch_is_as_it_was_and_tensors_outlive_the_profile():
    model, x, before = mlp(), torch.randn(4, 8), allocator_functions()
    with nbprof.profile(ops=True):
        kept, shared = model(x), torch.ones(3).share_memory_()
        assert allocator_functions() != before
    assert allocator_functions() == before and library.load().backlog == 0
    assert torch.equal(kept, model(x)) and shared.sum() == 3
    with torch.profiler.profile(profile_memory=True) as theirs:
        kept = kept.detach().resize_(4000)
    assert any(event.cpu_memory_usage >= 16000 for event in theirs.events())
    with nbprof.profile() as p:
        del kept, shared
        gc.collect()
    assert p.df.cpu_freed_bytes[0] == 0
