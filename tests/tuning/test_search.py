"""Which changes are recommended, and what the result says of them."""

import itertools
import pickle

import pytest
import torch
from torch import nn

import nbprof
from nbprof.tuning.change import Change
from nbprof.tuning.search import tune
from tests.tuning.planted import Saves, Training, tuned


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU())


X = torch.ones(4, 8)


def test_those_that_help_are_combined_and_measured_as_a_whole(cost, model):
    changes = [Saves(cost, "a", 4), Saves(cost, "b", 2), Saves(cost, "b again", 1, cause="b")]
    result = tuned(lambda: model(X), *changes, Saves(cost, "idle", 0), Saves(cost, "<bad>", -10))
    assert result.df[["change", "status", "chosen"]].values.tolist() == [
        ["a", "faster", True],
        ["b", "faster", True],
        ["b again", "faster", False],
        ["idle", "same", False],
        ["<bad>", "slower", False],
    ]
    assert result.df.speedup.tolist() == pytest.approx([10 / 6, 10 / 8, 10 / 9, 1, 0.5], rel=0.01)
    assert result.interval[0] <= result.speedup == pytest.approx(2.5, rel=0.01)
    assert result.df.reason[2] == "It adds nothing to a + b."
    assert result.code.endswith("# a on model\n# b on model")
    assert result.comparison.df.path[1] == "model" and result.comparison.max_error == 0
    for shown in (str(result), result.to_markdown(), result._repr_html_()):
        assert "2.50× as fast" in shown and "together" in shown and "# b on model" in shown
    assert "<bad>" not in result.to_markdown() + result._repr_html_()

    assert sum(cost.values()) == 10
    assert result.apply() is result.apply() and sum(cost.values()) == 4
    stored = pickle.loads(pickle.dumps(result))
    result.undo()
    assert sum(cost.values()) == 10
    assert str(stored) == str(result)


def test_nothing_helped(cost, model):
    result = tuned(fn := lambda: model(X), Saves(cost, "idle", 0), "tf32")
    assert (result.speedup, result.code, result.comparison) == (1, "", None)
    assert str(result).startswith("Nothing helped") and result.apply() is fn
    assert "Skipped tf32: The code does not run on a CUDA GPU." in str(result)


@pytest.mark.parametrize(
    ("what", "code"),
    [
        ("outputs", "{}.register_forward_hook(lambda m, a, out: out * 1.1)"),
        (
            "gradients",
            "{}.register_forward_hook(lambda m, a, out: out + (out - out.detach()) / 10)",
        ),
        ("updated weights", "{1}.param_groups[0]['lr'] *= 1.1"),
    ],
)
def test_a_faster_change_with_other_results_is_not_recommended(cost, what, code):
    class Wrong(Saves):
        def code(self, work):
            return code.format(work.name(work.models[0]), *map(work.name, work.optimizers))

        def apply(self, work):
            super().apply(work)
            Change.apply(self, work)

    job = Training()
    job.step()
    if what == "outputs":
        job.step = torch.no_grad()(lambda: job.model(job.x))
    result = tuned(job.step, Wrong(cost, "wrong", 5))
    (row,) = result.df.itertuples()
    assert (row.status, result.code) == ("differs", "") and row.speedup > 1.9
    assert f"The {what} differ by" in row.reason and 0.09 < row.max_error < 0.25
    if what == "outputs":
        assert tuned(job.step, Wrong(cost, "wrong", 5), tolerance=0.3).speedup > 1.9


def test_other_dropout_masks_are_no_difference(cost):
    class Redraws(Saves):
        redraws = True

        def wrap(self, fn):
            return lambda: (torch.rand(1), fn())[1]

    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
    (row,) = tuned(lambda: model(X), Redraws(cost, "redraws", 5)).df.itertuples()
    assert (row.status, row.max_error, row.checked_without_dropout) == ("faster", 0, True)
    assert model[1].training


def test_code_that_does_different_work_is_refused(model):
    batches, sizes, scales = iter([X]), itertools.count(1), itertools.count(1)
    calls = itertools.count(1)

    class Grows(nn.Module):
        depth = 0

        def forward(self, x):
            self.depth += 1
            return [model(x) for _ in range(self.depth)][-1]

    grows = Grows()
    for fn, cause in (
        (lambda: [model(x) for x in batches], "another had nothing"),
        (lambda: model(torch.ones(next(sizes), 8)), "another had Sequential on"),
        (lambda: model(X * next(scales)), "its outputs differ"),
        (lambda: [model(X) for _ in range(1 + (next(calls) % 8 == 0))], "another had Sequential"),
        (lambda: grows(X), "calls, and then"),
    ):
        with pytest.raises(nbprof.ProfileError, match=f"different work on each run.*{cause}"):
            tuned(fn)


def test_a_compilation_is_not_begun_without_the_time_for_it(model):
    (row,) = tuned(lambda: model(X), "compile", seconds=10).df.itertuples()
    assert row.status == "skipped" and "more seconds" in row.reason


def test_only_the_given_models_are_changed(cost, model):
    other = nn.Linear(8, 8)
    result = tuned(lambda: other(model(X)), Saves(cost, "a", 5), models=[other])
    assert result.code.endswith("# a on other")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"goal": "speed"}, "goal must be"),
        ({"seconds": 0}, "seconds must be"),
        ({"tolerance": "1%"}, "tolerance must be"),
        ({"changes": ["fuse"]}, "nor one of no_grad, "),
        ({"changes": ["tf32", "tf32"]}, "same name"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(nbprof.ProfileError, match=message):
        tune(lambda: pytest.fail("It ran."), **options)


@pytest.mark.simulated_gpu
def test_tf32_is_timed_to_the_end_of_the_gpus_work(gpu, monkeypatch):
    monkeypatch.setattr("tests.support.simulated_gpu.NS_PER_FLOP", 200)
    model, x = nn.Linear(64, 64).cuda(), torch.ones(64, 64, device="cuda")
    result = tuned(lambda: model(x), "tf32")
    assert result.df.status[0] == "faster" and 2 < result.speedup < 9, result
    assert result.code == 'import torch\ntorch.set_float32_matmul_precision("high")'
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_finding_that_a_trial_would_settle_says_so(model):
    with nbprof.profile() as p:
        model(torch.ones(2**20, 8))
    (finding,) = (found for found in p.findings if found.rule == "unused_gradients")
    assert "--tune" in finding.action
