"""What fits a budget, also after running out of memory."""

import json
import os
import subprocess
import sys
from itertools import combinations

import pytest
import torch
from torch import nn

import nbprof
from nbprof import ProfileError
from nbprof.analysis.forecast.sizes import parse_bytes
from tests.support.changes import paste, stack, train_step
from tests.support.models import Does, mlp

X = torch.ones(1000, 16)


def total(profile):
    return profile.summary.memory["cpu"].total_bytes


def test_both_answers_fit_and_the_batch_is_the_largest(stacked):
    budget, model = 0.6 * total(stacked), stack()
    fit = stacked.fit(budget)
    rows = int(1000 * fit.batch)
    assert total(train_step(model, X[:rows])) <= budget < total(train_step(model, X[: rows + 5]))
    assert 1 < len(fit.checkpoint) < 5
    paste(fit.forecast.code, model)
    assert total(train_step(model, X)) <= budget


def test_it_takes_the_blocks_that_cost_the_least_time():
    model = stack()
    p = train_step(model, X)
    # Two layers are made slow where it counts, by stretching the recorded time before `down`.
    stored = p._data()
    for layer in (0, 2):
        at = stored.step_calls.set_index("path").start_ms[f"model.layers.{layer}.act"]
        for frame in (stored.blocks, stored.step_calls):
            times = frame.columns[frame.columns.str.endswith("_ms")]
            frame[times] += 1000.0 * (frame[times] >= at)
    assert p.forecast("model.layers.2").extra_ms > 1000
    budget = 0.75 * total(p)
    layers = [f"model.layers.{i}" for i in range(6)]
    choices = [p.forecast(names) for count in (1, 2, 3) for names in combinations(layers, count)]
    best = min((f for f in choices if f.total_bytes <= budget), key=lambda f: f.extra_ms)
    assert p.fit(budget).checkpoint == best.checkpoint
    assert best.extra_ms < 1000


def test_a_budget_that_is_ample_or_hopeless(stacked):
    ample, hopeless = stacked.fit(), stacked.fit("1 KiB")
    assert ample.budget_bytes == stacked.env["devices"][0]["memory_bytes"]
    assert (ample.checkpoint, hopeless.checkpoint, hopeless.batch) == ((), None, 0)
    assert "Today's batch fits as it is" in str(ample) and ample.batch > 1
    assert "No batch size fits" in str(hopeless)
    assert stacked.fit(total(stacked)).batch == pytest.approx(1)
    for bad in (0, -5, "lots", float("nan"), 10**400, [1]):
        with pytest.raises(ProfileError, match="size"):
            stacked.fit(bad)


def test_a_block_that_overwrites_its_input_is_not_proposed():
    blocks = (nn.Sequential(nn.ReLU(inplace=True), mlp(16, 128)) for _ in range(4))
    model = nn.Sequential(nn.Linear(16, 16), *blocks)
    lowest = train_step(model, X).fit(1).forecast
    assert lowest.checkpoint == ("model.1.1", "model.2.1", "model.3.1")
    paste(lowest.code, model)
    train_step(model, X)


def test_sizes():
    texts = ["16GiB", " 1.5 GB ", "500m", "4096", "2 kib", "1e9", "12 bytes"]
    assert list(map(parse_bytes, texts)) == [2**34, 1.5e9, 5e8, 4096, 2048, 1e9, 12]


@pytest.mark.parametrize("made", ["before", "in the cell", "as a slice"])
def test_the_input_counts_once_wherever_it_was_made(made):
    model, older = nn.Linear(1024, 2, bias=False), torch.ones(1024, 1024)
    x = older[:256] if made == "as a slice" else torch.ones(256, 1024)
    with nbprof.profile() as p:
        for _ in range(2):
            model(x.clone() if made == "in the cell" else x).sum().backward()
    assert total(p) == pytest.approx(2**20, rel=0.05)
    assert p.forecast(batch=8).total_bytes == pytest.approx(2**23, rel=0.05)
    assert p.fit(2**23).batch == pytest.approx(8, rel=0.05)
    assert "Total  1.0" in str(p.forecast(batch=8))


@pytest.mark.parametrize("registered", [True, False])
def test_an_older_buffer_counts_and_does_not_grow(registered):
    model = nn.Linear(16, 16)
    (model.register_buffer if registered else model.__setattr__)("table", torch.zeros(2**20))
    p = train_step(model, X[:4].clone())
    assert p.forecast(batch=4).total_bytes == pytest.approx(2**22, rel=0.01)
    assert p.fit(2**21).batch == 0


def test_small_factors_have_no_exponent(stacked):
    assert "0.00000799 times the batch" in str(stacked.forecast(batch=7.99e-6))
    least = stacked.forecast(batch=1e-5).total_bytes
    assert "Less than a thousandth of the batch fits" in str(stacked.fit(least))


def run_out(message, phase):
    """The profile of a step whose last layer is refused memory."""

    def refuse(*_):
        raise torch.OutOfMemoryError(message)

    def last(_, x):
        if phase == "forward":
            refuse()
        x = x + 1
        x.register_hook(refuse)
        return x + 1

    model = nn.Sequential(stack(), Does(last))
    with pytest.raises(torch.OutOfMemoryError), nbprof.profile() as p:
        model(X).sum().backward()
    return p


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_step_that_ran_out_gives_no_number(phase):
    p = run_out("CPU out of memory. Tried to allocate 3.00 MiB.", phase)
    for ask in (p.fit, p.forecast, lambda: p.fit("1 GiB")):
        with pytest.raises(ProfileError, match="Profile a batch small enough to finish"):
            ask()
    offered = parse_bytes(p.notes[0].split('"')[1])
    process = p.summary.process_memory
    room = total(p) + process.limit_bytes - process.peak_bytes
    assert 0.79 * room <= offered <= 0.8 * room
    assert "checkpoint" not in [finding.rule for finding in p.findings]


def test_an_interrupted_loop_is_forecast_from_the_steps_that_ended():
    model = stack()
    with pytest.raises(KeyboardInterrupt), nbprof.profile() as p:
        for step in range(4):
            model.zero_grad()
            loss = model(X).sum()
            if step == 3:
                raise KeyboardInterrupt
            loss.backward()
    wanted = train_step(model, X).forecast("Residual").peak_bytes
    assert p.forecast("Residual").peak_bytes == pytest.approx(wanted, rel=0.05)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the cap.")
def test_the_remedies_run_under_a_real_cap():
    command = [sys.executable, "-m", "tests.analysis.forecast.capped"]
    # As the note of `fit` says. Otherwise glibc keeps what checkpointing frees.
    env = os.environ | {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}
    done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    assert done.returncode == 0, done.stderr
    ran = json.loads(done.stdout)
    assert ran["smaller batch"] and ran["checkpointed"]
    # A row needs about 0.13 MiB, of the 250 MiB that the cap leaves.
    assert ran["rows"] > 1000 and "checkpoint" not in ran["findings"]
