"""The roofline: exactly on traces with known times, and live."""

import dataclasses
import math
import pickle
import time

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import nbprof
from nbprof import ProfileError
from nbprof.capture import limits as benchmark
from tests.support.models import Does, mlp
from tests.support.shaped_trace import BANDWIDTH, PEAK, layers_with_shapes

COLUMNS = ["path", "flops", "bytes", "intensity", "flops_per_s", "efficiency", "bound"]


@pytest.fixture
def asked(monkeypatch):
    """The limits that were measured. They come out as 100 GFLOP/s, and 10 GB/s."""
    keys = []

    def measure(key, env):
        keys.append(key)
        return 1e10 if key[1] == "bandwidth" else 1e11

    monkeypatch.setattr(benchmark, "measure", measure)
    return keys


def profiled(run):
    with nbprof.profile(ops=True) as p:
        run()
    return p


def rate(row):
    return row.flops_per_s


def found(p):
    return [finding for finding in p.findings if finding.rule == "roofline"]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_each_bound(tmp_path, on_gpu):
    p = layers_with_shapes(on_gpu).load(tmp_path)
    table = p.roofline(PEAK, BANDWIDTH)
    assert list(table) == COLUMNS and table.path.tolist() == p.df.path.tolist()
    assert table.flops.tolist() == p.df.flops.tolist()
    table = table.set_index("path")
    assert table.loc["Net.Linear"].tolist() == pytest.approx(
        [2e9, 12e6, 2e9 / 12e6, 5e11, 0.5, "compute"]
    )
    assert table.loc["Net.ReLU"].tolist() == pytest.approx([0, 8e6, 0, 0, 0.8, "memory"])
    assert table.loc["Net.Tiny", ["bytes", "bound"]].tolist() == [32, "overhead"]
    assert table.loc["Net.Flatten", ["bytes", "bound"]].tolist() == [0, "overhead"]
    assert table.loc["Net", ["bytes", "bound"]].tolist() == [20e6 + 32, "compute"]
    assert p.roofline(100 * PEAK, BANDWIDTH / 10).set_index("path").bound["Net.Linear"] == "memory"


@pytest.mark.parametrize("on_gpu", [False, True])
def test_one_long_operator_is_not_put_down_to_overhead(tmp_path, on_gpu):
    trace = layers_with_shapes(on_gpu)
    trace.module("Pool_0", 5000, 4000)
    args = {"Input Dims": [[1000]], "Input type": ["float"]}
    trace.span("cpu_op", "aten::relu", 5100, 3800, **args)
    if on_gpu:
        trace.kernel(5110, 5120, 3800)
    table = trace.load(tmp_path).roofline(PEAK, BANDWIDTH).set_index("path")
    assert table.bound["Pool"] == "memory" and table.efficiency["Pool"] < 0.001


def test_a_row_whose_work_is_not_counted_has_no_figures(tmp_path):
    trace = layers_with_shapes(on_gpu=True)
    trace.module("Fused_0", 4300, 20)
    trace.kernel(4310, 20_000, 5000, name="triton_poi_fused")
    table = trace.load(tmp_path).roofline(PEAK, BANDWIDTH)
    assert table.path[table.bytes.isna()].tolist() == ["(cell)", "Net", "Net.Fused"]
    assert table.bound.isna().equals(table.bytes.isna())
    assert list(table.attrs["missing"].values()) == [["(cell)", "Net", "Net.Fused"]]


def test_the_reason_names_the_operator_that_is_not_counted(asked):
    model, x = Does(lambda _, x: torch.cdist(x, x, p=1)), torch.ones(400, 64)
    with pytest.raises(ProfileError, match=r"not counted, such as aten::\w*cdist"):
        profiled(lambda: model(x)).roofline()
    missing = profiled(lambda: model(x + 1)).roofline().attrs["missing"]
    (reason,) = (why for why, paths in missing.items() if "model" in paths)
    assert "cdist" in reason and "compiled" not in reason


def test_a_fused_row_is_not_said_to_move_nothing(tmp_path):
    p = layers_with_shapes().load(tmp_path)
    p.df.loc[p.df.path == "Net.Flatten", "kind"] = "fused"
    table = p.roofline(PEAK, BANDWIDTH)
    assert table.path[table.bytes.isna()].tolist() == ["Net.Flatten"]


def test_a_loaded_profile_asks_for_limits_and_can_keep_them(tmp_path):
    p = layers_with_shapes().load(tmp_path)
    p.roofline(PEAK, BANDWIDTH)
    for given in ({}, {"peak_flops": PEAK}):
        with pytest.raises(ProfileError, match=r"peak_flops=.*bandwidth="):
            p.roofline(**given)
    table = p.roofline(PEAK, BANDWIDTH, keep=True)
    p.save(tmp_path / "kept.nbprof")
    assert nbprof.load(tmp_path / "kept.nbprof").roofline().equals(table)


@pytest.mark.parametrize("bad", [0, -1, math.nan, math.inf, "1e12", True])
def test_a_limit_must_be_a_rate(tmp_path, bad):
    with pytest.raises(ProfileError, match="bandwidth must be a number above 0"):
        layers_with_shapes().load(tmp_path).roofline(PEAK, bad)


def test_it_says_how_to_get_operators_and_shapes(tmp_path):
    with nbprof.profile() as p:
        mlp()(torch.ones(8))
    with pytest.raises(ProfileError, match="ops=True"):
        p.roofline()
    trace = layers_with_shapes()
    for event in trace.events:
        event["args"] = {}
    with pytest.raises(ProfileError, match="record_shapes=True"):
        trace.load(tmp_path).roofline(PEAK, BANDWIDTH)


