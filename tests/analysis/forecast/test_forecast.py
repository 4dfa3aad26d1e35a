"""Forecasts against really making the change, and what they refuse."""

import pickle

import pytest
import torch
from torch import nn

import nbprof
from nbprof import ProfileError
from tests.support.changes import Residual, paste, peak, stack, train_step
from tests.support.models import Does, mlp

X = torch.ones(1000, 16)
LAYERS = tuple(f"model.layers.{i}" for i in range(6))


def test_no_change_is_the_measured_peak(stacked):
    same = stacked.forecast()
    assert (same.peak_bytes, same.extra_ms) == (stacked.df.cpu_peak_bytes[0], 0)
    assert same.total_bytes == stacked.summary.memory["cpu"].total_bytes


def test_a_class_a_list_and_paths_name_the_same_rows(stacked):
    for names in ("Residual", ["model.layers"], LAYERS[::-1], ["Residual", LAYERS[2]]):
        assert stacked.forecast(checkpoint=names).checkpoint == LAYERS


@pytest.mark.parametrize(
    "names", [["Residual"], LAYERS[:2], LAYERS[-1:], ["model"], ["GELU"], ["Linear"]]
)
def test_checkpointing(stacked, names):
    forecast, model = stacked.forecast(checkpoint=names), stack()
    paste(forecast.code, model)
    assert forecast.peak_bytes == pytest.approx(peak(train_step(model, X)), rel=0.03)


def test_both_changes_at_once(stacked):
    forecast, model = stacked.forecast(["Residual"], batch=2.5), stack()
    paste(forecast.code, model)
    measured = peak(train_step(model, torch.ones(2500, 16)))
    assert forecast.peak_bytes == pytest.approx(measured, rel=0.01)


def test_a_block_that_saves_its_own_output_still_hands_it_on():
    model = nn.Sequential(
        *(nn.Sequential(mlp(16, 16), nn.ReLU()) for _ in range(12)), nn.Linear(16, 1)
    )
    forecast = train_step(model, X).forecast([f"model.{i}" for i in range(12)])
    paste(forecast.code, model)
    assert forecast.peak_bytes == pytest.approx(peak(train_step(model, X)), rel=0.03)


@pytest.mark.parametrize("rows", [24, 256], ids=["mostly weights", "as large as a weight"])
@pytest.mark.parametrize("factor", [0.5, 4])
def test_the_batch_in_a_loop_with_adam_and_accumulation(rows, factor):
    def loop(rows):
        with nbprof.profile() as p:
            model = nn.Sequential(*(mlp(256) for _ in range(3)))
            optimizer = torch.optim.Adam(model.parameters(), foreach=True)
            for step in range(4):
                model(torch.ones(rows, 256)).square().mean().backward()
                if step % 2:
                    optimizer.step()
                    optimizer.zero_grad()
        return p

    forecast = loop(rows).forecast(batch=factor)
    assert forecast.peak_bytes == pytest.approx(peak(loop(int(rows * factor))), rel=0.05)


def test_saved_gates_as_large_as_a_weight_grow_with_the_batch():
    def unrolled(self, x):
        state = None
        for _ in range(20):
            state = self.cell(x, state)
        return state[0]

    model = Does(unrolled, cell=nn.LSTMCell(16, 64))
    forecast = train_step(model, X[:64]).forecast(batch=4)
    assert forecast.peak_bytes == pytest.approx(peak(train_step(model, X[:256])), rel=0.1)


def clip(a, b):
    scores, same = a @ b.T, torch.arange(len(a))
    return nn.functional.cross_entropy(scores, same) + nn.functional.cross_entropy(scores.T, same)


def simclr(a, b):
    both = nn.functional.normalize(torch.cat([a, b]))
    scores = (both @ both.T / 0.1).masked_fill(torch.eye(len(both), dtype=torch.bool), -1e9)
    return nn.functional.cross_entropy(scores, torch.arange(len(both)).roll(len(a)))


def distances(a, b):
    return (a[:, None] - b[None]).square().sum(-1).logsumexp(1).mean()


