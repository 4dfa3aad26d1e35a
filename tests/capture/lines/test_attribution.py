"""Each figure goes to the line that caused it."""

import dataclasses
import threading
import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import nbprof
from nbprof.capture import schedule
from nbprof.capture.lines import log, scope
from tests.support import models
from tests.support.lines import assert_lines_add_up, children, entries, line
from tests.support.models import Does, Sleeper, mlp

X = torch.ones(4, 8)
KIB = 1024


@pytest.fixture
def spend(fake_clock, monkeypatch):
    """Takes exactly so many milliseconds, inside a library."""
    is_users = scope.is_written_by_user
    monkeypatch.setattr(
        scope,
        "is_written_by_user",
        lambda frame: is_users(frame) and frame.f_code.co_filename != models.__file__,
    )
    return fake_clock.spend


@pytest.fixture(params=["once", "at every call"])
def flushing(request, flush_always):
    if request.param == "at every call":
        flush_always()


class Parent(nn.Module):
    def __init__(self, spend, child):
        super().__init__()
        self.spend, self.child = spend, child

    def helper(self):
        self.spend(2)

    def forward(self, x):
        self.spend(1)
        for _ in range(3):
            self.helper()
        x = self.child(x)
        self.spend(4)
        return x


def test_time_goes_to_the_innermost_line_and_a_child_keeps_its_own(spend, flushing):
    model = Parent(spend, Parent(spend, nn.Identity()))
    with nbprof.profile(lines=True) as p:
        for _ in range(2):
            spend(10)
            model(X)
    assert_lines_add_up(p)
    for path in ("model", "model.child"):
        found = [line(p, text, path) for text in ("spend(1)", "spend(2)", "spend(4)")]
        assert [(f.hits, round(f.cpu_fwd_ms, 3)) for f in found] == [(2, 2), (6, 12), (2, 8)]
        for text in ("self.helper()", "self.child(x)"):
            assert line(p, text, path).cpu_fwd_ms == pytest.approx(0, abs=1e-3)
    root = p.lines[(p.lines.path == "(cell)") & p.lines.line.notna()]
    assert root.source.tolist() == ["for _ in range(2):", "spend(10)", "model(X)"]
    assert root.cpu_fwd_ms.tolist() == pytest.approx([0, 20, 0], abs=1e-3)
    (helper,) = entries(p, "spend(2)", "model").itertuples()
    assert (helper.file, helper.function) == (__file__, "helper")
    assert helper.line == Parent.helper.__code__.co_firstlineno + 1


def test_a_childs_cost_is_on_each_line_that_calls_it(spend, flushing):
    class Model(nn.Module):
        def forward(self, x):
            first = self.shared(x)
            again = [self.shared(x) for _ in range(2)]
            with record_function("pause"):
                spend(5)
            return first, again

    model = Model()
    model.shared = Parent(spend, Parent(spend, nn.Identity()))
    with nbprof.profile(lines=True) as p:
        model(X)
    assert_lines_add_up(p)
    for text, path, ms in (
        ("first = self", "model", 22),
        ("again = [self", "model", 44),
        ("spend(5)", "model", 5),
        ("self.child(x)", "model.shared", 33),
        ("model(X)", "(cell)", 71),
    ):
        assert children(p, text, path).cpu_fwd_ms == pytest.approx(ms, abs=1e-2), text


@pytest.mark.parametrize("recompute", [False, True])
def test_the_calling_line_has_backward_and_memory_and_leads_the_list(recompute):
    def forward(self, x):
        return checkpoint(self.big, x, use_reentrant=False) if recompute else self.big(x)

    model, x = Does(forward, big=nn.Sequential(nn.Linear(8, 2**16), nn.Tanh())), torch.ones(64, 8)
    with nbprof.profile(lines=True) as p:
        model(x).sum().backward()
    assert_lines_add_up(p)
    called, big = children(p, "self.big(x)", "model"), p.df.set_index("path").loc["model.big"]
    assert called.cpu_alloc_bytes == big.cpu_alloc_bytes
    assert called.cpu_bwd_ms == pytest.approx(big.cpu_bwd_ms, rel=0.2)
    listed = p.to_text(view="memory").partition("the costliest lines")[2]
    assert "self.big(x)" in listed.partition("linear.py")[0].partition("activation.py")[0]


def test_a_statement_over_several_lines_is_one_hit():
    with nbprof.profile(lines=True) as p:
        for _ in zip(
            range(3),
            range(3),
            strict=True,
        ):
            with torch.no_grad():
                torch.cat(
                    [X, X],
                    dim=0,
                )
    texts = ("for _ in zip(", "no_grad", "torch.cat(", "[X, X]")
    assert [line(p, text).hits for text in texts] == [4, 3, 3, 3]


