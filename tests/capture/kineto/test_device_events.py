"""Kineto's flat events as real GPUs name them. Their attribution is tested on the simulated GPU."""

import gzip
import json
from types import SimpleNamespace

import pytest

from nbprof.attribution.recording import UNKNOWN, Names, Recording
from nbprof.capture.backend.kineto import gpu_blocks
from nbprof.capture.backend.kineto.control import Throwaways
from nbprof.capture.backend.kineto.device_work import DeviceWork
from nbprof.capture.backend.kineto.flat_events import FlatEvents
from nbprof.capture.clock import CellClock
from nbprof.capture.threads import Threads
from tests.support.traces import recorded

ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset", "gpu_user_annotation", "cuda_sync")
LISTED = (*ON_DEVICE, "cpu_op", "cuda_runtime", "cuda_driver", "overhead", "user_annotation")


def flat(event, with_category):
    """A trace's event as `_KinetoEvent` gives it. Before torch 2.12 that has no category."""
    start = round(event["ts"] * 1e3)
    answers = {
        "name": event["name"],
        "start_ns": start,
        "end_ns": start + round(event["dur"] * 1e3),
        "device_type": SimpleNamespace(name="CUDA" if event["cat"] in ON_DEVICE else "CPU"),
        "device_index": event["pid"],
        "device_resource_id": event["tid"],
        "start_thread_id": 1,
        "fwd_thread_id": 0,
        "correlation_id": event.get("args", {}).get("correlation", 0),
        "is_user_annotation": "user_annotation" in event["cat"],
    } | ({"activity_type": event["cat"]} if with_category else {})
    return SimpleNamespace(**{name: lambda v=value: v for name, value in answers.items()})


@pytest.mark.parametrize(("path", "expected"), recorded())
def test_recorded_traces_as_flat_events(path, expected):
    if "v100" in path.name:
        pytest.skip("it is older than any torch that nbprof runs on")
    text = gzip.decompress(path.read_bytes())
    raw = json.loads(text)["traceEvents"]
    blocks = [e for e in raw if e.get("name") == "[memory]" and e["args"]["Device Type"]]
    saved = SimpleNamespace(save=lambda name: open(name, "wb").write(text))  # noqa: SIM115
    assert gpu_blocks.read(saved)[2::5] == [event["args"]["Bytes"] for event in blocks]

    raw = [event for event in raw if event.get("cat") in LISTED and event["ph"] == "X"]
    for with_category in (False, True):
        names, recording = Names(), Recording(0, 0)
        found = FlatEvents((flat(event, with_category) for event in raw), names).of_devices
        DeviceWork(Threads()).fill(recording, found, names, Throwaways(), CellClock())
        kernels, syncs = recording.kernels, recording.syncs
        assert len(kernels) == expected["device_events"]
        time_us = (kernels["end"] - kernels["start"]).sum() / 1e3
        assert time_us == pytest.approx(expected["device_time_us"])
        assert (kernels["thread"] != UNKNOWN).sum() == expected["device_events_with_launch"]
        if "cudagraphs" in path.name:
            assert (syncs["end"] - syncs["start"]).sum() / 1e6 == pytest.approx(919.4, abs=0.1)
