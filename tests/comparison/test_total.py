"""The total memory in a comparison's headline and limits, and one profile against a budget."""

import math

import pytest
import torch
from torch import nn

import nbprof
from nbprof import ProfileError
from nbprof.cli import main
from tests.support.synthetic import NET, make_profile, mean_of


def grown(device="cpu"):
    """Weights of 256 KiB and of 16 MiB, with equal peaks."""
    small, large = (nn.Embedding(rows, 64, device=device) for rows in (1024, 65536))
    ids = torch.zeros(4, dtype=torch.long, device=device)
    return nbprof.compare(lambda: small(ids), lambda: large(ids), repeat=2, progress=False)


@pytest.fixture(scope="module")
def change():
    return grown()


def test_weights_that_grow_show_in_the_headline_and_fail_only_the_total(change):
    assert "total 257 KiB → 16.0 MiB" in str(change)
    change.check(peak=0)
    with pytest.raises(
        AssertionError, match=r"257 KiB → 16\.0 MiB.* To blame: large \(\+15\.8 MiB"
    ):
        change.check(total=0.05)
    change.check(total=63)
    nbprof.compare(change.after, change.before).check(total=0)


@pytest.mark.simulated_gpu
def test_weights_that_grow_fail_though_the_gpu_holds_both_models(gpu, tmp_path):
    change = grown("cuda")
    assert "CUDA total 257 KiB → 16.0 MiB" in str(change)
    change.before.save(tmp_path / "before.nbprof")
    for compared in (change, nbprof.compare(tmp_path / "before.nbprof", change.after)):
        with pytest.raises(AssertionError, match=r"CUDA total memory: 257 KiB → 16\.0 MiB"):
            compared.check(total=0.05)
    with pytest.raises(AssertionError, match="The CUDA total memory is"):
        change.after.check(total="8 MiB")


def test_one_profile_is_held_to_a_budget_to_the_byte(change):
    total = 16 * 2**20 + 1024 + 32  # The weights, the output and the input.
    change.after.check(total=total, peak="1 KiB", time="1 min")
    with pytest.raises(AssertionError, match=r"1 B over the budget.* rows: large \(16\.0 MiB"):
        change.after.check(total=total - 1)
    with pytest.raises(AssertionError, match=r"CPU peak memory is 1\.00 KiB"):
        change.after.check(peak="1 KB")
    with pytest.raises(ProfileError, match="ops=True"):
        change.after.check(flops=1e12)


def test_budgets_of_time_and_flops():
    profile = make_profile({"net": 1499.5}, columns={"flops": {"": 100, "net": 100}})
    profile.check(time="1.5 s", flops=100)
    with pytest.raises(AssertionError, match=r"(?s)time is 1\.50 s.*FLOPs is 100, which is 1 over"):
        profile.check(time=1499, flops=99)


def test_a_budget_holds_for_the_fullest_run_and_rank(tmp_path):
    runs = [
        make_profile(NET, columns={"cpu_peak_bytes": {"": size}}, rank=rank, world_size=2)
        for rank, size in enumerate((100, 900))
    ]
    for run in runs:
        run.save(tmp_path / f"rank{run.summary.rank}.nbprof")
    for mean in (mean_of(runs), nbprof.load(tmp_path)):
        mean.check(peak=900)
        with pytest.raises(AssertionError, match="is 900 B"):
            mean.check(peak=600)


@pytest.mark.parametrize("budget", [0, -1, 0.05, math.nan, math.inf, True, "10%", "8 GiBs", [1]])
def test_a_bad_budget_is_refused(change, budget):
    with pytest.raises(ProfileError, match="total must be a size"):
        change.after.check(total=budget)


def test_no_budget_and_a_budget_for_a_comparison_are_refused(change):
    with pytest.raises(ProfileError, match="no budget"):
        change.after.check()
    with pytest.raises(ProfileError, match=r"\.after\.check\(total='8 GiB'\)"):
        change.check(total="8 GiB")


def test_the_command_line_has_both(change, tmp_path):
    before, after = (str(tmp_path / name) for name in "ab")
    change.before.save(before)
    change.after.save(after)
    assert main(["compare", before, after, "--fail-total", "5%"]) == 1
    assert main(["compare", after, before, "--fail-total", "5%"]) == 0
    assert [main(["show", file, "--fail-total", "8MiB"]) for file in (before, after)] == [0, 1]


def test_a_script_is_held_to_a_budget_that_is_read_before_it_runs(tmp_path, capsys):
    script = tmp_path / "train.py"
    script.write_text("import torch\nprint('ran')\ntorch.nn.Linear(512, 512)(torch.ones(512))")
    assert main(["--fail-total", "5%", str(script)]) == 2 and not capsys.readouterr().out
    script.write_text("import torch\nnet = torch.nn.Linear(512, 512)\nnet(torch.ones(512))")
    codes = [main(["--quiet", "--fail-total", size, str(script)]) for size in ("2MiB", "1MiB")]
    assert codes == [0, 1]
