import time

import pytest

from nbprof.tuning import runs, search, trial


@pytest.fixture(autouse=True)
def few_runs(monkeypatch):
    monkeypatch.setattr(trial, "_MOST_ROUNDS", 5)
    monkeypatch.setattr(runs, "_MOST_RUNS", 1)
    monkeypatch.setattr(search, "_COMPARED_RUNS", 2)


@pytest.fixture
def cost(monkeypatch):
    """Milliseconds by cause. A timed run takes their sum, whatever the machine does."""
    costs, timed = {"base": 10.0}, runs.Runs._timed

    def planted(self, fn):
        timed(self, fn)
        return sum(costs.values()) * (1 + time.perf_counter_ns() % 7 / 1e4), 0.0

    monkeypatch.setattr(runs.Runs, "_timed", planted)
    return costs
