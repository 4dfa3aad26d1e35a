"""The invariants that every profile must keep."""

import gc
import json
import math
import os
import signal
import sys

import numpy as np
import torch
from torch import nn
from torch.profiler import record_function

from nbprof.model import schema

#: Times are summed as whole nanoseconds, but spans and means of runs are rounded.
ROUNDING = {"rtol": 1e-9, "atol": 1e-5}


def rows(profile):
    return profile.df.set_index("path")


def torch_state(model):
    """All that a capture may change and must restore."""
    from torch._dynamo import eval_frame

    owners = [
        nn.Module,
        record_function,
        torch.autograd,
        torch.autograd.profiler,
        torch.distributed,
        torch.distributed.Work,
        eval_frame,
        *model.modules(),
    ]
    attributes = [{name: id(value) for name, value in vars(owner).items()} for owner in owners]
    variables = {**os.environ, "PYTEST_CURRENT_TEST": None}
    process = variables, sys.meta_path[:], signal.getsignal(signal.SIGINT), gc.isenabled()
    return attributes, process, torch.autograd._profiler_enabled()


def assert_adds_up(profile, *, wall_ms=None, known_bytes=None):
    """The table agrees with itself, the wall time, the other frames and the sizes of outputs.

    No tolerance depends on the machine's speed. A profile can also be wrong everywhere by one
    factor, which only a witness from outside shows: `wall_ms` is the least and the most that the
    code can have taken, and `known_bytes` maps a path and a column to its exact value.
    """
    assert not [note for note in profile.notes if note.startswith(("nbprof hit", "nbprof failed"))]
    _assert_is_a_tree(profile.df)
    assert not (profile.df[list(schema.METRICS)] < 0).any().any()
    for device in schema.DEVICES:
        _assert_times_add_up(profile, device)
        _assert_memory_adds_up(profile, device)
    _assert_root_is_the_wall_time(profile)
    _assert_spans_fit_the_wall_time(profile)
    _assert_outputs_were_allocated(profile)
    if wall_ms is not None:
        least, most = wall_ms
        assert _at_most(least, profile.summary.wall_ms) and _at_most(profile.summary.wall_ms, most)
    for cell, size in (known_bytes or {}).items():
        assert rows(profile).loc[cell] == size, f"{cell} is not {size}"


def _at_most(smaller, larger):
    """True where either is missing."""
    return not np.any(smaller > larger + abs(larger) * ROUNDING["rtol"] + ROUNDING["atol"])


def _of_children(df, column):
    return df.groupby("parent")[column].sum().reindex(df.path, fill_value=0).to_numpy()


def _is_one_whole_run(profile):
    """A mean has one run's timelines, and a selection's levels count from before its start."""
    return profile.summary.runs == 1 and profile.ranks.empty and not profile.summary.covers


def _assert_is_a_tree(df):
    assert list(df.index) == list(range(len(df)))
    assert df.path.is_unique
    assert df.path[0] == schema.ROOT
    assert df.parent.isna().tolist() == [True] + [False] * (len(df) - 1)
    assert set(df.kind) <= set(schema.KINDS)
    open_paths = []
    for path, parent, depth in zip(df.path, df.parent, df.depth, strict=True):
        assert depth <= len(open_paths)
        del open_paths[depth:]
        assert depth == 0 or open_paths[-1] == parent, f"{path} is out of tree order"
        open_paths.append(path)


def _assert_times_add_up(profile, device):
    df, busy_ms = profile.df, profile.summary.gpu_busy_ms
    if profile.summary.device_timing == "graphs":  # Only the steps have the device's time.
        recorded = profile.steps.cuda_ms[profile.steps.other_ms.notna()]
        np.testing.assert_allclose(recorded.sum(), sum(busy_ms.values()), **ROUNDING)
        busy_ms = {}
    total, own, forward, backward = (
        df[f"{device}{part}_ms"] for part in ("", "_self", "_fwd", "_bwd")
    )
    # NaN equals NaN to NumPy, so a time must be there unless no GPU was measured.
    times = np.array([total, own, forward, backward])
    may_be_absent = device == "cuda" or "cpu" in profile.summary.missing
    absent = may_be_absent and np.isnan(times).all()
    assert absent or np.isfinite(times).all(), f"some {device} times are missing"
    assert not absent or not busy_ms, "the GPU was busy, but has no times"
    np.testing.assert_allclose(own + _of_children(df, f"{device}_ms"), total, **ROUNDING)
    np.testing.assert_allclose(forward + backward, total, **ROUNDING)
    if device == "cuda":
        assert _at_most(sum(busy_ms.values()), total[0]), "the GPU was busy without a kernel"


