"""Evaluation is found between training steps, and stands apart from them."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.profiler import record_function
from torch.utils.data import DataLoader

import nbprof
from nbprof.cli import main
from tests.support.checks import assert_adds_up, rows
from tests.support.loops import Loops, assert_steps_add_up


class Evaluated(Loops):
    """A training pass takes 10 ms and an update 3. Steps' training and evaluation are listed."""

    EXPECTED = {  # noqa: RUF012
        "loader_without_eval_mode": ([14] * 4, [0, 30, 0, 30]),
        "eval_mode_without_loader": ([13] * 4, [0, 20, 0, 20]),
        "after_every_step": ([13] * 3, [10] * 3),
        "no_grad_alone": ([13] * 4, [0, 10, 0, 10]),
        "eval_mode_alone": ([13] * 4, [0, 20, 0, 20]),
        "baseline": ([113, 13], [20, 20]),
        "sanity_check": ([116, 16], [30, 30]),
        "among_micro_batches": ([23, 23], [0, 20]),
        "in_a_section": ([13, 13], [27, 27]),
        "averaged_model": ([13] * 4, [0, 7, 0, 7]),
        "without_optimizer": ([10] * 4, [0, 20, 0, 20]),
        "by_hand": ([13] * 3, [20] * 3),
        "inside_a_step_by_hand": ([13] * 3, [20] * 3),
        "generator_first": ([47] * 3, [0] * 3),
        "generator_between": ([47] * 3, [0] * 3),
        "generator_in_eval_mode": ([47] * 3, [0] * 3),
        "without_auxiliary_head": ([15] * 3, [20] * 3),
        "teacher": ([16] * 4, [0, 34, 0, 34]),
        "agent": ([15, 25, 15, 25], [0] * 4),
        "agent_in_eval_mode": ([33] * 3, [0] * 3),
        "rollouts": ([43, 13, 43, 13], [0] * 4),
        "inference": ([105, 5, 5], [0] * 3),
    }

    def __init__(self, clock):
        super().__init__(clock)
        self.net, self.optimizer = self.trained()
        self.x, self.valid = torch.ones(4, 1), torch.ones(7, 1)

    def loader(self, count, ms, batch):
        return DataLoader([0] * count, collate_fn=lambda _: self.clock.spend(ms) or batch)

    def train(self, count=1):
        for _ in range(count):
            self.net(self.x).sum().backward()
            self.optimizer.step()

    @contextmanager
    def evaluating(self, grad=False):
        self.net.eval()
        with torch.set_grad_enabled(grad):
            yield
        self.net.train()

    def evaluate(self, calls=2, grad=False):
        with self.evaluating(grad):
            for _ in range(calls):
                self.net(self.valid)

    def loader_without_eval_mode(self):
        train, valid = self.loader(2, 1, self.x), self.loader(2, 5, self.valid)
        for _ in range(2):
            for _ in train:
                self.train()
            with torch.no_grad():
                for batch in valid:
                    self.net(batch)

    def eval_mode_without_loader(self):
        for _ in range(2):
            self.train(2), self.evaluate()

    def after_every_step(self):
        for _ in range(3):
            self.train(), self.evaluate(1)

    def no_grad_alone(self):
        for _ in range(2):
            self.train(2)
            with torch.inference_mode():
                self.net(self.valid)

    def eval_mode_alone(self):
        for _ in range(2):
            self.train(2), self.evaluate(grad=True)

    def baseline(self):
        self.clock.spend(100)
        self.evaluate(), self.train(2), self.evaluate()

    def sanity_check(self):
        train, valid = self.loader(2, 3, self.x), self.loader(2, 5, self.valid)
        self.clock.spend(100)
        for batches in ((), train):
            for _ in batches:
                self.train()
            with torch.no_grad():
                for batch in valid:
                    self.net(batch)

    def among_micro_batches(self):
        for step in range(2):
            self.net(self.x).sum().backward()
            self.evaluate(2 * step), self.train()

    def in_a_section(self):
        for _ in range(2):
            self.train()
            with record_function("validate"):
                self.clock.spend(3), self.evaluate(), self.clock.spend(4)

    def averaged_model(self):
        average = self.model(7).eval()
        for _ in range(2):
            self.train(2)
            with torch.no_grad():
                average(self.valid)

    def without_optimizer(self):
        for _ in range(2):
            for _ in range(2):
                self.net(self.x).sum().backward()
            self.evaluate()

    def by_hand(self):
        for _ in range(3):
            self.train(), nbprof.step(), self.evaluate()

    def inside_a_step_by_hand(self):
        for _ in range(3):
            self.train(), self.evaluate(), nbprof.step()

    def _gan(self, order, in_eval_mode=False):
        maker, optimizer = self.trained(step_ms=4)

        def critic():
            with torch.no_grad():
                maker.train(not in_eval_mode)(self.x)
            maker.train(), self.train()

        def generator():
            self.net(maker(self.x)).sum().backward()
            optimizer.step()

        for turn in [critic, generator][::order] * 3:
            turn()

    def generator_first(self):
        self._gan(1)

    def generator_between(self):
        self._gan(-1)

    def generator_in_eval_mode(self):
        self._gan(-1, in_eval_mode=True)

    def without_auxiliary_head(self):
        head = self.model(2, size=2)
        for _ in range(3):
            head(self.net(self.x)).sum().backward()
            self.optimizer.step(), self.evaluate()

    def teacher(self):
        teacher = self.model(2, size=100).eval()
        train, valid = self.loader(2, 1, self.x), self.loader(2, 5, self.valid)
        for _ in range(2):
            for batch in train:
                with torch.no_grad():
                    teacher(batch)
                self.train()
            with self.evaluating():
                for batch in valid:
                    self.net(teacher(batch))

    def agent(self):
        target = self.model(2).eval()
        for step in range(4):
            with torch.no_grad():
                if step % 2:  # It acts at random in the others.
                    self.net(self.x[:1])
                target(self.x)
            self.train()

    def agent_in_eval_mode(self):
        for _ in range(3):
            with self.evaluating():
                self.net(self.net(self.x[:1]))
            self.train()

    def rollouts(self):
        for _ in range(2):
            with torch.no_grad():
                for _ in range(3):
                    self.net(self.x[:1])
            self.train(2)

    def inference(self):
        model = self.model(4).eval()
        self.clock.spend(100)
        with torch.no_grad():
            for batch in self.loader(3, 1, self.x):
                model(batch)


