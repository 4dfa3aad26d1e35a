"""Kineto traces in, and Chrome traces out."""

import gzip
import json
import pickle

import pytest
import torch

import nbprof
from tests.support.checks import assert_adds_up, rows
from tests.support.models import calls, mlp, noted
from tests.support.traces import ENGINE, Builder, assert_matches, recorded, training_step


def microseconds(profile, column):
    return (rows(profile)[column] * 1e3).round(3).to_dict()


@pytest.mark.parametrize(("path", "expected"), recorded())
def test_recorded_traces_match_their_reference_figures(path, expected):
    p = nbprof.load(path)
    assert_adds_up(p)
    assert_matches(p, expected)
    assert p.ops.cuda_ms.sum() == pytest.approx(p.df.cuda_ms[0])
    assert noted(p, "with_stack=True") == (expected["nn_module_events"] == 0)
    by_type = p.by_type().set_index("type")
    for entry in expected.get("top_module_classes", ()):
        found = by_type.loc[entry["class"]]
        assert found.calls == entry["calls"]
        assert found.cuda_fwd_ms * 1e3 == pytest.approx(entry["device_time_us"], rel=1e-4)


def test_kernels_go_to_the_module_that_launched_them_or_made_their_node(tmp_path):
    p = training_step().load(tmp_path)
    assert_adds_up(p)
    paths = ["(cell)", "Net", "Net.Linear_0", "Net.Linear_1", "SGD.step", "(unattributed)"]
    assert microseconds(p, "cuda_fwd_ms") == dict(zip(paths, [78, 70, 40, 30, 3, 5], strict=True))
    assert microseconds(p, "cuda_bwd_ms") == dict(zip(paths, [20, 20, 11, 9, 0, 0], strict=True))
    assert p.df.type.tolist()[1:4] == ["Net", "Linear", "Linear"]
    assert noted(p, "no launch call")
    # Streams overlap for 20 µs, and the main thread waits while the engine's works.
    assert p.summary.gpu_busy_ms == {"cuda:0": 0.067, "cuda:1": 0.011}
    assert p.df.cpu_ms[0] == pytest.approx(p.summary.wall_ms)
    assert microseconds(p, "cpu_bwd_ms")["Net.Linear_1"] == 60
    assert rows(p).cuda_held_bytes[paths[:4]].tolist() == [2560, 2560, 512, 2048]
    assert p.df.params.isna().all()


def test_a_graph_launch_gives_all_its_kernels_to_the_range_around_it(tmp_path):
    trace = Builder()
    trace.module("Graph_0", 0, 10)
    trace.kernel(2, 100, 4, call="cudaGraphLaunch")
    trace.events.append(trace.events[-1] | {"ts": trace.events[-1]["ts"] + 10})
    trace.span("cpu_op", "aten::add", 20, 5, **{"External id": 1, "correlation": 1})
    assert microseconds(trace.load(tmp_path), "cuda_self_ms") == {"(cell)": 0, "Graph": 8}


def test_recomputation_in_a_trace_is_backward_time_and_no_call(tmp_path):
    trace = Builder()
    trace.module("Net_0", 0, 50)
    trace.op("CheckpointFunction", 5, 40, seq=0)
    trace.module("Block_0", 10, 30)
    trace.node("CheckpointFunctionBackward", 100, 100, seq=0)
    trace.module("Block_0", 110, 30, ENGINE)
    trace.op("aten::mm", 115, 10, seq=0, tid=ENGINE)
    trace.op("aten::mm", 126, 10, seq=1, tid=ENGINE)
    trace.kernel(120, 300, 6, ENGINE)
    trace.node("MmBackward0", 150, 10, seq=1, forward=2)
    trace.node("MmBackward0", 160, 10, seq=0, forward=2)
    trace.kernel(165, 310, 9, ENGINE)
    p = trace.load(tmp_path)
    assert calls(p) == {"Net": 1, "Net.Block": 1}
    assert microseconds(p, "cuda_bwd_ms")["Net.Block"] == 15


def test_the_format_of_2021(tmp_path):
    trace = Builder()
    trace.span("Operator", "ProfilerStep#3", 0, 100, "100")
    trace.span("Operator", "aten::mm", 5, 10, "100", **{"Sequence number": 1, "Fwd thread id": 0})
    trace.span(
        "Operator", "MmBackward", 50, 10, "101", **{"Sequence number": 1, "Fwd thread id": 1}
    )
    trace.span("Runtime", "cudaLaunchKernel", 52, 2, "101", correlation=9)
    trace.span("Kernel", "gemm", 70, 4, "stream 7", correlation=9)
    trace.memory(7, 512, None)
    p = trace.load(tmp_path)
    step = rows(p).loc["ProfilerStep"]
    assert (step.kind, step.cuda_bwd_ms, step.cuda_alloc_bytes) == ("section", 0.004, 512)
    assert p.df.cuda_at_peak_bytes.isna().all() and noted(p, "no memory addresses")


def test_a_trace_of_this_torch_agrees_with_the_live_profile(tmp_path):
    model, x = mlp(), torch.ones(4, 8)
    with nbprof.profile() as live:
        model(x).sum().backward()
    model.zero_grad()
    with torch.profiler.profile(with_stack=True, profile_memory=True) as theirs:
        model(x).sum().backward()
    theirs.export_chrome_trace(str(tmp_path / "trace.json"))
    loaded = nbprof.load(tmp_path / "trace.json")
    assert_adds_up(loaded)
    same = ["type", "calls", "cpu_alloc_bytes", "cpu_peak_bytes", "cpu_held_bytes"]
    assert loaded.df[same][1:].equals(live.df[same][1:])
    assert (loaded.df.cpu_bwd_ms > 0).all()


