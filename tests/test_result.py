"""A result's frames are the user's to edit in place, and no edit breaks a view or a file."""

import io
import pickle
from pathlib import Path

import pandas as pd
import pytest

import nbprof
from nbprof.model import schema
from tests.support.stored import assert_same, sent

RELEASED = Path(__file__).parent / "data" / "released"
pytestmark = pytest.mark.filterwarnings("ignore:The inplace keyword")


def stored(name="repeats"):
    return nbprof.load(RELEASED / f"{name}.nbprof")


def with_every_frame():
    data = stored()._data()
    frames = {name: getattr(data, name) for name in schema.FRAMES} | {
        "ranks": stored("ranks").ranks
    }
    places = {"path": [schema.ROOT] * 2, "file": ["a.py"] * 2, "line": [1.0, 2.0]}
    frames["sources"] = places | {"source": ["x = 1", "y = 2"]}
    frames["lines"] = frames["sources"] | {"function": ["f", "f"], "hits": [1, 2]}
    return nbprof.Profile(notes=data.notes, env=data.env, summary=data.summary, **frames)


def backwards(frame, **options):
    frame.sort_values(["path", frame.columns[-1]], ascending=False, inplace=True, **options)


def indexed_and_sorted(frame):
    frame.set_index("path", inplace=True)
    frame.sort_index(ascending=False, inplace=True)


def duplicate_row(frame):
    frame.loc[len(frame)] = frame.iloc[-1]


def rename_paths(frame):
    frame["path"] = frame["path"].str.upper()


REARRANGED = {
    "sorted": backwards,
    "sorted with a new index": lambda frame: backwards(frame, ignore_index=True),
    "indexed": lambda frame: frame.set_index("path", inplace=True),
    "indexed and sorted": indexed_and_sorted,
    "indexed by a copy": lambda frame: frame.set_index("path", drop=False, inplace=True),
    "indexed by two": lambda frame: frame.set_index([frame.columns[2], "path"], inplace=True),
    "columns sorted": lambda frame: frame.sort_index(axis=1, inplace=True),
    "root dropped": lambda frame: frame.drop(index=0, inplace=True),
    "emptied": lambda frame: frame.drop(index=frame.index, inplace=True),
    "row added": duplicate_row,
    "path dropped": lambda frame: frame.pop("path"),
    "column dropped": lambda frame: frame.pop(frame.columns[-1]),
    "columns renamed": lambda frame: frame.rename(columns=str.upper, inplace=True),
    "column doubled": lambda frame: frame.insert(0, "path", frame.path, allow_duplicates=True),
    "paths renamed": rename_paths,
}


@pytest.fixture(scope="module")
def unedited():
    profile = with_every_frame()
    return profile, sent(profile), nbprof.compare(profile, profile)


@pytest.mark.parametrize("edit", REARRANGED)
def test_rearranged_frames_change_no_view_or_file(edit, unedited, tmp_path):
    original, page, comparison = unedited
    profile = with_every_frame()
    for frame in (getattr(profile, name) for name in schema.FRAMES):
        if len(frame):
            REARRANGED[edit](frame)
    table = profile.df.copy()

    profile.save(tmp_path / "run.nbprof")
    assert_same(nbprof.load(tmp_path / "run.nbprof"), original)
    assert sent(profile) == page
    assert profile.findings == original.findings
    assert profile.by_type().equals(original.by_type())
    assert nbprof.compare(profile, original).df.equals(comparison.df)
    copy = pickle.loads(pickle.dumps(profile))
    assert str(copy) == str(original)
    assert profile.df.equals(table) and copy.df.equals(table)


@pytest.mark.parametrize("edit", REARRANGED)
def test_a_rearranged_comparison_shows_the_same(edit):
    comparison = nbprof.compare(stored(), stored("ranks"))
    text, page = str(comparison), sent(comparison)
    for frame in (comparison.df, comparison.before.df, comparison.after.df):
        REARRANGED[edit](frame)
    assert sent(comparison) == page
    assert str(pickle.loads(pickle.dumps(comparison))) == text


@pytest.mark.parametrize("edit", ["sorted", "indexed and sorted", "indexed by a copy"])
def test_the_csv_has_the_rows_as_the_user_arranged_them(edit):
    profile = stored()
    REARRANGED[edit](profile.df)
    paths = profile.df.path if "path" in profile.df else profile.df.index
    assert pd.read_csv(io.StringIO(profile.to_csv())).path.tolist() == paths.tolist()


ADDED = {
    "share": lambda df: df.cpu_ms / df.cpu_ms[0],
    "per call": lambda df: df.cpu_ms / 0,
    "hot": lambda df: df.cpu_ms > 1,
    "steps": lambda df: df.path.str.split("."),
    "band": lambda df: pd.cut(df.cpu_ms, 2),
    "took": lambda df: pd.to_timedelta(df.cpu_ms, "ms"),
    "size": lambda df: df.params.astype("Int64").where(df.depth > 0),
    7: lambda df: df.depth,
}


@pytest.mark.parametrize("name", ADDED)
def test_an_added_column_is_saved_with_its_rows(name, tmp_path):
    profile, original = stored(), stored()
    profile.df[name] = added = ADDED[name](profile.df)
    profile.df.sort_values("name", inplace=True)
    assert str(profile) == str(original)
    assert sent(profile)["main"]["table"]["rows"]["exported"][-1]["key"] == str(name)
    assert pd.read_csv(io.StringIO(profile.to_csv())).columns[-1] == str(name)
    profile.save(tmp_path / "run.nbprof")
    loaded = nbprof.load(tmp_path / "run.nbprof").df
    assert loaded.drop(columns=str(name)).equals(original.df)
    if pd.api.types.is_numeric_dtype(added):
        assert loaded[str(name)].astype(float).equals(added.astype(float))
    else:
        assert loaded[name].tolist() == list(map(str, added))


def test_an_edited_value_is_kept(tmp_path):
    profile = stored()
    profile.df.loc[profile.df.path == "net.stem", "type"] = "Embedding"
    backwards(profile.df, ignore_index=True)
    profile.save(tmp_path / "run.nbprof")
    assert "Embedding" in str(profile)
    assert nbprof.load(tmp_path / "run.nbprof").df.type[2] == "Embedding"


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("parent", lambda column: column.fillna("")),
        ("depth", lambda column: column + 1),
        ("cpu_ms", lambda column: column.map("{:.1f} ms".format)),
        ("type", lambda column: column.str.len()),
        ("path", lambda column: column.astype("category")),
        ("kind", lambda column: column.astype("category")),
    ],
)
def test_an_edit_that_no_view_could_read_is_left_out(column, change, tmp_path):
    profile, original = stored(), stored()
    profile.df[column] = change(profile.df[column])
    profile.save(tmp_path / "run.nbprof")
    assert_same(nbprof.load(tmp_path / "run.nbprof"), original)
    assert sent(profile) == sent(original)
