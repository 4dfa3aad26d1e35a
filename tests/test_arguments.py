"""Shared options. The check before a run passes exactly the files that can be written after it."""

import os
import tempfile
from argparse import ArgumentTypeError
from pathlib import Path

import pytest

from nbprof import ProfileError
from nbprof.arguments import output_file, step_range
from nbprof.formats.atomic import replacing

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX permissions")
NOBODY = 65534


@pytest.fixture
def folder():
    """Folders with a file in each, seen by a user to whom permissions apply."""
    with tempfile.TemporaryDirectory() as name:
        top, user = Path(name), os.geteuid()
        top.chmod(0o777)
        for part, mode in (("open", 0o777), ("shut", 0o555), ("sticky", 0o1777)):
            (top / part).mkdir()
            (top / part / "old").write_text("old")
            (top / part / "old").chmod(0o666)
            (top / part).chmod(mode)
        for link, target in (("to-shut", "shut/old"), ("to-open", "open/old"), ("loop", "loop")):
            (top / link).symlink_to(target)
        (top / "to-nowhere").symlink_to("nowhere/new")
        os.seteuid(user or NOBODY)
        yield top
        os.seteuid(user)


@pytest.mark.parametrize("name", ["open/old", "open/new", "sticky/new", "to-open"])
def test_a_file_that_passes_can_be_written(folder, name):
    before = set(folder.rglob("*"))
    path = output_file(str(folder / name))
    assert set(folder.rglob("*")) == before
    with replacing(path) as file:
        file.write(b"new")
    assert path.read_bytes() == b"new" and path.is_symlink() == (name == "to-open")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("shut/old", "shut is not writable"),
        ("shut/new", "shut is not writable"),
        ("to-shut", "shut is not writable"),
        ("to-nowhere", "nowhere does not exist"),
        ("open/old/new", "old does not exist"),
        ("loop", "symbolic links"),
        ("open", "is a folder"),
        ("sticky/old", "only its owner"),
        pytest.param("n" * 300, "too long", id="long"),
    ],
)
def test_a_file_that_cannot_be_written_is_refused_before_the_run(folder, name, cause):
    if name == "sticky/old" and os.getuid():
        pytest.skip("only root can make another user's file")
    with pytest.raises(ArgumentTypeError, match=cause):
        output_file(str(folder / name))
    with pytest.raises(ProfileError, match=cause), replacing(folder / name):
        pass


@pytest.mark.parametrize("text", ["0", "17", "100:110", "::50", "5:", ":5", ":", "1:9:2", "3::"])
def test_steps_read_as_in_python(text):
    steps = list(range(200))
    assert steps[step_range(text)] == steps[step_range(f'"{text}"')] == eval(f"steps[{text}]")


@pytest.mark.parametrize(
    "text", ["", "-1", ":-1", "::-1", "1.5", "100-110", "1,2", "1:2:3:4", "a:"]
)
def test_other_steps_are_refused_with_examples(text):
    with pytest.raises(ArgumentTypeError, match="such as 100:110"):
        step_range(text)


@pytest.mark.parametrize("text", ["::0", "5:5", "110:100", ":0"])
def test_an_empty_slice_is_refused(text):
    with pytest.raises(ArgumentTypeError, match="names no step"):
        step_range(text)
