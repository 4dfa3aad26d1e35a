"""The advice bench can tell good advice from bad."""

import gc
from dataclasses import replace

import pytest

from tests.benchmarks.advice.cases import CASES
from tests.benchmarks.advice.follow import Outcome, follow, profiled


@pytest.fixture(autouse=True)
def unfrozen():
    yield
    gc.unfreeze()


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        ({}, Outcome.HELPED),
        ({"action": "Keep loss.item()."}, Outcome.NOTHING),
        ({"code": "no_such_name"}, Outcome.HARM),
    ],
)
def test_advice_is_judged_by_what_comes_of_following_it(change, outcome):
    job = CASES["history"].job
    p = profiled(job)
    [finding] = [finding for finding in p.findings if finding.rule == "memory_growth"]
    assert follow(job, p, replace(finding, **change))[0] == outcome
