"""No gate passes what it did not measure, whichever kind of file the profile came from."""

import contextlib
import csv
import io
import itertools
import math

import pytest
import torch
from torch import nn

import nbprof
from nbprof import ProfileError
from nbprof.cli import main
from tests.support.synthetic import NET, make_profile, mean_of

X = torch.ones(2, 8)
LOOSE = 1e9


@pytest.fixture(params=["live", "nbprof", "csv"])
def stored(request, tmp_path):
    """Passes a profile through a kind of file."""
    numbers = itertools.count()

    def through(profile):
        if request.param == "live":
            return profile
        path = tmp_path / f"{next(numbers)}.{request.param}"
        (profile.save if request.param == "nbprof" else profile.to_csv)(path)
        return nbprof.load(path)

    return through


def refused(before, after, cause, **limits):
    with pytest.raises(ProfileError, match=cause) as raised:
        nbprof.compare(before, after).check(**(limits or {"time": LOOSE}))
    assert isinstance(raised.value, AssertionError)


def looped(count, crash=False, **options):
    model = nn.Linear(8, 8)
    with contextlib.suppress(ValueError), nbprof.profile(**options) as p:
        for _ in range(count):
            model(X)
            nbprof.step()
        if crash:
            raise ValueError("a row of the data")
    return p


def test_a_crashed_cell_passes_nothing(stored):
    finished, crashed = stored(looped(3)), stored(looped(1, crash=True))
    nbprof.compare(finished, finished).check(time=0, peak=0, calls=0)
    refused(finished, crashed, "from after cannot pass. It ended in ValueError")
    with pytest.raises(ProfileError, match="ended in ValueError"):
        crashed.check(total="1 GiB")
    assert str(crashed).startswith("Partial profile: ValueError")


@pytest.mark.parametrize("limit", ["time", "peak", "total", "calls"])
def test_steps_that_were_never_reached_pass_nothing(stored, limit):
    unreached = stored(looped(3, steps=slice(50, 60)))
    refused(unreached, unreached, "No module ran", **{limit: LOOSE})


def test_unreached_steps_that_were_stored_as_zero_pass_nothing():
    zero = make_profile(
        {}, root_ms=0, columns={"cpu_alloc_bytes": {"": math.nan}}, covers="no step"
    )
    refused(zero, zero, "what it covers: no step")


def test_steps_that_one_side_reached_only_some_of_do_not_pass():
    long, short = (looped(count, steps=slice(1, 4)) for count in (6, 2))
    refused(long, short, "numbers of steps: 3 before and 1 after")
    nbprof.compare(long, long).check(time=0)


@pytest.mark.parametrize(
    ("batches", "cause"),
    [(2, "in the warm-up and in no run after"), (5, "were 2 in run 1 and 1 in run 2")],
)
def test_an_iterator_that_runs_out_is_told_and_passes_nothing(stored, batches, cause):
    model, loader = nn.Linear(8, 8), iter([X] * batches)

    def train():
        loss = torch.zeros(8)
        for batch in itertools.islice(loader, 2):
            loss = loss + model(batch)

    mean = stored(nbprof.measure(train, repeat=2, progress=False))
    assert cause in str(mean) and cause in str(nbprof.compare(mean, mean))
    refused(mean, mean, cause)

    def anew():
        nonlocal loader
        loader = iter([X] * batches)
        train()

    nbprof.compare(anew, anew, warmup=1, repeat=2, progress=False).check(calls=0)


def test_uneven_runs_that_were_stored_without_a_note_pass_nothing():
    mean = mean_of([make_profile(NET, columns={"calls": {"net": n}}) for n in (4, 0)])
    refused(mean, mean, "calls of net were 4 in run 1 and 0 in run 2")


