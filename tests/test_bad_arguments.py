"""A wrong type, a huge value or a damaged file gets a quick ProfileError that names the cause."""

import itertools
import tracemalloc
from pathlib import Path

import pytest

import nbprof
from nbprof import ProfileError
from tests.support.stored import rewritten

TRAINED = Path(__file__).parent / "data" / "ccc5683" / "trained.nbprof"
HUGE = 10**400


@pytest.fixture(scope="module")
def trained():
    return nbprof.load(TRAINED)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda p: nbprof.load("a\0b"), "name of a file"),
        (lambda p: nbprof.load(""), "name of a file"),
        (lambda p: p.save(None), "NoneType"),
        (lambda p: p.to_html(3), "int"),
        (lambda p: p.to_chrome_trace(""), "name of a file"),
        (lambda p: p.to_csv(verbatim="no"), "verbatim"),
        (lambda p: p.to_text(verbatim="no"), "verbatim"),
        (lambda p: p.plot(["top"]), "kind"),
        (lambda p: p.plot(path=["net"]), "path"),
        (lambda p: p.select(HUGE), "steps 0 to 2"),
        (lambda p: p.select(range(HUGE)), "steps 0 to 2"),
        (lambda p: p.select(itertools.count()), "steps 0 to 2"),
        (lambda p: p.select(section=["update"]), "section"),
        (lambda p: p.roofline(HUGE, 1e9), "peak_flops"),
        (lambda p: nbprof.compare(p, p).check(time=HUGE), "time"),
        (lambda p: nbprof.profile(ops="false"), "ops"),
    ],
)
def test_a_bad_argument_is_named(trained, call, cause):
    with pytest.raises(ProfileError, match=cause):
        call(trained)


def test_a_line_without_a_row_is_damage(tmp_path):
    def blank(columns):
        columns[0]["values"][-1] = None

    with pytest.raises(ProfileError, match="damaged: one of its lines"):
        nbprof.load(rewritten(TRAINED, tmp_path, "lines.json", blank))


def test_millions_of_steps_in_one_row_are_selected_without_writing_them_out(tmp_path):
    def stretch(columns):
        next(c for c in columns if c["name"] == "steps")["values"][-1] = 1_000_000

    profile = nbprof.load(rewritten(TRAINED, tmp_path, "steps.json", stretch))
    tracemalloc.start()
    try:
        part = profile.select(steps=slice(1, None))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert part.summary.covers == "steps 1 to 1000001" and peak < 4e6
