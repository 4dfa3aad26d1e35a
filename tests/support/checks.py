"""The invariants that every profile must keep."""

import gc
import os
import signal
import sys

import numpy as np
import torch
from torch import nn
from torch.profiler import record_function

from nbprof.model import schema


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


def assert_adds_up(profile):
    df = profile.df
    assert list(df.index) == list(range(len(df)))
    assert df.path.is_unique
    assert df.path[0] == schema.ROOT
    assert df.parent.isna().tolist() == [True] + [False] * (len(df) - 1)
    assert set(df.kind) <= set(schema.KINDS)

    assert not [note for note in profile.notes if note.startswith(("nbprof hit", "nbprof failed"))]

    open_paths = []
    for path, parent, depth in zip(df.path, df.parent, df.depth, strict=True):
        assert depth <= len(open_paths)
        del open_paths[depth:]
        assert depth == 0 or open_paths[-1] == parent, f"{path} is out of tree order"
        open_paths.append(path)

    def of_children(column):
        return df.groupby("parent")[column].sum().reindex(df.path, fill_value=0).to_numpy()

    for device in schema.DEVICES:
        total, own, forward, backward = (
            df[f"{device}{part}_ms"] for part in ("", "_self", "_fwd", "_bwd")
        )
        # NaN equals NaN to NumPy, so a time must be there unless no GPU was measured.
        times = np.array([total, own, forward, backward])
        absent = device == "cuda" and np.isnan(times).all()
        assert absent or np.isfinite(times).all(), f"some {device} times are missing"
        assert not absent or not profile.summary.gpu_busy_ms, "the GPU was busy, but has no times"
        close = {"rtol": 1e-9, "atol": 1e-6}
        np.testing.assert_allclose(own + of_children(f"{device}_ms"), total, **close)
        np.testing.assert_allclose(forward + backward, total, **close)
        for part in ("alloc", "freed", "at_peak"):
            column = f"{device}_{part}_bytes"
            assert not (of_children(column) > df[column] * (1 + 1e-9)).any(), column
    assert not (df[list(schema.METRICS)] < 0).any().any()
