import io
import pickle
import re

import numpy as np
import pandas as pd
import pytest

import nbprof
from nbprof import ProfileError
from nbprof.comparison.intervals import interval
from nbprof.model import schema
from nbprof.model.summary import Failure
from tests.support.checks import rows
from tests.support.synthetic import (
    NET,
    flagged,
    make_profile,
    mean_of,
    noisy_runs,
    scaled,
    with_stalls,
)

SLOWED = NET | {"net/blocks/4/fc": NET["net/blocks/4/fc"] * 1.3}
LINEAGE = ["(cell)", "net", "net.blocks", "net.blocks.4", "net.blocks.4.fc"]


def test_single_runs_give_deltas_but_no_verdict():
    comparison = nbprof.compare(make_profile(NET), make_profile(SLOWED))
    figures = [f"{m}_{part}" for m in schema.METRICS for part in ("before", "after", "delta")]
    identity = ["path", "parent", "name", "depth", "type", "kind", "status"]
    assert list(comparison.df.columns) == [
        *identity,
        *figures,
        *schema.RATIO_COLUMNS,
        "cpu_status",
        "cuda_status",
        "path_before",
        "type_before",
    ]
    assert set(comparison.df.status) == {"unknown"}
    assert rows(comparison).cpu_ms_delta[LINEAGE].tolist() == pytest.approx([0.3 * 25 / 7] * 5)
    assert comparison.df.cuda_ms_delta.isna().all()
    assert "--repeat" in comparison.notes[0]


