"""Tracing changes nothing, leaves nothing behind, and gets along with other tools."""

import copy
import sys
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import nbprof
from nbprof.capture.lines.tracers import monitoring
from tests.support.lines import assert_lines_add_up, entries, line
from tests.support.models import Does, mlp, noted

X = torch.ones(4, 8)


@contextmanager
def traced_by_another_tool():
    """Yields the names of the functions whose lines that tool saw."""
    seen = set()

    def tracer(frame, event, _):
        seen.add(event == "line" and frame.f_code.co_name)
        return tracer

    sys.settrace(tracer)
    try:
        yield seen
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(None)


def test_training_is_bit_identical_and_no_tracer_is_left():
    def train(model):
        torch.manual_seed(1)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            model(X).square().sum().backward()
            optimizer.step()
        return [*model.parameters(), torch.get_rng_state()]

    model = nn.TransformerEncoderLayer(8, 2, 16)
    expected = train(copy.deepcopy(model))
    with nbprof.profile(lines=True) as p:
        found = train(model)
    assert all(map(torch.equal, found, expected)) and len(entries(p, "optimizer.step()"))
    assert sys.gettrace() is None and sys._getframe().f_trace is None
    if monitoring:
        assert "nbprof" not in map(monitoring.get_tool, range(6))
        assert not any(monitoring.get_local_events(tool, train.__code__) for tool in range(6))


def test_each_turn_of_a_loop_on_one_line_is_a_hit():
    model = mlp()
    with nbprof.profile(lines=True) as whole:
        for _ in range(3): model(X)  # fmt: skip  # noqa: E701
    with nbprof.profile(lines=True, steps=slice(1, 3)) as later:
        for _ in range(4): model(X)  # fmt: skip  # noqa: E701
    hits = [p.lines[p.lines.source.str.startswith("for _", na=False)].hits for p in (whole, later)]
    assert hits[0].tolist() == [4] and hits[1].sum() >= 1


def test_no_tensor_is_kept_alive():
    model, early = mlp(), torch.ones(8)
    with nbprof.profile(lines=True):
        late = torch.ones(8)
        model(X)  # Naming the model reads this frame's variables.
        alive = [weakref.ref(early), weakref.ref(late)]
        del early, late
        assert [ref() for ref in alive] == [None, None]


def test_what_locals_returned_stays_as_it_was():
    def options(a=1):
        given = locals()
        return sorted(given)

    with nbprof.profile(lines=True):
        found = options()
    assert found == ["a"]


def test_a_failing_line_is_in_the_profile():
    model = Does(lambda _, x: x @ x)
    with pytest.raises(RuntimeError), nbprof.profile(lines=True) as p:
        model(X)
    assert_lines_add_up(p)
    assert line(p, "x @ x").hits == 1


def test_compiled_code_is_neither_traced_nor_compiled_again():
    graphs = []

    def forward(self, x):
        x = x.sin()
        torch._dynamo.graph_break()
        return self.layer(x)

    torch._dynamo.reset()
    compiled = torch.compile(
        Does(forward, layer=nn.Linear(8, 8)), backend=lambda graph, _: graphs.append(graph) or graph
    )
    model = Does(lambda self, x: self.inner(x).cos(), inner=compiled)
    counts = []
    for lines in (True, False, True):
        with nbprof.profile(lines=lines) as p:
            model(X).sum().backward()
        counts.append(len(graphs))
    assert counts == [2, 2, 2]
    assert_lines_add_up(p)
    assert line(p, ".cos()").cpu_bwd_ms > 0 and entries(p, "x.sin()").empty
    assert p.lines.line[p.lines.path.str.startswith("model.inner")].isna().all()


def test_a_tool_that_is_already_tracing_keeps_working():
    model = Does(lambda _, x: x + 1)
    with traced_by_another_tool() as seen, nbprof.profile(lines=True) as p:
        model(X)
    assert "<lambda>" in seen and p.df.calls.tolist() == [1, 1]
    if monitoring:
        assert line(p, "x + 1").hits == 1
    else:
        assert p.lines.empty and noted(p, "a debugger or a coverage tool was tracing")


def test_a_debugger_that_starts_later_takes_over(fake_clock):
    def tracer(*_):
        return None

    try:
        with nbprof.profile(lines=True) as p:
            before = 1
            sys._getframe().f_trace = sys.settrace(tracer) or tracer  # As pdb does.
            fake_clock.spend(5 * before)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(None)
    assert_lines_add_up(p)
    assert line(p, "before = 1").hits == 1
    assert noted(p, "Line tracing was ended part of the way") == (not monitoring)
    assert p.lines.cpu_fwd_ms[p.lines.line.isna()].sum() == pytest.approx(0 if monitoring else 5)


@pytest.mark.skipif(not monitoring, reason="needs sys.monitoring")
def test_it_gives_way_when_monitoring_has_no_free_place():
    for tool in (3, 4):
        monitoring.use_tool_id(tool, "other")
    try:
        with nbprof.profile(lines=True) as p:
            mlp()(X)
    finally:
        for tool in (3, 4):
            monitoring.free_tool_id(tool)
    assert p.lines.empty and noted(p, "Lines were not recorded")
