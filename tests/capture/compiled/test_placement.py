"""Which rows get the kernels, on the code that Inductor generates for a GPU."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbprof
from nbprof.capture.session import Capture
from tests.support.checks import assert_adds_up, rows
from tests.support.models import Does, noted
from tests.support.triton_form import triton_form


def linear():
    return nn.Linear(16, 16, bias=False)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up = nn.LayerNorm(16), linear(), linear()
        self.act, self.skip, self.down = nn.SiLU(), nn.Identity(), linear()
        self.off, self.spare = nn.Dropout(0.0), linear()

    def forward(self, x):
        y = self.norm(x)
        return x + self.off(self.down(self.skip(self.act(self.gate(y)) * self.up(y))))


class Net(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.blocks, self.head, self.call = nn.ModuleList([Block(), Block()]), linear(), call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


def plainly(block, x):
    return block(x)


def checkpointed(block, x):
    return checkpoint(block, x, use_reentrant=False)


def products(profile):
    ops = profile.ops[profile.ops.op.isin(["aten::mm", "aten::addmm"])]
    return ops.groupby(["path", "phase"]).calls.sum().to_dict()


@pytest.mark.parametrize(("call", "dynamic"), [(plainly, True), (checkpointed, False)])
def test_each_layer_has_the_products_and_calls_that_it_has_in_eager(call, dynamic):
    x, net = torch.ones(5, 16, requires_grad=True), Net(call)
    with Capture({"net": net}, ops=True) as eager:
        net(x).sum().backward()
    launched = []
    with triton_form(launched.append):
        fast = torch.compile(net, dynamic=dynamic)
        fast(x).sum().backward()
        launched.clear()
        with Capture({"net": fast}, ops=True) as p:
            fast(x).sum().backward()
    assert_adds_up(p)
    assert p.df.path.tolist() == eager.df.path.tolist()
    found, expected = products(p), products(eager)
    # The compiler need not repeat a product whose result backward has no use for.
    spared = {("net.blocks.0.down", "backward"): 2} if call is checkpointed else {}
    assert found in (expected, expected | spared)
    is_identity = p.df.name == "skip"
    assert p.df.calls[~is_identity].tolist() == eager.df.calls[~is_identity].tolist()
    assert rows(p).kind["net.blocks.0.spare"] == "uncalled"
    assert set(p.df.kind[p.df.name.isin(["skip", "off", "act"])]) == {"fused"}
    assert p.ops.calls[p.ops.op.str.startswith("triton")].sum() == len(launched)


def test_a_fused_kernel_is_the_self_time_of_the_nearest_common_ancestor(fake_clock, tmp_path):
    with triton_form(lambda name: fake_clock.spend(3 if "silu" in name else 1)), torch.no_grad():
        net = torch.compile(Net(plainly))
        net(torch.ones(5, 16))
        with nbprof.profile() as p:
            net(torch.ones(5, 16))
    assert_adds_up(p)
    spent = rows(p).cpu_self_ms
    assert spent[spent > 0].to_dict() == pytest.approx(
        {"net.blocks.0.norm": 1, "net.blocks.0": 3, "net.blocks.1.norm": 1, "net.blocks.1": 3},
        abs=1e-3,
    )
    gated = p.ops[p.ops.op.str.contains("silu")]
    assert gated.path.tolist() == ["net.blocks.0", "net.blocks.1"]
    assert gated.fuses.tolist()[0] == "net.blocks.0, net.blocks.0.act"
    assert p.details.set_index("path").fused_into["net.blocks.0.act"] == "net.blocks.0"

    p.to_csv(tmp_path / "table.csv")
    assert nbprof.load(tmp_path / "table.csv").df.kind.tolist() == p.df.kind.tolist()
    (act, _) = (line for line in str(p).splitlines() if "act [fused]" in line)
    assert " 0 " not in act and "0%" not in act


def test_a_fused_layer_does_not_compare_as_a_gain():
    net, x = nn.Sequential(linear(), nn.Tanh(), nn.Sigmoid()), torch.ones(5, 16)
    with triton_form(), torch.no_grad():
        fast = torch.compile(net)
        change = nbprof.compare(lambda: net(x), lambda: fast(x), repeat=2, progress=False)
    assert (change.df.status == "fused").tolist() == [False] * 3 + [True] * 2
    fused = [line for line in str(change).splitlines() if "[fused]" in line]
    assert len(fused) == 2 and "%" not in "".join(fused)
    assert noted(change, "count for the row above")


def test_a_kernel_that_raises_leaves_what_ran_before_it(fake_clock):
    def launch(name):
        fake_clock.spend(2)
        raise MemoryError

    with triton_form(launch), torch.no_grad():
        model = torch.compile(nn.Sequential(linear(), nn.Tanh(), linear()))
        with pytest.raises(MemoryError), nbprof.profile() as p:
            model(torch.ones(5, 16))
    assert_adds_up(p)
    assert p.df.calls.tolist() == [1, 1, 1, 1, 0]
    assert rows(p).cpu_ms["model.1"] == pytest.approx(2)


def test_a_tied_weight_goes_to_the_layer_that_uses_it_each_time():
    model = Does(
        lambda self, ids: self.head(self.act(self.embed(ids))),
        embed=nn.Embedding(32, 16),
        act=nn.Tanh(),
        head=nn.Linear(16, 32, bias=False),
    )
    model.head.weight = model.embed.weight
    with triton_form():
        model = torch.compile(model)
        with nbprof.profile(ops=True) as p:
            model(torch.zeros(5, dtype=torch.long)).sum().backward()
    assert set(p.ops.path[p.ops.op.str.endswith("mm")]) == {"model.head"}
    backward = p.ops[p.ops.op.str.contains("embedding_dense_backward.*tanh_backward")]
    assert set(backward.fuses) == {"model.embed, model.act"}


def test_a_frozen_convolution_is_not_taken_for_the_relu_that_it_is_named_after():
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    stages = (nn.Sequential(nn.Conv2d(4, 4, 3, bias=False), nn.ReLU()) for _ in range(2))
    with triton_form(), torch._inductor.config.patch(freezing=True), torch.no_grad():
        model = torch.compile(nn.Sequential(*stages).eval())
        with nbprof.profile() as p:
            model(torch.ones(1, 4, 8, 8))
    assert set(p.df.kind[p.df.depth == 3]) == {"fused"}
    fuses = p.ops.fuses[p.ops.op.str.contains("mkldnn")].tolist()
    assert fuses == ["model.0.0, model.0.1", "model.1.0, model.1.1"]


def test_a_call_that_ddp_splits_between_graphs_counts_once(tmp_path):
    distributed = torch.distributed
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        layers = nn.Sequential(*(nn.Linear(600, 600, bias=False) for _ in range(2)))
        net = Does(lambda self, x: self.layers(x), layers=layers)
        with triton_form():
            model = torch.compile(nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1))
            with nbprof.profile() as p:
                model(torch.ones(2, 600)).sum().backward()
    finally:
        distributed.destroy_process_group()
    assert p.df.calls.tolist() == [1] * 6 and (p.df.cpu_bwd_ms > 0).all()


@pytest.mark.simulated_gpu
def test_a_triton_kernel_counts_for_the_row_that_launched_it(gpu):
    with triton_form(lambda name: gpu.launch(name, 2_000_000)):
        inner = nn.Sequential(nn.Tanh(), nn.Sigmoid())
        model = torch.compile(nn.Sequential(linear(), inner, linear()))
        with nbprof.profile() as p:
            model(torch.ones(5, 16)).sum().backward()
    assert_adds_up(p)
    assert rows(p).loc["model.1", ["cuda_fwd_ms", "cuda_bwd_ms"]].tolist() == pytest.approx([2, 2])
    kernels = p.ops[p.ops.op.str.startswith("triton")]
    assert kernels[["path", "calls", "cuda_ms", "fuses"]].values.tolist() == 2 * [
        ["model.1", 1, pytest.approx(2), "model.1.0, model.1.1"]
    ]