def test_a_library_is_opened_only_in_the_file_of_the_running_class():
    layer = nn.TransformerEncoderLayer(8, 2, 16)

    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Inherits(nn.Linear):
        pass

    model = nn.Sequential(layer, Scaled(8, 8), Inherits(8, 8))
    with nbprof.profile(model, lines=True) as p:
        model(X).sum().backward()
    assert_lines_add_up(p)
    by_path = p.lines.dropna(subset="line").groupby("path")
    files, functions = by_path.file.agg(set), by_path.function.agg(set)
    assert files["(cell)"] == files["model.1"] == {__file__}
    assert files["model.2"] == files["model.0.linear1"] == {nn.modules.linear.__file__}
    assert files["model.0"] == {nn.modules.transformer.__file__}
    assert functions["model.0"] >= {"forward", "_sa_block", "_ff_block"}


def test_generators_exceptions_and_generated_methods(spend):
    @dataclasses.dataclass
    class Pair:
        first: int

    def batches():
        for _ in range(2):
            spend(3)
            yield Pair(1)

    def fails():
        spend(5)
        raise KeyError

    with nbprof.profile(lines=True) as p:
        for _ in batches():
            spend(7)
        try:
            fails()
        except KeyError:
            spend(11)
    assert_lines_add_up(p)
    spent = [line(p, f"spend({ms})").cpu_fwd_ms for ms in (3, 5, 7, 11)]
    assert spent == pytest.approx([6, 5, 14, 11], abs=1e-3)
    assert set(p.lines.file.dropna()) == {__file__}


