import numpy as np
import pytest

import nbprof
from tests.support.synthetic import NET, flagged, make_profile, mean_of, noisy_runs

SLOWED = NET | {"net/blocks/4/fc": NET["net/blocks/4/fc"] * 1.3}


def waiting(tree, seed, mean_ms, **options):
    """20 runs in which each row waits for a core for a random time."""
    rng, runs = np.random.default_rng(seed), []
    for _ in range(20):
        waits = {key: rng.exponential(mean_ms) for key in tree}
        times = {key: ms + waits[key] for key, ms in tree.items()}
        runs.append(make_profile(times, preempted_ms=waits, **options))
    return mean_of(runs)


@pytest.mark.parametrize("pairing", [None, "one sitting"])
def test_waits_neither_hide_a_slower_layer_nor_blame_another(pairing):
    change = nbprof.compare(
        *(waiting(t, n, 4, pairing=pairing) for n, t in enumerate((NET, SLOWED)))
    )
    assert flagged(change) == ["net.blocks.4", "net.blocks.4.fc"]
    assert change.df.cpu_ms_before[1] == pytest.approx(sum(NET.values()))
    assert "The CPU times leave that out." in str(change) and "busy machine" in str(change)
    assert "(+1.9%)" in str(change).splitlines()[0]


def test_a_machine_that_became_busy_between_two_sittings_fails_no_check():
    change = nbprof.compare(waiting(NET, 0, 0), waiting(NET, 1, 4))
    assert set(change.df.status) == {"same"}
    change.check(time=0.05)


def test_waits_that_only_one_of_two_sides_in_turn_has_are_its_own_doing():
    change = nbprof.compare(*(waiting(NET, 0, ms, pairing="a") for ms in (0, 4)))
    assert change.df.status[0] == "slower" and "The times include that" in str(change)


def test_waits_stay_in_if_a_side_did_not_measure_them():
    after = waiting(NET, 0, 4)
    assert nbprof.compare(noisy_runs(NET, 0), after).df.cpu_ms_after[0] == after.df.cpu_ms[0]
