"""The time that nbprof spends on a row's first call is in no module's row."""

import threading

import pytest
import torch
from torch import nn

import nbprof
from nbprof.capture.modules import shapes, state_sizes
from tests.support.checks import assert_adds_up, rows


@pytest.fixture
def looks(fake_clock, monkeypatch):
    """Each look at a call's inputs or outputs takes 5 ms, and is listed."""
    seen, look = [], shapes.of
    monkeypatch.setattr(shapes, "of", lambda *args: seen.append(fake_clock.spend(5)) or look(*args))
    return seen


def test_it_is_left_out_as_a_pause_is(fake_clock, looks):
    model = nn.Sequential(nn.Sequential(fake_clock.layer(1), fake_clock.layer(2)))
    with nbprof.profile() as p:
        model(torch.ones(2))
    assert_adds_up(p)
    assert p.df.cpu_ms.tolist() == pytest.approx([3, 3, 3, 1, 2])
    assert p.summary.pause_ms >= 5 * 2 * 4


def test_beside_another_thread_it_is_the_cells_own_time(fake_clock, looks):
    model, other = nn.Sequential(fake_clock.layer(1), fake_clock.layer(2)), nn.Identity()
    with nbprof.profile() as p:
        worker = threading.Thread(target=other, args=[1])
        worker.start()
        worker.join()
        model(torch.ones(2))
    assert_adds_up(p)
    assert rows(p).cpu_ms["model"] == pytest.approx(3)
    assert p.summary.wall_ms >= 3 + 5 * 2 * 3


def test_sizing_an_optimizers_state_is_left_out_too(fake_clock, monkeypatch):
    size = state_sizes._bytes
    monkeypatch.setattr(state_sizes, "_bytes", lambda x: (fake_clock.spend(5), size(x))[1])
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters())
    with nbprof.profile() as p:
        fake_clock.spend(1)
        optimizer.step()
    assert (p.summary.wall_ms, p.summary.pause_ms) == pytest.approx((1, 10))


def test_the_estimate_for_calls_is_at_most_their_callers_self_time(fake_clock, monkeypatch):
    monkeypatch.setattr("nbprof.capture.calibration.call_ns", lambda: 1e9)
    model = nn.Sequential(fake_clock.layer(7))
    with nbprof.profile(memory=False) as p:
        fake_clock.spend(2)
        model(1)
    assert p.summary.overhead_ms == pytest.approx(2)


def test_repeats_look_again_only_when_the_models_inputs_change(looks):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))
    sizes, counts = iter([2, 2, 2, 3]), []

    def run():
        looks.clear()
        model(torch.ones(next(sizes), 4))
        counts.append(len(looks))

    p = nbprof.measure(run, repeat=3, progress=False)
    assert [count > 40 for count in counts] == [True, False, False, True]
    assert rows(p).output_shapes["model.7"] == "[2, 4]"


def test_merging_old_pauses_changes_no_time(fake_clock, looks, monkeypatch):
    monkeypatch.setattr("nbprof.capture.clock._KEPT_PAUSES", 3)
    model, capture = fake_clock.layer(2), nbprof.profile()
    with capture as p:
        model(torch.ones(1))
        with torch.profiler.record_function("loop"):
            for size in range(2, 32):
                model(torch.ones(size))
                capture.flush()
        assert len(capture._run.recorder._clock._pauses.start) < 12
    assert_adds_up(p)
    assert p.summary.wall_ms == pytest.approx(62)
    assert p.details.set_index("path").first_call_ms["loop"] == pytest.approx(60)
