import pickle

import pandas as pd
import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, record_function, schedule

import nbprof
from nbprof import ProfileError
from nbprof.analysis.ranks import mean_of_ranks
from nbprof.attribution.steps import parts
from nbprof.model import schema
from tests.support.checks import assert_adds_up, rows
from tests.support.loops import Loops, assert_steps_add_up
from tests.support.models import mlp, noted

SUMS = [n for n in schema.METRICS if n.endswith(("_ms", "alloc_bytes", "freed_bytes", "flops"))]


def training(sizes=(4, 16, 8), device="cpu", after_step=lambda: None):
    model = mlp(32).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def run():
        for size in sizes:
            with record_function("forward"):
                loss = model(torch.ones(size, 32, device=device)).square().sum()
            with record_function("update"):
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                del loss
            after_step()

    return model, run


@pytest.fixture(params=["whole", "flushed"])
def trained(request):
    if request.param == "flushed":
        request.getfixturevalue("flush_always")()
    model, run = training()
    with nbprof.profile(model, ops=True) as p:
        run()
    return p


def summed(profiles):
    return pd.concat([p.df for p in profiles]).groupby("path")[SUMS].sum(min_count=1)


def assert_parts_make_the_whole(p):
    assert_steps_add_up(p)
    steps = [p.select(steps=step) for step in p.steps.step]
    for step, part in zip(p.steps.itertuples(), steps, strict=True):
        assert_steps_add_up(part)
        assert part.df.cpu_ms[0] == pytest.approx(step.cpu_ms)
    pd.testing.assert_frame_equal(summed(steps), summed([p]), atol=1e-5)
    if len(p.ops):
        whole, cut = (
            ops.groupby(["path", "op", "phase"]).sum(min_count=1, numeric_only=True)
            for ops in (p.ops, pd.concat([part.ops for part in steps]))
        )
        pd.testing.assert_frame_equal(cut, whole, atol=1e-5, check_dtype=False)


def test_the_steps_make_up_the_whole(trained):
    assert_parts_make_the_whole(trained)
    everything = trained.select(steps=slice(None))
    pd.testing.assert_frame_equal(everything.df, trained.df, atol=1e-5)
    assert everything.summary.memory == trained.summary.memory


def test_a_step_has_the_figures_of_that_step_profiled_alone(trained):
    model, run = training(sizes=[16])
    with nbprof.profile(model, ops=True) as alone:
        run()
    exact = ["calls", "flops", *(name for name in schema.MEMORY_COLUMNS if "cpu" in name)]
    part = trained.select(steps=1)
    pd.testing.assert_frame_equal(rows(part)[exact], rows(alone)[exact])
    assert part.summary.memory["cpu"].peak_path == alone.summary.memory["cpu"].peak_path
    assert part.steps.input_shapes.tolist() == ["[16, 32]"]
    assert part.df.input_shapes.isna().all(), "the first call's shapes are another step's"
    assert sorted(part.timeline.path) == sorted(alone.timeline.path)
    assert part.memory_timeline.bytes.max() == alone.df.cpu_peak_bytes[0]


def test_a_section_holds_what_ran_in_it(trained):
    forward, update = (trained.select(section=name) for name in ("forward", "update"))
    for part in (forward, update):
        assert_steps_add_up(part)
    spans = trained.details.set_index("path").span_ms
    assert forward.df.cpu_ms[0] == pytest.approx(spans["forward"])
    assert forward.df.cpu_bwd_ms[0] == 0 and "SGD.step" not in rows(forward).index
    assert update.df.cpu_bwd_ms[0] == pytest.approx(trained.df.cpu_bwd_ms[0])
    assert forward.df.flops[0] + update.df.flops[0] == trained.df.flops[0]
    assert "unused_gradients" not in [finding.rule for finding in forward.findings]
    both = trained.select(steps=[0, 2], section="forward")
    assert (
        rows(both).calls["model"] == 2 and both.summary.covers == "section forward in steps 0 and 2"
    )
    pd.testing.assert_frame_equal(forward.select(steps=[0, -1]).df, both.df)


def test_a_comparison_of_two_steps_explains_the_slow_one(fake_clock):
    extra = iter([0, 0, 50])
    slow = nn.Sequential(fake_clock.layer(1))
    slow[0].register_forward_hook(lambda *_: fake_clock.spend(next(extra)))
    model = nn.Sequential(fake_clock.layer(2), slow)
    with nbprof.profile() as p:
        for _ in range(3):
            model(0)
    changes = rows(nbprof.compare(p.select(steps=1), p.select(steps=2))).cpu_self_ms_delta
    assert changes.round(3)[changes.abs() > 1e-3].to_dict() == {"model.1.0": 50}


def test_it_works_after_saving_and_pickling(trained, tmp_path):
    wanted = trained.select(steps=slice(1, None))
    trained.save(tmp_path / "p.nbprof")
    for again in (nbprof.load(tmp_path / "p.nbprof"), pickle.loads(pickle.dumps(trained))):
        part = again.select(steps=slice(1, None))
        pd.testing.assert_frame_equal(part.df, wanted.df, check_dtype=False)
        pd.testing.assert_frame_equal(part.ops, wanted.ops, check_dtype=False)
    wanted.save(tmp_path / "part.nbprof")
    assert_steps_add_up(nbprof.load(tmp_path / "part.nbprof").select(steps=2))


