"""What earlier versions stored opens whole. tests/data/released/write.py made the files."""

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
from tests.support.checks import assert_adds_up
from tests.support.stored import assert_same, rewritten, use_every_view

RELEASED = Path(__file__).parents[1] / "data" / "released"


def unpickled(name):
    return pickle.loads((RELEASED / f"{name}.pickle").read_bytes())


def values(column):
    return [None if pd.isna(value) else value for value in column]


@pytest.mark.parametrize(
    ("name", "frames"), [("single", {"ops"}), ("repeats", {"ops", "runs"}), ("ranks", {"ranks"})]
)
def test_a_stored_profile_keeps_every_value(name, frames, tmp_path):
    profile = nbprof.load(RELEASED / f"{name}.nbprof")
    with zipfile.ZipFile(RELEASED / f"{name}.nbprof") as archive:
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


def test_a_csv_keeps_every_value(tmp_path):
    profile = nbprof.load(RELEASED / "repeats.csv")
    wanted = nbprof.load(RELEASED / "repeats.nbprof").df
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
