"""FLOPs and calls are those of the work that this process did, or are missing with a note."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint, mkldnn
from torch.utils.flop_counter import FlopCounterMode

import nbprof
from tests.support.checks import rows
from tests.support.models import Does, noted
from tests.support.sharding import mesh_of_two

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
needs_signs = pytest.mark.skipif(torch.__version__ < "2.11", reason="it does not record modes")
#: The FLOPs of `layer(x)`.
ONE = 2 * 5 * 8 * 4


@pytest.fixture
def layer():
    return nn.Linear(8, 4)


@pytest.fixture
def x():
    return torch.randn(5, 8)


def profiled(run):
    with nbprof.profile(ops=True) as p:
        run()
    return p


def flops(run):
    p = profiled(run)
    assert not noted(p, "FLOPs leave out"), p.notes
    assert p.df.flops[0] == p.ops.flops.sum()
    return p.df.flops[0]


def _dual(layer, x):
    with forward_ad.dual_level():
        layer(forward_ad.make_dual(x, x))


def _ensemble(layer, x):
    stacked = func.stack_module_state([layer, nn.Linear(8, 4), nn.Linear(8, 4)])[0]
    func.vmap(lambda weights: func.functional_call(layer, weights, x))(stacked)


TRANSFORMS = {
    "vmap": (lambda f, x: func.vmap(f)(x.expand(7, 5, 8)), 7),
    "vmap of one": (lambda f, x: func.vmap(f)(x[None]), 1),
    "vmap of vmap": (lambda f, x: func.vmap(func.vmap(f))(x.expand(2, 3, 5, 8)), 6),
    "vmap in chunks": (lambda f, x: func.vmap(f, chunk_size=2)(x.expand(7, 5, 8)), 7),
    "ensemble": (_ensemble, 3),
    "grad": (lambda f, x: func.grad(lambda x: f(x).sum())(x), 2),
    "vmap of grad": (
        lambda f, x: func.vmap(func.grad(lambda x: f(x).sum()))(x.expand(7, 5, 8)),
        14,
    ),
    "jacrev": (lambda f, x: func.jacrev(f)(x), 1 + 5 * 4),
    # torch multiplies by the weight's tangent as well, though it is zero.
    "jvp": (lambda f, x: func.jvp(f, (x,), (x,)), 3),
    "dual tensors": (_dual, 3),
    "functionalize": (lambda f, x: func.functionalize(f)(x), 1),
    "a subclass that does all twice": (lambda f, x: f(TwoTensor(x, x.clone())), 2),
}


@pytest.mark.parametrize(("run", "products"), TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_and_subclasses(layer, x, run, products):
    assert flops(lambda: run(layer, x)) == products * ONE


def test_a_trace_sees_through_transforms_too(layer, x, tmp_path):
    with torch.profiler.profile(record_shapes=True) as recorded:
        for run, _ in TRANSFORMS.values():
            run(layer, x)
    recorded.export_chrome_trace(str(tmp_path / "trace.json"))
    products = sum(count for _, count in TRANSFORMS.values())
    assert nbprof.load(tmp_path / "trace.json").df.flops[0] == products * ONE


def test_convolutions_and_attention_under_vmap():
    conv, q = nn.Conv1d(3, 4, 3), torch.ones(3, 2, 2, 5, 8)
    assert flops(lambda: func.vmap(conv)(torch.ones(32, 3, 10))) == 32 * 2 * 8 * 36
    attend = func.vmap(lambda q: F.scaled_dot_product_attention(q, q, q))
    assert flops(lambda: attend(q)) == 2 * 2 * 3 * 2 * 2 * 5 * 5 * 8


@pytest.mark.parametrize("mode", [nullcontext, partial(FlopCounterMode, display=False)])
@pytest.mark.parametrize("cast", [False, True])
def test_an_operator_that_is_handed_on_is_called_once(layer, x, mode, cast):
    with nbprof.profile(ops=True) as p, mode(), torch.autocast("cpu", enabled=cast):
        for _ in range(3):
            torch.mm(layer(x).relu(), x[:4]).sum()
    ops = p.ops.groupby("op").agg({"calls": "sum", "bytes": "sum", "dtype": "first"})
    for name in ("linear", "addmm", "mm", "relu", "sum", "t"):
        assert ops.calls[f"aten::{name}"] == 3, name
    assert p.df.flops[0] == 6 * ONE
    assert ops.dtype["aten::mm"] == ("bfloat16" if cast else "float32")
    assert ops.bytes["aten::mm"] == 3 * (20 + 32 + 40) * (2 if cast else 4)


@needs_signs
def test_a_product_that_selective_checkpointing_kept_is_not_counted_again(layer, x):
    def run(kept):
        context = partial(checkpoint.create_selective_checkpoint_contexts, kept)
        block = lambda x: layer(x).sigmoid()  # noqa: E731
        checkpoint.checkpoint(block, x, use_reentrant=False, context_fn=context).sum().backward()

    assert flops(lambda: run([])) == 3 * ONE
    assert flops(lambda: run([torch.ops.aten.addmm.default])) == 2 * ONE


def test_a_sharded_product_counts_this_processs_part(layer, x):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    with mesh_of_two() as mesh:
        parallelize_module(layer, mesh, ColwiseParallel())
        # The first call is also tried on fake tensors.
        assert [flops(lambda: layer(x)) for _ in range(2)] == [ONE / 2] * 2


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_count_their_real_rows(layer, x, layout):
    nested = torch.nested.nested_tensor([x, x[:2]], layout=layout)
    assert flops(lambda: layer(nested)) == ONE * 7 / 5


def test_the_mkldnn_layout(layer, x):
    linear, conv = (mkldnn.to_mkldnn(m.eval()) for m in (layer, nn.Conv2d(3, 4, 3, stride=2)))
    assert flops(lambda: linear(x.to_mkldnn())) == ONE
    assert flops(lambda: conv(torch.ones(1, 3, 9, 9).to_mkldnn())) == 2 * 16 * 108


def test_an_empty_batch_is_no_work(layer, x):
    assert flops(lambda: layer(x[:0])) == 0


def test_tensors_without_values_count_as_real_ones_would(x):
    assert flops(lambda: nn.Linear(8, 4, device="meta")(x.to("meta"))) == ONE
    with torch._subclasses.FakeTensorMode():
        layer, x = nn.Linear(8, 4), torch.ones(5, 8)
        assert flops(lambda: (layer(x), layer(x))) == 2 * ONE


class Opaque(torch.Tensor):
    """Does its work where no operator shows it."""

    def __new__(cls, *shape):
        return cls._make_wrapper_subclass(cls, shape)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return cls(5, 8)


HIDDEN = {
    "coo": lambda: Does(lambda _, x: torch.sparse.mm(torch.eye(5).to_sparse(), x)),
    "csr": lambda: Does(lambda _, x: torch.eye(5).to_sparse_csr() @ x),
    "int8": lambda: torch.ao.nn.quantized.dynamic.Linear(8, 4),
    "int8 lstm": lambda: torch.ao.nn.quantized.dynamic.LSTMCell(8, 4),
}


@pytest.mark.parametrize("make", HIDDEN.values(), ids=HIDDEN)
def test_work_that_the_shapes_do_not_tell_is_missing(layer, x, make):
    model = Does(lambda self, x: (self.plain(x), self.odd(x)), plain=layer, odd=make())
    with nbprof.profile(model, ops=True) as p:
        model(x)
    found = rows(p).flops
    assert found["model.plain"] == ONE
    assert all(math.isnan(found[path]) for path in ("model.odd", "model", "(cell)"))
    assert noted(p, "FLOPs are missing for the rows that ran")


@needs_signs
def test_a_subclass_that_works_out_of_sight_is_not_taken_at_face_value(x):
    assert math.isnan(profiled(lambda: torch.mm(Opaque(5, 5), x)).df.flops[0])
