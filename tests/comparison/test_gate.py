"""`Comparison.check`, and the same limits on the command line."""

import math

import pytest
import torch
from torch import nn

import nbprof
from nbprof import ProfileError
from nbprof.cli import main
from nbprof.model.summary import Failure
from tests.support.synthetic import NET, make_profile, noisy_runs, scaled, with_stalls


def called(times, seed, **options):
    columns = {"calls": dict.fromkeys(NET, times)}
    return noisy_runs(scaled(NET, times), seed, busy=True, columns=columns, **options)


REGRESSIONS = {
    "5 calls become 8": lambda **o: (called(5, 0, **o), called(8, 1, **o)),
    "a clean 11%": lambda **o: (with_stalls(NET, [], **o), with_stalls(scaled(NET, 1.11), [], **o)),
    "one stall in 20": lambda **o: (with_stalls(NET, [], **o), with_stalls(NET, [7], **o)),
    "kernels": lambda **o: [noisy_runs(NET, 0, gpu=True, speed=s, **o) for s in (1, 1.11)],
}


@pytest.mark.parametrize("pairing", [None, "one sitting"])
@pytest.mark.parametrize("case", REGRESSIONS)
def test_a_regression_fails_and_its_reverse_passes(case, pairing, tmp_path):
    before, after = REGRESSIONS[case](pairing=pairing)
    change = nbprof.compare(before, after)
    assert change.df.status[0] != "same"
    with pytest.raises(AssertionError, match=r"net takes .* time: .* To blame: .*net\.stem \(\+"):
        change.check(time=0.10)
    change.check(time=1.0)
    nbprof.compare(after, before).check(time=0.10, calls=0)

    files = [str(tmp_path / name) for name in "ab"]
    before.save(files[0])
    after.save(files[1])
    assert [main(["compare", *files, "--fail-over", limit]) for limit in ("5%", "10%")] == [1, 1]


def test_a_stall_in_the_baseline_does_not_hide_a_model_that_is_slower():
    before, after = with_stalls(NET, []), with_stalls(scaled(NET, 1.3), [])
    before.runs.loc[
        (before.runs.run == 7) & before.runs.path.isin(["(cell)", "net"]), "cpu_ms"
    ] += 250
    before.df.loc[:1, "cpu_ms"] += 250 / 20
    with pytest.raises(AssertionError, match="net takes"):
        nbprof.compare(before, after).check(time=0.10)


def test_stalls_on_both_sides_pass_only_if_they_took_turns_and_the_quick_runs_agree():
    def change(pairing, tree=NET):
        sides = with_stalls(NET, [2, 9, 15], pairing), with_stalls(tree, [0, 7, 8, 19], pairing)
        return nbprof.compare(*sides)

    change("one sitting").check(time=0.10)
    for doubtful in (change(None), change("one sitting", scaled(NET, 1.2))):
        with pytest.raises(AssertionError, match="net takes"):
            doubtful.check(time=0.10)


def test_a_rise_under_5_percent_fails_a_tighter_limit_only_if_it_is_sure():
    def change(pairing):
        return nbprof.compare(*(with_stalls(scaled(NET, n), [], pairing) for n in (1, 1.04)))

    change(None).check(time=0.02)
    with pytest.raises(AssertionError, match=r"net takes 4\.0% more"):
        change("one sitting").check(time=0.02)


class Scratch(nn.Module):
    def __init__(self, mib):
        super().__init__()
        self.mib = mib

    def forward(self, x):
        torch.empty(self.mib * 2**20, dtype=torch.uint8)
        return x


def compared(old, new, **options):
    x = torch.ones(2, 8)
    return nbprof.compare(lambda: old(x), lambda: new(x), repeat=2, progress=False, **options)


def test_a_higher_peak_fails_only_its_own_limit():
    change = compared(*(nn.Sequential(nn.ReLU(), Scratch(mib)) for mib in (1, 192)), ops=True)
    with pytest.raises(AssertionError, match=r"1\.00 MiB → 192 MiB.* To blame: new\.1 \(\+191 MiB"):
        change.check(peak=0.05)
    change.check(flops=0, calls=0)


def test_an_inserted_layer_is_blamed_for_its_flops_and_its_call():
    old = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    change = compared(old, nn.Sequential(old[0], nn.Linear(8, 8, bias=False), old[1]), ops=True)
    with pytest.raises(AssertionError, match=r"100% more FLOPs.* To blame: new\.1 \(\+256\)"):
        change.check(flops=0)
    with pytest.raises(AssertionError, match=r"more calls .* new\.1 \(0 → 1\)\."):
        change.check(calls=0)
    change.check(flops=1.0, calls=0.5)


def test_a_peak_on_the_gpu_that_rises_from_nothing_fails():
    sides = (make_profile(NET, columns={"cuda_peak_bytes": {"": size}}) for size in (0, 512))
    with pytest.raises(AssertionError, match="takes more CUDA peak memory: 0 → 512 B"):
        nbprof.compare(*sides).check(peak=10)


def test_what_was_not_measured_or_did_not_finish_does_not_pass():
    whole, partial = make_profile(NET), make_profile(NET, failure=Failure("ValueError", ""))
    with pytest.raises(AssertionError, match="ops=True"):
        nbprof.compare(whole, whole).check(time=0.1, flops=0)
    for sides in ((whole, partial), (partial, whole)):
        with pytest.raises(AssertionError, match="ended in ValueError"):
            nbprof.compare(*sides).check(time=0.1)


@pytest.mark.parametrize("limit", [None, -0.1, "10%", math.nan, math.inf, True])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ProfileError, match=r"such as .*0\.10 for 10%"):
        nbprof.compare(make_profile(NET), make_profile(NET)).check(time=limit)