def test_a_model_that_chooses_its_layers_or_gets_other_shapes_is_told_and_can_pass():
    class Skips(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.ReLU()

        def forward(self, x, skip):
            return x if skip else self.layer(x)

    model, skips, sizes = Skips(), iter([False, True]), iter([1, 2])
    for run, said in (
        (lambda: model(X, next(skips)), "calls of model.layer were 1 in run 1 and 0 in run 2"),
        (lambda: model(X[: next(sizes)], False), "took [1, 8] in run 1 and [2, 8] in run 2"),
    ):
        mean = nbprof.measure(run, warmup=0, repeat=2, progress=False)
        assert said in mean.notes[0]
        nbprof.compare(mean, mean).check(time=0)


def test_code_without_modules_passes_only_if_it_did_something():
    def profiled(work):
        with nbprof.profile() as p:
            work()
        return p

    def in_a_section():
        with torch.profiler.record_function("plain"):
            sum(range(100))

    idle, plain, section = map(profiled, (lambda: None, lambda: X + X, in_a_section))
    refused(idle, idle, "No module ran in it")
    refused(looped(1), plain, "No module ran on both sides")
    for profile in (plain, section):
        nbprof.compare(profile, profile).check(time=0)


def test_a_given_model_that_never_ran_passes_nothing():
    given, other = nn.Linear(8, 8), nn.Linear(8, 8)
    with nbprof.profile(given) as p:
        other(X)
    refused(p, p, "No module ran in it")


@pytest.mark.parametrize(
    ("column", "row", "limit", "cause"),
    [
        ("calls", None, "calls", "no calls for the profile from after"),
        ("cpu_peak_bytes", None, "peak", "no CPU peak memory for the profile from after"),
        ("flops", None, "total", "no CPU total memory for the profile from after.* no CSV"),
        ("cpu_ms", "model", "time", "no CPU time for model"),
        ("calls", "model", "calls", "no calls for model"),
    ],
)
def test_an_emptied_column_or_cell_does_not_pass(tmp_path, column, row, limit, cause):
    profile = looped(1)
    table = list(csv.DictReader(io.StringIO(profile.to_csv())))
    with (tmp_path / "run.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, table[0])
        writer.writeheader()
        writer.writerows(r | {column: ""} if row in (None, r["path"]) else r for r in table)
    refused(profile, tmp_path / "run.csv", cause, **{limit: LOOSE})


def test_a_gpu_figure_that_is_missing_is_not_replaced_by_the_hosts():
    def with_figures(**root):
        columns = {name: {"": value, "net": value} for name, value in root.items()}
        return make_profile(NET, columns=columns | {"cpu_peak_bytes": {"": 8, "net": 8}})

    no_kernels, no_blocks = with_figures(cuda_peak_bytes=512), with_figures(cuda_ms=1)
    refused(no_kernels, no_kernels, "no CUDA time for either", time=LOOSE)
    refused(no_blocks, no_blocks, "no CUDA peak memory for either", peak=LOOSE)
    refused(no_blocks, with_figures(), "no CUDA time for the profile from after", time=LOOSE)
    with pytest.raises(ProfileError, match="no CUDA peak memory"):
        no_blocks.check(peak="1 GiB")


def test_a_job_that_lacks_a_rank_passes_nothing(tmp_path, stored):
    for rank in (0, 2):
        make_profile(NET, rank=rank, world_size=3).save(tmp_path / f"rank{rank}.nbprof")
    job = stored(nbprof.load(tmp_path))
    refused(job, job, "only 2 of the job's 3 ranks")


def test_the_command_exits_with_2_on_the_csv_of_a_crashed_cell(tmp_path, capsys):
    files = [str(tmp_path / name) for name in ("base.csv", "new.csv")]
    looped(3).to_csv(files[0])
    looped(1, crash=True).to_csv(files[1])
    assert main(["compare", *files, "--fail-calls", "0"]) == 2
    assert "ended in ValueError" in capsys.readouterr().err
    assert "a row of the data" not in (tmp_path / "new.csv").read_text()
