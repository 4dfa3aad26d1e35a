"""What earlier versions stored opens whole. A write.py beside the files made them."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import torch

import nbprof
from nbprof.model import schema
from nbprof.model.notes import Note, kind_of
from tests.support.checks import assert_adds_up
from tests.support.stored import assert_same, rewritten, use_every_view

RELEASED = Path(__file__).parents[1] / "data" / "released"
WITH_STEPS = RELEASED.with_name("ccc5683")


def unpickled(name, folder=RELEASED):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


def values(column):
    return [None if pd.isna(value) else value for value in column]


@pytest.mark.parametrize(
    ("folder", "name", "frames"),
    [
        (RELEASED, "single", {"ops"}),
        (RELEASED, "repeats", {"ops", "runs"}),
        (RELEASED, "ranks", {"ranks"}),
        (WITH_STEPS, "trained", {"steps", "parts", "lines", "sources", "blocks", "step_calls"}),
        (WITH_STEPS, "compiled", {"compiles"}),
        (WITH_STEPS, "sampled", {"steps"}),
        (WITH_STEPS, "selected", {"steps"}),
    ],
)
def test_a_stored_profile_keeps_every_value(folder, name, frames, tmp_path):
    profile = nbprof.load(folder / f"{name}.nbprof")
    with zipfile.ZipFile(folder / f"{name}.nbprof") as archive:
        stored = {member[:-5]: json.loads(archive.read(member)) for member in archive.namelist()}
    manifest = stored.pop("profile")
    assert frames <= stored.keys()
    for frame, columns in stored.items():
        for column in columns:
            assert values(getattr(profile, frame)[column["name"]]) == column["values"]
    assert (profile.notes, profile.env) == (manifest["notes"], manifest["env"])
    summary = json.loads(json.dumps(profile.summary, default=vars))
    assert_holds(summary, manifest["summary"])
    assert_adds_up(profile)
    use_every_view(profile, tmp_path)


def assert_holds(found, stored):
    """`found` may have gained keys, at any depth."""
    if isinstance(stored, dict):
        for key in stored:
            assert_holds(found[key], stored[key])
    else:
        assert found == stored


@pytest.mark.parametrize("stem", [RELEASED / "repeats", WITH_STEPS / "trained"])
def test_a_csv_keeps_every_value(stem, tmp_path):
    profile = nbprof.load(stem.with_suffix(".csv"))
    wanted = nbprof.load(stem.with_suffix(".nbprof")).df
    pd.testing.assert_frame_equal(profile.df, wanted, check_exact=True, check_like=True)
    use_every_view(profile, tmp_path)


@pytest.mark.parametrize("name", ["untouched", "touched", "sorted"])
def test_a_pickled_profile_equals_the_stored_one(name, tmp_path):
    profile = unpickled(name)
    assert_same(profile, nbprof.load(RELEASED / "single.nbprof"), check_dtype=False)
    use_every_view(profile, tmp_path)


@pytest.mark.parametrize(
    "edit",
    [
        lambda df: df.sort_values("path", ascending=False, ignore_index=True),
        lambda df: df.set_index("path").sort_values("cpu_ms"),
    ],
)
def test_a_pickle_of_a_table_that_lost_its_index_opens(edit):
    single, profile = nbprof.load(RELEASED / "single.nbprof"), nbprof.Profile()
    state = vars(single._data())
    profile.__setstate__(state | {"_frames": state["_frames"] | {"df": edit(single.df)}})
    assert_same(profile, single)


def test_a_table_that_was_saved_sorted_is_put_back_in_order():
    assert_same(nbprof.load(RELEASED / "sorted.nbprof"), nbprof.load(RELEASED / "single.nbprof"))


@pytest.mark.parametrize("members", [["details.json"], ["df.json", "details.json"]])
def test_details_that_were_saved_sorted_stay_with_their_rows(members, tmp_path):
    single = nbprof.load(path := RELEASED / "single.nbprof")
    for member in members:
        path = rewritten(path, tmp_path, member, lambda cs: [c["values"].reverse() for c in cs])
    loaded = nbprof.load(path)
    assert_adds_up(loaded)
    assert loaded.details.path.equals(loaded.df.path)
    assert loaded.df.equals(single.df) == ("df.json" not in members)
    assert loaded.details.set_index("path").loc[single.df.path].reset_index().equals(single.details)


def test_a_column_or_frame_that_a_file_lacks_is_missing(tmp_path):
    def drop(columns):
        columns[:] = [c for c in columns if c["name"] not in ("flops", "input_shapes")]

    path = rewritten(RELEASED / "repeats.nbprof", tmp_path, "df.json", drop)
    path = rewritten(path, tmp_path, "profile.json", lambda m: m["frames"].remove("details"))
    profile = nbprof.load(path)
    assert list(profile.df)[: len(schema.TABLE)] == list(schema.TABLE)
    assert profile.df[["flops", "input_shapes"]].isna().all().all()
    assert profile.details.empty and list(profile.details) == list(schema.DETAILS)
    use_every_view(profile, tmp_path)


def test_a_pickled_comparison_keeps_every_value(tmp_path):
    comparison = unpickled("comparison")
    wanted = pd.read_csv(RELEASED / "comparison.csv")
    written = pd.read_csv(io.StringIO(comparison.to_csv()))
    pd.testing.assert_frame_equal(written[wanted.columns], wanted, check_dtype=False)
    assert_same(comparison.before, nbprof.load(RELEASED / "repeats.nbprof"), check_dtype=False)
    assert comparison.after.df.params[0] == 3 * 8 * 8
    assert any("input shapes differ" in note for note in comparison.notes)
    use_every_view(comparison, tmp_path)


def test_pickles_with_steps_lines_and_compiles_open_whole():
    comparison, trained = (unpickled(name, WITH_STEPS) for name in ("comparison", "trained"))
    sides = {"trained": trained, "sampled": comparison.before, "compiled": comparison.after}
    for name, profile in sides.items():
        stored = nbprof.load(WITH_STEPS / f"{name}.nbprof")
        profile.summary.limits = stored.summary.limits
        assert_same(profile, stored, check_dtype=False, verbatim=True)
    wanted = pd.read_csv(WITH_STEPS / "comparison.csv")
    written = pd.read_csv(io.StringIO(comparison.to_csv()))
    pd.testing.assert_frame_equal(written[wanted.columns], wanted, check_dtype=False)
    assert trained.select(steps=1).df.calls.equals(
        nbprof.load(WITH_STEPS / "selected.nbprof").df.calls
    )
    assert trained.forecast("Dense").checkpoint == ("net.stem", "net.head")


@pytest.mark.parametrize(("name", "kind"), [("sampled", "coverage"), ("selected", "selection")])
def test_old_notes_get_their_kinds_and_keep_them_whatever_their_wording(name, kind, tmp_path):
    profile = nbprof.load(WITH_STEPS / f"{name}.nbprof")
    assert kind in map(kind_of, profile.notes)
    profile.notes[:] = [Note("Reworded.", kind), "This is something of my own."]
    profile.save(tmp_path / "again.nbprof")
    notes = nbprof.load(tmp_path / "again.nbprof").select(steps=1).notes
    assert notes[0].startswith("This is step 1 alone") and notes[1] == profile.notes[1]


def test_a_pickled_lightning_profiler_keeps_its_result():
    lightning = pytest.importorskip("nbprof.lightning")
    profiler = unpickled("lightning")
    assert type(profiler) is lightning.ModuleProfiler
    assert_adds_up(profiler.result)
    assert "training_step" in profiler.summary()


def test_pickled_torchprof_objects_still_work():
    observer, unused, (traces, events) = unpickled("torchprof")
    assert_adds_up(observer.result)
    assert "Sequential" in str(observer)
    assert len(observer.measure_latency(torch.ones(2, 4))) == 3
    with unused:
        unused(torch.ones(2, 4))
    assert "aten::addmm" in unused.display(show_events=True)
    assert [trace.leaf for trace in traces] == [False, True, True]
    assert "aten::addmm" in [mean.key for mean in events[traces[1].path][0].key_averages()]
