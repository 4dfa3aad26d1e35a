import io
import pickle
import time

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from torch import nn

import nbprof
from nbprof import ProfileError, schema
from tests.support.checks import rows
from tests.support.synthetic import NET, make_profile, mean_of, noisy_runs, trees

SLOWED = NET | {"net/blocks/4/fc": NET["net/blocks/4/fc"] * 1.3}
LINEAGE = ["(cell)", "net", "net.blocks", "net.blocks.4", "net.blocks.4.fc"]


def flagged(comparison, *statuses):
    df = comparison.df
    return df.path[df.status.isin(statuses or ["slower", "faster"])].tolist()


def renamed(tree, name):
    return {key.replace("net", name, 1): ms for key, ms in tree.items()}


def test_single_runs_give_deltas_but_no_verdict():
    comparison = nbprof.compare(make_profile(NET), make_profile(SLOWED))
    figures = [f"{m}_{part}" for m in schema.METRICS for part in ("before", "after", "delta")]
    identity = ["path", "parent", "name", "depth", "type", "kind", "status"]
    assert list(comparison.df.columns) == identity + figures
    assert set(comparison.df.status) == {"unknown"}
    assert rows(comparison).cpu_ms_delta[LINEAGE].tolist() == pytest.approx([0.3 * 25 / 7] * 5)
    assert comparison.df.cuda_ms_delta.isna().all()
    assert "--repeat" in comparison.notes[0]


def test_added_and_removed_rows_keep_their_place_and_their_whole_time():
    comparison = nbprof.compare(
        make_profile({"net": 1, "net/a": 1, "net/b": 2, "net/b/x": 3, "net/c": 1}),
        make_profile({"fast": 1, "fast/a": 1, "fast/c": 1, "fast/d": 4}),
    )
    df = comparison.df[2:]
    assert df[["path", "parent", "status", "cpu_ms_delta"]].to_numpy().tolist() == [
        ["fast.a", "fast", "unknown", 0],
        ["fast.b", "fast", "removed", -5],
        ["fast.b.x", "fast.b", "removed", -3],
        ["fast.c", "fast", "unknown", 0],
        ["fast.d", "fast", "added", 4],
    ]
    assert df.cpu_ms_after.isna().tolist() == [False, True, True, False, False]


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    ("wrapper", "step"), [("DistributedDataParallel", "module"), ("OptimizedModule", "_orig_mod")]
)
def test_a_wrapped_and_renamed_model_lines_up(wrapper, step, swap):
    wrapped = make_profile(
        {"outer": 2.0, **renamed(NET, f"outer/{step}")}, columns={"type": {"outer": wrapper}}
    )
    pair = [make_profile(NET), wrapped]
    df = nbprof.compare(*(pair[::-1] if swap else pair)).df
    assert len(df) == len(NET) + 1 and set(df.status) == {"unknown"}
    assert df.cpu_self_ms_delta[1] == pytest.approx(-2.0 if swap else 2.0)
    assert df.cpu_self_ms_delta[2:].abs().max() == 0


def test_models_pair_by_name_then_by_build():
    def profile(*models):
        tree = {key: 1.0 for name, part in models for key in (name, f"{name}/{part}")}
        return make_profile(tree | {"mse" if len(models) == 3 else "loss": 1.0})

    comparison = nbprof.compare(
        profile(("teacher", "fc"), ("student", "fc"), ("critic", "value")),
        profile(("judge", "value"), ("student", "fc")),
    )
    assert flagged(comparison, "removed") == ["teacher", "teacher.fc"]
    assert flagged(comparison, "added") == []


@settings(max_examples=25, deadline=None, derandomize=True)
@given(trees(), trees())
def test_deltas_add_up_for_any_two_trees(first, second):
    df = nbprof.compare(make_profile(first), make_profile(renamed(second, "other"))).df
    assert df.path.is_unique
    below = df.groupby("parent").cpu_ms_delta.sum().reindex(df.path, fill_value=0).to_numpy()
    np.testing.assert_allclose(df.cpu_self_ms_delta + below, df.cpu_ms_delta, atol=1e-6)
    assert df.cpu_self_ms_before.sum() == pytest.approx(sum(first.values()) + 0.5)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("busy", "speed"), [(False, 1), (False, 1.3), (True, 1), (True, 0.75)])
