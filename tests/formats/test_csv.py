import csv
import io
import random

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbprof
from nbprof import ProfileError
from tests.support.checks import assert_adds_up, rows
from tests.support.synthetic import NET, make_profile, noisy_runs, trees

AWKWARD = ["0", "01", "1e3", "NA", "nan", "None", "TRUE", "=x", "=1+1", "-1", "@a", "'=x", "'a"]
AWKWARD += ["<img onerror=alert(1)>", 'a,"b";c', " padded ", "größe", "two\nlines", "cr\rhere"]


@pytest.fixture(scope="module")
def profile():
    return make_profile(NET | {f"net/{name}": 1.234 for name in AWKWARD[:-2]})


@pytest.fixture
def resaved(profile, tmp_path):
    """Loads the profile's CSV after `change` has had its cells."""

    def load(change=list, *, delimiter=",", encoding="utf-8", above="", **dialect):
        cells = list(csv.reader(io.StringIO(profile.to_csv())))
        text = io.StringIO(newline="")
        csv.writer(text, delimiter=delimiter, **dialect).writerows(change(cells))
        path = tmp_path / "resaved.csv"
        path.write_bytes((above + text.getvalue()).encode(encoding))
        return nbprof.load(path)

    return load


def each_figure(convert):
    def change(cells):
        at = [n for n, key in enumerate(cells[0]) if key.endswith(("_ms", "_bytes", "params"))]
        body = [[convert(c) if n in at and c else c for n, c in enumerate(r)] for r in cells[1:]]
        return [cells[0], *body]

    return change


def without(*columns):
    return lambda cells: [
        [cell for key, cell in zip(cells[0], row, strict=True) if key not in columns]
        for row in cells
    ]


def with_cell(row, column, value):
    def change(cells):
        cells[row][cells[0].index(column)] = value
        return cells

    return change


def test_pandas_reads_the_raw_numbers_back(profile, tmp_path):
    assert profile.to_csv(tmp_path / "run.csv") is None
    back = pd.read_csv(tmp_path / "run.csv")
    assert list(back.columns) == list(profile.df.columns)
    numbers = profile.df.select_dtypes("number")
    pd.testing.assert_frame_equal(back[numbers.columns], numbers, rtol=1e-12, check_dtype=False)


def test_whole_counts_and_sizes_have_no_decimals():
    columns = {"cpu_alloc_bytes": {"net": 24.0, "": 24.5}, "flops": {"net": 2.0**52}}
    root, net = csv.DictReader(io.StringIO(make_profile({"net": 2.0}, columns=columns).to_csv()))
    assert (net["cpu_alloc_bytes"], net["params"], net["flops"]) == ("24", "1234", str(2**52))
    assert (root["cpu_alloc_bytes"], root["flops"], net["cpu_ms"]) == ("24.5", "", "2.0")


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1"])
def test_no_cell_starts_a_formula(name):
    text = make_profile({name: 1.0}, columns={"type": {name: name}}).to_csv()
    row = list(csv.DictReader(io.StringIO(text, newline="")))[1]
    assert row["path"] == row["name"] == row["type"] == f"'{name}"


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    trees(
        st.sampled_from(AWKWARD)
        | st.text(st.characters(codec="utf-8", exclude_characters="./\0"), min_size=1, max_size=4)
    )
)
def test_any_tree_comes_back_exactly(tmp_path_factory, tree):
    path = tmp_path_factory.mktemp("csv") / "run.csv"
    original = make_profile(tree)
    original.to_csv(path)
    pd.testing.assert_frame_equal(nbprof.load(path).df, original.df, check_exact=True)


def test_the_spread_of_repeats_comes_back(tmp_path):
    original = noisy_runs(NET, 0, repeat=3)
    original.to_csv(tmp_path / "no-extension")
    pd.testing.assert_frame_equal(nbprof.load(tmp_path / "no-extension").df, original.df)


SAVED_AGAIN = {
    "semicolons": {"delimiter": ";"},
    "decimal commas": {"delimiter": ";", "change": each_figure(lambda c: c.replace(".", ","))},
    "quoted decimal commas": {"change": each_figure(lambda c: c.replace(".", ","))},
    "thousands": {"change": each_figure(lambda c: f"{float(c):,}".removesuffix(".0"))},
    "German thousands": {
        "delimiter": ";",
        "change": each_figure(lambda c: f"{float(c):,}".translate(str.maketrans(",.", ".,"))),
    },
    "scientific": {"change": each_figure(lambda c: f"{float(c):.14E}")},
    "tabs in UTF-16": {"delimiter": "\t", "encoding": "utf-16"},
    "big-endian UTF-16": {"encoding": "utf-16-be", "above": "\ufeff"},
    "UTF-32": {"encoding": "utf-32"},
    "BOM": {"encoding": "utf-8-sig"},
    "Windows-1252": {"encoding": "cp1252"},
    "all quoted": {"quoting": csv.QUOTE_ALL},
    "CR alone": {"lineterminator": "\r"},
    "sep line": {"delimiter": ";", "above": "sep=;\r\n"},
    "title": {"above": "Profile of the net, by path\r\n,,,\r\n"},
    "footer": {"change": lambda cells: [*cells, [], ["Exported on Monday"]]},
    "empty rows": {"change": lambda cells: [x for row in cells for x in (row, [""] * len(row))]},
    "heading case": {
        "change": lambda cells: [[c.replace("_", " ").upper() for c in cells[0]], *cells[1:]]
    },
    "columns moved": {"change": lambda cells: [row[::-1] for row in cells]},
    "an index column": {"change": lambda cells: [[n or "", *r] for n, r in enumerate(cells)]},
    "no parent": {"change": without("parent")},
    "no tree but the paths": {"change": without("parent", "depth", "name", "kind")},
    "no totals": {"change": without("cpu_ms")},
    "self and forward alone": {"change": without("cpu_ms", "cpu_bwd_ms")},
    "no self time": {"change": without("cpu_self_ms", "cpu_fwd_ms")},
}


