"""Growth that only malloc's count shows: whose it is, and what asking may cost."""

import ctypes
import gc
import math
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import nbprof
from nbprof.attribution.recording import UNKNOWN
from nbprof.capture.process import malloc_sample, system
from tests.support.models import Does

needs_glibc = pytest.mark.skipif(system.malloc() is None, reason="only glibc has the count")


def tidy_heap():
    torch.ones(6 * 2**20)  # After this, malloc keeps smaller blocks in its heap.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def slow_malloc(monkeypatch, seconds):
    """As in a heap with many free blocks."""
    ask = system.malloc
    monkeypatch.setattr(system, "malloc", lambda: time.sleep(seconds) or ask())


def finding_of_copies(mib, steps):
    """Each copy of the output takes the place of the output before, and a slow layer follows."""
    tidy_heap()
    model = nn.Sequential(Does(lambda _, x: time.sleep(0.005) or x), nn.Linear(8, mib * 2**12))
    kept, x = [], torch.ones(64, 8)
    with nbprof.profile(lines=True) as p, torch.no_grad():
        for _ in range(steps):
            out = model(x)
            kept.append(out.numpy().copy())
    return next(found for found in p.findings if found.rule == "untracked_memory")


@needs_glibc
@pytest.mark.parametrize("seconds", [0, 0.01])
def test_the_line_is_named_however_long_a_reading_takes(monkeypatch, seconds):
    monkeypatch.setattr(malloc_sample, "_SHARE", math.inf)
    slow_malloc(monkeypatch, seconds)
    found = finding_of_copies(8, 20)
    assert found.path == "(cell)" and "kept.append(" in found.evidence and "`kept`" in found.action


@needs_glibc
def test_a_slow_layer_is_not_blamed_for_lines_that_went_unread(monkeypatch):
    slow_malloc(monkeypatch, 0.001)
    found = finding_of_copies(1, 160)
    assert found.path == "(cell)" and "out = model(x)" not in found.evidence


@needs_glibc
@pytest.mark.parametrize("share", [math.inf, 0.05])
@pytest.mark.parametrize(
    ("leaks_in", "scratch_outlives_call"), [("model.0", False), ("(cell)", False), ("(cell)", True)]
)
def test_a_scratch_array_is_not_taken_for_the_leak(
    monkeypatch, share, leaks_in, scratch_outlives_call
):
    def forward(_, x):
        scratch = np.ones(2**20)
        if leaks_in == "model.0":
            kept.append(np.ones(2**17))
        if scratch_outlives_call:
            passing.append(scratch)
        return x

    monkeypatch.setattr(malloc_sample, "_SHARE", share)
    tidy_heap()
    model, x, kept, passing = nn.Sequential(Does(forward), nn.Linear(8, 8)), torch.ones(8), [], []
    with nbprof.profile(lines=True) as p, torch.no_grad():
        for _ in range(120):
            model(x)
            passing.clear()
            if leaks_in == "(cell)":
                kept.append(np.ones(2**17))
    found = next(found for found in p.findings if found.rule == "untracked_memory")
    assert "scratch =" not in found.evidence and found.path in (leaks_in, "(cell)")
    if share == math.inf and not scratch_outlives_call:
        assert found.path == leaks_in and "took the most" in found.evidence


@pytest.fixture
def run_step(monkeypatch):
    """Runs spans of given seconds, where asking takes one, and returns the ends that were read."""
    clock = types.SimpleNamespace(seconds=0.0, now=lambda: clock.seconds)

    def ask():
        clock.seconds += 1
        return system.Malloc(1, 0)

    def run(spans, begins_burst=False):
        counts = [sample.begin_step(begins_burst)]
        for seconds in spans:
            clock.seconds += seconds
            counts.append(sample.end_span(seconds))
        return [end for end, count in enumerate(counts) if count != UNKNOWN]

    monkeypatch.setattr(malloc_sample, "clock", clock)
    monkeypatch.setattr(system, "malloc", ask)
    sample = malloc_sample.MallocSample()
    return run


def test_the_longest_spans_are_read_at_both_ends(run_step):
    spans = [0.01, 9, 0.01, 0.01, 0.01, 6, 0.01]
    assert run_step(spans, begins_burst=True) == [0]
    assert run_step(spans) == [1, 2, 5, 6]


def test_a_step_that_was_cut_short_does_not_hide_the_last_spans(run_step):
    run_step([0.01, 0.01, 0.01, 14], begins_burst=True)
    run_step([0.01])
    assert run_step([0.01, 0.01, 0.01, 14], begins_burst=True) == [0, 3, 4]


def test_whole_steps_are_read_as_often_as_a_third_of_the_time_allows(run_step):
    run_step([1, 1, 1], begins_burst=True)
    read = [len(run_step([1, 1, 1])) for _ in range(100)]
    assert set(read) == {0, 4}
    assert sum(read) / (300 + sum(read)) == pytest.approx(1 / 3, abs=0.02)
