"""`Profile.pipeline`, and the rows of loaders."""

import functools
import gc
import pickle
import random
import sys
import time
import traceback
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset

import nbprof
from tests.capture.pipeline import parts
from tests.capture.pipeline.parts import Blur, Compose, Images, Jitter, Stream, collate, crop
from tests.support.checks import assert_adds_up, rows

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")
CALLS = {"dataset": 8, "Blur": 8, "Jitter": 8, "crop": 8, "collate": 4}


def stages(p, column="calls"):
    return p.pipeline.set_index("stage")[column].to_dict()


def seeded_epoch(loader):
    torch.manual_seed(0)
    random.seed(0)
    return torch.cat(list(loader)).tolist(), torch.rand(1).item(), random.random()


@pytest.fixture
def exact(monkeypatch, fake_clock):
    monkeypatch.setattr(parts, "take", lambda stage: fake_clock.spend(parts.MS[stage]))
    return fake_clock


def train(loader, clock):
    model = clock.layer(5)
    for batch in loader:
        model(batch)


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize("dataset", [Images, Stream])
def test_each_stage_has_its_own_time(exact, flush_always, flushes, dataset):
    if flushes:
        flush_always()
    loader = DataLoader(dataset(), batch_size=2, collate_fn=collate)
    with nbprof.profile() as p:
        train(loader, exact)

    assert list(stages(p).items()) == list(CALLS.items())
    expected = {name: parts.MS[name] * calls for name, calls in CALLS.items()}
    assert stages(p, "cpu_ms") == pytest.approx(expected)
    assert set(p.pipeline.path) == {"loader"} and rows(p).calls["loader"] == 4
    assert rows(p).cpu_ms["loader"] == pytest.approx(p.pipeline.cpu_ms.sum())
    assert_adds_up(p)


@pytest.mark.parametrize(
    ("dataset", "method", "workers"),
    [(Images, "fork", 2), (Stream, "fork", 2), (Images, "spawn", 1)],
)
def test_workers_have_the_same_stages_and_batches(dataset, method, workers):
    if method not in torch.multiprocessing.get_all_start_methods():
        pytest.skip(f"needs {method}")
    options = {"batch_size": 2, "shuffle": dataset is Images, "collate_fn": collate}
    loader = DataLoader(dataset(), num_workers=workers, multiprocessing_context=method, **options)
    with nbprof.profile() as p:
        profiled = seeded_epoch(loader)

    assert profiled == seeded_epoch(DataLoader(dataset(), num_workers=workers, **options))
    assert stages(p) == {"start workers": workers, **CALLS}
    assert all(stages(p, "cpu_ms")[name] >= parts.MS[name] * n for name, n in CALLS.items())
    assert p.df.name.tolist() == ["(cell)", "loader"] and rows(p).calls["loader"] == 4
    assert_adds_up(p)


def test_the_start_lasts_until_the_last_worker_is_ready():
    loader = DataLoader(range(4), num_workers=2, worker_init_fn=lambda n: time.sleep(0.2 * n))
    with nbprof.profile() as p:
        list(loader)
    assert 200 <= stages(p, "cpu_ms")["start workers"] <= p.summary.wall_ms


def test_batches_that_the_loop_did_not_take_do_not_count():
    with nbprof.profile() as p:
        next(iter(DataLoader(Images(), batch_size=2, num_workers=2)))
    assert stages(p)["Blur"] == 2 and set(p.pipeline.path) == {"DataLoader"}


def test_workers_from_before_the_cell_are_unseen_and_work_on():
    loader = DataLoader(Images(4, crop), num_workers=1, persistent_workers=True)
    with nbprof.profile() as first:
        epochs = [torch.cat(list(loader)).tolist() for _ in range(2)]
    assert stages(first)["crop"] == 8 and not any("unseen" in note for note in first.notes)
    with nbprof.profile() as second:
        assert torch.cat(list(loader)).tolist() == epochs[0]
    assert second.pipeline.empty
    assert any("workers of loader" in note and "unseen" in note for note in second.notes)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_a_transform_reads_as_it_does_unprofiled(workers):
    dataset = Images(1, Compose(Blur(), lambda x: x[9]))
    with pytest.raises(IndexError) as caught, nbprof.profile() as p:
        list(DataLoader(dataset, num_workers=workers))
    text = "".join(traceback.format_exception(caught.value))
    assert "x[9]" in text and stages(p)["Blur"] == 1
    if not workers or sys.version_info >= (3, 11):  # Python 3.10 puts nbprof's frames back.
        assert "nbprof/capture" not in text


def test_the_dataset_is_left_as_it_was(exact):
    dataset, call = Images(), Blur.__call__
    held = dataset.transform.transforms[:]
    stored, loader = pickle.dumps(dataset), DataLoader(dataset, batch_size=2)
    with nbprof.profile():
        profiled = seeded_epoch(loader)
        assert dataset.transform.transforms == held and pickle.dumps(dataset) == stored
    assert profiled == seeded_epoch(loader) and Blur.__call__ is call


def test_no_dataset_is_kept_alive(exact):
    dataset = Images()
    ref, batches = weakref.ref(dataset), iter(DataLoader(dataset))
    gc.disable()
    try:
        with nbprof.profile() as p:
            next(batches)
        del dataset, batches
        assert ref() is None and set(p.pipeline.path) == {"batches"}
    finally:
        gc.enable()


