"""The findings that point to `--lines`, followed to the line."""

import pytest
import torch
from torch import nn

import nbprof
from tests.support.lines import line
from tests.support.models import Does

X = torch.ones(4, 8)


def profiled(run, **options):
    with nbprof.profile(**options) as p, torch.no_grad():
        run()
    return p, [(finding.rule, finding.path) for finding in p.findings]


def test_repeated_layers_dominate_together(fake_clock):
    model = nn.Sequential(*(fake_clock.layer(ms) for ms in (20, 30, 20)))
    p, found = profiled(lambda: (model(X), fake_clock.spend(30)))
    assert found == [("self_time", "model.1")]
    assert "Does in 3 rows" in p.findings[0].evidence and "--lines" in p.findings[0].action
    assert p.findings[0].cost_ms == pytest.approx(70, rel=0.05)
    assert p.findings[0].saving_ms is None
    assert profiled(lambda: model(X), lines=True)[1] == []


def test_the_cells_own_code_dominates(fake_clock):
    model = fake_clock.layer(20)
    assert profiled(lambda: (model(X), fake_clock.spend(30)))[1] == [("self_time", "(cell)")]


@pytest.mark.parametrize("stall_at", range(4))
@pytest.mark.parametrize("own_ms", [4, 20])
def test_a_stall_elsewhere_does_not_hide_what_every_step_spends(fake_clock, stall_at, own_ms):
    leaf, steps = nn.Linear(8, 8), iter(range(4))
    leaf.register_forward_hook(lambda *_: fake_clock.spend(10 + 200 * (next(steps) == stall_at)))
    model = nn.Sequential(fake_clock.layer(own_ms), leaf)
    _, found = profiled(lambda: [model(X) for _ in range(4)])
    assert (("self_time", "model.0") in found) == (own_ms == 20)


def test_a_librarys_leaf_has_no_line_to_find(fake_clock):
    model = nn.Linear(8, 8)
    model.register_forward_hook(lambda *_: fake_clock.spend(50))
    assert profiled(lambda: model(X))[1] == []


def test_self_memory_dominates():
    def forward(self, x):
        scratch = torch.empty(2**22)
        return self.layer(x), scratch

    model = Does(forward, layer=nn.Linear(8, 8))
    p, found = profiled(lambda: model(X))
    assert found == [("self_memory", "model")]
    again, found = profiled(lambda: model(X), lines=True)
    assert found == []
    assert line(again, "torch.empty").cpu_at_peak_bytes == p.findings[0].cost_bytes == 2**24