def contrastive(loss, rows, width=24):
    tower, x = nn.Sequential(nn.Linear(16, width), nn.GELU()), torch.randn(2, rows, 16)
    with nbprof.profile() as p:
        loss(tower(x[0]), tower(x[1])).backward()
    return p


@pytest.mark.parametrize("loss", [clip, simclr, distances])
def test_a_loss_over_pairs_grows_with_the_square(loss):
    small, large = contrastive(loss, 100), contrastive(loss, 400)
    assert small.forecast(batch=4).peak_bytes == pytest.approx(peak(large), rel=0.05)
    assert small.fit(large.summary.memory["cpu"].total_bytes).batch == pytest.approx(4, rel=0.05)


def test_a_batch_as_large_as_a_layer_hides_the_pairs():
    small, large = contrastive(clip, 64, width=64), contrastive(clip, 512, width=64)
    with pytest.raises(ProfileError, match="no layer's width"):
        small.forecast(batch=8)
    assert 4 < small.fit(large.summary.memory["cpu"].total_bytes).batch <= 8


def test_the_kept_steps_are_the_profiles_own():
    model = stack([32])
    optimizer = torch.optim.SGD(model.parameters())
    with nbprof.profile() as p:
        for rows in (10, 20, 500, 30):
            for _ in range(2):
                model(X[:rows]).sum().backward()
            optimizer.step()
    calls = p.step_calls[p.step_calls.path == "model"]
    assert calls.kept_step.tolist() == [p.steps.cpu_peak_bytes.argmax()] * 2 == [2, 2]


def test_code_without_modules_has_a_batch_too():
    with nbprof.profile() as p:
        X.exp().sin()
    assert p.forecast(batch=2).peak_bytes == 4 * X.nbytes


def test_validation_becomes_the_peak_once_training_is_checkpointed():
    def loop(model):
        model.zero_grad()
        with nbprof.profile() as p:
            model(X).sum().backward()
            with torch.no_grad():
                model(torch.ones(4000, 16))
        return p

    model = stack()
    forecast = loop(model).forecast("Residual")
    paste(forecast.code, model)
    assert forecast.peak_bytes == pytest.approx(peak(loop(model)), rel=0.01)
    assert forecast.peak_bytes < 0.8 * forecast.before_bytes


@pytest.mark.parametrize("flushing", [False, True])
def test_a_graph_that_outlasts_another_backward_pass(flushing, flush_always):
    def step(model, critic):
        with nbprof.profile() as p:
            fake = model(X)
            critic(fake.detach()).sum().backward()
            critic(fake).sum().backward()
        return p

    if flushing:
        flush_always()
    model, critic = stack(), mlp(16, 64)
    forecast = step(model, critic).forecast("Residual")
    paste(forecast.code, model)
    assert forecast.peak_bytes == pytest.approx(peak(step(model, critic)), rel=0.03)


def test_inference_has_only_the_batch():
    def infer(rows, model):
        with nbprof.profile() as p, torch.no_grad():
            for _ in range(3):
                model(torch.ones(rows, 16))
        return p

    p = infer(500, stack())
    assert p.forecast(batch=3).peak_bytes == peak(infer(1500, stack()))
    with pytest.raises(ProfileError, match="No backward pass was recorded"):
        p.forecast("Residual")


def test_the_time_ends_with_the_last_saved_block():
    slow = Does(lambda _, x: x + 0 * torch.ones(400, 400).matrix_power(9).numel())
    early, late = (nn.Sequential(*layers) for layers in ([slow, mlp(16)], [mlp(16), slow]))
    model = nn.Sequential(early, late)
    p = train_step(model, X.clone().requires_grad_())
    calls = p.step_calls.set_index("path")
    first, second = (p.forecast(f"model.{i}").extra_ms for i in range(2))
    assert first == pytest.approx(calls.start_ms["model.0.1.2"] - calls.start_ms["model.0"])
    assert second == pytest.approx(calls.start_ms["model.1.0.2"] - calls.start_ms["model.1"])
    assert p.forecast(["model.0", "model.1"]).extra_ms == pytest.approx(first + second)
    span = calls.backward_end_ms["model"] - calls.start_ms["model"]
    assert p.forecast(batch=3).extra_ms == pytest.approx(2 * span)


