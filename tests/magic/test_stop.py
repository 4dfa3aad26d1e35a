"""Wherever Stop lands, the traceback ends in the user's code."""

import re

import pytest

BODY = "y = model(x)\ny.sum().backward()\ndone = "


@pytest.mark.parametrize(
    ("options", "last", "function", "skip", "line"),
    [
        ("", "1", "before_call", 1, 2),
        ("", "1", "open_pass", 0, 3),
        ("", "1", "_record", 0, 2),
        ("", "1", "report", 0, 4),
        ("--repeat 3", "1", "before_call", 3, 2),
        ("--repeat 3", "1", "report", 1, 4),
        ("--repeat 3", "1", "measure.settle", 1, 4),
        ("--repeat 3", "await asyncio.sleep(0)", "measure.settle", 1, 4),
        ('--against "other(x)"', "1", "measure.settle", 3, 4),
    ],
)
def test_stop_shows_the_cells_line_and_none_of_ours(kernel, options, last, function, skip, line):
    kernel.run("%%modprof --quiet\n'The first capture also calibrates.'")
    kernel.run(f"from tests.support.interrupts import stop_in; stop_in({function!r}, {skip})")
    cell = kernel.run(f"%%modprof --quiet {options}\n{BODY}{last}")
    assert cell.of("error")[0]["ename"] == (
        "CancelledError" if "await" in last else "KeyboardInterrupt"
    )
    frames = [frame for frame in cell.traceback.split("\n\n") if "->" in frame]
    *_, ending = (frame for frame in frames if not re.search("/(torch|asyncio)/", frame))
    assert re.search(rf"-> {line} {re.escape(BODY.splitlines()[line - 2])}", ending), cell.traceback
    assert not re.search(r"nbprof/\S+\.py|hidden|During handling", cell.traceback), cell.traceback


def test_a_stop_before_any_result_says_that_the_variable_is_unchanged(kernel):
    kernel.run("%%modprof -o p --quiet\nother(x);")
    kernel.run("from tests.support.interrupts import stop_in; stop_in('measure.settle', 1)")
    cell = kernel.run("%%modprof -o p --warmup 2 --repeat 2\nmodel(x)")
    assert "so p is unchanged" in cell.stream("stderr") and kernel.paths("p") == ["other"]
