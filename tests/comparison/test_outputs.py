"""Sides that run in turn are compared by their results too."""

import copy
import math

import pytest
import torch
from torch import nn

import nbprof
from nbprof.cli import main


def compared(before, after, warmup=1):
    return nbprof.compare(before, after, warmup=warmup, repeat=1, memory=False, progress=False)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5))


X = torch.ones(4, 8)


def test_both_sides_draw_the_same_random_numbers(model):
    plain = nn.Module.__call__
    change = compared(lambda: model(torch.randn(4, 8)), lambda: model(torch.randn(4, 8)))
    assert change.max_error == 0 and "same outputs" in str(change)
    change.check(error=0)
    assert nn.Module.__call__ is plain


def test_the_returned_values_are_held_to_the_limit(model, tmp_path, capsys):
    change = compared(lambda: model(X), lambda: model(X) * 1.25)
    assert change.max_error == pytest.approx(0.25, rel=1e-4)
    assert "outputs differ by 0.25" in change.to_markdown()
    change.check(error=0.3)
    with pytest.raises(AssertionError, match=r"differ by 0\.25, and the limit is 0\.001"):
        change.check(error=1e-3)
    files = [str(tmp_path / f"{side}.nbprof") for side in ("before", "after")]
    change.before.save(files[0])
    change.after.save(files[1])
    assert [main(["compare", *files, "--fail-error", x]) for x in ("1e-3", "30%")] == [1, 0]
    assert "The outputs differ" in capsys.readouterr().err


def test_without_a_returned_value_the_models_outputs_count(model):
    other = copy.deepcopy(model)
    other[0].bias.data[:] = math.nan
    change = compared(lambda: model(X).sum().backward(), lambda: other(X).sum().backward())
    assert "outputs differ by ∞" in str(change)
    with pytest.raises(AssertionError, match="The outputs differ"):
        change.check(error=1e6)


def test_what_cannot_be_paired_does_not_pass(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train():
        model(X).sum().backward()
        optimizer.step()

    alike = [compared(lambda: model(X), lambda: model(X)) for _ in range(2)]
    for change in (
        compared(lambda: model(X), lambda: model(X[:2])),
        compared(train, train),
        compared(lambda: model(X), lambda: model(X), warmup=0),
        nbprof.compare(alike[0].before, alike[1].after),
    ):
        assert change.max_error is None and "outputs" not in str(change).splitlines()[0]
        with pytest.raises(nbprof.ProfileError, match="limit on error cannot be checked"):
            change.check(error=1)


def test_an_error_in_the_warm_up_leaves_no_hook(model):
    plain = nn.Module.__call__
    with pytest.raises(RuntimeError, match="shapes"):
        compared(lambda: model(X.T), lambda: model(X))
    assert nn.Module.__call__ is plain


def test_watching_compiles_nothing_again():
    class Layer(nn.Linear):
        def __call__(self, x):
            return super().__call__(x)

    layer, graphs = Layer(8, 8), []
    fast = torch.compile(lambda: layer(X), backend=lambda graph, _: graphs.append(graph) or graph)
    assert compared(lambda: layer(X), lambda: fast()).max_error == 0
    assert len(graphs) == 1
