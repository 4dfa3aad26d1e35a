"""`nbprof.compare` on two functions."""

import gc
import random
import subprocess
import sys

import pandas as pd
import pytest
import torch
from torch import nn

import nbprof
from nbprof import ProfileError
from tests.support.checks import assert_adds_up, rows
from tests.support.synthetic import flagged


def test_the_sides_take_turns_and_swap_places_each_round(capsys):
    order, state = [], (random.getstate(), torch.get_rng_state())
    change = nbprof.compare(
        lambda: order.append("a"), lambda: order.append("b"), warmup=2, repeat=3
    )
    assert "".join(order) == "abbaabbaab"
    assert change.before.summary.runs == change.after.summary.runs == 3
    assert "run 3 of 3" in capsys.readouterr().err
    assert random.getstate() == state[0] and torch.equal(torch.get_rng_state(), state[1])


def test_a_slower_module_is_found_and_saved_sides_are_still_paired(tmp_path, fake_clock):
    old, new = (nn.Sequential(fake_clock.layer(5), fake_clock.layer(ms)) for ms in (5, 30))
    change = nbprof.compare(lambda: old(0), lambda: new(0), repeat=10, progress=False)
    assert change.df.status.tolist() == ["slower", "slower", "same", "slower"]
    assert change.df.ratio_low.tolist() == pytest.approx([3.5, 3.5, 1, 6])
    assert "10 runs each, in turn" in str(change)
    assert_adds_up(change.before)

    change.before.save(tmp_path / "a")
    change.after.save(tmp_path / "b")
    pd.testing.assert_frame_equal(nbprof.compare(tmp_path / "a", tmp_path / "b").df, change.df)
    other = nbprof.compare(lambda: old(0), lambda: new(0), repeat=2, progress=False)
    assert "measured apart" in nbprof.compare(change.before, other.after).notes[-1]


def test_a_slower_module_is_found_in_runs_measured_apart(fake_clock):
    layer = fake_clock.layer
    net = nn.Sequential(layer(10), nn.Sequential(layer(10), layer(60)), layer(10))
    before = nbprof.measure(lambda: net(0), progress=False)
    net[1][1] = layer(120)
    comparison = nbprof.compare(before, nbprof.measure(lambda: net(0), progress=False))
    assert flagged(comparison) == flagged(comparison, "slower")
    assert flagged(comparison) == ["(cell)", "net", "net.1", "net.1.1"]
    assert rows(comparison).cpu_self_ms_delta["net.1.1"] == pytest.approx(60)


def test_no_run_pays_for_a_full_collection_of_the_tables_before_it():
    running, during = [], []

    def allocate():
        running.extend([] for _ in range(2 * gc.get_threshold()[0]))
        running.clear()

    def watch(phase, info):
        if info["generation"] == 2:
            during.append(bool(running))

    # With few old objects, full collections are soon due.
    gc.freeze()
    gc.collect()
    gc.callbacks.append(watch)
    try:
        nbprof.compare(allocate, allocate, progress=False)
    finally:
        gc.callbacks.remove(watch)
        gc.unfreeze()
    assert during and not any(during)


@pytest.mark.simulated_gpu
def test_two_functions_are_compared_by_their_kernels(gpu):
    old, new = (
        nn.Sequential(nn.Linear(64, 64), nn.Linear(64, width)).cuda() for width in (64, 128)
    )
    x = torch.ones(64, 64, device="cuda")
    change = nbprof.compare(lambda: old(x), lambda: new(x), repeat=3, progress=False)
    wider = rows(change).loc["new.1"]
    assert wider.status == "slower" and 1.9 < wider.ratio_low <= wider.ratio_high < 2
    assert rows(change).cuda_ratio_high["new.0"] == pytest.approx(1)
    assert change.ops.path[0] == "new.1" and change.ops.cuda_ms_delta[0] == pytest.approx(
        wider.cuda_ms_delta
    )
    assert "kernels" in str(change).splitlines()[0] and "CUDA time" in change.to_markdown()
    with pytest.raises(AssertionError, match=r"more CUDA time.* To blame: new\.1 "):
        change.check(time=0.10)
    with pytest.raises(AssertionError, match="more CUDA peak memory"):
        change.check(peak=0.05)


def test_either_functions_error_comes_through():
    for sides in ((print, lambda: 1 / 0), (lambda: 1 / 0, print)):
        with pytest.raises(ZeroDivisionError):
            nbprof.compare(*sides, progress=False)


def test_bad_arguments_are_refused():
    with pytest.raises(ProfileError, match="not one of each"):
        nbprof.compare("base.nbprof", print)
    with pytest.raises(ProfileError, match="repeat must be a whole number"):
        nbprof.compare(print, print, repeat=0)


RANK = """
import random, sys, torch, nbprof
import torch.distributed as dist

rank = int(sys.argv[1])
random.seed(rank)
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)

def reduce(value):
    total = torch.tensor([value])
    dist.all_reduce(total)
    assert total.item() == 2 * value

change = nbprof.compare(lambda: reduce(1), lambda: reduce(10), repeat=6, progress=False)
change.before.save(f"before/rank{rank}.nbprof")
change.after.save(f"after/rank{rank}.nbprof")
dist.destroy_process_group()
"""


def test_ranks_that_run_collectives_agree_on_the_order(tmp_path):
    for folder in ("before", "after"):
        (tmp_path / folder).mkdir()
    store = (tmp_path / "store").as_uri()
    commands = ([sys.executable, "-c", RANK, rank, store] for rank in "01")
    ranks = [subprocess.Popen(command, cwd=tmp_path) for command in commands]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert "6 runs each" in str(nbprof.compare(tmp_path / "before", tmp_path / "after"))