@pytest.mark.parametrize("shapes", ["x", [[2**70]], [[-1, 5]], [[2**60] * 9], [[[1]], 3], None])
def test_damaged_shapes_cost_only_their_operator(tmp_path, shapes):
    trace = layers_with_shapes()
    next(e for e in trace.events if e["name"] == "aten::relu")["args"]["Input Dims"] = shapes
    table = trace.load(tmp_path).roofline(PEAK, BANDWIDTH).set_index("path")
    assert table.bound["Net.Linear"] == "compute" and not table.bytes["Net.ReLU"] > 4


def test_limits_are_measured_late_once_and_only_if_not_given(asked, tmp_path):
    with torch.autocast("cpu"):
        p = profiled(lambda: mlp()(torch.ones(2, 8)))
    p.roofline(PEAK, BANDWIDTH)
    assert not asked
    p.roofline(PEAK)
    assert asked == [("cpu", "bandwidth")]
    p.roofline(), p.findings, str(p)
    p.save(tmp_path / "p.nbprof")
    assert asked == [("cpu", "bandwidth"), ("cpu", "bfloat16")]

    for loaded in (nbprof.load(tmp_path / "p.nbprof"), pickle.loads(pickle.dumps(p))):
        loaded.summary.process = "another"
        assert loaded.roofline().equals(p.roofline())
    loaded.summary = dataclasses.replace(loaded.summary, limits=())
    with pytest.raises(ProfileError, match="recorded elsewhere"):
        loaded.roofline()


def test_the_benchmark_leaves_no_trace_and_stays_out_of_cells():
    p = profiled(lambda: mlp()(torch.ones(2, 8)))
    benchmark._measured.cache_clear()
    with nbprof.profile(), pytest.raises(ProfileError, match="while a profiler"):
        p.roofline()
    random = torch.get_rng_state()
    with FlopCounterMode(display=False) as counter:
        measured = p.roofline().attrs["limits"]
    assert not counter.get_total_flops() and torch.get_rng_state().equal(random)
    assert set(measured) == {"cpu float32", "cpu bandwidth"} and min(measured.values()) > 1e7
    assert profiled(lambda: mlp()(torch.ones(8))).roofline().attrs["limits"] == measured


def test_a_dtype_that_cannot_be_measured_is_named():
    with pytest.raises(ProfileError, match="benchmark of bool on cpu failed"):
        benchmark.measure(("cpu", "bool"), {})


def test_repeats_give_the_mean_of_a_run(asked):
    model, x = mlp(), torch.ones(2, 8)
    mean = nbprof.measure(lambda: model(x), repeat=2, ops=True, progress=False).roofline()
    once = profiled(lambda: model(x)).roofline()
    assert mean.bytes.tolist() == once.bytes.tolist() == [960, 960, 416, 128, 416]
    assert mean.bound.notna().all()


def test_a_row_that_mostly_waits_is_bound_by_overhead(asked):
    model = Does(lambda _, x: time.sleep(0.01) or x @ x)
    assert profiled(lambda: model(torch.ones(64, 64))).roofline().bound[1] == "overhead"


def test_meta_tensors_have_an_intensity_but_no_rate(asked):
    model = nn.Linear(8, 8, device="meta")
    row = profiled(lambda: model(torch.ones(2, 8, device="meta"))).roofline().iloc[1]
    assert row.intensity == 256 / 416 and row[["flops_per_s", "efficiency", "bound"]].isna().all()


def test_batching_as_the_finding_advises_does_the_same_work_at_a_higher_rate(monkeypatch, asked):
    monkeypatch.setattr("nbprof.analysis.findings.figures.MIN_SAVING_MS", 0)
    monkeypatch.setattr("nbprof.capture.preemption._waited_ns", lambda schedstat: 0)
    model, x = Does(lambda self, x: self.layer(x), layer=nn.Linear(64, 64)), torch.ones(300, 64)
    slow = profiled(lambda: [model(sample) for sample in x])
    slow.summary.overhead_ms = 0
    (finding,) = found(slow)
    assert finding.path.startswith("model") and "batch the inputs" in finding.action
    before = slow.roofline().iloc[1]
    # The best of a few, since one stall would outlast the batched call.
    after = max((profiled(lambda: model(x)).roofline().iloc[1] for _ in range(5)), key=rate)
    assert after.flops == before.flops and after.intensity > 10 * before.intensity
    assert rate(after) > rate(before)


@pytest.mark.parametrize(("peak", "advice"), [(PEAK, None), (20 * PEAK, "operators themselves")])
def test_the_finding_speaks_only_far_below_the_roof(tmp_path, peak, advice):
    p = layers_with_shapes(scale=10).load(tmp_path)
    p.roofline(peak, peak / 10, keep=True)
    assert [(f.path, advice in f.action) for f in found(p)] == [("Net.Linear", True)] * bool(advice)


@pytest.mark.simulated_gpu
def test_on_a_gpu_the_time_is_the_kernels(gpu):
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU()).cuda()
    x = torch.ones(256, 256, device="cuda")
    p = profiled(lambda: (model(x), torch.ones(8).sum()))
    table = p.roofline().set_index("path")
    # The simulated products run at 20 GFLOP/s.
    assert table.attrs["limits"]["cuda float32"] == pytest.approx(2e10, rel=0.1)
    assert table.flops_per_s["model.0"] == pytest.approx(2e10, rel=0.01)
    assert table.bytes["model.1"] == 2 * x.nbytes and table.bytes["(cell)"] == table.bytes["model"]
    assert set(p.ops.query("op == 'aten::addmm'").device) == {"cuda"}
