import copy
import pickle
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import nbprof
from tests.support.checks import assert_adds_up, rows

L = pytest.importorskip("lightning")
from nbprof.lightning import ModuleProfiler  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|LeafSpec|treespec)")


class Regressor(L.LightningModule):
    def __init__(self, fail_in=None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
        self.fail_in = fail_in

    def training_step(self, batch, index):
        time.sleep(0.02)
        if self.fail_in == "step" and index == 2:
            self.net(batch[:, :3])
        return self.net(batch).square().mean()

    def test_step(self, batch):
        self.net(batch)

    def configure_optimizers(self):
        # Lightning raises for this itself, outside any action that a profiler sees.
        return "no optimizer" if self.fail_in == "set-up" else torch.optim.SGD(self.parameters())


class Validated(Regressor):
    def __init__(self):
        super().__init__()
        self.metric = nn.Tanh()

    def validation_step(self, batch):
        self.metric(batch)


class TwoOptimizers(Validated):
    automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.manual_backward(self.net(batch).square().mean())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[layer].parameters()) for layer in (0, 2)]


class Stream(IterableDataset):
    """Lightning reads a loader without a length one batch ahead."""

    def __iter__(self):
        return iter(torch.ones(4, 3, 4))


def loader():
    return DataLoader(torch.arange(48.0).reshape(12, 4) / 48, batch_size=3)


@pytest.fixture
def make_trainer(tmp_path):
    def make(profiler=None, **options):
        off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        options = dict.fromkeys(off, False) | {"max_epochs": 1} | options
        return L.Trainer(accelerator="cpu", default_root_dir=tmp_path, profiler=profiler, **options)

    return make


def assert_nothing_is_installed(trainer):
    assert trainer.callbacks == []
    with nbprof.profile() as later:
        nn.ReLU()(torch.ones(1))
    assert later.df.type[1] == "ReLU"


def test_actions_are_sections_beside_the_module_tree(make_trainer, tmp_path):
    profiler, regressor = ModuleProfiler(), Regressor()
    trainer = make_trainer(profiler)
    trainer.fit(regressor, loader())

    assert isinstance(profiler, L.pytorch.profilers.Profiler)
    assert_adds_up(profiler.result)
    table = rows(profiler.result)
    assert (table.type["regressor"], table.depth["regressor"]) == ("Regressor", 1)
    assert table.calls["regressor.net.0"] == 4 and table.cpu_bwd_ms["regressor.net.0"] > 0
    sections = table[table.kind == "section"].set_index("name")
    assert sections.calls[["training_step", "backward", "optimizer_step"]].tolist() == [4, 4, 4]
    assert "train_dataloader_next" in sections.index
    assert "Linear" in profiler.summary()
    assert list(tmp_path.iterdir()) == []
    assert_nothing_is_installed(trainer)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_training_step_is_not_charged_to_the_optimizer_that_runs_it(make_trainer, fake_clock):
    class Planted(Regressor):
        def training_step(self, batch):
            fake_clock.spend(20)  # With no loss there is no backward, which Kineto's clock times.

    profiler = ModuleProfiler()
    make_trainer(profiler).fit(Planted(), loader())
    assert_adds_up(profiler.result, wall_ms=(80, 80))
    table = profiler.result.df.set_index("name")
    assert table.cpu_self_ms["training_step"] == pytest.approx(80)
    assert table.cpu_self_ms[table.kind == "optimizer"].item() == pytest.approx(0, abs=1e-4)


def calls_by_name(profile):
    return profile.df.groupby("name").calls.sum()


@pytest.mark.parametrize(
    ("module", "batches", "options"),
    [
        (Validated, loader, {"accumulate_grad_batches": 3}),
        (TwoOptimizers, loader, {}),
        (Validated, lambda: DataLoader(Stream(), batch_size=None), {}),
    ],
)
def test_a_step_is_a_training_batch_with_the_validation_after_it(
    make_trainer, module, batches, options
):
    profiler = ModuleProfiler()
    make_trainer(profiler, max_epochs=2, **options).fit(module(), batches(), loader())
    steps = [calls_by_name(profiler.result.select(steps=n)) for n in profiler.result.steps.step]
    assert [calls["training_step"] for calls in steps] == [1] * 8
    validated = [calls.get("validation_step", 0) for calls in steps]
    assert validated == [2, 0, 0, 4, 0, 0, 0, 4]  # The first two are the sanity check.
    assert [calls["batch_to_device"] - 1 for calls in steps] == validated


