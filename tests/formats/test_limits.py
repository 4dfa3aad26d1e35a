"""A file past a limit is refused by name, and opens once the limit is raised."""

import gzip
import struct
import subprocess
import sys
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

import nbprof
from nbprof import ProfileError, loading
from nbprof.formats import limits
from tests.support.synthetic import NET, make_profile
from tests.support.traces import Builder, training_step

STORED = Path(__file__).parents[1] / "data" / "released" / "repeats.nbprof"


def stored(folder):
    return STORED


def table(folder):
    return STORED.with_suffix(".csv")


def trace(folder):
    built = training_step()
    for step in range(3):
        built.node("MulBackward0", 500 + step, 1, seq=7 + step)
    return built.write(folder)


def ranks(folder):
    for rank in range(2):
        make_profile({f"net{rank}": 1.0}).to_csv(folder / f"rank{rank}.csv")
    return folder


CASES = [
    ("ROWS", 4, stored),
    ("ROWS", 4, trace),
    ("FRAME_ROWS", 14, stored),
    ("FRAME_ROWS", 5, ranks),
    ("DEPTH", 1, stored),
    ("DEPTH", 1, table),
    ("DEPTH", 1, trace),
    ("CSV_BYTES", 1000, table),
    ("CSV_LINES", 5, table),
    ("CSV_CELLS", 100, table),
    ("CSV_CELL_LENGTH", 10, table),
    ("STORE_BYTES", 5000, stored),
    ("STORE_DOCUMENT_BYTES", 1000, stored),
    ("STORE_MEMBERS", 3, stored),
    ("STORE_VALUES", 1000, stored),
    ("STORE_MANIFEST_VALUES", 100, stored),
    ("STORE_COLUMNS", 20, stored),
    ("TRACE_BYTES", 1000, trace),
    ("TRACE_EVENTS", 20, trace),
    ("TRACE_TEXT", 40, trace),
    ("TRACE_NESTING", 1, trace),
    ("TRACE_SPREAD", 50, trace),
    ("TRACE_PASSES", 10, trace),
    ("FOLDER_FILES", 1, ranks),
    ("FOLDER_BYTES", 1000, ranks),
]


def lower(monkeypatch, name, most):
    monkeypatch.setattr(limits, name, limit := replace(getattr(limits, name), usual=most))
    return limit


@pytest.mark.parametrize(("name", "most", "make"), CASES)
def test_each_limit_is_named_and_can_be_raised(name, most, make, tmp_path, monkeypatch):
    path = make(tmp_path)
    whole = nbprof.load(path)
    limit = lower(monkeypatch, name, most)
    with pytest.raises(
        ProfileError, match=f"limit of .*{limit.what.removeprefix('bytes')}"
    ) as info:
        nbprof.load(path)
    variable = limit.variable or limits.FACTOR_VARIABLE
    assert info.type is ProfileError and variable in str(info.value)
    monkeypatch.setenv(variable, "100000")
    assert nbprof.load(path).df.equals(whole.df)


def test_a_higher_size_for_traces_raises_their_other_limits(tmp_path, monkeypatch):
    lower(monkeypatch, "TRACE_EVENTS", 20)
    monkeypatch.setenv("NBPROF_MAX_TRACE_BYTES", str(2 * 1024**3))
    assert "Net" in str(nbprof.load(trace(tmp_path)))


def test_a_rank_past_a_limit_is_not_left_out(tmp_path, monkeypatch):
    make_profile(NET).to_csv(ranks(tmp_path) / "rank2.csv")
    lower(monkeypatch, "CSV_LINES", 10)
    with pytest.raises(ProfileError, match=r"rank2\.csv is too large"):
        nbprof.load(tmp_path)


@pytest.mark.parametrize(("write", "name"), [("save", "ROWS"), ("to_csv", "CSV_LINES")])
def test_a_file_past_a_limit_is_written_with_a_warning(write, name, tmp_path, monkeypatch):
    lower(monkeypatch, name, 30)
    with pytest.warns(UserWarning, match="NBPROF_LIMIT_FACTOR") as warned:
        getattr(make_profile(NET), write)(tmp_path / "run")
    assert warned[0].filename == __file__
    monkeypatch.setenv("NBPROF_LIMIT_FACTOR", "2")
    assert len(nbprof.load(tmp_path / "run").df) == len(NET) + 1


def test_the_header_settles_an_unrelated_csv_of_any_size(tmp_path):
    with (tmp_path / "products.csv").open("w") as file:
        file.write("id,name,type,price\n")
        file.truncate(limits.CSV_BYTES.most + 1)
    with pytest.raises(ProfileError, match="no path column"):
        nbprof.load(tmp_path / "products.csv")


def test_spans_that_nest_without_end_are_refused(tmp_path):
    built = Builder()
    for start in range(limits.DEPTH.most + 1):
        built.op("aten::mm", start, 20_000 - 2 * start)
    with pytest.raises(ProfileError, match="5,000 levels of nesting"):
        built.load(tmp_path)


def test_a_zip_that_understates_its_size_is_not_unpacked_further(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "run.nbprof", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("profile.json", b" " * (size := 20_000_000))
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", size), struct.pack("<I", 2)))
    nbprof.load(STORED)
    tracemalloc.start()
    try:
        with pytest.raises(ProfileError, match="is damaged"):
            nbprof.load(path)
        assert tracemalloc.get_traced_memory()[1] < size / 10
    finally:
        tracemalloc.stop()


PEAK = """
import sys, nbprof
for path in sys.argv[1:]:
    try:
        nbprof.load(path)
    except nbprof.ProfileError as error:
        print(error)
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of memory")
def test_small_files_that_unpack_to_much_are_refused_in_little_memory(tmp_path):
    for name, start, body in (("events", b"[", b"{},"), ("name", b'[{"name":"', b"abc")):
        (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(body * 10**6) * 200)
    with zipfile.ZipFile(tmp_path / "lists", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("df.json", b"[" + b"[]," * 11_000_000)
        archive.writestr("profile.json", zipfile.Path(STORED, "profile.json").read_bytes())
        for name in set(zipfile.ZipFile(STORED).namelist()) - set(archive.namelist()):
            archive.writestr(name, "[]")
    command = [sys.executable, "-c", PEAK, *(tmp_path / n for n in ("events", "name", "lists"))]
    events, name, lists, peak_kib = subprocess.check_output(command, text=True).splitlines()
    assert "5,000,000 events" in events and "one event" in name and "50,000,000 values" in lists
    assert int(peak_kib) < 400 * 1024


def test_running_out_of_memory_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(loading, "read_csv", lambda path: bytearray(2**62))
    with pytest.raises(ProfileError, match="not enough memory"):
        nbprof.load(table(None))
