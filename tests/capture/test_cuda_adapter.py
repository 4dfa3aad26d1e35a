"""The live CUDA path, fed with stand-ins for Kineto's events, so that it runs with no GPU."""

import gzip
import json
import threading
import time
from collections import Counter

import pytest
import torch

import nbprof
from nbprof.attribution.recording import Recording
from nbprof.attribution.rows import RowTree
from nbprof.attribution.table import Table
from nbprof.attribution.totals import Totals
from nbprof.capture import calibration, devices, torch_state
from nbprof.capture.kineto import control
from nbprof.capture.kineto.adapter import Adapter
from nbprof.capture.modules import structure
from nbprof.capture.threads import Threads
from nbprof.summary import Summary
from tests.capture import stand_ins
from tests.support.checks import assert_adds_up, rows
from tests.support.models import Does, mlp, noted
from tests.support.traces import ENGINE, Builder, recorded

INTERFACES = [stand_ins.Event211, stand_ins.Event214]


@pytest.fixture
def stand_in_classes(monkeypatch):
    for name in ("TreeEvent", "Allocation", "Operator"):
        monkeypatch.setattr(control, name, getattr(stand_ins, name))


@pytest.mark.parametrize(("path", "expected"), recorded())
def test_recorded_traces_as_in_memory_events(path, expected, stand_in_classes):
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    # The trace of 2021 is older than both interfaces.
    renamed = {
        "Kernel": "kernel",
        "Memcpy": "gpu_memcpy",
        "Memset": "gpu_memset",
        "Runtime": "cuda_runtime",
    }
    for event in events:
        if event.get("cat") in renamed:
            event.update(cat=renamed[event["cat"]], tid=int(str(event["tid"]).split()[-1]))
    main = Counter(e["tid"] for e in events if e.get("cat") == "cuda_runtime").most_common()[-1][0]
    for interface in INTERFACES:
        result = stand_ins.Result(events, interface, main)
        threads, totals = Threads(), Totals(RowTree())
        threads.of(main)
        recording = Recording(0, result.end)
        Adapter(threads, 1, ops=False, gpu=True).fill(recording, result, 0, threaded=True)
        totals.add(recording)
        summary = Summary()
        p = nbprof.Profile(**Table(totals, summary).frames(has_params=False), summary=summary)
        assert_adds_up(p)
        assert p.df.cuda_ms[0] * 1e3 == pytest.approx(expected["device_time_us"])
        assert p.df.cuda_bwd_ms[0] * 1e3 == pytest.approx(
            expected.get("device_time_in_backward_us", 0)
        )
        assert p.details.launches[0] == expected["device_events"]
        assert (recording.kernels["thread"] >= 0).sum() == expected["device_events_with_launch"]
        assert sum(summary.gpu_busy_ms.values()) * 1e3 == pytest.approx(
            expected["device_busy_union_us"], rel=1e-4
        )
        assert len(recording.memory) == (0 if "2021" in path.name else expected["memory_events"])


class PretendGpu(Builder):
    """Takes Kineto's place in a real capture, and reports the events that the model plants."""

    def __init__(self, interface):
        super().__init__()
        self.interface, self.running, self.log = interface, False, []
        self.main, self.zero = threading.get_native_id(), time.time_ns()

    def now(self):
        """Microseconds, well apart from anything else that happens."""
        time.sleep(0.001)
        moment = (time.time_ns() - self.zero) / 1e3
        time.sleep(0.001)
        return moment

    def launch(self, length, tid=None, **options):
        moment = self.now()
        self.kernel(moment, length and moment + 5, length, tid or self.main, **options)

    def start(self):
        self.running = True
        self.log.append("start")
        self.events.clear()
        self.span("overhead", "Activity Buffer Request", 0, 0, self.main)

    def stop(self):
        self.running = False
        self.log.append("stop")
        result = stand_ins.Result(self.events, self.interface, self.main)
        for flat, node in zip(result.events(), result.experimental_event_tree(), strict=True):
            flat.start += self.zero
            node.values["start_time_ns"] += self.zero
            node.values["end_time_ns"] += self.zero
        return result


