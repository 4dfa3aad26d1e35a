"""Where steps end, and what `p.steps` says of them."""

import gc
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.profiler import record_function
from torch.utils.data import DataLoader

import nbprof
from nbprof.attribution.steps import table as step_table
from nbprof.capture.backend.native import library
from tests.support.checks import assert_adds_up, rows
from tests.support.loops import Loops, Slow, assert_steps_add_up
from tests.support.models import Does, mlp, noted

PHASES = ["data_ms", "forward_ms", "backward_ms", "optimizer_ms", "other_ms"]


@pytest.fixture(params=["whole", "flushed"])
def loops(request, fake_clock):
    if request.param == "flushed":
        request.getfixturevalue("flush_always")()
    return Loops(fake_clock)


def step_times(run, **options):
    with nbprof.profile(**options) as p:
        run()
    assert_steps_add_up(p)
    assert p.steps.step.tolist() == list(range(len(p.steps)))
    return p.steps.cpu_ms.round(3).tolist()


@pytest.mark.parametrize("name", Loops.EXPECTED)
def test_steps_are_found_in_every_kind_of_loop(loops, name):
    assert step_times(getattr(loops, name)) == Loops.EXPECTED[name]


@pytest.mark.parametrize(
    "name",
    ["training", "gan", "accumulation", "inference", "by_hand", "inside_a_module", "sampler"],
)
@pytest.mark.parametrize("wanted", [slice(0, 1), slice(1, 2), slice(None, None, 2)])
def test_only_the_wanted_steps_are_in_the_table(loops, name, wanted):
    expected = Loops.EXPECTED[name]
    with nbprof.profile(steps=wanted) as p:
        getattr(loops, name)()
    assert_steps_add_up(p)
    assert p.steps.cpu_ms.round(3).tolist() == expected
    numbers = list(range(len(expected))[wanted])
    assert p.steps.dropna(subset="forward_ms").step.tolist() == numbers
    assert p.df.cpu_ms[0] == pytest.approx(sum(expected[step] for step in numbers), abs=1e-3)
    assert p.summary.steps == len(numbers)
    assert noted(p, "The table covers step")


def test_the_recorder_is_off_in_the_other_steps(either_recorder):
    model, recording, native = mlp(), [], library.load()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with nbprof.profile(steps=slice(3, 5), ops=True) as p:
        for step in range(8):
            loss = model(torch.ones(step + 1, 8)).sum()
            recording.append(torch.autograd._profiler_enabled() or bool(native and native.backlog))
            loss.backward()
            optimizer.step()
    assert_steps_add_up(p)
    assert np.flatnonzero(recording).tolist() == [3, 4]
    assert rows(p).calls["model"] == 2 and rows(p).input_shapes["model"] == "[4, 8]"
    assert rows(p).cpu_bwd_ms["model"] > 0 and "(unattributed)" not in rows(p).index
    assert p.summary.covers == "steps 3 to 4 of 8"
    assert p.select(steps=slice(4, None)).steps.step.tolist() == [4]
    with pytest.raises(nbprof.ProfileError, match=r"recorded in full.*These can: steps 3 to 4\."):
        p.select(steps=6)


def test_a_step_of_which_some_was_missed_is_left_out_with_a_note(loops):
    model = loops.model(1)
    with nbprof.profile(steps=slice(None, None, 10)) as p:
        for _ in range(11):
            for _ in range(8):
                model(loops.x)
            nbprof.step()
    assert_steps_add_up(p)
    assert p.summary.covers == "step 10 of 11" and noted(p, "Step 0 was not recorded")


def test_lines_are_those_of_the_wanted_steps():
    model = mlp()
    with nbprof.profile(steps=slice(1, None, 3), lines=True) as p:
        for _ in range(6):
            model(torch.ones(8))
    assert_steps_add_up(p)
    assert p.lines[p.lines.path == "model.0"].hits.max() == 2
    assert p.lines.cpu_fwd_ms.sum() == pytest.approx(p.df.cpu_ms[0])
    assert noted(p.select(steps=1), "add --steps to --lines")


