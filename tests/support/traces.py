"""Small Kineto traces that tests build, and the recorded ones where they are to be had."""

import json
from pathlib import Path

import pytest

import nbprof

RECORDED = Path(__file__).resolve().parents[3] / "shared" / "traces"
MAIN, ENGINE = 100, 101


def recorded():
    """Parameters of each recorded trace's path and reference figures, or one that skips."""
    if not (RECORDED / "expected.json").exists():
        reason = "the recorded GPU traces are not in ../shared/traces"
        return [pytest.param(None, None, marks=pytest.mark.skip(reason=reason))]
    expected = json.loads((RECORDED / "expected.json").read_text())["traces"]
    return [pytest.param(RECORDED / name, expected[name], id=name) for name in expected]


def assert_matches(profile, expected):
    root = profile.df.iloc[0]
    assert root.cuda_ms * 1e3 == pytest.approx(expected["device_time_us"], rel=1e-4)
    if "device_time_in_backward_us" in expected:
        assert root.cuda_bwd_ms * 1e3 == pytest.approx(
            expected["device_time_in_backward_us"], rel=1e-4
        )
    busy = sum(profile.summary.gpu_busy_ms.values())
    assert busy * 1e3 == pytest.approx(expected["device_busy_union_us"], rel=1e-4)
    assert profile.details.launches[0] == expected["device_events"]
    lost = profile.df.cuda_fwd_ms[profile.df.kind == "unattributed"].sum()
    unlaunched = expected["device_time_us"] - expected["device_time_with_launch_us"]
    assert lost * 1e3 == pytest.approx(unlaunched, abs=0.01)


class Builder:
    """Collects events. Times are microseconds."""

    def __init__(self):
        self.events = []
        self._correlation = 0

    def span(self, cat, name, start, length, tid=MAIN, **args):
        event = {"ph": "X", "cat": cat, "name": name, "pid": MAIN, "tid": tid}
        self.events.append(event | {"ts": 5e9 + start, "dur": length, "args": args})

    def module(self, name, start, length, tid=MAIN):
        self.span("python_function", f"nn.Module: {name}", start, length, tid)

    def op(self, name, start, length, seq=None, tid=MAIN):
        args = {} if seq is None else {"Sequence number": seq, "Fwd thread id": 0}
        self.span("cpu_op", name, start, length, tid, **args)

    def node(self, name, start, length, seq=None, forward=1):
        args = {} if seq is None else {"Sequence number": seq, "Fwd thread id": forward}
        self.span(
            "cpu_op", f"autograd::engine::evaluate_function: {name}", start, length, ENGINE, **args
        )

    def kernel(
        self,
        launch,
        start,
        length,
        tid=MAIN,
        name="gemm",
        device=0,
        stream=7,
        call="cudaLaunchKernel",
    ):
        """`launch` is the time of the launch call, or `None` for none; `start` likewise."""
        self._correlation += 1
        if launch is not None:
            self.span("cuda_runtime", call, launch, 1, tid, correlation=self._correlation)
        if start is not None:
            args = {"correlation": self._correlation, "device": device, "stream": stream}
            self.span("kernel", name, start, length, stream, **args)
            self.events[-1]["pid"] = device

    def memory(self, time, size, address, tid=MAIN):
        args = {"Bytes": size, "Addr": address, "Device Type": 1, "Device Id": 0}
        event = {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", "pid": MAIN}
        self.events.append(event | {"tid": tid, "ts": 5e9 + time, "args": args})

    def write(self, folder, **metadata):
        path = folder / "trace.json"
        path.write_text(json.dumps({"schemaVersion": 1, **metadata, "traceEvents": self.events}))
        return path

    def load(self, folder, **metadata):
        return nbprof.load(self.write(folder, **metadata))


def training_step():
    """Two layers, whose kernels all run long after the modules that launched them."""
    trace = Builder()
    trace.module("Net_0", 0, 100)
    trace.module("Linear_0", 10, 30)
    trace.op("aten::addmm", 12, 20, seq=5)
    trace.kernel(20, 1000, 40)
    trace.memory(15, 512, 0xA000)
    trace.module("Linear_1", 50, 40)
    trace.op("aten::view", 45, 2, seq=6)  # It sees number 6, but the next operator uses it.
    trace.op("aten::addmm", 55, 20, seq=6)
    trace.kernel(60, 1020, 30, stream=8)
    trace.memory(58, 2048, 0xB000)
    trace.node("AddmmBackward0", 200, 50, seq=6)
    trace.kernel(210, 1100, 7, ENGINE)
    trace.memory(240, -2048, 0xB000, ENGINE)
    trace.node("torch::autograd::AccumulateGrad", 250, 10)
    trace.kernel(255, 1110, 2, ENGINE)
    trace.node("AddmmBackward0", 260, 40, seq=5)
    trace.kernel(270, 1120, 11, ENGINE, device=1)
    trace.span("user_annotation", "Optimizer.step#SGD.step", 400, 50)
    trace.kernel(410, 1200, 3)
    trace.span("gpu_user_annotation", "Optimizer.step#SGD.step", 1200, 3, 7)
    trace.kernel(None, 1, 5)
    return trace
