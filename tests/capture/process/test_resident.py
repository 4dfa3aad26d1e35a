"""The process's memory, and growth that is not torch's."""

import gc
import mmap
import resource
import sys
import time
import types

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import nbprof
from nbprof.capture.process import system
from nbprof.units import format_bytes
from tests.support.models import Does

MIB = 2**20
X = torch.ones(64, 64)


@pytest.fixture(autouse=True)
def no_older_garbage():
    gc.collect()


def fresh(mib):
    """An array of new pages, where malloc might hand out some that earlier tests have touched."""
    array = np.frombuffer(mmap.mmap(-1, int(mib * MIB), flags=mmap.MAP_PRIVATE), np.uint8)
    array[:] = 1
    return array


def finding(profile, rule="untracked_memory"):
    return next((found for found in profile.findings if found.rule == rule), None)


def with_layer(forward, width=256):
    return nn.Sequential(nn.Linear(64, width), Does(forward), nn.Linear(width, 8))


def loop(model, steps, **options):
    with nbprof.profile(**options) as p, torch.no_grad():
        for _ in range(steps):
            model(X)
    return p


def test_a_leak_outside_torch_has_its_size_row_and_line(either_recorder, tmp_path):
    def forward(self, x):
        y = x * 2
        kept.append(fresh(4))
        return y + 1

    kept, before = [], psutil.Process().memory_info().rss
    p = loop(with_layer(forward), 30, lines=True)
    process = p.summary.process_memory
    assert process.start_bytes == pytest.approx(before, abs=30 * MIB)
    assert process.end_bytes - process.start_bytes == pytest.approx(120 * MIB, rel=0.1)
    assert process.peak_bytes >= process.end_bytes and process.limit_bytes > process.peak_bytes
    assert p.steps.rss_bytes.diff().median() == pytest.approx(4 * MIB, rel=0.05)
    found = finding(p)
    assert found.path == "model.1" and found.cost_bytes == pytest.approx(120 * MIB, rel=0.1)
    assert "array[:] = 1" in found.evidence
    assert f"process {format_bytes(process.peak_bytes)}" in str(p)
    assert "process" in [trace.name for trace in p.plot("memory").data]

    p.save(tmp_path / "leak.nbprof")
    stored = nbprof.load(tmp_path / "leak.nbprof")
    assert stored.summary.process_memory == process
    assert "array[:] = 1" in finding(stored).evidence and __file__ not in finding(stored).evidence
    assert p.select(steps=slice(3, 6)).steps.rss_bytes.tolist() == p.steps.rss_bytes[3:6].tolist()


def test_a_quick_row_that_leaks_is_told_from_the_slow_one_after_it():
    kept = []
    model = nn.Sequential(
        Does(lambda _, x: kept.append(fresh(0.5)) or x), Does(lambda _, x: time.sleep(0.002) or x)
    )
    assert finding(loop(model, 160)).path == "model.0"


def test_memory_that_is_gone_again_by_the_end_of_its_call():
    def forward(self, x):
        scratch = fresh(150)
        time.sleep(0.2)
        return x + int(scratch[0])

    p = loop(with_layer(forward), 1)
    process = p.summary.process_memory
    assert process.peak_bytes - process.end_bytes > 140 * MIB
    assert finding(p).path == "model.1" and "briefly" in finding(p).evidence


def test_tensors_and_imports_are_not_untracked(monkeypatch):
    def load(self, x):
        for number in range(25):
            library = types.ModuleType(name := f"library_{len(sys.modules)}_{number}")
            monkeypatch.setitem(sys.modules, name, library)
        library.table = fresh(20)
        return x

    assert not finding(loop(with_layer(load), 5))
    kept = []
    p = loop(with_layer(lambda _, x: kept.append(torch.ones(10 * MIB)) or x), 5)
    assert p.summary.process_memory.end_bytes - p.summary.process_memory.start_bytes > 100 * MIB
    assert not finding(p)


def test_no_advice_blames_activations_meanwhile():
    def run(mib):
        kept = []
        with nbprof.profile(model) as p:
            for _ in range(2):
                model(torch.ones(1024, 16)).sum().backward()
                kept += [fresh(mib)]
        return {found.rule for found in p.findings}

    blocks = (nn.Sequential(nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 16)) for _ in range(4))
    model = nn.Sequential(*blocks)
    assert {"checkpoint", "untracked_memory"} & run(1) == {"checkpoint"}
    assert {"checkpoint", "untracked_memory"} & run(100) == {"untracked_memory"}


class Hungry(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.own = vars(self).get("own", None)
        self.own = fresh(60) if self.own is None else self.own
        time.sleep(0.4)
        return torch.ones(64)


def test_workers_count_apart_and_without_the_pages_that_they_share():
    shared, model = fresh(200), nn.Linear(64, 1)
    gc.freeze()  # A worker's collection would copy the pages of all that this process has.
    try:
        with nbprof.profile() as p:
            for batch in DataLoader(Hungry(), num_workers=2, multiprocessing_context="fork"):
                model(batch)
    finally:
        gc.unfreeze()
    assert 120 * MIB <= p.summary.process_memory.workers_bytes < shared.nbytes
    assert "+ workers" in str(p)


@pytest.mark.parametrize(
    ("groups", "files", "wanted"),
    [
        ("0::/a/b", {"a/memory.max": "1000", "a/b/memory.max": "max"}, (1000, "container")),
        ("0::/outside", {"memory.max": "2000"}, (2000, "container")),
        ("4:memory:/a\n0::/", {"memory/a/memory.limit_in_bytes": "3000"}, (3000, "container")),
        ("0::/", {"memory.max": "max"}, (psutil.virtual_memory().total, "machine")),
    ],
)
def test_the_limit_of_a_container(monkeypatch, tmp_path, groups, files, wanted):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(system, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(system, "GROUPS", tmp_path)
    monkeypatch.setattr(system, "_fixed_limits", system._fixed_limits.__wrapped__)
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (resource.RLIM_INFINITY,) * 2)
    assert system.limit() == wanted
