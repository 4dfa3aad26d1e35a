"""What fits a budget, also after running out of memory."""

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
    for bad in (0, -5, "lots", float("nan"), [1]):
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
def test_what_would_have_fitted(phase):
    p = run_out("CPU out of memory. Tried to allocate 3.00 MiB.", phase)
    held = p.summary.memory["cpu"].peak_bytes
    assert p.forecast().peak_bytes == pytest.approx(held + 3 * 2**20, rel=0.02)
    fit = p.fit()
    assert fit.budget_bytes == total(p)
    assert fit.batch == pytest.approx(held / (held + 3 * 2**20), rel=0.02)
    # Each layer frees 1,024,000 bytes.
    assert len(fit.checkpoint) in (3, 4) and fit.forecast.total_bytes <= total(p)
    assert "would have fitted 0.6" in p.notes[0] and "checkpointed" in p.notes[0]
    assert "only as far as it got" in str(fit)
    assert [finding.rule for finding in p.findings] == ["checkpoint"]


def test_an_error_that_does_not_tell_the_size():
    p = run_out("out of memory", "forward")
    assert "does not tell how much more" in str(p.fit(2**22)) and p.fit(2**22).checkpoint
    with pytest.raises(ProfileError, match="Give a budget"):
        p.fit()


def test_the_size_in_the_real_allocators_error():
    model = nn.Sequential(stack(), Does(lambda _, x: x.new_empty(2**58)))
    with pytest.raises(RuntimeError), nbprof.profile() as p:
        model(X)
    assert p.forecast().peak_bytes == pytest.approx(2**60)
