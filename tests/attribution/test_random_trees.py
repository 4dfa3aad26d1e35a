"""The invariants on random module graphs: shared, repeated, recursive and raising."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import nbprof
from nbprof.attribution.intervals import Intervals, IntervalSet
from nbprof.capture import schedule
from tests.support.checks import assert_adds_up

SEEDED = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


class Planted(Exception):
    pass


class Part(nn.Module):
    def __init__(self, ran):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(4))
        self.listed = nn.ModuleList()
        self.steps, self.ran, self.raises, self.catches = [], ran, False, False

    def forward(self, x, fuel):
        self.ran[type(self).__name__] += 1
        x = torch.tanh(x * self.weight)
        for step in self.steps if fuel else ():
            with suppress(Planted if self.catches else ()):
                x = step(x, fuel - 1)
        if self.raises:
            raise Planted
        return x


# For each part: whom it calls and how it holds them, and whether it raises or catches.
links = st.lists(
    st.tuples(st.integers(0, 5), st.sampled_from(["child", "list", "loose"])), max_size=3
)
plans = st.lists(st.tuples(links, st.integers(0, 7)), min_size=1, max_size=6)


def build(plan, ran):
    torch.manual_seed(0)
    parts = [type(f"Part{i}", (Part,), {})(ran) for i in range(len(plan))]
    for i, (part, (callees, mood)) in enumerate(zip(parts, plan, strict=True)):
        part.raises, part.catches = mood == 7, mood in (4, 5, 6)
        for n, (j, how) in enumerate(callees):
            j %= len(parts)
            part.steps.append(parts[j])
            if j > i and how == "child":
                part.add_module(f"c{n}", parts[j])
            elif j > i and how == "list":
                part.listed.append(parts[j])
    return parts


def run(model, parts):
    with suppress(Planted):
        model(torch.ones(4), 3).sum().backward()
    return [None if part.weight.grad is None else part.weight.grad.tolist() for part in parts]


@SEEDED
@given(plans, st.booleans())
def test_random_graphs_add_up(monkeypatch, plan, flushes):
    monkeypatch.setattr(schedule, "FIRST_FLUSH_S", 0.0002 if flushes else 60)
    plain = build(plan, Counter())
    expected = run(plain[0], plain)
    ran = Counter()
    parts = build(plan, ran)
    model = parts[0]
    with nbprof.profile() as p:
        assert run(model, parts) == expected
    assert_adds_up(p)
    counts = p.df[p.df.kind == "module"].groupby("type").calls.sum()
    assert counts.to_dict() == dict(ran)
    assert p.df.cpu_ms[0] == pytest.approx(p.summary.wall_ms)
    assert p.df.cpu_at_peak_bytes[0] == p.df.cpu_peak_bytes[0]
    backward = p.df[p.df.kind == "module"].groupby("type").cpu_bwd_ms.sum()
    assert all(backward[f"Part{i}"] > 0 for i, grad in enumerate(expected) if grad is not None)


@SEEDED
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 12)), max_size=25))
def test_interval_searches_agree_with_brute_force(pairs):
    spans = sorted(
        ((start, start + length) for start, length in pairs), key=lambda s: (s[0], -s[1])
    )
    start, end = np.array(spans, dtype=np.int64).reshape(-1, 2).T
    points = np.arange(-1, 45)
    holders = [max((i for i, (a, b) in enumerate(spans) if a <= t < b), default=-1) for t in points]
    assert Intervals(start, end).at(points).tolist() == holders
    union, covered = IntervalSet(start, end), np.array(holders) >= 0
    assert union.holds(points).tolist() == covered.tolist()
    assert union.overlap(points[:1], points + 1).tolist() == np.cumsum(covered).tolist()