def _assert_root_is_the_wall_time(profile):
    wall_ms, root_ms = profile.summary.wall_ms, profile.df.cpu_ms[0]
    if wall_ms is None:
        explained = profile.summary.source == "csv" or "cpu" in profile.summary.missing
        assert explained, "the wall time is missing"
        return
    assert _at_most(wall_ms, root_ms), f"the rows have {root_ms} of {wall_ms} ms"
    # An overlap of up to a thousandth gets no note.
    overlapped = any(note.startswith("Threads overlapped") for note in profile.notes)
    assert overlapped or _at_most(root_ms, wall_ms * 1.001), f"{root_ms} ms in {wall_ms} ms"


def _assert_spans_fit_the_wall_time(profile):
    if _is_one_whole_run(profile):
        spans = profile.timeline[profile.timeline.device == "cpu"]
        ends = spans.start_ms + spans.duration_ms
        assert ends.empty or _at_most(ends, profile.summary.wall_ms), "a span outlasts the cell"


def _assert_memory_adds_up(profile, device):
    df, summary = profile.df, profile.summary
    for part in ("alloc", "freed", "at_peak"):
        column = f"{device}_{part}_bytes"
        assert _at_most(_of_children(df, column), df[column]), f"children exceed {column}"
    if not ((summary.source == "live" and len(profile.steps)) or summary.memory):
        return  # A CSV file or a made-up table has no second record of memory.

    alloc, freed, peak, at_peak, held = (
        df[f"{device}_{part}_bytes"] for part in ("alloc", "freed", "peak", "at_peak", "held")
    )
    if summary.missing.keys() & {"memory", f"{device}_memory"}:
        assert alloc.isna().all(), f"{device} memory is called missing, but has figures"
        return
    assert np.isfinite([alloc[0], freed[0], peak[0]]).all(), f"{device} memory is blank"
    np.testing.assert_allclose(peak[0], summary.memory[device].peak_bytes, **ROUNDING)
    if not _is_one_whole_run(profile):
        return

    levels = profile.memory_timeline.bytes[profile.memory_timeline.device == device].tolist()
    assert peak[0] == max([0, *levels]), "the peak is not the timeline's highest level"
    assert alloc[0] - freed[0] == [0, *levels][-1], "allocated less freed is not the last level"
    assert _at_most(peak[0], alloc[0]) and _at_most(peak[0], at_peak[0])
    assert _at_most(at_peak, alloc) and _at_most(held, alloc), "more was live than was allocated"
    # Only a GPU's level falls when a block from before the cell is released.
    assert device == "cuda" or _at_most(at_peak[0], peak[0]), "more was live than the peak"


def _assert_outputs_were_allocated(profile):
    """A Linear layer makes a new tensor, whose size follows from its shape and type alone."""
    if profile.summary.source != "live" or not _is_one_whole_run(profile) or profile.details.empty:
        return
    missing = profile.summary.missing
    if "cuda_memory" in missing and missing["cuda_memory"] != missing.get("cuda"):
        return  # The outputs may be on a GPU whose memory was not recorded.
    table = profile.df.assign(dtypes=profile.details.output_dtypes)
    table = table[(table.type == "Linear") & (table.kind == "module")]
    table = table.dropna(subset=["output_shapes", "dtypes", "cpu_peak_bytes"])
    for row in table.itertuples():
        if row.output_shapes and row.cpu_bwd_ms > 0:  # A layer that was only traced makes none.
            size = math.prod(json.loads(row.output_shapes)) * getattr(torch, row.dtypes).itemsize
            allocated = np.nansum([row.cpu_alloc_bytes, row.cuda_alloc_bytes])
            assert allocated >= size, f"{row.path} made {size} bytes out of {allocated}"