def test_repeats_give_the_mean_of_a_step_with_its_spread(tmp_path):
    model, run = training()
    p = nbprof.measure(run, model, repeat=3, ops=True, progress=False)
    assert_parts_make_the_whole(p)
    part = p.select(steps=1)
    assert part.summary.runs == 3 == part.runs.run.nunique() and part.df.cpu_ms_std[0] > 0
    assert len(part.timeline) == len(p.timeline) / 3
    ranks = nbprof.Profile._of(mean_of_ranks({0: p._data(), 1: p._data()}))
    ranks.save(tmp_path / "ranks.nbprof")
    of_ranks = nbprof.load(tmp_path / "ranks.nbprof").select(steps=1)
    assert of_ranks.ranks["rank"].nunique() == 2
    assert of_ranks.df.cpu_ms.tolist() == pytest.approx(part.df.cpu_ms.tolist())


@pytest.mark.parametrize("scheduled", [True, False])
def test_a_trace_has_steps(tmp_path, scheduled):
    options = {"schedule": schedule(wait=0, warmup=1, active=2, repeat=1)} if scheduled else {}
    calls = iter(range(6))
    _, run = training([4] * 6, after_step=lambda: scheduled and next(calls) % 2 and trace.step())
    with torch.profiler.profile(
        activities=[ProfilerActivity.CPU], with_stack=True, profile_memory=True, **options
    ) as trace:
        run()
    trace.export_chrome_trace(str(tmp_path / "trace.json"))
    p = nbprof.load(tmp_path / "trace.json")
    assert_parts_make_the_whole(p)
    stepped = [rows(p.select(steps=step)).calls["SGD.step"] for step in p.steps.step]
    assert stepped == ([2, 2] if scheduled else [1] * 6)
    assert p.select(section="forward").df.cpu_bwd_ms[0] == 0


@pytest.mark.gpu
def test_steps_on_a_gpu():
    model, run = training(device="cuda")
    run()
    with nbprof.profile(model) as p:
        run()
    assert_parts_make_the_whole(p)
    assert (p.steps.cuda_backward_ms > 0).all()
    assert p.steps.cuda_peak_bytes.max() == p.df.cuda_peak_bytes[0]
    assert p.steps.cuda_peak_bytes.argmax() == 1
    with nbprof.profile(model, steps=1) as only:
        run()
    assert only.details.launches[0] == p.select(steps=1).details.launches[0]
    assert only.df.cuda_peak_bytes[0] == p.steps.cuda_peak_bytes[1]
    assert not noted(only, "no launch call")


def test_past_the_bound_the_first_the_slowest_and_a_sample_are_kept(
    fake_clock, monkeypatch, flush_always
):
    flush_always()
    monkeypatch.setattr(parts, "MOST_STEPS", 16)
    model = Loops(fake_clock).model(1)
    with nbprof.profile() as p, torch.no_grad():
        for step in range(100):
            with record_function("decode" if step else "prefill"):
                fake_clock.spend(80 * (step == 37))
                model(torch.ones(1))
    assert len(p.steps) == 100 and p.parts.step.nunique() <= 17
    for step in (0, 3, 37, 64, 99):
        assert p.select(steps=step).df.cpu_ms[0] == pytest.approx(1 + 80 * (step == 37), abs=1e-3)
    for rest in (p.select(steps=slice(1, None)), p.select(section="decode")):
        assert_adds_up(rest)
        assert rows(rest).calls["model"] == 99
    for steps in (41, slice(50, None)):
        with pytest.raises(
            ProfileError, match=r"cannot be selected. These can: steps 0 to \d.* 37"
        ):
            p.select(steps=steps)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs steps, a section or a phase"),
        ({"steps": 3}, "not in this profile, which has steps 0 to 2"),
        ({"steps": []}, "not in this profile"),
        ({"steps": slice(7, 9)}, "not in this profile"),
        ({"steps": slice("a", None)}, "not a slice of steps"),
        ({"steps": "1"}, "whole number"),
        ({"section": "Decode"}, "no section 'Decode'. These can be selected: 'prefill', 'sample'"),
        ({"steps": 0, "section": "decode"}, "did not run in step 0"),
    ],
)
def test_a_selection_that_cannot_be_served_says_why(fake_clock, arguments, message):
    with nbprof.profile() as p:
        Loops(fake_clock).sections()
    with pytest.raises(ProfileError, match=message):
        p.select(**arguments)


def test_one_step_selects_the_whole_and_a_csv_has_none(tmp_path):
    with nbprof.profile() as p:
        mlp()(torch.ones(8))
    pd.testing.assert_frame_equal(p.select(steps=0).df, p.df)
    p.to_csv(tmp_path / "p.csv")
    with pytest.raises(ProfileError, match="A CSV has none"):
        nbprof.load(tmp_path / "p.csv").select(steps=0)
