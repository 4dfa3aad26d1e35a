"""Which rows are taken for the same layer."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import nbprof
from nbprof.comparison import sequence
from tests.support.checks import rows
from tests.support.synthetic import NET, flagged, make_profile, trees

X = torch.ones(2, 8)


def renamed(tree, name):
    return {key.replace("net", name, 1): ms for key, ms in tree.items()}


def compared(old, new, **options):
    return nbprof.compare(
        lambda: old(X), lambda: new(X), warmup=0, repeat=1, progress=False, **options
    )


def stack():
    return nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.ReLU())))


def test_an_inserted_layer_is_the_one_that_is_added():
    old, new = stack(), stack()
    new.insert(1, nn.LayerNorm(8))
    df = compared(old, new).df[2:]
    assert df.status.tolist() == ["unknown", "added", *["unknown"] * 5]
    assert df.path_before.dropna().tolist() == [f"old.{n}" for n in range(6)]

    back = compared(new, old).df
    assert back[back.status == "removed"].type.tolist() == ["LayerNorm"]
    assert "added" not in set(back.status)


def test_configuration_tells_layers_of_one_class_apart():
    def block(p):
        return nn.Sequential(nn.Dropout(p))

    old, new = nn.Sequential(block(0.1), block(0.2)), nn.Sequential(*map(block, (0.3, 0.1, 0.2)))
    assert flagged(compared(old, new), "added", "removed") == ["new.0", "new.0.0"]


def test_shapes_tell_equal_layers_apart():
    old = nn.Sequential(nn.ReLU(), nn.Linear(8, 4), nn.ReLU())
    new = nn.Sequential(nn.AvgPool1d(2), nn.ReLU())
    assert rows(compared(old, new)).path_before["new.1"] == "old.2"


def test_replaced_layers_keep_their_places_and_show_both_classes():
    old, new = stack(), stack()
    new[1], new[5] = nn.GELU(), nn.Tanh()
    change = compared(old, new)
    assert change.df.path_before[2:].tolist() == [f"old.{n}" for n in range(6)]
    assert rows(change).loc["new.1", ["type_before", "type"]].tolist() == ["ReLU", "GELU"]
    for text in (str(change), change.to_markdown(top=2)):
        assert "ReLU → GELU" in text and "ReLU → Tanh" in text and "2 replaced" in text


def test_a_replaced_layer_is_named_when_the_text_has_no_room_for_it():
    old, new = stack(), stack()
    new[1] = type("AnActivationWithAVeryLongName", (nn.GELU,), {})()
    new[3] = nn.Tanh()
    change = compared(old, new)
    assert "\nReplaced: ReLU → AnActivationWithAVeryLongName.\n" in change.to_text(depth=2)
    assert "LongName, ReLU → Tanh.\n" in change.to_text(depth=1)


def test_a_chosen_name_pairs_a_layer_and_an_equal_layer_can_be_renamed():
    def named(**layers):
        return nn.Sequential(OrderedDict(layers))

    change = compared(
        named(fc1=nn.Linear(8, 8), fc2=nn.Linear(8, 8), act=nn.ReLU(), out=nn.Linear(8, 2)),
        named(fc2=nn.Linear(8, 8), act=nn.GELU(), head=nn.Linear(8, 2)),
    )
    df = change.df[2:]
    assert df.name.tolist() == ["fc1", "fc2", "act", "head"]
    assert [path.rpartition(".")[2] for path in df.path_before] == ["fc1", "fc2", "act", "out"]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from("abc"), max_size=12), st.data())
def test_whatever_is_deleted_the_rest_pairs_with_its_like(items, data):
    olds = [(item,) for item in items]
    news = [item for item in olds if data.draw(st.booleans())]
    pairs = sorted(sequence.line_up(olds, news, [4]))
    assert [olds[old] for old, _ in pairs] == news
    assert [new for _, new in pairs] == list(range(len(news)))


def test_too_many_siblings_to_weigh_pair_in_order():
    same = [(n,) for n in range(20_000)]
    pairs = sequence.line_up(same, [("first",), *same[1:-1], ("last",)], [4])
    assert list(pairs) == [(n, n) for n in range(20_000)]
    assert (7, 8) in set(sequence.line_up(same, [("first",), *same], [4]))


def test_operators_are_compared_under_the_rows_that_were_paired():
    old = stack()
    new = copy.deepcopy(old)
    new.insert(0, nn.Linear(8, 8))
    new[0].bias, new[2] = None, nn.GELU()
    change = compared(old, new, ops=True)
    ops = change.ops.set_index(["path", "op"])
    assert ops.flops_delta["new.0", "aten::mm"] == 2 * 2 * 8 * 8
    assert np.isnan(ops.flops_before["new.0", "aten::mm"])
    assert ops.calls_delta["new.1", "aten::addmm"] == 0
    assert (ops.calls_delta["new.2", "aten::relu"], ops.calls_delta["new.2", "aten::gelu"]) == (
        -1,
        1,
    )
    assert ops.cpu_self_ms_delta.abs().is_monotonic_decreasing
    assert ops.cpu_self_ms_before.sum() == pytest.approx(change.before.ops.cpu_self_ms.sum())

    plain = compared(old, new)
    assert plain.ops.empty and list(plain.ops) == list(change.ops)
    assert nbprof.compare(plain.before, change.after).ops.calls_delta.isna().all()


def test_a_replaced_layer_counts_for_each_sides_class():
    before = make_profile({"net": 1, "net/0": 2, "net/1": 3}, columns={"type": {"net/1": "ReLU"}})
    after = make_profile({"net": 1, "net/0": 2, "net/1": 7}, columns={"type": {"net/1": "GELU"}})
    classes = nbprof.compare(before, after).by_type().set_index("type")
    assert classes.cpu_self_ms_delta.to_dict() == {"GELU": 7, "Block": 0, "ReLU": -3, "Linear": 0}
    assert classes.index[0] == "GELU" and np.isnan(classes.cpu_ms_before["GELU"])
    assert classes.modules_delta[["GELU", "ReLU", "Linear"]].tolist() == [1, -1, 0]
    assert classes.cuda_ms_delta.isna().all()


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
    assert comparison.df.status[comparison.df.depth == 2].tolist() == ["unknown"] * 2


def profiled(work, *models):
    with nbprof.profile(*models) as p:
        work()
    return p


def test_a_csv_baseline_pairs_as_the_profile_does(tmp_path):
    model = stack()
    profiled(lambda: model(X)).to_csv(tmp_path / "base.csv")
    model.insert(2, nn.Linear(8, 8, bias=False))
    model.insert(3, nn.ReLU())
    change = nbprof.compare(tmp_path / "base.csv", profiled(lambda: model(X)))
    assert flagged(change, "added", "removed") == ["model.2", "model.3"]
    assert "reconfigured" not in str(change)


def test_text_in_settings_is_compared_but_neither_leaks_nor_differs_from_its_saved_form(tmp_path):
    class Named(nn.Identity):
        def extra_repr(self):
            return f"key={self.key!r}, vocabulary=/home/ada/words.txt"

    def with_key(key):
        model = Named()
        model.key = key
        return profiled(lambda: model(X))

    before, after = with_key("secret-1"), with_key("secret-2")
    change = nbprof.compare(before, after)
    assert "Settings changed: model (other text)." in change.notes
    assert "secret" not in change.to_markdown() + change.to_text()
    before.save(tmp_path / "base.nbprof")
    assert "Settings" not in str(nbprof.compare(tmp_path / "base.nbprof", before))


def test_a_removed_layer_whose_place_is_taken_has_one_name():
    old, new = stack(), stack()
    old.insert(1, nn.LayerNorm(8))
    change = compared(old, new)
    assert flagged(change, "removed") == ["new.1 (before)"]
    assert "─ 1 (before)" in str(change) and "Calls changed: new.1 (before), 1 → 0." in change.notes


def test_a_layer_whose_settings_changed_is_marked_and_named():
    def convs(p, **settings):
        return nn.Sequential(nn.Conv1d(2, 2, 3, **settings), nn.Conv1d(2, 2, 1), nn.Dropout(p))

    old, new = convs(0.1), convs(0.2, groups=2)
    change = compared(old, new)
    assert "Settings changed: new.0 (groups=2), new.2 (p=0.1 → p=0.2)." in change.notes
    text = str(change)
    assert "0 [groups=2]" in text and "1 [" not in text and "2 reconfigured" in text
    assert "[no groups=2]" in str(compared(new, old))
    assert "reconfigured" not in str(compared(old, copy.deepcopy(old)))


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("given", ["new", "new[1]"])
def test_what_a_limited_side_did_not_follow_is_neither_removed_nor_added(fake_clock, given, swap):
    old, new = (nn.Sequential(*map(fake_clock.layer, (1, ms))) for ms in (2, 4))
    loss = fake_clock.layer(8)
    with nbprof.profile(eval(given)) as limited:
        loss(new(X))
    sides = [profiled(lambda: loss(old(X))), limited]
    change = nbprof.compare(*(sides[::-1] if swap else sides))
    df = change.df
    assert not flagged(change, "added", "removed") and len(df) == (4 if given == "new" else 2)
    rises = df.cpu_self_ms_delta * (-1 if swap else 1)
    assert rises.tolist() == pytest.approx([0] * (len(df) - 1) + [2], abs=1e-3)
    assert any("loss" in note and "limited" in note for note in change.notes)


def test_a_limited_model_of_another_class_pairs_with_the_model_and_not_the_loss():
    old, new, loss = nn.Linear(8, 8), stack(), nn.MSELoss()
    sides = profiled(lambda: loss(old(X), X)), profiled(lambda: loss(new(X), X), new)
    assert rows(nbprof.compare(*sides)).path_before["new"] == "old"