@pytest.fixture(params=["whole", "flushed"])
def loops(request, fake_clock):
    if request.param == "flushed":
        request.getfixturevalue("flush_always")()
    return Evaluated(fake_clock)


def split(steps):
    return (steps.cpu_ms - steps.eval_ms).round(3).tolist(), steps.eval_ms.round(3).tolist()


@pytest.mark.parametrize("name", Evaluated.EXPECTED)
def test_evaluation_is_told_from_a_steps_own_passes(loops, name):
    with nbprof.profile() as p:
        getattr(loops, name)()
    assert_steps_add_up(p)
    assert split(p.steps) == Evaluated.EXPECTED[name]
    assert set(p.steps.input_shapes) == {"[4, 1]"}
    assert p.evaluations.duration_ms.sum() == pytest.approx(p.steps.eval_ms.sum())
    evaluated = p.parts.duration_ms[p.parts.loop_phase == "eval"].sum()
    assert evaluated == pytest.approx(p.steps.eval_ms.sum())


@pytest.mark.parametrize(
    "name", ["loader_without_eval_mode", "eval_mode_without_loader", "teacher"]
)
@pytest.mark.parametrize("wanted", [slice(1, 2), slice(2, 3)])
def test_a_recorded_step_has_its_own_evaluation_and_no_other(loops, name, wanted):
    with nbprof.profile(steps=wanted) as p:
        getattr(loops, name)()
    assert_steps_add_up(p)
    assert split(p.steps) == (expected := Evaluated.EXPECTED[name])
    assert p.df.cpu_ms[0] == pytest.approx(sum(sum(times[wanted]) for times in expected), abs=1e-3)


