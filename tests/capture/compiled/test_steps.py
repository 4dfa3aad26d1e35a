"""Compiled code in a loop: with `steps=`, and with an optimizer that is compiled too."""

import pytest
import torch
from torch import nn

import nbprof
from nbprof.capture.session import Capture
from tests.capture.compiled.test_inductor import Net, X
from tests.support.checks import assert_adds_up, rows
from tests.support.models import noted


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch._dynamo.reset()


def train(teach, namespace, **options):
    """Six steps of an eager student, each after `teach(step)`."""
    student = nn.Linear(16, 16)
    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    with Capture(namespace={"student": student, **namespace}, **options) as p:
        for step in range(6):
            teach(step)
            student(X).sum().backward()
            optimizer.step()
    return p


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("form", ["module", "function"])
def test_code_that_ran_only_in_steps_left_out(form, backend, tmp_path):
    net = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Identity())
    run = torch.compile(net if form == "module" else lambda x: net(x), backend=backend)
    teacher = run if form == "module" else net
    p = train(lambda step: step or run(X), {"teacher": teacher}, steps=slice(2, 4))
    assert_adds_up(p)
    of_teacher = p.df[p.df.path.str.startswith("teacher")]
    assert set(of_teacher.kind) <= {"uncalled"} and (form == "function" or len(of_teacher))
    assert set(p.df.parent.dropna()) | set(p.compiles.path) <= set(p.df.path)
    assert p.compiles.kind.tolist() == ["compile"] and not p.summary.compile_ms
    assert not noted(p, "torch.compile") and not noted(p, "Compiled code")
    p.save(tmp_path / "saved.nbprof")
    assert len(nbprof.compare(p, nbprof.load(tmp_path / "saved.nbprof")).df) == len(p.df)


def test_kinds_and_notes_are_of_the_recorded_steps():
    run = torch.compile(Net())
    run(X)

    def teach(step):
        with torch.compiler.set_stance("force_eager" if step >= 3 else "default"):
            run(X)

    early, both, late = (train(teach, {"net": run}, steps=slice(n, n + 2)) for n in (1, 2, 4))
    assert [rows(p).kind["net"] for p in (early, both, late)] == ["compiled", "compiled", "module"]
    assert [rows(p).calls["net.head"] for p in (early, both, late)] == [2, 2, 2]
    assert not noted(early, "force_eager") and noted(both, "net in 1 of 2 calls")


def test_a_recompilation_in_a_step_left_out_is_listed_and_saves_nothing_in_the_table():
    run = torch.compile(Net(), backend="eager")
    p = train(lambda step: run(X[:3] if step == 5 else X[:2]), {"net": run}, steps=slice(2, 4))
    assert p.compiles[["kind", "path"]].values.tolist() == [
        ["compile", "net"],
        ["recompile", "net"],
    ]
    (found,) = (found for found in p.findings if found.rule == "recompilation")
    assert found.saving_ms is None and found.cost_ms == p.compiles.ms[1]


@pytest.mark.parametrize("steps", [None, slice(1, 3)])
@pytest.mark.parametrize("form", ["method", "function", "iteration"])
def test_a_compiled_optimizer_keeps_its_steps_time_and_state(form, steps):
    net = nn.Linear(16, 16, bias=False)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    update = {
        "method": torch.compile(optimizer.step, backend="eager"),
        "function": torch.compile(lambda: optimizer.step(), backend="eager"),
        "iteration": optimizer.step,
    }[form]

    def iteration():
        net(X).sum().backward()
        net(X).sum().backward()
        update()
        optimizer.zero_grad()

    run = torch.compile(iteration, backend="eager") if form == "iteration" else iteration
    run(), run()
    with nbprof.profile(steps=steps) as p:
        for _ in range(4):
            run()
    assert_adds_up(p)
    recorded = 2 if steps else 4
    assert len(p.steps) == 4 and (p.steps.optimizer_ms > 0).sum() == recorded
    assert p.df.calls[p.df.kind == "optimizer"].tolist() == [recorded]
    assert p.summary.memory["cpu"].optimizer_bytes == 16 * 16 * 4
    assert p.compiles.empty and not any("optim" in at for at in p.details.graph_breaks.dropna())
