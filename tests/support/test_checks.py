"""The checks themselves can fail."""

import copy
import math
import time

import pytest
import torch

import nbprof
from nbprof.model import schema
from tests.support.checks import assert_adds_up
from tests.support.models import Sleeper, mlp
from tests.support.synthetic import NET, make_profile


@pytest.mark.parametrize(
    ("rows", "columns", "value"),
    [
        (slice(None), list(schema.TIME_COLUMNS), math.nan),
        (3, ["cpu_ms", "cpu_self_ms", "cpu_fwd_ms", "cpu_bwd_ms"], math.nan),
        (3, ["cuda_ms"], 1.0),
        (3, ["cpu_self_ms"], 99.0),
    ],
)
def test_a_table_that_is_missing_or_off_does_not_add_up(rows, columns, value):
    profile = make_profile(NET)
    assert_adds_up(profile)
    profile.df.loc[rows, columns] = value
    with pytest.raises(AssertionError):
        assert_adds_up(profile)


@pytest.fixture(scope="module")
def run():
    """A real profile, and what a stopwatch and arithmetic say about it."""
    model, x = mlp(16, 64).append(sleeper := Sleeper(20, 20)), torch.ones(8, 16)
    start = time.perf_counter()
    with nbprof.profile() as profile:
        for _ in range(2):
            model(x).sum().backward()
    wall_ms = sleeper.slept.total(), (time.perf_counter() - start) * 1e3
    hidden = 8 * 64 * 4
    known = {("model.1", "cpu_peak_bytes"): hidden, ("model.1", "cpu_held_bytes"): hidden}
    return profile, {"wall_ms": wall_ms, "known_bytes": known}


def scale_table(profile, suffix, factor):
    profile.df[[name for name in schema.METRICS if name.endswith(suffix)]] *= factor


def scale_all_times(profile, factor):
    scale_table(profile, "_ms", factor)
    profile.timeline[["start_ms", "duration_ms"]] *= factor
    profile.summary.wall_ms *= factor


def scale_all_bytes(profile, factor):
    scale_table(profile, ("alloc_bytes", "freed_bytes", "peak_bytes", "held_bytes"), factor)
    profile.memory_timeline["bytes"] *= factor
    profile.summary.memory["cpu"].peak_bytes *= factor


def test_a_real_profile_agrees_with_its_witnesses(run):
    profile, witnesses = run
    assert_adds_up(profile, **witnesses)


@pytest.mark.parametrize("factor", [math.nan, 0, 0.5, 0.99, 1.01, 2])
@pytest.mark.parametrize("suffix", ["_ms", "_bytes", "_alloc_bytes", "_freed_bytes", "_peak_bytes"])
def test_a_table_that_is_blank_or_scaled_does_not_add_up(run, suffix, factor):
    scale_table(profile := copy.deepcopy(run[0]), suffix, factor)
    with pytest.raises(AssertionError):
        assert_adds_up(profile)


@pytest.mark.parametrize(
    "damage",
    [
        lambda p: (scale_table(p, "_ms", 0.5), setattr(p.summary, "wall_ms", p.df.cpu_ms[0])),
        lambda p: (scale_table(p, "_bytes", math.nan), p.summary.memory.clear()),
        lambda p: scale_table(p, "_held_bytes", 100),
        lambda p: scale_all_bytes(p, 0),
        lambda p: scale_all_bytes(p, 1 / 16),
        lambda p: setattr(p.summary, "wall_ms", None),
    ],
)
def test_a_summary_that_shares_the_fault_does_not_hide_it(run, damage):
    damage(profile := copy.deepcopy(run[0]))
    with pytest.raises(AssertionError):
        assert_adds_up(profile)


@pytest.mark.parametrize("factor", [0.5, 2])
def test_known_bytes_show_a_factor_that_is_everywhere(run, factor):
    scale_all_bytes(profile := copy.deepcopy(run[0]), factor)
    with pytest.raises(AssertionError):
        assert_adds_up(profile, **run[1])


@pytest.mark.parametrize(("bound", "factor"), [(0, 0.99), (1, 1.01)])
def test_a_stopwatch_shows_a_factor_that_is_everywhere(run, bound, factor):
    profile, witnesses = copy.deepcopy(run)
    scale_all_times(profile, factor * witnesses["wall_ms"][bound] / profile.summary.wall_ms)
    assert_adds_up(profile)
    with pytest.raises(AssertionError):
        assert_adds_up(profile, **witnesses)
