"""Tuning leaves the models, optimizers, random state and settings bit for bit as they were."""

import itertools
import signal

import pytest
import torch
from torch import nn

import nbprof
from nbprof.tuning import snapshot
from nbprof.tuning.change import Change
from tests.tuning.planted import Saves, Training, frozen, tuned

CHANGES = ("fused_optimizer", "channels_last", "autocast")


@pytest.mark.parametrize("steps_before", [0, 2])
def test_after_a_search(cost, steps_before):
    job = Training()
    for _ in range(steps_before):
        job.step()
    before, places = job.state(), [p.data_ptr() for p in job.model.parameters()]
    result = tuned(job.step, *CHANGES, Saves(cost, "quick", 5), tolerance=0.5)
    assert set(result.df.status) <= {"faster", "same", "smaller"}, result
    assert job.state() == before
    assert [p.data_ptr() for p in job.model.parameters()] == places


def interrupt():
    signal.raise_signal(signal.SIGINT)


def run_out():
    raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize("stop", [interrupt, run_out])
@pytest.mark.parametrize("call", [0, 3, 14, 15, 20, 43])
def test_after_a_stop_in_any_run(cost, stop, call):
    job, calls = Training(), itertools.count()
    job.step()
    job.model[-1].register_forward_hook(lambda *_: stop() if next(calls) >= call else None)
    before = job.state()
    with pytest.raises((KeyboardInterrupt, torch.OutOfMemoryError)) as caught:
        tuned(job.step, *CHANGES)
    assert job.state() == before
    if call == 43:
        kept = caught.value.nbprof_result
        assert kept.df.set_index("change").speedup["fused_optimizer"] == pytest.approx(1, abs=0.01)
        assert "ended the trials early" in str(kept)


def test_a_change_that_fails_half_way_and_cannot_undo_itself(cost):
    class Wrecks(Change):
        def apply(self, work):
            work.models[0].double().eval().requires_grad_(False)
            work.models[0][0] = nn.Identity()
            torch.set_float32_matmul_precision("medium")
            raise ValueError("my secret")

    job = Training()
    job.step()
    before = job.state()
    result = tuned(job.step, Wrecks)
    assert job.state() == before
    assert result.df.reason.tolist() == ["It raised ValueError: my secret"]
    assert "secret" not in result.to_markdown() + result.to_text() + result.to_csv()


def test_a_model_that_the_code_reaches_by_no_name(cost):
    globals()["unnamed"] = norm = nn.BatchNorm1d(4)
    before = frozen(norm.state_dict())
    tuned(lambda: globals()["unnamed"](torch.randn(3, 4)).sum().backward(), Saves(cost, "a", 5))
    assert frozen(norm.state_dict()) == before and norm.weight.grad is None


def test_a_loose_tensor_and_a_cache_that_grows_with_its_length(cost):
    class Caches(nn.Linear):
        length, table = 0, None

        def forward(self, x):
            if self.length < len(x):
                self.length, self.table = len(x), torch.ones(len(x), 1)
            return super().forward(x) * self.table

    model, x = Caches(2, 2), torch.ones(3, 2, requires_grad=True)

    def step():
        model(x).sum().backward()
        x.data -= x.grad

    tuned(step, "autocast")
    assert (model.length, model.table, x.grad) == (0, None, None) and x.eq(1).all()


def test_a_copy_that_would_not_fit_is_refused_before_the_first_run(monkeypatch):
    monkeypatch.setattr(snapshot, "free_bytes", lambda: 2**20)
    model, calls = nn.Linear(512, 512), []
    with pytest.raises(nbprof.ProfileError, match=r"copy .* 1\.00 MiB.* free"):
        tuned(lambda: calls.append(model(torch.ones(512))))
    assert not calls


def test_a_lazy_module_is_refused_and_stays_lazy():
    model = nn.LazyLinear(2)
    with pytest.raises(nbprof.ProfileError, match="Run the model once"):
        tuned(lambda: model(torch.ones(3)))
    assert model.has_uninitialized_params()


@pytest.mark.gpu
def test_the_changes_for_a_gpu(cost):
    job = Training("cuda")
    job.step()
    before = job.state()
    result = tuned(job.step, "tf32", "cudnn_benchmark", "fused_optimizer", "fewer_threads")
    assert job.state() == before
    assert result.df.set_index("change").status.to_dict() == {
        **dict.fromkeys(["tf32", "cudnn_benchmark", "fused_optimizer"], "same"),
        "fewer_threads": "skipped",
    }, result