@pytest.fixture(params=INTERFACES)
def gpu(request, monkeypatch, stand_in_classes):
    pretend = PretendGpu(request.param)
    monkeypatch.setattr(control, "can_time_kernels", lambda: True)
    monkeypatch.setattr(control, "Kineto", lambda **options: pretend)
    monkeypatch.setattr(calibration, "warm_up", lambda gpu: 1)
    monkeypatch.setattr(devices, "used_gpus", lambda: [0, 1])
    monkeypatch.setattr(devices, "environment", dict)
    monkeypatch.setattr(torch.cuda, "synchronize", pretend.log.append)
    return pretend


def test_a_capture_gives_kernels_and_memory_to_modules(gpu):
    made = {}

    def forward(self, x):
        gpu.launch(40)
        gpu.memory(gpu.now(), 1024, 0xA000, gpu.main)
        made["seq"] = torch_state.next_seq()
        return x * 2

    def syncing(self, x):
        gpu.launch(8, device=1, name="reduce")
        gpu.span("cuda_runtime", "cudaStreamSynchronize", gpu.now(), 30, gpu.main)
        return x

    def on_the_engines_thread(grad):
        gpu.node("MulBackward0", gpu.now(), 10, seq=made["seq"])
        gpu.launch(25, ENGINE)  # In the engine's work after the node, as when it adds gradients.

    model = torch.nn.Sequential(Does(forward), Does(syncing))
    x = torch.ones(2, requires_grad=True)
    x.register_hook(on_the_engines_thread)
    with nbprof.profile() as p:
        model(x).sum().backward()
    assert gpu.log == [0, 1, "start", 0, 1, "stop"]
    assert_adds_up(p)
    assert p.df.cuda_fwd_ms.tolist() == pytest.approx([0.048, 0.048, 0.04, 0.008])
    assert p.df.cuda_bwd_ms.tolist() == pytest.approx([0.025, 0.025, 0.025, 0])
    assert p.df.cuda_held_bytes.tolist() == [1024, 1024, 1024, 0]
    assert p.df.cpu_ms[0] == pytest.approx(p.summary.wall_ms)
    assert p.details.syncs.tolist() == [1, 1, 0, 1]
    assert p.summary.gpu_busy_ms == pytest.approx({"cuda:0": 0.065, "cuda:1": 0.008})
    assert p.ops[["path", "op"]].to_numpy().tolist()[-1] == ["model.1", "reduce"]


def test_the_gpus_peak_counts_the_release_of_older_tensors(gpu):
    def forward(self):
        gpu.launch(1)
        for size, address in ((-4096, 0xA000), (5120, 0xB000)):
            gpu.memory(gpu.now(), size, address, gpu.main)

    model = Does(forward)
    with nbprof.profile() as p:
        model()
    assert rows(p).loc["model", ["cuda_freed_bytes", "cuda_peak_bytes"]].tolist() == [4096, 1024]


def test_lost_kernels_make_the_figures_missing(gpu):
    model = Does(lambda self: (gpu.launch(5), gpu.launch(None)))
    with nbprof.profile() as p:
        model()
    assert p.df.cuda_ms.isna().all() and p.ops.empty
    assert "cuda" not in set(p.timeline.device)
    assert noted(p, "never reported")


def test_launches_that_a_graph_captured_are_not_lost(gpu):
    def forward(self):
        gpu.launch(None, call="cudaStreamBeginCapture")
        gpu.launch(None)
        gpu.launch(None, call="cudaStreamEndCapture")
        gpu.launch(5, call="cudaGraphLaunch")

    model = Does(forward)
    with nbprof.profile() as p:
        model()
    assert rows(p).cuda_ms["model"] == 0.005


@pytest.mark.parametrize(
    ("device", "note"), [("cuda", "no kernel was reported"), ("mps", "on MPS"), ("xpu", "on XPU")]
)
def test_a_model_on_a_device_that_reports_nothing(device, note, gpu, monkeypatch):
    monkeypatch.setattr(structure, "_sizes", lambda parameters: ((1, 1, 4, device),))
    with nbprof.profile() as p:
        mlp()(torch.ones(8))
    assert p.df.cuda_ms.isna().all()
    assert noted(p, note)