def test_steps_that_never_come_are_said_to_be_missing(loops):
    with nbprof.profile(steps=slice(100, 110)) as p:
        loops.training()
    assert noted(p, "No wanted step was recorded: the code ran steps 0 to 2.")
    assert len(p.steps) == 3 and p.df.cpu_peak_bytes.isna().all()
    assert "No wanted step" in str(p)


@pytest.mark.parametrize("steps", [slice(-3, None), slice(5, 2), slice(0, 4, 0), "1:2", -1, 1.5])
def test_steps_that_cannot_be_recorded_are_refused(steps):
    with pytest.raises(nbprof.ProfileError, match="steps"):
        nbprof.profile(steps=steps)


def test_a_step_is_split_into_phases(loops):
    with nbprof.profile() as p:
        loops.training()
    assert p.steps[PHASES].round(3).to_numpy().tolist()[1] == [1, 10, 0, 3, 2]
    assert p.steps.start_ms.round(3).tolist() == [0, 116, 132]
    assert p.steps.input_shapes.tolist() == ["[1, 1]"] * 3
    assert p.steps.cuda_ms.isna().all() and p.steps.cuda_live_bytes.isna().all()


@pytest.mark.parametrize("steps", [None, slice(2, 5)])
def test_an_update_that_the_scaler_skips_is_a_step_and_is_marked(steps):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer, overflows = torch.optim.SGD(model.parameters(), 0.1), [1, 1, 0, 1, 0, 0]
    with nbprof.profile(steps=steps) as p:
        for overflow in overflows:
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(8)).sum() * (np.inf if overflow else 1e-3)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_steps_add_up(p)
    assert p.steps.skipped_updates.tolist() == overflows
    assert rows(p).calls["SGD.step"] == (2 if steps else 3)
    assert "update skipped" in [trace.name for trace in p.plot("steps").data]


def test_a_fused_optimizers_skips_are_missing_and_not_zero():
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    with nbprof.profile() as p:
        for _ in range(3):
            scaler.scale(model(torch.ones(8)).sum() * np.inf).backward()
            scaler.step(optimizer)
            scaler.update()
    assert p.steps.skipped_updates.isna().tolist() == [True] * 3


def test_two_optimizers_of_one_class_have_a_row_each(loops):
    with nbprof.profile() as p:
        loops.gan()
    optimizers = p.df[p.df.kind == "optimizer"]
    assert optimizers.path.tolist() == ["Slow.step", "Slow.step#2"]
    assert optimizers.calls.tolist() == [3, 3] and p.summary.steps == 3


def test_an_optimizer_made_anew_for_each_step_keeps_one_row(fake_clock):
    model = mlp()
    with nbprof.profile() as p:
        for _ in range(20):
            Slow(model, fake_clock, 1).step()
    assert rows(p).calls["Slow.step"] == 20 == len(p.steps)


def test_memory_is_given_at_each_steps_peak_and_end():
    kept = []
    model = Does(lambda _, size: (torch.ones(size), kept.append(torch.ones(256)))[1])
    with nbprof.profile() as p:
        for size in (1024, 4096, 1024):
            model(size)
    assert p.steps.cpu_live_bytes.tolist() == [1024, 2048, 3072]
    assert p.steps.cpu_peak_bytes.tolist() == [4096 + 1024, 16384 + 2048, 4096 + 3072]


def test_garbage_collection_is_timed(fake_clock):
    class Cycle:
        def __del__(self):
            fake_clock.spend(7)

    model = fake_clock.layer(1)
    with nbprof.profile() as p:
        for step in range(3):
            if step == 1:
                cycle = Cycle()
                cycle.me, cycle = cycle, None
                gc.collect(0)
            model(0)
    assert p.steps.gc_ms.round(3).tolist() == [0, 7, 0]