def test_recording_can_start_in_mid_epoch(make_trainer):
    profiler = ModuleProfiler(steps=slice(1, 3), lines=True)
    make_trainer(profiler, max_epochs=2).fit(Validated(), loader(), loader())
    profile, calls = profiler.result, calls_by_name(profiler.result)
    assert_adds_up(profile)
    assert profile.steps.forward_ms.notna().tolist() == [n in (1, 2) for n in range(8)]
    names = ["train_dataloader_next", "training_step", "backward", "optimizer_step", "net"]
    assert calls[names].tolist() == [2] * 5 and calls.get("validation_step", 0) == 0
    sleep = profile.lines[profile.lines.source == "time.sleep(0.02)"]
    assert sleep.path.item().endswith("training_step") and sleep.cpu_fwd_ms.item() >= 40


def test_steps_that_name_nothing_are_refused_at_once():
    with pytest.raises(nbprof.ProfileError, match="count from 0"):
        ModuleProfiler(steps=slice(-5, None))


def test_each_stage_writes_its_files(make_trainer, tmp_path):
    profiler = ModuleProfiler(tmp_path / "new", "run")
    trainer = make_trainer(profiler)
    trainer.fit(Regressor(), loader())
    trainer.test(Regressor(), loader(), verbose=False)
    written = {path.name for path in (tmp_path / "new").iterdir()}
    assert written >= {f"{s}-run-rank0.{e}" for s in ("fit", "test") for e in ("csv", "nbprof")}
    stored = nbprof.load(tmp_path / "new" / "test-run-rank0.nbprof")
    assert stored.df.equals(profiler.result.df)
    assert len(stored.steps) == 4
    assert "test_step" in set(stored.df.name) and "backward" not in set(stored.df.name)


def test_training_and_checkpoints_are_as_without_it(make_trainer, tmp_path):
    saved = []
    for profiler in (None, ModuleProfiler()):
        torch.manual_seed(0)
        saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path / str(len(saved)))
        trainer = make_trainer(profiler, enable_checkpointing=True, callbacks=[saver])
        trainer.fit(Regressor(), loader())
        saved.append(torch.load(saver.best_model_path))
    torch.testing.assert_close(saved[1]["state_dict"], saved[0]["state_dict"], rtol=0, atol=0)
    assert saved[1].keys() == saved[0].keys()
    assert saved[1]["callbacks"].keys() == saved[0]["callbacks"].keys()

    trainer.save_checkpoint(tmp_path / "later.ckpt")
    resumed = make_trainer(profiler, max_epochs=2, enable_checkpointing=True)
    resumed.fit(Regressor(), loader(), ckpt_path=tmp_path / "later.ckpt")
    assert resumed.global_step == 8


def test_the_model_and_trainer_can_be_copied_while_it_runs(make_trainer):
    copies = []

    class Copying(Regressor):
        def on_train_epoch_end(self):
            copies.append(pickle.loads(pickle.dumps(self.trainer.profiler)))
            copies.append(copy.deepcopy(self))

    profiler = ModuleProfiler()
    make_trainer(profiler, max_epochs=2).fit(Copying(), loader())
    assert len(copies) == 4
    assert profiler.result.df.calls[profiler.result.df.type == "ReLU"].item() == 8


@pytest.mark.parametrize(
    ("fail_in", "error"), [("step", "RuntimeError"), ("set-up", "MisconfigurationException")]
)
def test_an_exception_leaves_a_partial_result_and_nothing_installed(make_trainer, fail_in, error):
    profiler = ModuleProfiler()
    trainer = make_trainer(profiler)
    with pytest.raises(Exception) as raised:
        trainer.fit(Regressor(fail_in), loader())
    assert raised.typename == profiler.result.summary.failure.type == error
    assert_adds_up(profiler.result)
    assert fail_in != "step" or len(profiler.result.steps) == 3
    assert_nothing_is_installed(trainer)


def test_a_plain_profile_around_fit_is_rooted_at_the_lightning_module(make_trainer):
    regressor = Regressor()
    with pytest.warns(UserWarning, match="ModuleProfiler is off"), nbprof.profile() as profile:
        make_trainer(ModuleProfiler()).fit(regressor, loader())
    assert_adds_up(profile)
    assert rows(profile).kind["regressor"] == "container"
    assert rows(profile).calls["regressor.net.2"] == 4
