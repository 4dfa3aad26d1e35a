import mmap
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import nbprof
from nbprof import ProfileError
from nbprof.model import schema
from tests.support.checks import assert_adds_up, rows
from tests.support.synthetic import make_profile, mean_of, trees


def test_the_table_is_the_mean_with_its_spread():
    mean = mean_of([make_profile({"net": 1.0, "net/fc": ms}) for ms in (2.0, 4.0, 9.0)])
    assert list(mean.df.columns) == [*schema.TABLE, *schema.SPREAD_COLUMNS]
    fc = rows(mean).loc["net.fc"]
    assert (fc.cpu_ms, fc.calls) == (5.0, 1)
    assert fc.cpu_ms_std == pytest.approx(13**0.5)
    assert np.isnan(fc.cuda_ms) and np.isnan(fc.cuda_ms_std)
    assert mean.df.calls.dtype == np.int64
    assert (mean.summary.runs, mean.summary.wall_ms) == (3, 6.5)
    assert list(mean.runs.columns) == list(schema.RUNS)
    kept = mean.runs[mean.runs.path == "net.fc"]
    assert (kept.run.tolist(), kept.cpu_ms.tolist()) == ([0, 1, 2], [2.0, 4.0, 9.0])


def test_a_row_that_ran_in_some_runs_counts_as_zero_in_the_rest():
    idle = {"kind": {"net/b": "uncalled"}, "calls": {"net/b": 0}}
    mean = mean_of(
        [
            make_profile({"net": 1.0, "net/b": 0.0}, columns=idle),
            make_profile({"net": 1.0, "net/b": 2.0, "net/b/expert": 6.0}),
        ]
    )
    assert_adds_up(mean)
    expert = rows(mean).loc["net.b.expert"]
    assert (expert.cpu_ms, expert.calls, expert.params) == (3.0, 0.5, 1234)
    assert rows(mean).kind["net.b"] == "module"


def test_a_run_that_did_not_measure_a_column_is_left_out_of_it():
    runs = [make_profile({"net": 1.0}) for _ in range(2)]
    runs[0].df["cpu_alloc_bytes"] = np.nan
    assert rows(mean_of(runs)).cpu_alloc_bytes["net"] == 4096


def test_one_path_under_two_parents_stays_two_rows():
    mean = mean_of([make_profile({"a": 1.0, "a/b": 2.0}), make_profile({"a.b": 4.0})])
    assert_adds_up(mean)
    assert rows(mean).cpu_ms[["a.b", "a.b#2"]].tolist() == [1.0, 2.0]


def test_notes_that_differ_only_in_their_figures_are_said_once():
    runs = [make_profile({"net": 1.0}) for _ in range(3)]
    for run, note in zip(runs, ["It cost 12.0 ms.", "It cost 980 µs.", "Lost."], strict=True):
        run.notes.append(note)
    assert mean_of(runs).notes == ["It cost 980 µs.", "Lost."]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(trees(), min_size=1, max_size=4))
def test_the_mean_of_any_trees_adds_up(several):
    runs = [make_profile(tree) for tree in several]
    mean = mean_of(runs)
    assert_adds_up(mean)
    assert mean.df.cpu_ms[0] == pytest.approx(np.mean([run.df.cpu_ms[0] for run in runs]))
    assert mean.details.path.tolist() == mean.df.path.tolist()


def test_measure_runs_as_often_as_asked_and_shows_progress(capsys):
    net = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    seen = []
    profile = nbprof.measure(
        lambda: seen.append(net(torch.ones(2, 8)).sum().backward()), warmup=2, repeat=3, ops=True
    )
    assert len(seen) == 5
    assert_adds_up(profile)
    assert rows(profile).calls[["net", "net.0", "net.1"]].tolist() == [1, 1, 1]
    means = profile.runs.groupby("path", sort=False).cpu_ms.mean()
    pd.testing.assert_series_equal(means, rows(profile).cpu_ms)
    addmm = profile.ops[profile.ops.op == "aten::addmm"]
    assert addmm[["path", "calls", "flops"]].to_numpy().tolist() == [["net.0", 1, 2 * 2 * 8 * 8]]
    assert len(profile.timeline) and profile.summary.timeline_note in profile.notes
    shown = capsys.readouterr()
    assert not shown.out and "warm-up 1 of 2" in shown.err and "run 3 of 3" in shown.err


@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's page faults")
def test_each_runs_page_faults_are_counted():
    sizes = iter([0, 1000, 0])

    def touch_pages():
        for _ in range(next(sizes)):
            with mmap.mmap(-1, mmap.PAGESIZE) as page:
                page[0] = 1

    faults = nbprof.measure(touch_pages, warmup=0, repeat=3, progress=False).summary.page_faults
    assert [count // 1000 for count in faults] == [0, 1, 0]


def test_measure_limits_the_tree_and_can_be_silent(capsys):
    teacher, student = nn.Linear(4, 4), nn.Linear(4, 4)
    profile = nbprof.measure(
        lambda: student(teacher(torch.ones(4))), student, repeat=2, memory=False, progress=False
    )
    assert profile.df.path.tolist() == ["(cell)", "student"]
    assert profile.df.cpu_alloc_bytes.isna().all()
    assert capsys.readouterr().err == ""


def test_measure_lets_the_functions_error_through_and_works_again():
    with pytest.raises(StopIteration):
        nbprof.measure(lambda: next(iter([])))
    assert nbprof.measure(lambda: None, warmup=0, repeat=2).summary.runs == 2


@pytest.mark.parametrize(
    ("fn", "options", "cause"),
    [
        (print, {"repeat": 0}, "repeat must be a whole number of 1 or more"),
        (print, {"warmup": 1.5}, "warmup must be a whole number"),
        (torch.ones(1), {}, "needs a function to call"),
    ],
)
def test_measure_refuses_bad_arguments(fn, options, cause):
    with pytest.raises(ProfileError, match=cause):
        nbprof.measure(fn, **options)