def test_a_model_against_itself_flags_at_most_one_row_in_twenty(seed, busy, speed):
    comparison = nbprof.compare(
        noisy_runs(NET, seed, busy=busy), noisy_runs(NET, seed + 100, busy=busy, speed=speed)
    )
    assert len(flagged(comparison)) <= 0.05 * len(comparison.df)


@pytest.mark.parametrize("seed", range(4))
def test_a_module_30_percent_slower_is_flagged_with_its_ancestors(seed):
    before, after = noisy_runs(NET, seed), noisy_runs(SLOWED, seed + 100)
    comparison = nbprof.compare(before, after)
    assert flagged(comparison) == flagged(comparison, "slower") == LINEAGE
    assert rows(comparison).cpu_self_ms_delta.idxmax() == "net.blocks.4.fc"
    assert flagged(nbprof.compare(after, before), "faster") == LINEAGE


def test_drift_is_noted_and_does_not_hide_a_slower_module():
    comparison = nbprof.compare(noisy_runs(NET, 0), noisy_runs(SLOWED, 1, speed=1.3))
    assert flagged(comparison) == LINEAGE
    assert any("moved together" in note for note in comparison.notes)


def test_drift_alone_leaves_the_total_unknown():
    comparison = nbprof.compare(noisy_runs(NET, 0), noisy_runs(NET, 1, speed=1.3))
    assert flagged(comparison, "unknown") == ["(cell)"]


@pytest.mark.parametrize(
    ("speed", "options"),
    [
        (0.4, {}),
        (0.75, {"env": {"threads": 8}}),
        (0.75, {"columns": {"input_shapes": dict.fromkeys(NET, "[4, 16]")}}),
    ],
)
def test_a_shared_change_counts_when_it_is_large_or_has_a_cause(speed, options):
    comparison = nbprof.compare(noisy_runs(NET, 0), noisy_runs(NET, 1, speed=speed, **options))
    assert {*LINEAGE, "net.stem", "net.head"} <= set(flagged(comparison, "faster"))


def test_waiting_for_a_core_is_not_held_against_the_model():
    before = noisy_runs(NET, 0)
    after = noisy_runs({key: ms * (2 if ms > 3.5 else 1) for key, ms in NET.items()}, 1)
    assert "net.stem" in flagged(nbprof.compare(before, after), "slower")
    after.summary.cpu_wait_ms = [after.summary.wall_ms - before.summary.wall_ms] * 10
    comparison = nbprof.compare(before, after)
    assert flagged(comparison) == []
    assert any("busier after" in note for note in comparison.notes)


def test_a_slower_module_is_found_among_stalls():
    def stalled(tree, seed):
        rng = np.random.default_rng(seed)
        runs = [
            {
                key: ms * rng.lognormal(0, 0.03) + 4 * (rng.random() < ms / 9)
                for key, ms in tree.items()
            }
            for _ in range(10)
        ]
        profile = mean_of([make_profile(run) for run in runs])
        profile.summary.cpu_wait_ms = [profile.summary.wall_ms - sum(tree.values())]
        return profile

    assert flagged(nbprof.compare(stalled(NET, 0), stalled(NET, 1))) == []
    assert flagged(nbprof.compare(stalled(NET, 0), stalled(SLOWED, 1))) == LINEAGE


def with_faults(tree, seed, faults, step=0):
    """Repeats in which each row allocates. Page faults start at `faults`, and rise by `step`."""
    memory = {key: 2**21 * sum(k.startswith(key) for k in tree) for key in ("", *tree)}
    profile = noisy_runs(tree, seed, columns={"cpu_alloc_bytes": memory, "cpu_freed_bytes": memory})
    profile.summary.page_faults = tuple(faults + step * run for run in range(10))
    return profile


def test_a_rise_that_page_faults_can_explain_gets_a_note_and_no_flag():
    comparison = nbprof.compare(with_faults(NET, 0, 0), with_faults(SLOWED, 1, 500))
    assert flagged(comparison) == []
    assert any("0 page faults before and 500 after" in note for note in comparison.notes)