def change_of(before, after, seed=0, *, apart=False, **options):
    """Two trees' noisy runs, compared. `options` are for the later side."""
    shared = {"pairing": None if apart else "one sitting", "repeat": 20}
    shared |= {key: options.pop(key) for key in ("busy", "gpu", "repeat") if key in options}
    return nbprof.compare(
        noisy_runs(before, seed, **shared), noisy_runs(after, seed + 100, **shared, **options)
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("apart", [False, True])
def test_a_module_30_percent_slower_is_the_one_flagged(seed, apart):
    change = change_of(NET, SLOWED, seed, apart=apart)
    assert flagged(change) == flagged(change, "slower") == ["net.blocks.4", "net.blocks.4.fc"]
    low, high = rows(change).loc["net.blocks.4.fc", ["ratio_low", "ratio_high"]]
    assert 1.05 < low < 1.3 < high < 1.55
    assert flagged(nbprof.compare(change.after, change.before), "faster") == flagged(change)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("apart", [False, True])
def test_a_model_against_itself_on_a_busy_machine_has_no_flag(seed, apart):
    assert flagged(change_of(NET, NET, seed, apart=apart, busy=True)) == []


def test_drift_that_hits_both_sides_of_a_round_does_not_hide_a_change():
    speeds = np.random.default_rng(0).lognormal(0, 0.4, 20)
    before, after = (
        mean_of([make_profile(scaled(tree, speed), pairing="a") for speed in speeds])
        for tree in (NET, SLOWED)
    )
    row = rows(nbprof.compare(before, after)).loc["net.blocks.4.fc"]
    assert (row.ratio_low, row.ratio_high) == pytest.approx((1.3, 1.3))


def test_the_interval_covers_the_true_ratio_about_19_times_in_20():
    rng = np.random.default_rng(0)
    for runs in (5, 10, 20):
        before, after = rng.lognormal(0, 0.1, (2, runs, 2000))
        before[:, 0] = after[:, 0] = 2000
        low, high = interval(before, 1.2 * after)[:, 1:]
        assert 0.92 < np.mean((low <= 1.2) & (high >= 1.2)) < 0.995


def test_same_means_that_the_interval_rules_out_a_change_worth_having():
    df = change_of(NET, SLOWED).df
    bound = np.where(df.cpu_ms_before < 0.01 * df.cpu_ms_before[0], 1.15, 1.05)
    within = (df.ratio_low >= 1 / bound) & (df.ratio_high <= bound)
    assert within.any() and ((df.status == "same") == within).all()
    assert ((df.status == "slower") == (df.ratio_low > bound)).all()


def test_a_tenth_more_is_worth_having_only_in_a_row_that_is_not_small():
    after = NET | {"net/head": 2.75, "net/blocks/0/act": 0.33}
    status = rows(nbprof.compare(with_stalls(NET, []), with_stalls(after, []))).status
    assert status[["net.head", "net.blocks.0.act"]].tolist() == ["slower", "same"]


def test_what_cannot_be_told_is_unknown_and_the_advice_narrows_it():
    def width(change):
        return change.df.ratio_high[0] - change.df.ratio_low[0]

    change = change_of(NET, NET, busy=True, repeat=10)
    assert change.df.status[0] == "unknown"
    advised = int(re.search(r"--repeat (\d+)", change.notes[-1])[1])
    assert width(change_of(NET, NET, busy=True, repeat=advised)) < 0.8 * width(change)


def test_sides_measured_apart_get_wider_margins_and_a_pointer():
    paired, apart = change_of(NET, NET), change_of(NET, NET, apart=True)
    np.testing.assert_allclose(apart.df.ratio_high, 1.1 * paired.df.ratio_high)
    assert apart.df.status.tolist() == paired.df.status.tolist()
    assert "--against" in apart.notes[-1] and "--against" not in " ".join(paired.notes)


def test_a_shared_change_that_may_be_drift_is_unknown_apart_and_told_in_turn():
    assert set(change_of(NET, NET, apart=True, speed=1.3).df.status[1:]) == {"unknown"}
    assert set(change_of(NET, NET, speed=1.3).df.status[1:]) == {"slower"}
    assert "net.blocks.4.fc" in flagged(change_of(NET, SLOWED, apart=True, speed=1.3))


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("gpu", [False, True])
def test_every_layer_getting_faster_is_not_put_down_to_drift(gpu, apart):
    change = change_of(NET, NET, apart=apart, gpu=gpu, speed=1 / 1.6)
    assert set(change.df.status[1:]) == {"faster"} and change.df.status[0] == "faster"
    device = "cuda" if gpu else "cpu"
    assert change.df.ratio_high.equals(change.df[f"{device}_ratio_high"])
    assert change.df.ratio_low[1] < 1 / 1.6 < change.df.ratio_high[1]


def test_host_time_decides_where_kernel_time_is_the_same():
    before, after = (noisy_runs(NET, seed, gpu=True, pairing="a") for seed in (0, 1))
    after.runs["cpu_ms"] *= 2
    root = nbprof.compare(before, after).df.iloc[0]
    assert root.status == "slower" and root.cuda_ratio_high < 1.05 < root.ratio_low


def test_each_view_has_the_verdict_on_its_own_time():
    before, after = (noisy_runs(NET, 0, gpu=True, pairing="a", speed=s) for s in (1, 0.5))
    for frame in (after.runs, after.df):
        frame["cpu_ms"] *= 1.44
    change = nbprof.compare(before, nbprof.Profile._of(after))
    assert change.df.status[0] == "faster"
    for view, percent, status in (("cpu", "+44%", "slower"), ("cuda", "-50%", "faster")):
        line = next(x for x in change.to_text(view=view).splitlines() if x.startswith("(cell)"))
        assert percent in line and status in line


@pytest.mark.parametrize("repeat", [3, 10])
def test_a_loader_that_all_but_vanishes_is_faster_on_a_busy_machine(repeat):
    before, after = NET | {"loader": 657.0}, NET | {"loader": 6.0}
    change = change_of(before, after, apart=True, busy=True, repeat=repeat)
    assert rows(change).status[["(cell)", "loader"]].tolist() == ["faster", "faster"]


def test_a_rare_stall_is_not_the_same_and_a_frequent_one_is_slower():
    def change(stalled):
        return rows(nbprof.compare(with_stalls(NET, []), with_stalls(NET, stalled)))

    rare = change([7]).loc["net.stem"]
    assert rare.status == "unknown" and rare.ratio_high > rare.cpu_ms_after / rare.cpu_ms_before
    assert change([7]).status["net.head"] == "same"
    assert change(range(0, 20, 2)).status[["(cell)", "net.stem"]].tolist() == ["slower"] * 2


@pytest.mark.parametrize("repeat", [2, 5, 20])
@pytest.mark.parametrize("apart", [False, True])
def test_a_rows_change_lies_in_its_interval_and_on_the_side_of_its_verdict(repeat, apart):
    rng = np.random.default_rng(repeat)
    factors = dict(zip(NET, rng.lognormal(0, 1, len(NET)), strict=True))

    def side(factors):
        def run():
            stalls = 50 * (rng.random(len(NET)) < 0.05)
            times = [ms * factors.get(key, 1) * rng.lognormal(0, 0.02) for key, ms in NET.items()]
            return dict(zip(NET, times + stalls, strict=True))

        return mean_of([make_profile(run(), pairing=None if apart else "a") for _ in range(repeat)])

    df = nbprof.compare(side({}), side(factors)).df
    ratio = df.cpu_ms_after / df.cpu_ms_before
    assert ratio.between(df.ratio_low * (1 - 1e-9), df.ratio_high * (1 + 1e-9)).all()
    judged = df.status.isin(["slower", "faster"])
    assert judged.any() and ((df.status == "slower") == (ratio > 1))[judged].all()


def test_quicker_runs_with_a_stall_that_outweighs_them_are_no_win():
    change = nbprof.compare(with_stalls(NET, []), with_stalls(scaled(NET, 0.8), [7]))
    assert change.df.status[0] == "unknown"


@pytest.mark.parametrize(
    ("figure", "was", "now", "note"),
    [
        ("calls", 5, 8, "Calls changed: net.stem, 5 → 8."),
        (
            "flops",
            10**12,
            10**12 + 2,
            "FLOPs changed: net.stem, 1,000,000,000,000 → 1,000,000,000,002.",
        ),
        (
            "cpu_peak_bytes",
            2**20,
            192 * 2**20,
            "Memory changed: CPU peak of net.stem, 1.00 MiB → 192 MiB.",
        ),
        (
            "param_bytes",
            2**30,
            2**30 + 4,
            "Memory changed: parameters of net.stem, 1.00 GiB → 1.00 GiB (+4 B).",
        ),
        ("cuda_alloc_bytes", 512, 0, "Memory changed: CUDA allocations of net.stem, 512 B → 0."),
    ],
)
def test_a_change_in_an_exact_figure_is_reported_though_the_time_is_the_same(
    figure, was, now, note
):
    before, after = (noisy_runs(NET, 0, columns={figure: {"net/stem": n}}) for n in (was, now))
    change = nbprof.compare(before, after)
    assert change.notes[0] == note and note in str(change) and note in change.to_markdown()
    assert len(nbprof.compare(before, before).notes) == 1


@pytest.mark.parametrize("role", ["before", "after"])
def test_a_partial_side_gets_a_banner_first_and_no_verdict(role):
    sides = {"before": noisy_runs(NET, 0), "after": noisy_runs(NET, 1)}
    sides[role] = noisy_runs(
        {"net": 0.2, "net/stem": 8.0}, 2, failure=Failure("ValueError", "Bad.")
    )
    change = nbprof.compare(**sides)
    assert set(change.df.status) == {"unknown"} and change.df.ratio_low.isna().all()
    banner, headline, *tree = str(change).splitlines()
    assert banner == f"Partial profile ({role}): ValueError. Bad."
    assert "%" not in headline and "█" not in "".join(tree)
    assert change.to_markdown().startswith("> **Partial profile")


def test_a_comparison_is_deterministic_and_leaves_random_state_alone():
    state = np.random.get_state()[1].copy()
    pd.testing.assert_frame_equal(change_of(NET, SLOWED).df, change_of(NET, SLOWED).df)
    assert (np.random.get_state()[1] == state).all()


def test_a_comparison_pickled_without_intervals_still_shows_and_checks():
    change = change_of(NET, scaled(NET, 2))
    state = {"df": change.df.loc[:, :"flops_delta"], "notes": [], "before": change.before}
    old = object.__new__(nbprof.Comparison)
    old.__setstate__(state | {"after": change.after})
    assert "slower" in str(old) and "Interval" not in old.to_markdown() and old.ops.empty
    pd.testing.assert_frame_equal(old.by_type(), change.by_type())
    with pytest.raises(AssertionError, match="net takes"):
        old.check(time=0.1)


def test_different_conditions_are_each_named():
    after = make_profile(
        NET,
        env={"torch": "2.6.0", "threads": 1},
        columns={"input_shapes": {"net": "[9, 16]"}, "cuda_ms": {"": 5.0}},
    )
    assert nbprof.compare(make_profile(NET), after).notes[:4] == [
        "The device that ran the model differs: CPU before, GPU after.",
        "The thread count differs: 4 before, 1 after.",
        "The torch version differs: 2.5.0 before, 2.6.0 after.",
        "The input shapes differ: net took [8, 16] before and [9, 16] after.",
    ]


def test_files_compare_and_the_result_has_text_and_csv(tmp_path):
    noisy_runs(NET, 0).save(tmp_path / "a")
    noisy_runs(SLOWED, 1).save(tmp_path / "b")
    comparison = pickle.loads(pickle.dumps(nbprof.compare(tmp_path / "a", str(tmp_path / "b"))))
    assert flagged(comparison) == LINEAGE[3:]
    assert "slower" in str(comparison)
    back = pd.read_csv(io.StringIO(comparison.to_csv()))
    assert back.cpu_ms_delta.tolist() == pytest.approx(comparison.df.cpu_ms_delta.tolist())


def test_anything_else_is_refused():
    with pytest.raises(ProfileError, match="`after` must be a Profile or a path, not a DataFrame"):
        nbprof.compare(make_profile(NET), make_profile(NET).df)
