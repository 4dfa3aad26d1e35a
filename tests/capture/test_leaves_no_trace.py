"""The profiled code behaves as it does unprofiled, and torch is left as it was found."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.profiler import record_function

import nbprof
from nbprof.attribution.rows import RowTree
from nbprof.attribution.totals import Totals
from nbprof.capture.backend.hooks import wrapper
from nbprof.capture.modules.models import Models
from nbprof.capture.modules.structure import LiveRow
from tests.support.checks import assert_adds_up, rows, torch_state
from tests.support.models import Does, calls, mlp, noted

X = torch.ones(2, 8)


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_nothing_stays_installed(error):
    def forward(self, x):
        self.net(x).sum().backward()
        if error:
            raise error

    model = Does(forward, net=mlp())
    model.net(X).sum().backward()
    before, seen = torch_state(model), []
    for _ in range(3):
        try:
            with nbprof.profile(ops=True) as p:
                model(X)
        except (ValueError, KeyboardInterrupt) as raised:
            assert type(raised) is error
        seen.append(calls(p))
    assert torch_state(model) == before
    assert seen[0] == seen[1] == seen[2] != {}


def test_the_model_is_freed_at_once_inside_and_after_the_block():
    gc.disable()
    try:
        early, late = mlp(), mlp()
        refs = weakref.ref(early[0].weight), weakref.ref(late[0].weight)
        with nbprof.profile() as p:
            late(early(X))
            del early
            assert refs[0]() is None
        del late
        assert refs[1]() is None
    finally:
        gc.enable()
    assert pickle.loads(pickle.dumps(p)).df.equals(p.df)


def test_a_parametrized_model_is_freed_too():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    ref = weakref.ref(model)
    with nbprof.profile() as p:
        model(X)
        del model
        gc.collect()
        assert ref() is None
    assert calls(p)["model.parametrizations.weight.0"] == 1


def test_looking_for_names_keeps_no_tensor_alive():
    model = mlp()
    with nbprof.profile():
        x = torch.ones(8)
        with torch.no_grad():
            refs = weakref.ref(x), weakref.ref(model(x))
        del x
        assert [ref() for ref in refs] == [None, None]


def test_copies_made_in_the_cell_carry_nothing_of_ours():
    model = mlp()
    buffer = io.BytesIO()
    with nbprof.profile():
        expected = model(X)
        clone, pickled = copy.deepcopy(model), pickle.dumps(model)
        torch.save(model, buffer)
    assert b"nbprof" not in pickled + buffer.getvalue()
    assert vars(clone).keys() == vars(model).keys()
    assert torch.equal(clone(X), expected)


class Annotated(nn.Module):
    def forward(self, x):
        with record_function("inside"):
            return x + 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        lambda model: torch.jit.script(nn.Sequential(model, Annotated(), Annotated())),
        lambda model: torch.jit.trace(model, X),
        torch.fx.symbolic_trace,
        lambda model: torch.export.export(model, (X,)).module(),
        torch.vmap,
    ],
)
def test_transforms_work_in_the_cell(convert):
    model = mlp()
    with nbprof.profile() as p:
        found = convert(model)(X)
    assert torch.equal(found, convert(model)(X))
    assert_adds_up(p)


def test_hooks_autocast_and_inference_mode_still_apply():
    model = mlp()
    model[0].register_forward_hook(lambda module, args, output: output * 0)
    with nbprof.profile() as p, torch.inference_mode(), torch.autocast("cpu"):
        output = model(X)
    assert output.dtype == torch.bfloat16 and output.is_inference()
    assert torch.equal(output[0], model[2].bias.bfloat16())
    assert p.details.output_dtypes[1] == "bfloat16"


def test_a_keyword_named_module_reaches_the_model():
    class Takes(nn.Module):
        def forward(self, module):
            return module

    with nbprof.profile():
        assert Takes()(module=X) is X


def test_other_profilers_get_an_error_or_a_note_and_the_next_profile_works():
    model = mlp()
    with torch.profiler.profile(), pytest.raises(nbprof.ProfileError, match="already running"):
        nbprof.profile().start()
    with nbprof.profile() as outer:
        with pytest.raises(nbprof.ProfileError, match="nested"):
            nbprof.profile().start()
        model(X)
        with torch.profiler.profile() as theirs:
            model(X)
        model(X)
    assert sum(event.name == "aten::linear" for event in theirs.events()) == 2
    assert calls(outer)["model"] == 3
    assert outer.df.cpu_alloc_bytes.isna().all()
    assert noted(outer, "torch.profiler started")
    with nbprof.profile() as after:
        model(X).sum().backward()
    assert rows(after).loc["model", ["cpu_bwd_ms", "cpu_alloc_bytes"]].gt(0).all()


def test_a_scheduled_profiler_does_not_kill_the_process():
    code = """
