import gc
import io
import pickle
import random
import subprocess
import sys
import weakref
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import nbprof
from nbprof import ProfileError
from nbprof.formats import store
from tests.support.checks import assert_adds_up, rows
from tests.support.stored import assert_same, rewritten
from tests.support.synthetic import NET, make_profile

VERSION_1 = Path(__file__).parents[1] / "data" / "version1.nbprof"


@pytest.mark.parametrize("repeats", [False, True])
def test_everything_comes_back_and_no_model_is_kept(tmp_path, repeats):
    net = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    if repeats:
        original = nbprof.measure(
            lambda net=net: net(torch.ones(2, 8)).sum().backward(), repeat=3, ops=True
        )
    else:
        with pytest.raises(RuntimeError), nbprof.profile() as original:
            net(torch.ones(2, 7))
    alive = weakref.ref(net)
    del net
    gc.collect()
    assert alive() is None

    original.save(tmp_path / "named-as-a.csv")
    assert_same(nbprof.load(tmp_path / "named-as-a.csv"), original)
    assert_same(pickle.loads(pickle.dumps(original)), original)


def test_odd_names_and_the_users_own_columns_come_back(tmp_path):
    original = make_profile({"NA": 1.0, "NA/01": 1e-9, "NA/größe\n": 1e12})
    original.df["hot"] = original.df.cpu_ms > 1
    original.save(tmp_path / "run.nbprof")
    assert_same(nbprof.load(tmp_path / "run.nbprof"), original)


def test_the_version_1_file_still_opens():
    profile = nbprof.load(VERSION_1)
    assert_adds_up(profile)
    first = rows(profile).loc["model.0"]
    assert (first.type, first.calls, first.params) == ("Linear", 1, 16 * 32 + 32)
    assert first.cpu_bwd_ms > 0 and first.flops > 0
    assert profile.summary.runs == profile.runs.run.nunique() == 3
    assert profile.summary.memory["cpu"].peak_bytes > 0
    held = ("df", "ops", "details", "timeline", "memory_timeline", "runs")
    assert all(len(getattr(profile, name)) for name in held)
    assert "Linear" in str(profile)


def test_a_pickle_from_before_page_faults_were_counted_still_works(tmp_path):
    original = nbprof.load(VERSION_1)
    vars(original.summary).pop("page_faults", None)
    profile = pickle.loads(pickle.dumps(original))
    assert set(nbprof.compare(profile, profile).df.status) == {"same"}
    profile.save(tmp_path / "again.nbprof")
    assert_same(nbprof.load(tmp_path / "again.nbprof"), nbprof.load(VERSION_1))


def test_files_open_and_compare_without_torch():
    code = (
        "import sys, nbprof; from nbprof.cli import main; "
        "str(nbprof.compare(sys.argv[1], sys.argv[1])); main(['show', sys.argv[1]]); "
        "print('loaded:', {'torch', 'IPython', 'plotly'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code, VERSION_1], capture_output=True, check=True)
    assert done.stdout.splitlines()[-1] == b"loaded: set()"


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch, fault):
    path = tmp_path / "run.nbprof"
    path.write_bytes(b"old")

    def fail(*args):
        raise fault

    monkeypatch.setattr(store, "_encode", fail)
    with pytest.raises(ProfileError if isinstance(fault, OSError) else KeyboardInterrupt):
        make_profile(NET).save(path)
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_newer_file_says_so(tmp_path):
    path = rewritten(
        VERSION_1, tmp_path, "profile.json", lambda m: m.update(version=2, summary="unknown")
    )
    with pytest.raises(ProfileError, match="newer nbprof, in format version 2"):
        nbprof.load(path)


def test_fields_added_within_a_version_are_ignored(tmp_path):
    path = rewritten(VERSION_1, tmp_path, "profile.json", lambda m: m["summary"].update(joules=3))
    assert_same(nbprof.load(path), nbprof.load(VERSION_1))


@pytest.mark.parametrize(
    ("member", "change"),
    [
        ("profile.json", lambda manifest: manifest.update(notes=3)),
        ("profile.json", lambda manifest: manifest["env"].update(torch=1)),
        ("profile.json", lambda manifest: manifest["env"].update(devices=[{}])),
        (
            "profile.json",
            lambda manifest: manifest["summary"]["memory"].update(x={"peak_bytes": 1}),
        ),
        ("runs.json", lambda columns: columns[1]["values"].__setitem__(0, "elsewhere")),
        ("timeline.json", lambda columns: columns.pop()),
        ("df.json", lambda columns: columns.pop(0)),
        ("df.json", lambda columns: columns[0]["values"].pop()),
        ("df.json", lambda columns: columns[1]["values"].reverse()),
        ("df.json", lambda columns: columns[7].update(type="text")),
    ],
)
def test_a_file_with_wrong_contents_is_damaged(tmp_path, member, change):
    with pytest.raises(ProfileError, match="is damaged"):
        nbprof.load(rewritten(VERSION_1, tmp_path, member, change))


def test_a_cut_or_flipped_file_is_never_misread(tmp_path):
    data, path, rng = VERSION_1.read_bytes(), tmp_path / "run.nbprof", random.Random(0)
    for size in (0, 2, 100, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(ProfileError, match="is damaged"):
            nbprof.load(path)

    original = nbprof.load(VERSION_1)
    for at in [*rng.sample(range(len(data)), 30), *range(len(data) - 400, len(data), 9)]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :])
        try:
            loaded = nbprof.load(path)
        except ProfileError as error:
            assert "damaged" in str(error)
        else:
            assert_same(loaded, original)


def workbook():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")
    return data.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "Cannot read"),
        (b"", "is empty"),
        (b"a,b\n1,2\n", "is not a stored profile"),
        (pickle.dumps([1, 2]), "is not a stored profile"),
        (workbook(), "Save the sheet as CSV"),
    ],
    ids=["absent", "empty", "other CSV", "pickle", "workbook"],
)
def test_other_files_are_refused_with_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(ProfileError, match=cause):
        nbprof.load(tmp_path / "file")