def test_only_devices_and_rank_are_taken_from_the_metadata(tmp_path):
    gpu = {"id": 0, "name": "Test GPU", "totalGlobalMem": 1024, "token": "hunter2"}
    job = {"rank": 1, "world_size": 2, "token": "hunter2"}
    p = training_step().load(
        tmp_path, env={"KEY": "hunter2"}, deviceProperties=[gpu], distributedInfo=job
    )
    assert p.env["devices"] == [{"device": "cuda:0", "name": "Test GPU", "memory_bytes": 1024}]
    assert p.summary.rank == 1
    assert b"hunter2" not in pickle.dumps(p)


GOOD = json.dumps({"traceEvents": training_step().events}).encode()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (GOOD[:-40], "truncated"),
        (gzip.compress(GOOD)[:-40], "truncated"),
        (gzip.compress(GOOD)[:-8] + bytes(8), "damaged"),
        (GOOD.replace(b"},", b"}", 1), "not valid JSON"),
        (b'{"cells": []}', "not a torch.profiler trace"),
        (b'{"traceEvents": []}', "not a torch.profiler trace"),
        (b'{"traceEvents": [{"ts": {}}]}', "not a torch.profiler trace"),
        (b"[1, 2]", "not a .*torch.profiler trace"),
        (GOOD.replace(b'"Bytes": 512', b'"Bytes": 1' + b"0" * 19), "out of range"),
        (GOOD.replace(b'"dur": 100', b'"dur": 1e308'), "out of range"),
        (GOOD.replace(b'"ts": 5000000000.0', b'"ts": "nan"'), "out of range"),
        (GOOD.replace(b'"ts": 5000000000.0', b'"ts": 9e15'), "out of range"),
        (gzip.compress(b"{" + b" " * 100_000), "limit of 48.8 KiB"),
        (GOOD + b" " * 100_000, "limit of 48.8 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_an_error_that_names_the_cause(data, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("NBPROF_MAX_TRACE_BYTES", "50000")
    path = tmp_path / ("trace.json.gz" if data[:1] == b"\x1f" else "trace.json")
    path.write_bytes(data)
    with pytest.raises(nbprof.ProfileError, match=cause):
        nbprof.load(path)


def test_a_name_that_is_not_utf8_does_not_stop_the_import(tmp_path):
    (tmp_path / "trace.json").write_bytes(GOOD.replace(b"gemm", b"ge\xffm"))
    assert "ge�m" in set(nbprof.load(tmp_path / "trace.json").ops.op)


def test_the_export_has_module_named_spans_that_nest_on_every_track(tmp_path):
    trace = training_step()
    trace.kernel(22, 1030, 40)  # It overlaps the first on their stream.
    trace.load(tmp_path).to_chrome_trace(tmp_path / "out.json")
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    spans = [e for e in events if e["ph"] == "X"]
    assert {"Net", "Net.Linear_0", "SGD.step"} <= {e["name"] for e in spans}
    assert sum(e["dur"] for e in spans if e["pid"] == 2) == 138
    for a in spans:
        for b in spans:
            crosses = a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"]
            assert not (crosses and a["tid"] == b["tid"])


def test_the_overlapping_ranges_of_tasks_share_a_row(tmp_path):
    trace = Builder()
    for start in range(0, 10_000, 10):
        trace.span("user_annotation", "request", start, 25)
    p = trace.load(tmp_path)
    assert_adds_up(p)
    assert dict(zip(p.df.path, p.df.calls, strict=True)) == {"(cell)": 1, "request": 1000}


@pytest.mark.parametrize(
    ("category", "name"), [("mtia_ccp_events", "MTIA"), ("hpu_op", "HPU"), ("npu_task", "NPU")]
)
def test_the_work_of_a_device_that_is_not_read_is_named_and_counted(tmp_path, category, name):
    trace = Builder()
    trace.module("Net_0", 0, 100_000)
    trace.span("mtia_runtime" if name == "MTIA" else "my_own", "launch", 5, 2)
    for start in (10, 5_000):
        trace.span(category, "job", start, 1_500)
        trace.events[-1]["pid"] = 0
    p = trace.load(tmp_path)
    assert f"The work of {name} is left out: 2 device events, 3.00 ms in all." in " ".join(p.notes)
    assert f"{name} not measured" in str(p) and "no GPU kernels" not in " ".join(p.notes)
    assert p.df.cuda_ms.isna().all()


def test_an_xpus_driver_calls_inside_its_runtimes_count_once(tmp_path):
    trace = Builder()
    trace.module("Net_0", 0, 100)
    trace.kernel(None, 30, 40)
    trace.span("xpu_runtime", "urEnqueueKernelLaunch", 10, 8, correlation=1)
    trace.span("xpu_driver", "zeCommandListAppendLaunchKernel", 12, 4, correlation=1)
    trace.span("xpu_runtime", "urEventWait", 20, 55, correlation=2)
    trace.span("xpu_driver", "zeEventHostSynchronize", 21, 52, correlation=3)
    trace.memory(5, 512, 0xA000)
    trace.events[-1]["args"]["Device Type"] = 12
    p = trace.load(tmp_path, deviceProperties=[{"id": 0, "name": "Arc"}])
    assert p.df.loc[1, ["cuda_ms", "cuda_peak_bytes"]].tolist() == [0.04, 512]
    assert p.details.loc[1, ["launches", "syncs", "sync_ms"]].tolist() == [1, 1, 0.055]
    assert p.env["devices"][0]["device"] == "xpu:0" and "XPU busy" in str(p)