import torch, nbprof
model = torch.nn.Linear(2, 2)
for steps_inside in (0, 1):
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
    with torch.profiler.profile(schedule=schedule) as theirs:
        try:
            with nbprof.profile():
                model(torch.ones(2))
                for _ in range(steps_inside):
                    theirs.step()
        except nbprof.ProfileError:
            pass
        for _ in range(2):
            model(torch.ones(2))
            theirs.step()
with nbprof.profile() as p:
    model(torch.ones(2))
print(p.df.calls.tolist())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[1, 1]\n"), done.stderr


def test_kineto_stays_quiet_after_torch_profiler_has_run(either_recorder):
    # Kineto reads its log level once, so this needs a process in which nbprof did not come first.
    code = """
import os, torch, nbprof
with torch.profiler.profile():
    pass
os.write(2, b"|")
with nbprof.profile():
    os.write(2, b"the user's own")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    theirs, _, ours = done.stderr.rpartition("|")
    if not theirs:
        pytest.skip("this torch's Kineto is quiet by itself")
    assert ours == "the user's own"


def test_global_hooks_stand_in_if_torch_drops_the_call_slot(monkeypatch):
    monkeypatch.setattr(wrapper, "has_call_slot", lambda: False)
    model = mlp()
    with nbprof.profile() as p:
        model(X).sum().backward()
    assert_adds_up(p)
    assert list(calls(p).values()) == [1] * 4
    assert (p.df.cpu_bwd_ms > 0).all()
    assert noted(p, "global hooks")
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.parametrize(
    "part",
    [
        (Totals, "add"),
        (Models, "row_for"),
        (Models, "finish"),
        (RowTree, "range_row"),
        (LiveRow, "stand_in"),
    ],
)
def test_a_fault_of_the_profiler_does_not_cost_the_cell(
    part, monkeypatch, flush_always, swallowed_faults
):
    def broken(*args):
        raise ZeroDivisionError("planted")

    flush_always()
    monkeypatch.setattr(*part, broken)
    model = mlp()
    before = torch_state(model)
    with nbprof.profile() as p, record_function("range"):
        output = model(X)
        output.sum().backward()
    assert model[0].weight.grad.any()
    model.zero_grad()
    assert torch_state(model) == before
    assert torch.equal(output, model(X))
    assert noted(p, "planted")
    assert "planted" in str(p)
    swallowed_faults.clear()


@pytest.mark.parametrize(
    ("part", "missing"),
    [
        ("attribution.memory.levels.DeviceMemory.add", "cpu_peak_bytes"),
        ("attribution.ops.operators.OperatorTotals.add", "flops"),
        ("attribution.table.parameter_columns", "params"),
        ("capture.threads.Threads.forget_earlier_holders", "cpu_alloc_bytes"),
        ("attribution.ops.operators.OperatorTotals._columns", None),
        ("attribution.timeline.SpanSample.columns", None),
        ("capture.modules.state_sizes.OptimizerSizes.fill", None),
        ("capture.modules.models.Models.finish", None),
        ("capture.devices.environment", None),
        ("capture.gpu.audit.Audit.stop", None),
    ],
)
def test_a_side_figure_that_fails_leaves_the_table(part, missing, monkeypatch, swallowed_faults):
    monkeypatch.setattr(f"nbprof.{part}", lambda *args, **options: 1 / 0)
    model = mlp()
    with nbprof.profile(ops=True) as p:
        model(X).sum().backward()
    assert calls(p) == {"model": 1, "model.0": 1, "model.1": 1, "model.2": 1}
    assert (p.df.cpu_fwd_ms > 0).all()
    assert missing is None or p.df[missing].isna().all()
    assert "ZeroDivisionError" in str(p) and "model" in str(p)
    swallowed_faults.clear()