@pytest.mark.parametrize(
    ("was", "now", "step"), [(0, 20, 0), (500, 0, 0), (500, 500, 0), (500, 800, 100)]
)
def test_page_faults_that_cannot_explain_a_rise_do_not_hide_it(was, now, step):
    comparison = nbprof.compare(with_faults(NET, 0, was, step), with_faults(SLOWED, 1, now, step))
    assert flagged(comparison) == LINEAGE


@pytest.mark.parametrize(("threads", "status"), [(1, "slower"), (4, "same")])
def test_threads_that_hold_each_other_up_can_explain_a_rise(threads, status):
    tree = {"net": 0.1} | {f"net/{number}": 1.0 for number in range(40)}
    sides = [noisy_runs(t, 0, env={"threads": threads}) for t in (tree, tree | {"net/7": 4.0})]
    for side in sides:
        side.summary.cpu_wait_ms = [0.8 * side.summary.wall_ms]
    assert rows(nbprof.compare(*sides)).status["net.7"] == status


def test_runs_too_noisy_to_show_a_change_say_so():
    def jittery(spread, seed):
        rng = np.random.default_rng(seed)
        trees = ({key: ms * rng.lognormal(0, spread) for key, ms in NET.items()} for _ in range(10))
        return mean_of([make_profile(tree) for tree in trees])

    assert nbprof.compare(jittery(0.03, 0), jittery(0.03, 1)).notes == []
    assert "so noisy" in nbprof.compare(jittery(0.3, 0), jittery(0.3, 1)).notes[-1]


def test_one_of_sixty_equal_modules_is_found():
    tree = {"net": 0.1} | {f"net/{number}": 5.0 for number in range(60)}
    comparison = nbprof.compare(noisy_runs(tree, 0), noisy_runs(tree | {"net/7": 6.5}, 1))
    assert flagged(comparison) == ["(cell)", "net", "net.7"]


def test_kernel_time_decides_where_it_changed():
    def on_gpu(kernels, seed):
        runs = []
        for noise in np.random.default_rng(seed).lognormal(0, 0.01, 6):
            run, device = make_profile(NET), make_profile(kernels, root_ms=0).df
            run.df[["cuda_ms", "cuda_self_ms"]] = device[["cpu_ms", "cpu_self_ms"]] * noise
            runs.append(run)
        return mean_of(runs)

    assert flagged(nbprof.compare(on_gpu(NET, 0), on_gpu(SLOWED, 1)), "slower") == LINEAGE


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
    assert flagged(comparison) == LINEAGE
    assert "slower" in str(comparison)
    back = pd.read_csv(io.StringIO(comparison.to_csv()))
    assert back.cpu_ms_delta.tolist() == pytest.approx(comparison.df.cpu_ms_delta.tolist())


def test_anything_else_is_refused():
    with pytest.raises(ProfileError, match="`after` must be a Profile or a path, not a DataFrame"):
        nbprof.compare(make_profile(NET), make_profile(NET).df)


class Nap(nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        time.sleep(self.seconds)
        return x


def test_a_planted_sleep_is_found_in_real_runs():
    net = nn.Sequential(Nap(0.01), nn.Sequential(Nap(0.01), Nap(0.06)), Nap(0.01))
    before = nbprof.measure(lambda: net(0), progress=False)
    net[1][1].seconds *= 1.3
    comparison = nbprof.compare(before, nbprof.measure(lambda: net(0), progress=False))
    assert {"(cell)", "net", "net.1", "net.1.1"} <= set(flagged(comparison, "slower"))
    assert rows(comparison).cpu_self_ms_delta.idxmax() == "net.1.1"


def test_a_compiled_model_pairs_with_its_eager_self():
    net, loss = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), nn.MSELoss()
    x = torch.ones(2, 4)
    before = nbprof.measure(lambda: loss(net(x), x), repeat=2, progress=False)
    fast = torch.compile(net, backend="eager")
    comparison = nbprof.compare(
        before, nbprof.measure(lambda: loss(fast(x), x), repeat=2, progress=False)
    )
    top = comparison.df[comparison.df.depth == 1]
    assert top.kind.tolist() == ["compiled", "module"]
    assert top.cpu_ms_before.notna().all() and top.cpu_ms_after.notna().all()
    assert any("only its total" in note for note in comparison.notes)
