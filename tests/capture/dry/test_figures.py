"""A dry run's figures are those of the real run."""

import pytest
import torch
from torch import nn

import nbprof
from tests.capture.dry.support import dry, job, mlp, real, total, train

SIZES = ("parameter_bytes", "gradient_bytes", "optimizer_bytes", "activation_bytes", "total_bytes")


def assert_same_memory(found, truth):
    for name in SIZES:
        want = getattr(truth.summary.memory["cpu"], name)
        assert getattr(found.summary.memory["cpu"], name) == pytest.approx(want, rel=0.01), name


def test_a_model_made_in_the_run_has_the_real_figures():
    found, truth = dry(job), real(job, ops=True)
    assert_same_memory(found, truth)
    for column in ("path", "calls", "params", "input_shapes", "flops"):
        assert found.df[column].equals(truth.df[column]), column
    assert found.df["cpu_held_bytes"].tolist() == pytest.approx(
        truth.df["cpu_held_bytes"].tolist(), rel=0.01, abs=4096
    )
    assert found.summary.steps == 2


@pytest.mark.parametrize("given", [False, True])
def test_an_older_model_and_its_optimizer_state_count(given):
    model, x = mlp(), torch.randn(512, 256)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, x)
    with nbprof.profile(*[model] * given, dry=True) as found:
        train(model, optimizer, x)
    assert_same_memory(found, real(lambda: train(model, optimizer, x)))


@pytest.mark.parametrize("run", [real, dry])
def test_a_model_that_is_dropped_with_its_only_step_counts_once(run):
    def step():
        model = nn.Linear(1024, 1024, bias=False)
        train(model, torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.ones(1, 1024), steps=1)

    assert total(run(step)) == pytest.approx(3 * 4 * 2**20, rel=0.01)


def test_no_frame_has_a_time_and_the_header_says_why():
    p = dry(job, lines=True)
    for frame in (p.df, p.steps, p.ops, p.lines, p.details):
        assert len(frame)
        assert frame.filter(regex="_ms$").isna().all().all()
    assert p.lines["cpu_alloc_bytes"].sum() == p.df["cpu_alloc_bytes"][0]
    assert p.summary.wall_ms is None
    assert "dry run" in p.to_text().splitlines()[0]
    assert "At peak" in p.to_text() and "overlapped" not in p.to_text()


def test_files_selections_forecasts_and_comparisons_work(tmp_path):
    p = dry(job)
    p.save(tmp_path / "p.nbprof")
    p.to_html(tmp_path / "p.html")
    p.to_csv(tmp_path / "p.csv")
    loaded = nbprof.load(tmp_path / "p.nbprof")
    assert loaded.summary.dry
    assert nbprof.load(tmp_path / "p.csv").df["flops"].equals(p.df["flops"])
    assert p.select(steps=1).df["flops"][0] == p.df["flops"][0] / 2
    assert p.select(steps=1).df["cpu_ms"].isna().all()
    larger = dry(lambda: job(2400))
    assert loaded.forecast(batch=4).total_bytes == pytest.approx(total(larger), rel=0.02)
    assert "Time" not in str(loaded.forecast(batch=4))
    assert "dry run" in nbprof.compare(p, larger).to_text()


def test_terabytes_are_counted_and_not_allocated():
    def huge():
        model = nn.Linear(2**20, 2**20, bias=False)
        model(torch.randn(2, 2**20)).sum().backward()

    assert total(dry(huge)) == pytest.approx(2 * 4 * 2**40, rel=1e-4)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(64, 64)

    def forward(self, x):
        x = self.project(x)
        return nn.functional.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize("make", [mlp, Attention])
def test_a_meta_model_is_counted_with_no_option(make):
    def run(device, **options):
        with torch.device(device):
            model, x = make(), torch.randn(1, 2, 512, 256 if make is mlp else 64)
        optimizer = torch.optim.AdamW(model.parameters())
        return model, real(lambda: train(model, optimizer, x), **options)

    (model, found), (_, truth) = run("meta"), run("meta", dry=True)
    assert_same_memory(found, truth)
    assert found.df["cpu_ms"].isna().all()
    assert found.fit(0.9 * total(found)).batch < 1
    assert all(p.grad.is_meta for p in model.parameters())


def test_fit_finds_the_largest_size_of_something_that_grows_with_its_square():
    def step(length):
        x = nn.Linear(16, 16)(torch.randn(length, 16))
        (x @ x.T).softmax(-1).sum().backward()

    found = nbprof.fit(step, "1 GiB", low=2048)
    assert total(found.profile) <= 2**30 < total(dry(lambda: step(found.size + 1)))
    assert len(found.totals) <= 10
    assert nbprof.fit(step, "1 GiB", low=100, high=100).size == 100
    with pytest.raises(nbprof.ProfileError, match="Nothing fits"):
        nbprof.fit(step, 100)
