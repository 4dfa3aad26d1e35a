import socket
import subprocess
import sys

import pytest
import torch

import nbprof
from nbprof import ProfileError
from nbprof.analysis.ranks import mean_of_ranks, stragglers
from nbprof.model import schema
from tests.support.checks import assert_adds_up, rows
from tests.support.synthetic import NET, make_profile, mean_of, noisy_runs

SLOW = NET | {"net/blocks/4/fc": 60.0}


def job(tmp_path, *trees, world_size=None):
    for rank, tree in enumerate(trees):
        if tree:
            profile = make_profile(tree, rank=rank, world_size=world_size or len(trees))
            profile.save(tmp_path / f"rank{rank}.nbprof")
    return tmp_path


def test_a_folder_gives_the_mean_and_each_rank(tmp_path):
    mean = nbprof.load(job(tmp_path, {"net": 1.0, "net/a": 2.0}, {"net": 3.0, "net/b": 8.0}))
    assert_adds_up(mean)
    assert rows(mean).cpu_ms[["net", "net.a", "net.b"]].tolist() == [7.0, 1.0, 4.0]
    assert list(mean.ranks.columns) == list(schema.RANKS)
    nets = mean.ranks[mean.ranks.path == "net"]
    assert (nets["rank"].tolist(), nets.cpu_ms.tolist()) == ([0, 1], [3.0, 11.0])
    assert (mean.summary.rank, mean.summary.world_size, mean.notes) == (None, 2, [])

    mean.save(tmp_path / "mean")
    assert nbprof.load(tmp_path / "mean").ranks.equals(mean.ranks)


def repeated_job(folder, *ranks):
    for rank, runs in enumerate(ranks):
        profiles = [make_profile(tree, rank=rank, page_faults=(10 * rank,)) for tree in runs]
        (mean_of(profiles) if len(runs) > 1 else profiles[0]).save(folder / f"{rank}.nbprof")
    return nbprof.load(folder)


def test_each_repeat_of_a_job_is_the_mean_of_its_ranks(tmp_path):
    first = [{"net": 1.0, "net/a": ms} for ms in (2.0, 4.0, 6.0)]
    mean = repeated_job(tmp_path, first, [{"net": ms} for ms in (3.0, 5.0, 7.0)])
    runs = mean.runs.set_index("path").cpu_ms
    assert (runs["net"].tolist(), runs["net.a"].tolist()) == ([3, 5, 7], [1, 2, 3])
    assert rows(mean).loc["net", ["cpu_ms", "cpu_ms_std"]].tolist() == [5, 2]
    assert mean.df.cuda_ms_std.isna().all() and list(mean.runs) == list(schema.RUNS)
    assert (mean.summary.runs, mean.summary.page_faults, mean.notes) == (3, (5, 5, 5), [])


@pytest.mark.parametrize(("count", "kept"), [(2, "only the first 2 of each"), (1, "none")])
def test_ranks_with_fewer_repeats_are_noted(tmp_path, count, kept):
    mean = repeated_job(tmp_path, [NET] * 3, [NET] * count)
    assert mean.summary.runs == max(mean.runs.run.nunique(), 1) == count
    assert mean.notes == [f"The ranks have different numbers of repeats, so `runs` keeps {kept}."]


def test_two_folders_of_repeats_compare_with_verdicts(tmp_path):
    for seed, (name, tree) in enumerate([("before", NET), ("after", SLOW)]):
        (tmp_path / name).mkdir()
        for rank in range(2):
            noisy_runs(tree, 2 * seed + rank, rank=rank).save(tmp_path / name / f"{rank}.nbprof")
    status = rows(nbprof.compare(tmp_path / "before", tmp_path / "after")).status
    assert status[["net.blocks.4.fc", "net.stem"]].tolist() == ["slower", "same"]


def test_missing_and_damaged_ranks_are_noted(tmp_path):
    job(tmp_path, NET, None, NET, NET, world_size=5)
    (tmp_path / "rank3.nbprof").write_bytes(b"PK\x03\x04")
    mean = nbprof.load(tmp_path)
    assert sorted(set(mean.ranks["rank"])) == [0, 2]
    assert "rank3.nbprof is damaged" in mean.notes[0]
    assert "rank 1, 3, 4 is missing, so the mean covers 2 of 5 ranks" in mean.notes[1]


def test_a_folder_of_csv_files_takes_ranks_from_their_names(tmp_path):
    make_profile(NET).to_csv(tmp_path / "out.rank0.csv")
    make_profile(SLOW).to_csv(tmp_path / "out.rank1.csv")
    assert [finding.path for finding in stragglers(nbprof.load(tmp_path))] == ["net.blocks.4.fc"]


@pytest.mark.parametrize(
    ("summary", "cause"),
    [
        ({"rank": 1, "world_size": 2}, "are both rank 1"),
        ({"rank": 3, "world_size": 4}, "mixes jobs of 2 and 4 ranks"),
        ({}, "is not the profile of a rank"),
    ],
)
def test_a_folder_of_two_jobs_is_refused_and_a_pattern_picks_one(tmp_path, summary, cause):
    make_profile(NET, **summary).save(job(tmp_path, NET, NET) / "other.nbprof")
    with pytest.raises(ProfileError, match=cause):
        nbprof.load(tmp_path)
    assert nbprof.load(tmp_path / "rank*.nbprof").ranks["rank"].nunique() == 2


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(ProfileError, match=r"holds no \.nbprof"):
        nbprof.load(tmp_path)