def test_the_phases_add_up_to_the_cell_also_from_a_file(loops, tmp_path):
    with nbprof.profile() as p:
        loops.loader_without_eval_mode()
    p.save(tmp_path / "loop.nbprof")
    for found in (p, nbprof.load(tmp_path / "loop.nbprof")):
        train, evaluation = (found.select(phase=phase) for phase in ("train", "eval"))
        assert_steps_add_up(train), assert_steps_add_up(evaluation)
        assert split(train.steps) == ([14] * 4, [0] * 4)
        assert split(evaluation.steps) == ([0, 0], [30, 30])
        assert [round(one.df.cpu_ms[0], 3) for one in (train, evaluation)] == [56, 60]
        assert "Slow.step" not in set(evaluation.timeline.path) and len(evaluation.timeline)
        assert round(found.select(steps=1, phase="eval").df.cpu_ms[0], 3) == 30
        assert "evaluation 52%" in str(found) and "median 14.0 ms" in str(found)


def test_repeats_have_the_mean_of_each_phase(loops):
    p = nbprof.measure(loops.eval_mode_without_loader, repeat=2, progress=False)
    assert split(p.steps) == Evaluated.EXPECTED["eval_mode_without_loader"]
    assert p.select(phase="eval").df.cpu_ms[0] == pytest.approx(40, abs=1e-3)


def test_a_compiled_model_is_seen_to_be_in_eval_mode():
    net, target = torch.compile(nn.Linear(1, 1), backend="eager"), nn.Linear(1, 1)
    optimizer, x = torch.optim.SGD(net.parameters(), 0.1), torch.ones(4, 1)
    with nbprof.profile() as p:
        for _ in range(2):
            with torch.no_grad():
                target(x)  # With this in each step, only the mode tells evaluation.
            net.train()(x).sum().backward()
            optimizer.step()
            with torch.no_grad():
                net.eval()(x)
    assert (p.steps.eval_ms > 0).tolist() == [True, True]


def test_a_phase_that_is_not_there_is_refused(loops):
    with nbprof.profile() as p:
        loops.train(2)
    assert len(p.select(phase="train").steps) == 2
    with pytest.raises(nbprof.ProfileError, match="no evaluation in this profile"):
        p.select(phase="eval")
    with pytest.raises(nbprof.ProfileError, match='"train" or "eval", not \'test\''):
        p.select(phase="test")


def fit(batch, valid=4096, device="cpu", **options):
    net = nn.Sequential(nn.Linear(24, 200), nn.ReLU(), nn.Linear(200, 3)).to(device)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    x, held_out = (torch.ones(size, 24, device=device) for size in (batch, valid))

    def loop():
        for step in range(4):
            net.train()(x).sum().backward()
            optimizer.step(), optimizer.zero_grad()
            if step % 2:
                with torch.no_grad():
                    net.eval()(held_out)

    with nbprof.profile(**options) as p:
        loop()
    return p


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_phase_has_its_own_peak_and_forecasts(device):
    def peak(profile):
        return profile.summary.memory[device].peak_bytes

    p, larger = fit(256, device=device), fit(1024, 8192, device)
    train, evaluation = (p.select(phase=phase) for phase in ("train", "eval"))
    assert_adds_up(train), assert_adds_up(evaluation), assert_steps_add_up(p)
    assert peak(train) == p.steps[f"{device}_peak_bytes"].max() < peak(evaluation) == peak(p)
    assert p.steps[f"{device}_eval_peak_bytes"].max() == peak(p)
    for phase, own, factor in (("train", train, 4), ("eval", evaluation, 2)):
        measured = peak(larger.select(phase=phase))
        assert own.forecast(batch=factor).peak_bytes == pytest.approx(measured, rel=0.03)
        budget = own.summary.memory[device]
        assert budget.total_bytes == budget.older_bytes + peak(own)
    assert p.forecast(batch=4).peak_bytes == peak(p)
    assert "peak in evaluation" in str(p) and "peak in training" in str(fit(256, 8, device))
    assert "evaluation set the peak" in p.plot("steps").layout.title.text