def test_callables_of_every_kind_are_stages(exact):
    class Sharper(Blur):
        def __call__(self, x):
            return super().__call__(x)

    outside = Jitter()

    class Kinds(Images):
        def __init__(self):
            self.size, self.label = 2, lambda x: x
            self.steps = (functools.partial(torch.flip, dims=[0]), Blur(), Blur(), Sharper())
            self.by_name = {"last": nn.Sequential(nn.Identity(), nn.Tanh()), "own": self.clean}

        def clean(self, x):
            return x

        def __getitem__(self, index):
            x = outside(self.label(torch.ones(4)))
            assert type(self.steps[1]) is Blur and self.steps[0].keywords == {"dims": [0]}
            for step in (*self.steps, *self.by_name.values()):
                x = step(x)
            return x

    with nbprof.profile() as p:
        list(DataLoader(Subset(ConcatDataset([Kinds(), Kinds()]), range(4)), batch_size=4))
    names = ["Jitter", "label", "flip", "Blur", "Blur#2", "Sharper", "Identity", "Tanh", "clean"]
    assert stages(p) == {"dataset": 4, **dict.fromkeys(names, 4), "collate": 1}


@pytest.mark.parametrize("workers", [0, 1])
def test_pinning_is_a_stage(monkeypatch, workers):
    if not hasattr(torch, "accelerator"):
        pytest.skip("needs torch.accelerator")
    dataset = [{"x": torch.ones(1), "y": torch.ones(1)}] * 3
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x, *_: time.sleep(0.005) or x)
    loader = DataLoader(dataset, num_workers=workers, pin_memory=True)
    with nbprof.profile() as p, monkeypatch.context() as patch:
        patch.setattr(torch.accelerator, "is_available", lambda: True)
        patch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        patch.setattr(torch.accelerator, "set_device_index", lambda index: None)
        assert len(list(loader)) == 3
    assert stages(p)["pin memory"] == 3 and stages(p, "cpu_ms")["pin memory"] >= 30


def test_loaders_are_named_after_their_variables():
    train_loader, val_loader = DataLoader(range(3)), DataLoader(range(2))
    loaders = {"a": DataLoader(range(1)), "b": DataLoader(range(4))}
    earlier = DataLoader(range(5))
    batches = iter(earlier)

    def epoch(loader):
        list(loader)

    with nbprof.profile() as p:
        for _ in range(2):
            epoch(train_loader)
            epoch(val_loader)
            fresh = DataLoader(range(7))
            epoch(fresh)
        for name in loaders:
            epoch(loaders[name])
        list(batches)
    expected = {"train_loader": 6, "val_loader": 4, "fresh": 14, "earlier": 5}
    expected |= {"loaders['a']": 1, "loaders['b']": 4}
    assert rows(p).calls[rows(p).kind == "data"].to_dict() == expected
    assert p.pipeline[p.pipeline.stage == "dataset"].set_index("path").calls.to_dict() == expected


def test_stages_follow_steps_selections_means_and_files(exact, tmp_path):
    loader = DataLoader(Images(16), batch_size=2, collate_fn=collate)
    with nbprof.profile(steps=slice(4, None)) as limited:
        train(loader, exact)
    with nbprof.profile() as p:
        train(loader, exact)
    p.save(tmp_path / "run.nbprof")
    loaded = nbprof.load(tmp_path / "run.nbprof")
    mean = nbprof.measure(lambda: train(loader, exact), repeat=2)

    assert loaded.pipeline.equals(p.pipeline) and stages(mean) == stages(p)
    for half in (limited, *(whole.select(steps=slice(4, None)) for whole in (p, loaded, mean))):
        assert stages(half) == CALLS and stages(half, "cpu_ms")["Blur"] == pytest.approx(48)
    assert "Blur" in str(loaded).partition("Loaders' stages")[2]


def test_steps_that_are_only_timed_leave_out_their_workers_stages():
    model = nn.Linear(3, 1)
    with nbprof.profile(steps=slice(5, 7)) as p:
        for batch in DataLoader(Images(8, crop), num_workers=2):
            model(batch)
    assert stages(p)["crop"] == 2


@pytest.mark.parametrize(
    ("cores", "on_core", "said", "saves"),
    [
        (16, 1, "5 workers would hide it, so raise num_workers from 0 to 5", 224),
        (1, 0, "5 workers would hide it", 224),
        (2, 1, "num_workers=2 shortens it", 136),
        (
            1,
            1,
            "too few cores for workers to hide it: that would take about 6, and there is 1",
            None,
        ),
    ],
)
def test_the_finding_names_the_stage_and_the_workers(exact, cores, on_core, said, saves):
    with nbprof.profile() as p:
        train(DataLoader(Images(16), batch_size=2, collate_fn=collate), exact)
    p.env["cores"] = cores
    p.details["fetch_core_ms"] = on_core * p.pipeline.cpu_ms.sum()
    (finding,) = [finding for finding in p.findings if finding.rule == "data_wait"]
    assert "slowest stage is Blur, with 43% of the 28.0 ms" in finding.evidence
    assert said in finding.action and finding.saving_ms == pytest.approx(saves)
    assert ("num_workers" in finding.action) == bool(saves)


def test_waiting_is_told_from_computing():
    def compute(x):
        end = time.thread_time() + 0.01
        while time.thread_time() < end:
            pass
        return x

    waits, computes = DataLoader(Images(4, Blur())), DataLoader(Images(4, compute), num_workers=1)
    with nbprof.profile() as p:
        list(waits), list(computes)
    on_core = p.details.set_index("path").fetch_core_ms
    assert on_core["waits"] < 14 and on_core["computes"] >= 40


def test_workers_that_start_slowly_are_advised_to_persist():
    loader = DataLoader(Images(2, crop), num_workers=1, worker_init_fn=lambda _: time.sleep(0.2))
    model = nn.Linear(3, 1)
    with nbprof.profile() as p:
        for _ in range(4):
            for batch in loader:
                model(batch)
    (finding,) = [finding for finding in p.findings if finding.rule == "data_wait"]
    assert "persistent_workers=True" in finding.action
