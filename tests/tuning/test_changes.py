"""Each built-in change's code runs as pasted, does what `apply` does, and can be undone."""

import copy

import pytest
import torch
from torch import nn

from nbprof.checkpointing import is_checkpointed
from nbprof.tuning import search, trial
from tests.support.changes import stack
from tests.tuning.planted import Training, frozen, tuned

SET_UP = """
block = group = state = "the user's own"
jobs = {"a b": Training()}
step = jobs["a b"].step
step()
"""


@pytest.fixture
def all_help(monkeypatch):
    """Every change that keeps the results is taken, and the more of them the better."""

    def time(self, end, precise):
        row = self._row
        row.status, row.speedup = "faster", 2.0 * len(self._plan)
        row.speedup_low, row.speedup_high, row.ms_before, row.ms_after = 1.5, 9.0, 2.0, 1.0

    monkeypatch.setattr(trial.Trial, "_time", time)
    monkeypatch.setattr(search.Search, "_compare", lambda self: None)


def notebook(code, *changes, **options):
    torch.manual_seed(0)
    namespace = {"Training": Training, "nn": nn, "stack": stack, "tuned": tuned}
    exec(code, namespace)
    if changes:
        exec(f"result = tuned(step, *{changes}, **{options})", namespace)
    return namespace


def two_steps(job, step):
    job.generator.manual_seed(0)
    torch.manual_seed(0)
    step(), step()
    return [p.detach().clone() for p in job.model.parameters()]


def test_pasted_and_applied_training_agree_with_the_original(all_help, monkeypatch):
    monkeypatch.setattr("random.random", lambda: 0)
    monkeypatch.setattr("numpy.random.rand", lambda: 0)
    set_up = SET_UP.replace("step()", "jobs['a b'].model[2].p = 0\nstep()")
    plain, pasted = notebook(set_up), notebook(set_up)
    applied = notebook(set_up, "channels_last", "fused_optimizer")
    result, job = applied["result"], applied["jobs"]["a b"]
    assert result.df.chosen.all() and "jobs['a b'].optimizer" in result.code
    exec(result.code, pasted)
    assert {pasted[name] for name in ("block", "group", "state")} == {"the user's own"}

    expected = two_steps(plain["jobs"]["a b"], plain["step"])
    learnt = two_steps(job, result.apply())
    assert frozen(two_steps(pasted["jobs"]["a b"], pasted["step"])) == frozen(learnt)
    assert not learnt[0].is_contiguous() and job.optimizer.param_groups[0]["fused"]
    # The convolution's bias has no true gradient before a batch norm.
    torch.testing.assert_close([learnt[0], *learnt[2:]], [expected[0], *expected[2:]])

    result.undo()
    weight = job.model[0].weight
    assert weight.equal(learnt[0]) and not job.optimizer.param_groups[0]["fused"]
    tensors = weight, weight.grad, *job.optimizer.state[weight].values()
    assert all(tensor.is_contiguous() for tensor in tensors)


def test_autocast_and_no_grad(all_help):
    set_up = "import torch\nnet = nn.Sequential(nn.Linear(8, 8))\nnet[0].bias.requires_grad_(False)"
    set_up += "\nstep = lambda: net(torch.ones(2, 8))"
    applied, pasted = notebook(set_up, "autocast", "no_grad", tolerance=0.1), notebook(set_up)
    before, result = pasted["step"](), applied["result"]
    exec(result.code, pasted)
    after = pasted["step"]()
    assert after.dtype == torch.float32 and not after.requires_grad and not after.equal(before)
    assert result.apply()().equal(after)
    twin = copy.deepcopy(pasted["net"])
    twin[0].weight.zero_()
    assert not twin(torch.ones(2, 8)).equal(after)
    result.undo()
    assert applied["step"]().equal(before)
    assert [p.requires_grad for p in applied["net"].parameters()] == [True, False]


def test_no_grad_leaves_a_model_that_gradients_pass_through():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    result = tuned(lambda: second(first(torch.ones(2))).sum().backward(), "no_grad")
    assert result.df.status[0] == "skipped"


def test_the_lowest_total_is_by_checkpointing(cost):
    set_up = (
        "import torch\nnet = stack()\nstep = lambda: net(torch.ones(1000, 16)).sum().backward()"
    )
    applied, pasted = notebook(set_up, "checkpoint", goal="memory"), notebook(set_up)
    result = applied["result"]
    assert result.df.status[0] == "smaller" and result.max_error == 0
    before, after = result.comparison.before, result.comparison.after
    assert result.total_bytes == pytest.approx(after.summary.memory["cpu"].total_bytes, rel=0.05)
    assert result.total_bytes < 0.8 * before.summary.memory["cpu"].total_bytes
    assert not any(map(is_checkpointed, applied["net"].modules()))
    exec(result.code, pasted)
    assert any(map(is_checkpointed, pasted["net"].modules()))


@pytest.mark.parametrize("change", ["compile", "compile_blocks"])
def test_compiling_happens_once_however_often_it_is_applied(cost, monkeypatch, change):
    compiled, real = [], torch.compile

    def backend(graph, _):
        compiled.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=backend))
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(3))
    net, x = nn.Sequential(*blocks), torch.ones(2, 8, requires_grad=True)
    (row,) = tuned(lambda: net(x), change, seconds=600).df.itertuples()
    assert row.status in ("same", "smaller") and row.compile_ms > 0 and len(compiled) == 1
    assert not any("forward" in vars(module) for module in net.modules())


def test_fused_attention(all_help):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 32}
    config = transformers.GPT2Config(**sizes, attn_implementation="eager")
    model, tokens = transformers.GPT2LMHeadModel(config), torch.arange(8)[None]
    result = tuned(lambda: model(tokens, labels=tokens).loss.backward(), "fused_attention")
    assert result.code.endswith('model.set_attn_implementation("sdpa")')
    assert model.config._attn_implementation == "eager"
    result.apply()
    assert model.config._attn_implementation == "sdpa"
    result.undo()
    assert model.config._attn_implementation == "eager"