def test_the_command_line_selects_a_phase(tmp_path, capsys):
    (p := fit(256)).save(file := tmp_path / "loop.nbprof")
    assert main(["show", str(file), "--phase", "eval"]) == 0
    assert "This is evaluation alone" in capsys.readouterr().out
    assert main(["forecast", str(file), "--phase", "train", "--batch", "2"]) == 0
    assert capsys.readouterr().out.strip() == str(p.select(phase="train").forecast(batch=2))


def test_a_trace_tells_evaluation_and_skipped_updates(tmp_path):
    net, scaler = nn.Sequential(nn.Linear(8, 1)), torch.amp.GradScaler("cpu")
    optimizer, loss = torch.optim.SGD(net.parameters(), 0.1), nn.MSELoss()
    with torch.profiler.profile(with_stack=True) as recorded:
        for epoch in range(2):
            for x in DataLoader(torch.ones(2, 8)):
                optimizer.zero_grad()
                scaler.scale(loss(net(x), x[:, :1]) * (1e-3 if epoch else np.inf)).backward()
                scaler.step(optimizer), scaler.update()
            with torch.no_grad():
                for x in DataLoader(torch.ones(3, 8)):
                    net(x)
    recorded.export_chrome_trace(str(tmp_path / "trace.json"))
    p = nbprof.load(tmp_path / "trace.json")
    assert_steps_add_up(p)
    assert (p.steps.eval_ms > 0).tolist() == [False, True, False, True]
    assert p.steps.skipped_updates.tolist() == [1, 1, 0, 0]
    assert rows(p.select(phase="eval")).calls["Sequential"] == 6


@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from("ttteennggfllvvuuo!"), max_size=12), st.integers(0, 2))
def test_any_loop_has_the_same_evaluation_however_it_is_cut_or_sampled(fake_clock, program, first):
    def run(flush=False, **options):
        loops = Evaluated(fake_clock)
        other, larger = loops.model(2, 2), loops.model(5, 100).eval()
        batches = {name: iter(loops.loader(3, 1, loops.x)) for name in "lv"}
        actions = {
            "t": loops.train,
            "e": loops.evaluate,
            "g": lambda: loops.evaluate(1, grad=True),
            "f": lambda: loops.net(loops.x),
            "o": loops.optimizer.step,
            "n": torch.no_grad()(lambda: larger(loops.x)),
            "u": torch.no_grad()(lambda: other(other(loops.x))),
            "l": lambda: next(batches["l"], None),
            "v": lambda: next(batches["v"], None),
            "!": nbprof.step,
        }
        with (capture := nbprof.profile(memory=False, **options)) as p:
            for word in program:
                fake_clock.spend(1)
                if flush:
                    capture.flush()
                actions[word]()
            fake_clock.spend(1)
        return p

    whole, cut, sampled = run(), run(flush=True), run(steps=slice(first, None, 2))
    assert split(cut.steps) == split(whole.steps)
    for p in (whole, cut):
        assert_steps_add_up(p)
        assert p.evaluations.duration_ms.sum() == pytest.approx(p.steps.eval_ms.sum())
        evaluated = p.parts.duration_ms[p.parts.loop_phase == "eval"].sum()
        assert evaluated == pytest.approx(p.steps.eval_ms.sum())
    assert_adds_up(sampled)
    assert sampled.steps.eval_ms.sum() == pytest.approx(whole.steps.eval_ms.sum())
    assert set(sampled.steps.dropna(subset="other_ms").step) <= set(range(first, 30, 2))
