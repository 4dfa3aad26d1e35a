"""Any name that a module or range can have goes through every export, and comes back."""

import json

import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import nbprof
from nbprof.capture.session import Capture
from tests.support.stored import assert_same, sent

PIECES = ["\ud800", "\udc80", "\ud83d", "\0", "\n", "\r", "\\", "u0000", "udc80", "u005c", "😀"]
PIECES += [*"'\"=,;\t ./#", "1", "01", "#2", "(cell)", "(CELL)", "nan", "path", "\ufeff", "\x85"]
names = st.lists(st.sampled_from(PIECES) | st.characters(), max_size=3).map("".join)


def profile_of(modules, ranges):
    """Modules and classes with these names, run inside nested ranges with those."""
    net = nn.Sequential()
    for name in modules:
        kind = name.encode(errors="ignore").decode().replace("\0", "") or "Plain"
        net._modules[name] = type(kind, (nn.Sequential,), {})(nn.ReLU())
    capture = Capture({"net": net})
    with capture as profile:
        for token in [capture.open_section(name) for name in ranges][::-1]:
            net(torch.ones(1))
            capture.close_section(token)
    return profile


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(names, min_size=1, max_size=8), st.lists(names, min_size=1, max_size=4))
@example(["", "\0", "\ud83d" + "\ude00", "\\ud800", "\\\ud800", "a\r\nb", "1", "1.0"], ["", "12"])
@example(["long" * 50_000], ["(CELL)", "1e3"])
@example(["a"], ["(cell)", "a/1"])
def test_names_come_back(tmp_path_factory, modules, ranges):
    folder, profile = tmp_path_factory.mktemp("names"), profile_of(modules, ranges)
    paths = profile.df.path.tolist()
    if getattr(profile.df.path.dtype, "storage", None) != "pyarrow":
        assert set(modules) <= set(profile.df.name)

    profile.save(folder / "run.nbprof")
    assert_same(nbprof.load(folder / "run.nbprof"), profile)
    profile.to_csv(folder / "run.csv")
    pd.testing.assert_frame_equal(nbprof.load(folder / "run.csv").df, profile.df, check_exact=True)

    def as_json(texts):
        return json.loads(json.dumps(texts))

    profile.to_chrome_trace(folder / "spans.json")
    events = json.loads((folder / "spans.json").read_text(encoding="utf-8"))["traceEvents"]
    assert {e["name"] for e in events if e["ph"] == "X"} == set(as_json(paths[1:]))
    assert sent(profile)["main"]["table"]["rows"]["columns"]["path"] == as_json(paths)
    assert all(line.isprintable() for line in str(profile).split("\n"))
    profile.to_html(folder / "page.html")
    assert (folder / "page.html").read_text(encoding="utf-8").endswith("</html>\n")


def test_repeats_come_back_with_names_that_differ_only_after_a_nul(tmp_path):
    net = nn.Sequential()
    net._modules.update({"a": nn.ReLU(), "a\0": nn.ReLU()})
    profile = nbprof.measure(lambda: net(torch.ones(1)), repeat=2, progress=False)
    profile.save(tmp_path / "run.nbprof")
    assert_same(nbprof.load(tmp_path / "run.nbprof"), profile)


@pytest.mark.parametrize(
    ("write", "name", "what"),
    [
        ("to_chrome_trace", "spans.json", "export for Perfetto"),
        ("to_chrome_trace", "spans.json.gz", "export for Perfetto"),
        ("to_html", "page.html", "HTML page"),
    ],
)
def test_an_export_that_cannot_be_loaded_says_what_it_is(write, name, what, tmp_path):
    getattr(profile_of(["a"], ["b"]), write)(tmp_path / name)
    with pytest.raises(nbprof.ProfileError, match=rf"{what}.*save method"):
        nbprof.load(tmp_path / name)