def test_it_prints_its_figures_assumptions_and_code(stacked):
    forecast = stacked.forecast("Residual", batch=2)
    text = repr(forecast)
    assert "6 modules (model.layers.0, …, model.layers.5) and 2 times the batch" in text
    assert nbprof.units.format_bytes(forecast.peak_bytes) in text
    assert len(forecast.notes) == 2 and all(
        part in text for part in (*forecast.notes, forecast.code)
    )


def test_files_pickles_repeats_and_selections_give_the_same(stacked, tmp_path):
    stacked.save(tmp_path / "p.nbprof")
    wanted = stacked.forecast("Residual", 2)
    for other in (nbprof.load(tmp_path / "p.nbprof"), pickle.loads(pickle.dumps(stacked))):
        assert other.forecast("Residual", 2) == wanted

    model = stack()

    def steps():
        for rows in (100, 1000):
            model.zero_grad()
            model(X[:rows]).mean().backward()

    mean = nbprof.measure(steps, repeat=3)
    for other in (mean, mean.select(steps=1)):
        found = other.forecast("Residual", 2)
        assert found.peak_bytes == pytest.approx(wanted.peak_bytes, rel=0.05)
        assert found.total_bytes - found.peak_bytes == wanted.total_bytes - wanted.peak_bytes
    with pytest.raises(ProfileError, match="selection without the run's peak"):
        mean.select(steps=0).forecast()


def test_a_trace(stacked, tmp_path):
    model = stack()
    with torch.profiler.profile(with_stack=True, profile_memory=True) as traced:
        model(X).mean().backward()
    traced.export_chrome_trace(str(tmp_path / "trace.json"))
    p = nbprof.load(tmp_path / "trace.json")
    found = p.forecast("Residual", 2)
    assert found.peak_bytes == pytest.approx(stacked.forecast("Residual", 2).peak_bytes, rel=0.05)
    assert (found.total_bytes, found.code) == (None, "")
    assert "the budget is for the peak alone" in str(p.fit(2**22))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint": "Residul"}, "Did you mean 'Residual'"),
        ({"checkpoint": "layers.1"}, "Did you mean 'model.layers.1'"),
        ({"checkpoint": "(cell)"}, "is not a module"),
        ({"checkpoint": ["Residual", "GELU"]}, "nested checkpoints"),
        ({"checkpoint": [Residual]}, "as text, not <class"),
        ({"checkpoint": 3}, "as text, not 3"),
        *(({"batch": bad}, "factor above 0") for bad in (0, -1, "2", True, float("nan"), 1e308)),
    ],
)
def test_bad_arguments(stacked, options, message):
    with pytest.raises(ProfileError, match=message):
        stacked.forecast(**options)


def test_what_it_cannot_tell(stacked, tmp_path):
    model = nn.Sequential(mlp(16).requires_grad_(False), mlp(16))
    with nbprof.profile() as twice:
        loss = model(X).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    with nbprof.profile(memory=False) as bare:
        model(X)
    stacked.to_csv(tmp_path / "p.csv")
    for p, name, message in (
        (twice, "model.1", "2 times"),
        (twice, "model.0", "No backward pass ran through model.0"),
        (bare, "model", "--no-memory"),
        (nbprof.load(tmp_path / "p.csv"), "model", "CSV file holds only the table"),
    ):
        with pytest.raises(ProfileError, match=message):
            p.forecast(name)


@pytest.mark.gpu
def test_on_a_gpu():
    model, x = stack().cuda(), X.cuda()
    p = train_step(model, x)
    larger, lean = p.forecast(batch=3), p.forecast("Residual")
    assert larger.device == "cuda" and lean.extra_ms > 0
    measured = peak(train_step(model, torch.cat([x] * 3)), "cuda")
    assert larger.peak_bytes == pytest.approx(measured, rel=0.03)
    paste(lean.code, model)
    assert lean.peak_bytes == pytest.approx(peak(train_step(model, x), "cuda"), rel=0.03)