def test_sections_loaders_and_optimizers_have_the_lines_that_they_run_in(spend):
    class Model(nn.Linear):
        def forward(self, x):
            with record_function("inner"):
                spend(1)

    def collate(batch):
        spend(2)
        return batch[0]

    model = Model(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    with nbprof.profile(lines=True) as p:
        for batch in DataLoader([X], collate_fn=collate):
            with record_function("outer"):
                spend(3)
                model(batch)
            optimizer.step(partial(spend, 4))
    assert_lines_add_up(p)
    for ms, row in ((1, "inner"), (2, "DataLoader"), (3, "outer")):
        found = entries(p, f"spend({ms})").query("cpu_fwd_ms > 0.5")
        assert found.path.item().endswith(row) and found.cpu_fwd_ms.item() == pytest.approx(ms)
    assert line(p, "optimizer.step(", "SGD.step").cpu_fwd_ms == pytest.approx(4)


def test_backward_goes_to_the_forward_line(flushing):
    def forward(self, x):
        x = self.layer(x)
        x = models._SleepInBackward.apply(x, slow)
        return x.tanh()

    slow, model = Sleeper(0, 20), Does(forward, layer=nn.Linear(8, 8))
    with nbprof.profile(lines=True) as p:
        losses = [model(X).sum() for _ in range(2)]
        for loss in losses:
            loss.backward()
    assert_lines_add_up(p)
    assert line(p, ".apply(x, slow)", "model").cpu_bwd_ms >= slow.slept["backward"] >= 40
    assert line(p, "x.tanh()").cpu_bwd_ms > 0 and line(p, "F.linear").cpu_bwd_ms > 0
    assert line(p, "model(X).sum()", "(cell)").cpu_bwd_ms > 0
    assert line(p, "self.layer(x)").cpu_bwd_ms == 0
    assert "backward" not in set(p.lines.function)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("as_module", [False, True])
def test_recomputation_is_backward_of_the_line_that_is_run_again(reentrant, as_module):
    def block(x):
        time.sleep(0.01)
        return x.sin().cos()

    inner = Does(lambda _, x: block(x)) if as_module else block
    model = Does(lambda self, x: checkpoint(self.inner, x, use_reentrant=reentrant), inner=inner)
    with nbprof.profile(lines=True) as p:
        model(X.clone().requires_grad_()).sum().backward()
    assert_lines_add_up(p)
    sleep = line(p, "time.sleep")
    assert sleep.hits == 1 and min(sleep.cpu_fwd_ms, sleep.cpu_bwd_ms) >= 10


def hungry(self, x):
    kept = x.exp()
    spare = torch.empty(8 * x.numel())
    del spare
    return kept.sum()


def test_memory_goes_to_the_line_that_allocated_it(flushing):
    model = Does(hungry)
    inputs = [torch.ones(size * KIB // 4, requires_grad=True) for size in (1, 4, 2)]
    with nbprof.profile(lines=True) as p:
        for x in inputs:
            model(x).backward()
            x.grad = None
    assert_lines_add_up(p)
    columns = ["cpu_alloc_bytes", "cpu_at_peak_bytes", "cpu_held_bytes"]
    # The gradient is as large as the result.
    assert (line(p, "x.exp()")[columns] / KIB).tolist() == [2 * 7, 4, 4]
    assert (line(p, "torch.empty")[columns] / KIB).tolist() == [8 * 7, 32, 0]


def test_memory_that_was_not_recorded_is_missing():
    model = mlp()
    with nbprof.profile(lines=True, memory=False) as p:
        model(X)
    assert_lines_add_up(p)
    assert p.lines.cpu_alloc_bytes.isna().all() and p.lines.cpu_fwd_ms.sum() > 0


@pytest.mark.parametrize("early", [False, True])
def test_a_worker_threads_modules_have_lines(spend, monkeypatch, early):
    if early:
        monkeypatch.setattr(schedule, "EVENTS_PER_FLUSH", 1)
    inner = Parent(spend, nn.Identity())
    model = Does(lambda self, x: [self.inner(x) for _ in range(20)], inner=inner)
    with nbprof.profile(model, lines=True) as p:
        worker = threading.Thread(target=model, args=(X,))
        worker.start()
        worker.join()
    assert_lines_add_up(p)
    helper = line(p, "spend(2)", "model.inner")
    assert (helper.hits, helper.cpu_fwd_ms) == (60, pytest.approx(120, abs=1e-3))


def test_a_loop_that_calls_no_module_is_flushed(monkeypatch, flush_always):
    flush_always()
    monkeypatch.setattr(log, "CROWDED_BYTES", 32 * KIB)
    capture, longest = nbprof.profile(lines=True), 0
    with capture as p:
        pending = capture._run.recorder.log.main.lines
        for _ in range(3000):
            longest = max(longest, len(pending))
    assert_lines_add_up(p)
    assert line(p, "longest = max").hits == 3000
    assert 0 < longest <= 32 * KIB


def test_only_the_wanted_steps_have_lines(spend):
    model = Parent(spend, nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters())
    with nbprof.profile(lines=True, steps=slice(1, 6, 2)) as p:
        for _ in range(8):
            model(X)
            optimizer.step()
    assert_lines_add_up(p)
    assert line(p, "spend(4)").tolist()[:2] == [3, pytest.approx(12, abs=1e-3)]


def test_repeats_give_the_mean_and_a_file_keeps_it(spend, tmp_path):
    model, runs = Parent(spend, nn.Linear(8, 8)), []

    def step():
        runs.append(model(X))
        if len(runs) == 1:
            spend(8)

    p = nbprof.measure(step, warmup=0, repeat=2, lines=True, progress=False)
    assert_lines_add_up(p)
    assert line(p, "spend(2)").tolist()[:2] == pytest.approx([3, 6], abs=1e-3)
    assert line(p, "spend(8)").tolist()[:2] == pytest.approx([0.5, 4], abs=1e-3)
    assert p.lines.path.unique().tolist() == ["(cell)", "model", "model.child"]
    assert not p.sources.duplicated(["file", "line"]).any()

    p.save(tmp_path / "run.nbprof", verbatim=True)
    loaded = nbprof.load(tmp_path / "run.nbprof")
    assert loaded.lines.equals(p.lines) and loaded.sources.equals(p.sources)
    assert "    def helper(self):\n        self.spend(2)" in loaded.sources.source.tolist()


def test_without_the_option_there_are_no_lines_and_no_code_from_files():
    model = Does(hungry)
    with nbprof.profile() as p:
        model(X)
    assert p.lines.empty and p.sources.empty


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("recompute", [False, True])
def test_kernels_and_gpu_memory_go_to_their_lines(gpu, flushing, recompute):
    def forward(self, x):
        y = x @ weight
        return y.tanh()

    block = Does(forward)
    model = Does(lambda self, x: checkpoint(self.block, x, use_reentrant=False), block=block)
    model = model if recompute else block
    weight = torch.ones(64, 64, device="cuda", requires_grad=True)
    x = torch.ones(32, 64, device="cuda")
    gpu.launched.clear()
    with nbprof.profile(lines=True) as p:
        model(x).sum().backward()
    assert_lines_add_up(p)
    products = [ns / 1e6 for name, ns in gpu.launched if "mm" in name]
    product, tanh = line(p, "x @ weight"), line(p, "y.tanh()")
    assert len(products) == 2 + recompute
    assert product.cuda_fwd_ms == pytest.approx(products[0])
    assert product.cuda_bwd_ms == pytest.approx(sum(products[1:]), abs=0.0015)
    assert product.cuda_alloc_bytes == (8 + 16 + 8 * recompute) * KIB
    assert (product.cuda_held_bytes, tanh.cuda_held_bytes) == (0, 0 if recompute else 8 * KIB)
