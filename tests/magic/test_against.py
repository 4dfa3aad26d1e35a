"""Comparisons in `%%modprof`, and runs that end early."""

import re

import pytest


@pytest.fixture
def timed(kernel):
    """The kernel, in which `clock` stands in for nbprof's own."""
    kernel.run(
        "import nbprof.capture.clock; from tests.support.models import FakeClock\n"
        "nbprof.capture.clock.now = clock = FakeClock()"
    )
    yield kernel
    assert kernel.run("nbprof.capture.clock.now = time.perf_counter").status == "ok"


def test_the_cell_and_the_other_code_take_turns_and_the_cell_runs_last(kernel, timed):
    kernel.run("import copy; old = copy.deepcopy(model); order = []")
    kernel.run("old[1].register_forward_hook(lambda *_: clock.spend(10))")
    kernel.run("model[1].register_forward_hook(lambda *_: clock.spend(30))")
    line = """%%modprof -o change --against "order.append('a'); y = old(x)" --csv change.csv"""
    cell = kernel.run(f"{line}\norder.append('b'); y = len(model(x))\ny")
    assert cell.values == ["2"] and kernel.value("''.join(order)") == "baab" * 11
    assert re.search("ReLU.*slower", cell.shown) and "20 runs each, in turn" in cell.shown
    assert kernel.value("[change.before.df.path[1], change.df.path[1]]") == ["old", "model"]
    assert "ratio_low" in (kernel.folder / "change.csv").read_text()


def test_both_sides_can_await(kernel):
    line = '%%modprof --against "await asyncio.sleep(0); other(x)" --warmup 0 --repeat 2'
    assert kernel.run(f"{line}\nawait asyncio.sleep(0)\nother(x); other(x);").status == "ok"
    assert kernel.value("_modprof.notes[0]") == "Calls changed: other, 1 → 2."


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ('--against "old("', "is not Python"),
        ('--against ""', "needs code to run"),
        ('--against "await f()"', "only if the cell does too"),
        ('--against "other(x)" --baseline p', "not allowed with"),
    ],
)
def test_a_bad_option_is_named_and_nothing_runs(kernel, options, cause):
    cell = kernel.run(f"%%modprof {options}\nran = True")
    assert cause in cell.stream("stderr") and not kernel.value("'ran' in globals()")


@pytest.mark.parametrize(
    ("options", "banner"),
    [
        ("--baseline base", "Partial profile (after): IndexError"),
        ('--against "model(x)" --warmup 0', "Partial profiles: IndexError"),
    ],
)
def test_a_cell_that_crashes_is_no_win(kernel, timed, options, banner):
    kernel.run("model.register_forward_hook(lambda *_: clock.spend(1)); left = [x, x]")
    kernel.run("base = nbprof.measure(lambda: clock.spend(20), repeat=3, progress=False)")
    cell = kernel.run(f"%%modprof {options} --repeat 5 --static\nmodel(left.pop())")
    shown = cell.bundles[-1]["text/plain"] or cell.bundles[-2]["text/plain"]
    assert cell.status == "error" and shown.startswith(banner) and "faster" not in shown
    assert "Only 2 of 5 runs finished" in shown
    assert ("IndexError ended run 3 of 5 of the cell" in shown) == ("--against" in options)


def test_a_loss_that_ran_on_both_sides_is_not_removed_by_a_limit_to_the_model(kernel):
    kernel.run("import copy; old = copy.deepcopy(model); loss = nn.MSELoss()")
    line = '%%modprof model --against "loss(old(x), x)" --warmup 0 --repeat 2'
    assert "removed" not in kernel.run(f"{line}\nloss(model(x), x);").shown
    assert kernel.value("_modprof.df.path_before.tolist()") == ["(cell)", "old", "old.0", "old.1"]
    assert kernel.run("_modprof.check(calls=0, total=0)").status == "ok"


def test_code_that_fails_in_the_first_round_leaves_its_own_partial_profile(kernel):
    cell = kernel.run('%%modprof --against "other(x.T)"\nmodel(x)')
    assert (
        "RuntimeError" in cell.traceback and "Partial profile: RuntimeError in other" in cell.shown
    )


STOP_BETWEEN_RUNS = """
import gc
runs = []
def stop(generation, collect=gc.collect):
    if len(runs) == 2:
        gc.collect = collect
        raise KeyboardInterrupt
gc.collect = stop
"""


def test_a_stop_between_two_runs_gets_the_banner(kernel):
    kernel.run(STOP_BETWEEN_RUNS)
    cell = kernel.run("%%modprof --repeat 9\nruns.append(model(x))")
    assert cell.status == "error" and "Partial profile: interrupted" in cell.shown
    assert kernel.value("_modprof.notes[0]").startswith("Only 2 of 9 runs")


def test_both_sides_get_the_steps_and_lines(kernel):
    body = "for _ in range(3): model(x)"
    options = "--warmup 0 --repeat 2 --quiet --lines --steps 1:"
    kernel.run(f'%%modprof --against "{body}" {options}\n{body}')
    kernel.run(f"def f():\n    {body}")
    kernel.run("called = nbprof.compare(f, f, warmup=0, repeat=2, lines=True, steps=slice(1, 3))")
    for side in ("_modprof.before", "_modprof.after", "called.before", "called.after"):
        assert kernel.value(f"int(rows({side}).calls['model'])") == 2
        assert body in kernel.value(f"{side}.lines.source.dropna().tolist()")