def test_very_many_steps_share_rows_and_still_add_up(loops, monkeypatch):
    monkeypatch.setattr(step_table, "MAX_LISTED", 20)
    monkeypatch.setattr("nbprof.attribution.steps.parts.MOST_STEPS", 16)
    model = loops.model(1)
    with nbprof.profile() as p:
        for _ in range(200):
            model(loops.x)
    assert_steps_add_up(p)
    assert len(p.steps) < 50 and p.steps.steps.sum() == 200 == p.summary.steps
    assert p.steps.cpu_ms.round(3).tolist() == p.steps.steps.tolist()
    assert noted(p, "may stand for several")


def test_step_does_nothing_outside_a_profile_and_works_from_a_thread(fake_clock):
    nbprof.step()
    with nbprof.profile() as p:
        for _ in range(2):
            fake_clock.spend(5)
            (thread := threading.Thread(target=nbprof.step)).start()
            thread.join()
    assert p.steps.cpu_ms.round(3).tolist() == [5, 5]


def test_a_range_in_a_module_is_a_section_under_it(fake_clock):
    def forward(self, x):
        with record_function("attend"):
            fake_clock.spend(2)
            with record_function("softmax"):
                fake_clock.spend(1)
            return self.inner(x)

    model = nn.Sequential(Does(forward, inner=fake_clock.layer(4)))
    with nbprof.profile() as p, record_function("prefill"):
        model(0)
    assert_adds_up(p)
    assert rows(p).cpu_ms.round(3).to_dict() == {
        "(cell)": 7,
        "prefill": 0,
        "model": 7,
        "model.0": 7,
        "model.0.inner": 4,
        "model.0/attend": 3,
        "model.0/attend/softmax": 1,
    }
    spans = p.details.set_index("path").span_ms.round(3)
    assert (spans["prefill"], spans["model.0/attend"]) == (7, 7)


def test_a_range_in_a_module_has_the_backward_of_what_it_made():
    def forward(_, x):
        with record_function("square"):
            return x * x

    model = Does(forward)
    with nbprof.profile() as p:
        model(torch.ones(4, requires_grad=True)).sum().backward()
    assert rows(p).cpu_bwd_ms["model/square"] == rows(p).cpu_bwd_ms["model"] > 0


def test_the_end_of_a_loader_is_no_call_in_any_step():
    model = mlp()
    with nbprof.profile() as p:
        for _ in range(2):
            for batch in DataLoader(torch.ones(2, 8)):
                model(batch)
    assert [rows(p.select(steps=step)).calls["DataLoader"] for step in range(4)] == [1] * 4


@settings(max_examples=10, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from("aabbcxxyzs!"), max_size=14), st.integers(0, 2))
def test_any_loop_has_the_same_steps_however_it_is_cut_or_sampled(fake_clock, program, first):
    def run(flush=False, **options):
        loops = Loops(fake_clock)
        models = dict(
            zip("abc", (loops.model(1), loops.model(2, 9), fake_clock.layer(3)), strict=True)
        )
        optimizers = {name: loops.trained()[1] for name in "xyz"}
        with (capture := nbprof.profile(memory=False, **options)) as p:
            for word in program:
                fake_clock.spend(1)
                if flush:
                    capture.flush()
                with record_function("s") if word == "s" else nullcontext():
                    if word in optimizers:
                        optimizers[word].step()
                    else:
                        nbprof.step() if word == "!" else models.get(word, models["a"])(loops.x)
            fake_clock.spend(1)
        return p

    whole, cut, sampled = run(), run(flush=True), run(steps=slice(first, None, 2))
    times = whole.steps.cpu_ms.round(3).tolist()
    assert cut.steps.cpu_ms.round(3).tolist() == times
    for p in (whole, cut, sampled):
        assert_steps_add_up(p)
    assert [round(cut.select(steps=step).df.cpu_ms[0], 3) for step in cut.steps.step] == times
    assert sampled.steps.cpu_ms.round(3).tolist()[: len(times) - 1] == times[:-1]
    assert set(sampled.steps.dropna(subset="other_ms").step) <= set(range(first, 20, 2))
