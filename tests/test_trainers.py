"""`ProfilerCallback`, and the metrics that it and the Lightning profiler log."""

import pytest
import torch
from torch import nn

import nbprof
from tests.support.checks import assert_adds_up, rows

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
from nbprof.transformers import ProfilerCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|LeafSpec|treespec|pin_memory)")


class Model(nn.Embedding):
    fails = False

    def forward(self, input_ids, labels=None):
        if self.fails:
            raise ValueError("planted")
        return {"loss": super().forward(input_ids).square().mean()}


def make_trainer(folder, model, callback, **options):
    options = {"report_to": "none", "save_strategy": "no", "max_steps": 4} | options
    arguments = transformers.TrainingArguments(
        str(folder), per_device_train_batch_size=2, use_cpu=True, disable_tqdm=True, **options
    )
    data = [{"input_ids": torch.arange(5), "labels": torch.arange(5)}] * 16
    return transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, callbacks=[callback]
    )


def scalars(folder):
    """By tag, the step and value in the one TensorBoard file under the folder."""
    (file,) = folder.rglob("*tfevents*")
    reader = events.EventAccumulator(str(file)).Reload()
    last = {tag: reader.Scalars(tag)[-1] for tag in reader.Tags()["scalars"]}
    return {tag: (event.step, event.value) for tag, event in last.items()}


def test_the_trainer_is_profiled_and_logs_the_metrics(tmp_path):
    model, callback = Model(5, 4), ProfilerCallback()
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    trainer = make_trainer(tmp_path, model, callback, report_to="tensorboard", **options)
    attributes = set(vars(trainer))
    trainer.train()

    p = callback.result
    assert_adds_up(p)
    assert p.steps.tokens.tolist() == [20] * 4
    assert (p.steps.eval_ms > 0).tolist() == [False, True] * 2
    assert set(p.pipeline.path) == {"train_dataloader", "eval_dataloader"}
    assert set(p.select(phase="eval").pipeline.path) == {"eval_dataloader"}
    assert rows(p).calls["model"] == 8 + 4
    logged = scalars(tmp_path)
    for key, value in p.metrics().items():
        assert logged[f"train/{key}"] == (4, pytest.approx(value, rel=1e-5))
    assert "train_loss" in trainer.state.log_history[-1]
    assert not {"training_step", "evaluate"} & (set(vars(trainer)) - attributes)


def test_steps_are_the_trainers_and_training_is_unchanged(tmp_path):
    weights = []
    for callback in (transformers.TrainerCallback(), ProfilerCallback(steps=slice(1, 3))):
        torch.manual_seed(0)
        make_trainer(tmp_path, model := Model(5, 4), callback).train()
        weights.append(model.weight.tolist())
    assert weights[0] == weights[1]
    assert callback.result.summary.covers == "steps 1 to 2 of 4"
    assert rows(callback.result).calls["model"] == 2


def test_an_exception_ends_the_profile(tmp_path):
    model, callback = Model(5, 4), ProfilerCallback()
    model.fails = True
    with pytest.raises(ValueError, match="planted"):
        make_trainer(tmp_path, model, callback).train()
    assert callback.result.summary.failure.path == "model"
    model.fails = False
    with nbprof.profile() as outer, pytest.warns(UserWarning, match="ProfilerCallback is off"):
        make_trainer(tmp_path, model, callback).train()
    assert callback.result is None and len(outer.steps) == 4


def test_bad_steps_are_refused_before_training():
    with pytest.raises(nbprof.ProfileError, match="steps must be"):
        ProfilerCallback(steps="all")


def test_lightning_logs_the_metrics(tmp_path):
    lightning = pytest.importorskip("lightning")
    from nbprof.lightning import ModuleProfiler
    from tests.test_lightning import Regressor, loader

    profiler, logger = ModuleProfiler(), lightning.pytorch.loggers.TensorBoardLogger(tmp_path)
    off = dict.fromkeys(["enable_checkpointing", "enable_progress_bar"], False)
    options = {"accelerator": "cpu", "max_epochs": 1, "log_every_n_steps": 1, **off}
    lightning.Trainer(profiler=profiler, logger=logger, **options).fit(Regressor(), loader())

    logged = scalars(tmp_path)
    assert profiler.result.steps.samples.tolist() == [3] * 4
    for key, value in profiler.result.metrics().items():
        assert logged[key] == (4, pytest.approx(value, rel=1e-5))
