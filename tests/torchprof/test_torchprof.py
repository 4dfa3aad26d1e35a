import time

import pytest
import torch
import torchvision
from torch import nn

import nbprof
import nbprof.torchprof as torchprof

IMAGE = torch.ones(1, 3, 64, 64)


@pytest.fixture(scope="module")
def alexnet():
    return torchvision.models.alexnet(num_classes=10).eval()


def table(text):
    heading, rule, *lines = text.splitlines()
    assert set(rule) == set("-|")
    keys = [cell.strip() for cell in heading.split("|")]
    return [dict(zip(keys, map(str.rstrip, line.split(" | ")), strict=True)) for line in lines]


class Nap(nn.Module):
    def forward(self, x):
        time.sleep(0.02)
        return x


class Borrower(nn.Module):
    def forward(self, x, borrowed):
        return borrowed(x)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        shared = nn.ReLU()
        self.left = nn.Sequential(nn.Linear(4, 4), shared)
        self.right = nn.Sequential(shared, nn.Linear(4, 4))
        self.unused = nn.Linear(4, 4)
        self.owner = nn.Sequential(Nap())
        self.borrower = Borrower()

    def forward(self, x):
        x = self.left(x) + self.right(self.right(x))
        return self.borrower(x, self.owner[0])


def test_latencies_are_listed_in_tree_order_and_printed_as_a_tree(alexnet):
    observer = torchprof.LatencyObserver(alexnet)
    latencies = observer.measure_latency(IMAGE)
    assert len(latencies) == 24
    assert [path for path, _ in latencies[:3]] == [
        ["AlexNet"],
        ["AlexNet", "features"],
        ["AlexNet", "features", "0"],
    ]
    assert all(cpu > 0 and cuda == 0 for _, (cpu, cuda) in latencies)
    assert latencies[0][1][0] == pytest.approx(1e3 * observer.result.df.cpu_ms[1])

    lines = table(str(observer))
    assert list(lines[0]) == ["Module", "CPU Time", "CUDA Time"]
    assert [lines[n]["Module"] for n in (0, 1, 2, 14, 16, 23)] == [
        "AlexNet",
        "├── features",
        "│  ├── 0",
        "│  └── 12",
        "└── classifier",
        "   └── 6",
    ]


def test_a_model_with_branches_runs_once_and_no_child_exceeds_its_parent():
    model, runs = Branches(), []
    model.left[0].register_forward_hook(lambda *_: runs.append(1))
    latencies = torchprof.LatencyObserver(model).measure_latency(torch.ones(4))
    cpu = {tuple(path): us for path, (us, _) in latencies}
    assert runs == [1]
    assert all(us <= cpu[path[:-1]] for path, us in cpu.items() if len(path) > 1)
    assert cpu["Branches", "unused"] == 0
    assert cpu["Branches", "owner", "0"] >= 20_000


def test_a_shared_module_counts_its_calls_in_each_place():
    with torchprof.Profile(Branches()) as prof:
        prof(torch.ones(4))
    _, events = prof.raw()
    assert (len(events["Branches", "left", "1"]), len(events["Branches", "right", "0"])) == (1, 2)


def test_raw_has_each_leafs_operators_for_each_call(alexnet):
    with torchprof.Profile(alexnet, profile_memory=True) as prof:
        assert prof.raw() is None and "unfinished" in str(prof)
        alexnet(IMAGE)
        alexnet(IMAGE).sum().backward()
    traces, events = prof.raw()
    assert traces[2] == (("AlexNet", "features", "0"), True, alexnet.features[0])
    assert [len(events[trace.path]) for trace in traces] == [2 * trace.leaf for trace in traces]

    call = events[traces[2].path][1]
    assert call[0].name == "aten::conv2d" and call[1].cpu_parent is call[0]
    assert call[0].cpu_time_total == pytest.approx(call.self_cpu_time_total)
    assert call[0].cpu_memory_usage == 64 * 15 * 15 * 4
    assert "aten::conv2d" in call.key_averages().table(sort_by="cpu_time_total")
    assert "Self CPU Mem" in str(call)

    first = table(prof.display())[2]
    columns = ["Self CPU total", "CPU total", "Self CPU Mem", "CPU Mem", "Number of Calls"]
    assert list(first) == ["Module", *columns]
    assert (first["Module"], first["CPU Mem"]) == ("│├── 0", "112.50 Kb")
    assert first["Number of Calls"] == "2"
    operator = table(prof.display(show_events=True))[3]
    assert (operator["Module"], operator["Number of Calls"]) == ("││├── aten::conv2d", "2")


def test_paths_choose_the_modules(alexnet):
    paths = [("AlexNet", "features", "3"), ("AlexNet", "classifier")]
    with torchprof.Profile(alexnet, paths=paths) as prof:
        alexnet(IMAGE)
    _, events = prof.raw()
    assert list(events) == paths
    assert [event.name for event in events[paths[1]][0]].count("aten::linear") == 3
    lines = table(str(prof))
    assert list(lines[0]) == ["Module", "Self CPU total", "CPU total", "Number of Calls"]
    assert [line["Module"] for line in lines if line["CPU total"]] == ["│├── 3", "└── classifier"]


def test_a_path_that_names_nothing_is_a_warning():
    with pytest.warns(UserWarning, match="No module"), torchprof.Profile(Nap(), paths=[("fc",)]):
        pass


def test_a_disabled_profile_starts_nothing():
    with torchprof.Profile(Nap(), enabled=False) as prof, nbprof.profile():
        assert prof(3) == 3
    assert prof.raw() is None


def test_an_error_passes_through_and_leaves_the_table(alexnet):
    with pytest.raises(RuntimeError, match="channels"), torchprof.Profile(alexnet) as prof:
        alexnet(IMAGE[:, :2])
    assert [line["Number of Calls"] for line in table(str(prof))[:4]] == ["1", "1", "1", "0"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("interface", [torchprof.Profile, torchprof.LatencyObserver])
def test_use_cuda_without_a_gpu_is_an_error(interface):
    with pytest.raises(nbprof.ProfileError, match="use_cuda=True needs a GPU"):
        interface(Nap(), use_cuda=True)
