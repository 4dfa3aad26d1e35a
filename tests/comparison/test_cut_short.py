"""What `compare` and `measure` keep after an error or an interrupt, and the calls they refuse."""

import itertools

import pytest
import torch
from torch import nn

import nbprof
from nbprof import ProfileError
from nbprof.capture import measure
from tests.support.checks import rows


def failing(model, call, error):
    calls = itertools.count(1)

    def run():
        model(0)
        if next(calls) == call:
            raise error

    return run


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize(
    ("error", "cause"), [(KeyboardInterrupt, "An interrupt"), (KeyError, "KeyError")]
)
def test_the_finished_rounds_are_kept_and_the_side_is_named(fake_clock, capsys, side, error, cause):
    sides = {
        role: failing(fake_clock.layer(ms), 4 if role == side else 0, error)
        for role, ms in (("before", 3), ("after", 5))
    }
    with pytest.raises(error) as raised:
        nbprof.compare(**sides, warmup=1, repeat=9)
    change = raised.value.nbprof_result
    assert [change.df.cpu_ms_before[1], change.df.cpu_ms_after[1]] == pytest.approx([3, 5], 1e-3)
    assert change.before.summary.runs == change.after.summary.runs == 2
    said = f"Only 2 of 9 runs finished on both sides. {cause} ended run 3 of 9 of `{side}`."
    assert str(change).count(said) == 1 and said in capsys.readouterr().err
    with pytest.raises(ProfileError, match="cannot pass"):
        change.check(time=1)


def test_measure_keeps_its_finished_runs_and_can_be_silent(capsys):
    model = nn.Identity()
    with pytest.raises(KeyboardInterrupt) as raised:
        nbprof.measure(failing(model, 5, KeyboardInterrupt), progress=False)
    mean = raised.value.nbprof_result
    assert mean.summary.runs == 3 and rows(mean).calls["model"] == 1
    assert mean.notes[0].startswith("Only 3 of 10 runs finished.") and not capsys.readouterr().err


def test_before_any_round_has_finished_the_failed_run_is_kept():
    with pytest.raises(KeyError) as raised:
        nbprof.compare(print, failing(nn.Identity(), 1, KeyError), progress=False)
    assert "warm-up 1 of 2 of `after` alone" in raised.value.nbprof_result.notes[0]


def test_an_interrupt_while_the_means_are_made_loses_no_run(monkeypatch):
    def interrupted(runs):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(measure, "mean_of_runs", interrupted)
    with pytest.raises(KeyboardInterrupt) as raised:
        nbprof.measure(lambda: torch.ones(1), warmup=0, repeat=2, progress=False)
    summary = raised.value.nbprof_result.summary
    assert summary.runs == 2 and summary.failure is None


def generator():
    yield


async def coroutine():
    pass


@pytest.mark.parametrize(
    ("after", "options", "cause"),
    [
        (generator, {}, "`after` is an async function or a generator"),
        (coroutine, {}, "`after` is an async function or a generator"),
        (lambda x: x, {}, "`after` is called with no arguments, but is missing .* 'x'"),
        (nn.ReLU(), {}, "missing .* 'input'"),
        (print, {"repeat": True}, "repeat must be a whole number"),
        (print, {"warmup": -1}, "warmup must be a whole number"),
        (print, {"steps": "3"}, "steps must be"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_runs(after, options, cause):
    ran = []
    with pytest.raises(ProfileError, match=cause):
        nbprof.compare(lambda: ran.append(1), after, **options)
    assert not ran


def test_steps_are_not_ignored_for_files():
    with pytest.raises(ProfileError, match="applies only to functions"):
        nbprof.compare("a.nbprof", "b.nbprof", steps=3)
