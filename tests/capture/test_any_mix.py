"""For any mix of steps, repeats, threads, lines, compile and interrupts, the profile is sound."""

import contextlib
import threading
from dataclasses import dataclass

import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.profiler import record_function

import nbprof
from nbprof.capture.measure import Series
from nbprof.capture.session import Capture
from tests.support.checks import assert_adds_up

X = torch.ones(4, 8, requires_grad=True)
STEPS = 4
PLACES = ("start", "teacher", "student", "backward", "optimizer")


@dataclass(frozen=True)
class Mix:
    """A student's training loop, in some steps of which a teacher runs too."""

    steps: slice | None = None
    warmup: int = 0
    repeat: int | None = None
    lines: bool = False
    ops: bool = False
    memory: bool = True
    teacher: str = "eager"
    #: With -1 it also runs before the loop.
    teaches_in: frozenset = frozenset({0})
    on_thread: bool = False
    in_section: bool = False
    flushes: bool = False
    #: The run, step and place of a Ctrl-C.
    interrupt: tuple | None = None


class Net(nn.Module):
    """Products alone, for which Inductor compiles no C++."""

    def __init__(self, visit=None):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        self.unused = nn.Sequential(nn.Identity())
        self.visit = visit

    def forward(self, x):
        x = self.first(x)
        if self.visit:
            self.visit()
        return self.last(x)


def in_place(net):
    net.compile()
    return net


def by_block(net):
    net.first = torch.compile(net.first)
    return net


def cold(net):
    def run(x):
        return net.last(x)

    # Dynamo keeps its graphs by code object, so a copy is compiled afresh.
    run.__code__ = run.__code__.replace(co_name=f"run{id(run)}")
    return torch.compile(run, backend="eager")


TEACHERS = {
    "eager": lambda net: net,
    "wrapped": torch.compile,
    "in place": in_place,
    "by block": by_block,
    "function": lambda net: torch.compile(lambda x: net(x)),
    "other backend": lambda net: torch.compile(net, backend="eager"),
    "cold": cold,
}
MIXES = st.builds(
    Mix,
    steps=st.sampled_from([None, slice(0, 1), slice(1, 3), slice(2, None), slice(7, 9)]),
    warmup=st.integers(0, 1),
    repeat=st.sampled_from([None, 1, 3]),
    lines=st.booleans(),
    ops=st.booleans(),
    memory=st.booleans(),
    teacher=st.sampled_from(list(TEACHERS)),
    teaches_in=st.frozensets(st.integers(-1, STEPS - 1), min_size=1),
    on_thread=st.booleans(),
    in_section=st.booleans(),
    flushes=st.booleans(),
    interrupt=st.none()
    | st.tuples(st.integers(0, 2), st.integers(0, STEPS - 1), st.sampled_from(PLACES)),
)


class Job:
    def __init__(self, mix):
        self.mix, self.run, self.step = mix, -1, -1
        self.student = Net(lambda: self.visit("student"))
        self.student.first.weight.register_hook(lambda _: self.visit("backward"))
        self.optimizer = torch.optim.SGD(self.student.parameters(), 0.01)
        self.optimizer.register_step_post_hook(lambda *_: self.visit("optimizer"))
        self.net = Net(torch.compiler.disable(lambda: self.visit("teacher")))
        self.teacher = TEACHERS[mix.teacher](self.net)

    def visit(self, place):
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and self.mix.interrupt == (self.run, self.step, place):
            raise KeyboardInterrupt

    def teach(self):
        if self.step not in self.mix.teaches_in:
            return
        with record_function("teach") if self.mix.in_section else contextlib.nullcontext():
            if self.mix.on_thread:
                thread = threading.Thread(target=lambda: self.teacher(X).sum().backward())
                thread.start()
                thread.join()
            else:
                self.teacher(X).sum().backward()

    def train(self, capture):
        self.run, self.step = self.run + 1, -1
        self.teach()
        for self.step in range(STEPS):
            self.visit("start")
            self.teach()
            if self.mix.flushes:
                capture.flush()
            self.student(X).sum().backward()
            self.optimizer.step()

    def profile(self):
        """Runs as the magic does, which keeps the profile after a Ctrl-C."""
        mix, names = self.mix, {"student": self.student, "net": self.net, "teacher": self.teacher}
        options = {name: getattr(mix, name) for name in ("steps", "lines", "ops", "memory")}
        sides = {"job": lambda: Capture(namespace=names, **options)}
        series = Series(sides, mix.warmup, mix.repeat, None)
        try:
            for _, capture in series:
                with capture:
                    self.train(capture)
        except KeyboardInterrupt as error:
            return series.profiles(error)[0]
        return series.profiles()[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch._dynamo.reset()
    yield tmp_path_factory.mktemp("mixes")
    torch._dynamo.reset()


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(mix=MIXES)
@example(mix=Mix(slice(2, None), teacher="wrapped", teaches_in=frozenset({-1})))
@example(mix=Mix(slice(2, None), teacher="function", interrupt=(0, 1, "start")))
def test_the_profile_saves_loads_and_compares_with_itself(mix, folder):
    check(mix, folder)


def check(mix, folder):
    p = Job(mix).profile()
    if p.summary.wall_ms is not None:
        assert_adds_up(p)
    assert str(p) and p.findings is not None
    p.save(folder / "p.nbprof", verbatim=True)
    p.to_csv(folder / "p.csv")
    saved, table = nbprof.load(folder / "p.nbprof"), nbprof.load(folder / "p.csv")
    pd.testing.assert_frame_equal(saved.df, p.df)
    for frame in ("ops", "compiles", "lines", "timeline", "part_rows"):
        assert len(getattr(saved, frame)) == len(getattr(p, frame))
        assert set(getattr(p, frame).path.dropna()) <= set(p.df.path), frame
    for other in (p, saved, table):
        change = nbprof.compare(p, other)
        assert change.df.path.tolist() == p.df.path.tolist() and str(change)
        assert not set(change.df.status) & {"added", "removed", "slower", "faster"}
