"""The bytes that operators move, against the tensors that they really take and return."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import nbprof
from nbprof.attribution.ops.work.single import kind_of


def t(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


aten = torch.ops.aten
IMAGE = t(2, 3, 8, 8)
#: Each reads all of its inputs and writes all of its outputs.
WHOLE = {
    "linear": (F.linear, t(2, 5, 8), t(4, 8), t(4)),
    "bmm": (torch.bmm, t(2, 5, 8), t(2, 8, 3)),
    "addbmm": (torch.addbmm, t(5, 3), t(2, 5, 8), t(2, 8, 3)),
    "matrix and vector": (torch.matmul, t(5, 8), t(8)),
    "conv": (lambda *a: F.conv2d(*a, stride=2, padding=1), IMAGE, t(4, 3, 3, 3), t(4)),
    "transposed": (lambda *a: F.conv_transpose2d(*a, None, 2, 1, 1, 3), IMAGE, t(3, 2, 3, 3)),
    "attention": (F.scaled_dot_product_attention, t(2, 2, 5, 8), t(2, 2, 7, 8), t(2, 2, 7, 8)),
    "relu": (torch.relu, IMAGE),
    "in place": (torch.relu_, IMAGE),
    "abs": (torch.abs, IMAGE),
    "broadcast": (torch.mul, t(5, 1), t(7)),
    "promotion": (torch.add, t(9, dtype=torch.bfloat16), t(9)),
    "comparison": (torch.gt, IMAGE, t(8)),
    "where": (torch.where, t(8, dtype=torch.bool), t(8), t(4, 8)),
    "softmax": (lambda x: x.softmax(1), IMAGE),
    "layer norm": (lambda x, w: F.layer_norm(x, (8,), w), IMAGE, t(8)),
    "batch norm": (F.batch_norm, t(2, 3, 1, 1), t(3), t(3)),
    "sum": (torch.sum, IMAGE),
    "mean of axes": (lambda x: x.mean((0, -1)), IMAGE),
    "max of two": (torch.max, IMAGE, t(8)),
    "pool": (lambda x: F.avg_pool2d(x, 3, 2, 1), IMAGE),
    "pool with indices": (lambda x: F.max_pool2d(x, 2, return_indices=True), IMAGE),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, (2, 3)), IMAGE),
    "upsample": (lambda x: F.interpolate(x, scale_factor=2), IMAGE),
    "cat": (lambda *a: torch.cat(a), t(2, 3), t(4, 3)),
    "cast": (lambda x: x.half(), IMAGE),
    "copying reshape": (lambda x: x.mT.reshape(-1), IMAGE),
    "zeros": (lambda: torch.zeros(50),),
    "foreach": (lambda *a: torch._foreach_sqrt(a), t(4), t(6)),
    "mse": (F.mse_loss, t(40), t(40)),
}
#: The bytes of those that do not.
PARTIAL = {
    "views": (0, lambda x: x.mT[0].unsqueeze(0).expand(5, -1, -1, -1).detach().chunk(2), IMAGE),
    "nothing to do": (0, lambda x: F.dropout(x.flatten().float().contiguous(), 0.5, False), IMAGE),
    "expanded input": (4 + 400, lambda x: x.expand(100).neg(), t(1)),
    "embedding": (24 + 2 * 3 * 32, F.embedding, t(3, dtype=torch.int64), t(1000, 8)),
    "gather": (24 + 24, lambda x, i: x.gather(0, i), t(1000), t(3, dtype=torch.int64)),
    "index_add_": (
        24 + 36,
        lambda x, *a: x.index_add_(0, *a),
        t(99),
        t(3, dtype=torch.int64),
        t(3),
    ),
}


def moved(function, *args):
    with nbprof.profile(ops=True, memory=False) as p:
        result = function(*args)
    return p.ops.bytes.sum(skipna=False), result


@pytest.mark.parametrize("case", WHOLE.values(), ids=WHOLE)
def test_bytes_are_the_inputs_and_outputs(case):
    size, result = moved(*case)
    true = sum(tensor.nbytes for tensor in tree_leaves((case[1:], result)))
    assert size == pytest.approx(true, abs=4)  # A loss's single number is left out.


@pytest.mark.parametrize("case", PARTIAL.values(), ids=PARTIAL)
def test_only_what_is_touched_counts(case):
    assert moved(*case[1:])[0] == case[0]


def test_bytes_that_cannot_be_told_are_missing():
    assert math.isnan(moved(lambda x: x[torch.tensor([0, 1])], IMAGE)[0])
    assert math.isnan(moved(torch.fft.fft, IMAGE)[0])


def test_every_view_in_torch_moves_nothing():
    views = {
        schema.name
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
        and any(r.alias_info and not r.alias_info.is_write for r in schema.returns)
        and torch._C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))
    }
    assert len(views) > 60
    assert not {name for name in views if kind_of(name) and "test" not in name}


def test_a_trace_counts_as_a_live_profile_does(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Linear(3, 2))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step():
        model(IMAGE).mean((2, 3)).log_softmax(1).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with torch.profiler.profile(record_shapes=True) as recorded:
        step()
    recorded.export_chrome_trace(str(tmp_path / "trace.json"))
    with nbprof.profile(ops=True) as live:
        step()
    traced, live = (
        p.ops.query("bytes != 0").groupby("op")[["calls", "flops", "bytes"]].sum(min_count=1)
        for p in (nbprof.load(tmp_path / "trace.json"), live)
    )
    assert live.notna().all().all() and traced.to_dict() == live.to_dict()
    weights = sum(p.nbytes for p in model.parameters())
    assert live.bytes["aten::_fused_adam_"] == 7 * weights + 2 * 4 * 6
