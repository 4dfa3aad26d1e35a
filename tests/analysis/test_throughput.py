"""Samples and tokens a second, the share of peak FLOPs, and `Profile.metrics`."""

import json
import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import nbprof


@pytest.fixture(params=[False, True], ids=["whole", "flushed"])
def anywhere(request, flush_always):
    if request.param:
        flush_always()


def samples(run, **options):
    with nbprof.profile(**options) as p:
        run()
    return p.steps.samples.fillna(0).tolist()


def language_model():
    return nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))


def update(optimizer, *outputs):
    sum(output.sum() for output in outputs).backward()
    optimizer.step()


def test_rates_are_counts_over_the_steps_time(fake_clock, tmp_path):
    model = language_model().append(fake_clock.layer(100))
    with nbprof.profile() as p:
        for length in (5, 5, 10, 20):
            model(torch.zeros(2, length, dtype=torch.long))
    p.save(tmp_path / "run.nbprof")

    for same in (p, nbprof.load(tmp_path / "run.nbprof")):
        assert same.steps.samples_per_s.tolist() == pytest.approx([20] * 4)
        assert same.steps.tokens_per_s.tolist() == pytest.approx([100, 100, 200, 400])
        assert same.steps.peak_flops_share.isna().all()
        assert "20 samples/s" in str(same) and "200 tokens/s" in str(same)
        assert same.select(steps=3).metrics()["nbprof/tokens_per_s"] == pytest.approx(400)


def test_the_rate_of_generation_leaves_out_the_prompt(fake_clock):
    model = language_model().append(fake_clock.layer(100))
    with nbprof.profile() as p:
        for length in (50, 1, 1, 1):
            model(torch.zeros(2, length, dtype=torch.long))
    assert p.metrics()["nbprof/tokens_per_s"] == pytest.approx(20)


def test_micro_batches_add_up_and_evaluation_stands_apart(anywhere):
    model = language_model()
    optimizer = torch.optim.SGD(model.parameters())
    with nbprof.profile() as p:
        for step in range(4):
            model(torch.zeros(2, 5, dtype=torch.long)).sum().backward()
            update(optimizer, model(torch.zeros(3, 5, dtype=torch.long)))
            if step == 1:
                with torch.no_grad():
                    for _ in range(2):
                        model.eval()(torch.zeros(16, 5, dtype=torch.long))
                model.train()
    assert p.steps.samples.tolist() == [5] * 4 and p.steps.tokens.tolist() == [25] * 4
    assert p.select(phase="eval").steps.samples.sum() == 32
    training = p.select(phase="train").metrics()["nbprof/samples_per_s"]
    assert p.metrics()["nbprof/samples_per_s"] == pytest.approx(training)


def test_a_batch_counts_once_however_many_passes_it_takes(anywhere):
    small, large, x = (
        nn.Linear(4, 4),
        nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 4)),
        torch.ones(6, 4),
    )
    first, second = (torch.optim.SGD(model.parameters()) for model in (small, large))
    closure = torch.optim.LBFGS(small.parameters(), max_iter=3)

    def gan():
        update(first, small(x), small(large(x).detach()))
        update(second, small(large(x)))

    def distilled():
        with torch.no_grad():
            target = large(x[:1]) + large(x[:1])
        update(first, small(x) - target)

    def loss():
        (value := small(x).square().sum()).backward()
        return value

    siamese = lambda: update(first, small(x), small(x))  # noqa: E731
    for step in (gan, distilled, siamese, lambda: closure.step(loss)):
        assert samples(lambda step=step: [step() for _ in range(4)]) == [6] * 4, step


def test_a_sampler_counts_its_own_model_and_not_the_text_encoder():
    encoder, denoiser = language_model(), nn.Linear(2, 2)
    with nbprof.profile() as p, torch.no_grad():
        for _ in range(2):
            encoder(torch.zeros(1, 7, dtype=torch.long))
        for _ in range(8):
            denoiser(torch.ones(3, 2))
    assert p.steps.samples.tolist() == [3] * 8 and p.steps.tokens.isna().all()


def test_the_batch_is_found_in_inputs_of_other_layouts():
    class Takes(nn.Linear):
        def forward(self, *args, **kwargs):
            return self.weight

    model, lstm = Takes(1, 1), nn.LSTM(2, 2)
    labels, ids = torch.zeros(9, 9), torch.zeros(4, 2, dtype=torch.long)
    assert samples(lambda: lstm(torch.ones(7, 3, 2))) == [3]
    assert samples(lambda: model([torch.ones(3, 2, 2)] * 5)) == [5]
    assert samples(lambda: model(labels=labels, input_ids=ids)) == [4]
    assert samples(lambda: model(torch.ones(8))) == [0]


def test_only_recorded_steps_have_rates():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with nbprof.profile(steps=slice(3, 5)) as p:
        for _ in range(6):
            update(optimizer, model(torch.ones(4, 2)))
    assert p.steps.samples.fillna(0).tolist() == [0, 0, 0, 4, 4, 0]
    assert p.metrics()["nbprof/samples_per_s"] == pytest.approx(8e3 / p.steps.cpu_ms[3:5].sum())


def test_the_share_of_peak_flops_follows_the_rooflines_limits():
    model = nn.Linear(32, 32, bias=False)
    with nbprof.profile(ops=True) as p:
        for _ in range(3):
            model(torch.ones(8, 32))
    assert p.steps.flops.tolist() == [2 * 8 * 32 * 32] * 3 and (p.steps.peak_flops_share > 0).all()
    p.roofline(peak_flops=1e9, keep=True)
    expected = p.steps.flops / (p.steps.cpu_ms / 1e3) / 1e9
    assert p.steps.peak_flops_share.tolist() == pytest.approx(expected.tolist())
    share = p.metrics()["nbprof/peak_flops_share"]
    assert share == pytest.approx(p.df.flops[0] / (p.summary.wall_ms / 1e3) / 1e9)
    assert "of peak FLOPs" in str(p)


def test_metrics_are_plain_numbers_under_keys_that_any_tracker_takes(tmp_path):
    model, loaders = nn.Linear(2, 2), {"a b": DataLoader(torch.ones(4, 2), batch_size=2)}
    with nbprof.profile(memory=False) as p:
        for batch in loaders["a b"]:
            model(batch)
    metrics = p.metrics()
    assert json.loads(json.dumps(metrics, allow_nan=False)) == metrics
    assert all(type(x) is float and re.fullmatch(r"[\w/-]+", key) for key, x in metrics.items())
    assert metrics["nbprof/steps"] == 2 and metrics["nbprof/wall_ms"] == p.summary.wall_ms
    assert metrics["nbprof/pipeline/loaders_a_b/collate/cpu_ms"] == p.pipeline.cpu_ms[1]
    assert not [key for key in metrics if "bytes" in key or "cuda" in key or "tokens" in key]
    p.to_csv(tmp_path / "run.csv")
    from_csv = nbprof.load(tmp_path / "run.csv").metrics()
    assert from_csv["nbprof/rows/model/cpu_ms"] == pytest.approx(
        metrics["nbprof/rows/model/cpu_ms"]
    )