@pytest.mark.parametrize("form", SAVED_AGAIN)
def test_a_file_saved_again_gives_the_same_table(profile, resaved, form):
    pd.testing.assert_frame_equal(resaved(**SAVED_AGAIN[form]).df, profile.df, rtol=1e-12)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_only_a_guessed_encoding_has_a_note(resaved, encoding):
    noted = any("not UTF-8" in note for note in resaved(encoding=encoding).notes)
    assert noted == (encoding == "cp1252")


def test_names_that_were_taken_for_values_are_restored(profile, resaved):
    retyped = {"01": "1", "1e3": "1.00E+03", "NA": "", "nan": "", "None": ""}
    loaded = resaved(lambda cells: [[retyped.get(cell, cell) for cell in row] for row in cells])
    assert loaded.df.name.tolist() == profile.df.name.tolist()


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_rows_give_the_same_tree(profile, resaved, seed):
    loaded = resaved(lambda c: [c[0], *random.Random(seed).sample(c[1:], len(c) - 1)])
    assert_adds_up(loaded)
    pd.testing.assert_frame_equal(rows(loaded).sort_index(), rows(profile).sort_index())
    assert loaded.df.name[loaded.df.parent == "net.blocks"].tolist() == list(map(str, range(11)))
    assert any("re-sorted" in note for note in loaded.notes)


def test_a_dropped_figure_is_missing_with_a_note(resaved):
    loaded = resaved(without("cpu_alloc_bytes", "calls", "type"))
    assert loaded.df[["cpu_alloc_bytes", "calls", "type"]].isna().all().all()
    assert "The file lacks these columns: type, calls, cpu_alloc_bytes." in loaded.notes
    assert loaded.summary.missing["memory"] in loaded.notes
    assert "stem" in str(loaded)


def test_an_emptied_cell_is_missing_with_a_note(resaved):
    loaded = resaved(with_cell(3, "cpu_ms", "#N/A"))
    assert pd.isna(rows(loaded).cpu_ms["net.stem"])
    assert "The file has no cpu_ms for net.stem." in loaded.notes


def test_a_deleted_leaf_is_noted(resaved):
    loaded = resaved(lambda cells: [row for row in cells if row[0] != "net.stem"])
    assert any(note.startswith("cpu_ms of net is not") for note in loaded.notes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without("path"), "no path column"),
        (lambda cells: cells[:1], "no rows"),
        (lambda cells: [cells[0], *cells[2:]], r"no \(cell\) row"),
        (lambda cells: [*cells, cells[3]], "'net.stem' is also on line 4"),
        (lambda cells: [r for r in cells if r[0] != "net.blocks"], "'net.blocks', has no row"),
        (lambda cells: [[*row, row[7]] for row in cells], "two columns named cpu_ms"),
        (with_cell(2, "parent", "net.stem"), "form a loop"),
        (with_cell(3, "cpu_ms", "8 ms"), "line 4: cpu_ms is '8 ms'"),
        (with_cell(3, "cpu_ms", "-8"), "line 4: cpu_ms is '-8'"),
        (with_cell(3, "cpu_ms", "8,5"), "line 4: cpu_ms is '8,5', which has another decimal mark"),
        (with_cell(3, "kind", "layer"), "line 4: kind is 'layer'"),
        (lambda cells: [*cells[:3], [*cells[3], "5"], *cells[4:]], "line 4: there are 31 cells"),
    ],
)
def test_a_broken_table_names_the_cause(resaved, change, cause):
    with pytest.raises(ProfileError, match=cause):
        resaved(change)


def test_a_number_that_reads_two_ways_is_refused(tmp_path):
    (tmp_path / "run.csv").write_text("path;cpu_ms\n(cell);2.500\nnet;1.234\n")
    with pytest.raises(ProfileError, match=r"line 2: cpu_ms is '2\.500'.*thousands separator"):
        nbprof.load(tmp_path / "run.csv")


def test_a_file_cut_in_a_row_is_refused(profile, tmp_path):
    (tmp_path / "run.csv").write_text(profile.to_csv()[:-30], encoding="utf-8")
    with pytest.raises(ProfileError, match="cut short"):
        nbprof.load(tmp_path / "run.csv")


def test_a_comparison_is_not_taken_for_a_profile(profile, tmp_path):
    nbprof.compare(profile, profile).to_csv(tmp_path / "change.csv")
    with pytest.raises(ProfileError, match="is a comparison"):
        nbprof.load(tmp_path / "change.csv")