def test_the_straggler_is_the_rank_that_computes_not_those_that_wait():
    waiting = make_profile(NET | {"net/head": 90.0}, comm_ms={"net/head": 87.5})
    (finding,) = stragglers(mean_of_ranks({0: waiting, 1: waiting, 2: make_profile(SLOW)}))
    assert (finding.path, finding.title) == ("net.blocks.4.fc", "The job waits for rank 2")
    assert finding.saving_ms == pytest.approx(60 - NET["net/blocks/4/fc"])
    assert "wait 87.5 ms in communication" in finding.evidence


def test_a_rank_that_is_slow_throughout_is_named_with_the_rows_common_parent():
    slow = make_profile({key: 2 * ms for key, ms in NET.items()})
    (finding,) = stragglers(mean_of_ranks({0: slow, 1: make_profile(NET)}))
    assert finding.path == "net.blocks" and "rank 0" in finding.title


def test_one_slow_module_is_found_in_a_model_that_dwarfs_it():
    large = NET | {"net/stem": 500.0}
    ranks = {0: make_profile(large), 1: make_profile(large | {"net/head": 50.0})}
    assert [finding.path for finding in stragglers(mean_of_ranks(ranks))] == ["net.head"]


def test_work_outside_the_model_counts_when_the_others_wait_for_it():
    waiting = make_profile(NET | {"net": 200.2}, root_ms=1000, comm_ms={"net": 200})
    (finding,) = stragglers(mean_of_ranks({0: make_profile(NET, root_ms=1500), 1: waiting}))
    assert (finding.path, finding.saving_ms) == (schema.ROOT, pytest.approx(200))
    assert "rank 0" in finding.title


@pytest.mark.parametrize(("others", "usual"), [([10], 10), ([10, 20], 15), ([30, 10, 10], 10)])
def test_a_straggler_is_held_against_the_median_of_the_others(others, usual):
    ranks = {rank: make_profile({"net": ms}) for rank, ms in enumerate([500, *others])}
    (finding,) = stragglers(mean_of_ranks(ranks))
    assert finding.saving_ms == pytest.approx(500 - usual)


def test_even_ranks_a_slow_start_and_a_single_process_have_no_straggler():
    late = make_profile(NET, root_ms=900)
    assert stragglers(mean_of_ranks({0: make_profile(NET), 1: late})) == []
    assert stragglers(make_profile(SLOW)) == []


TRAIN = """
import pathlib, sys, time, torch
import torch.distributed as dist
from torch import nn

class Gate(nn.Module):
    "On rank 1 it sleeps for more than twice the rest of the step, however busy the machine is."
    slept = 0.0

    def forward(self, x):
        if dist.get_rank() == 1:
            start = time.perf_counter()
            time.sleep(0.15 + 2 * (start - Gate.woke))
            Gate.woke = time.perf_counter()
            Gate.slept += Gate.woke - start
        return x

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), Gate(), nn.Linear(16, 16))
if sys.argv[1] == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    from torch.distributed.fsdp import fully_shard
    mesh = dist.init_device_mesh("cpu", (2,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
dist.barrier()
Gate.woke = time.perf_counter()
for _ in range(6):
    optimizer.zero_grad()
    model(torch.ones(4, 16)).sum().backward()
    optimizer.step()
dist.barrier()
if dist.get_rank() == 1:
    pathlib.Path("slept_ms").write_text(str(Gate.slept * 1e3))
dist.destroy_process_group()
"""


@pytest.mark.parametrize(("mode", "gate"), [("ddp", "model.module.1"), ("fsdp", "model.1")])
def test_torchrun_names_the_slow_module_and_its_rank(tmp_path, monkeypatch, mode, gate):
    if mode == "fsdp" and torch.__version__ < "2.6":
        pytest.skip("FSDP2 needs a GPU in torch 2.5")
    (tmp_path / "train.py").write_text(TRAIN)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = f"torch.distributed.run --master-addr 127.0.0.1 --master-port {port}"
    command = f"-m {launcher} --nproc-per-node 2 -m nbprof -o runs --csv out.csv train.py {mode}"
    done = subprocess.run(
        [sys.executable, *command.split()],
        cwd=tmp_path,
        capture_output=True,
        encoding="utf-8",
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("SGD.step") == 1
    assert sorted(p.name for p in tmp_path.glob("runs/*")) == ["rank0.nbprof", "rank1.nbprof"]
    assert sorted(p.name for p in tmp_path.glob("*.csv")) == ["out.rank0.csv", "out.rank1.csv"]

    mean = nbprof.load(tmp_path / "runs")
    assert_adds_up(mean)
    ranks = mean.ranks.set_index(["path", "rank"])
    assert ranks.calls[gate].tolist() == [6, 6]
    slept_ms = float((tmp_path / "slept_ms").read_text())
    assert ranks.cpu_ms[gate, 1] >= slept_ms > 2 * ranks.cpu_ms[gate, 0]
    assert ranks.cpu_comm_ms[schema.ROOT, 0] > slept_ms / 2
    (finding,) = (finding for finding in mean.findings if finding.rule == "straggler")
    assert finding.path == gate and "rank 1" in finding.title
