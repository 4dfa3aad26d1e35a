"""Every snippet that nbprof offers runs as pasted, and checkpoints what it was forecast for."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import nbprof
from nbprof.analysis.findings import checkpoint
from nbprof.checkpointing import is_checkpointed
from tests.support.changes import Residual, stack
from tests.support.models import Does

SET_UP = """
checkpoint = block = partial = p = "the user's own"
x = torch.ones(1000, 16)
def train(argument):
    argument(x).sum().backward()
"""
#: Each makes a model, and then gives the statement that trains it.
NOTEBOOKS = {
    "a variable": ("net = stack()", "train(net)"),
    "a dict": ("nets = {'a b': stack()}", "train(nets['a b'])"),
    "an attribute": (
        "class Job: pass\njob = Job(); job.net = stack()",
        "train(job.net)",
    ),
    "called past its parent": (
        "net = Does(lambda m, x: m.a.b[1](m.a.b[0](x)), a=Does(None, b=stack([512] * 2).layers))",
        "train(net)",
    ),
    "a plain list": (
        "net = Does(lambda m, x: m.plain[1](m.plain[0](x))); net.plain = [stack(), stack()]",
        "train(net)",
    ),
    "called but not held": (
        "other = stack(); net = Does(lambda m, x: other(m.own(x)), own=stack())",
        "train(net)",
    ),
    "two models": ("one, two = stack(), stack()", "train(lambda x: two(one(x)))"),
    "a method": (
        "net = Does(None, body=stack())",
        "train(net.body.forward)",
    ),
    "a section": (
        "def run(m, x):\n    with torch.profiler.record_function('s'): return m.body(x)\n"
        "net = Does(run, body=stack())",
        "train(net)",
    ),
    "odd names": (
        "net = nn.Sequential()\n"
        "for name in ['it\\'s', 'a b', '{i}', 'x\\nimport os', '007', 'a#2']:\n"
        "    net.add_module(name, Residual(128))",
        "train(net)",
    ),
}


def notebook(make):
    namespace = {"__name__": "__main__", "torch": torch, "nn": nn}
    namespace |= {"stack": stack, "Does": Does, "Residual": Residual}
    exec(SET_UP + make, namespace)
    return namespace


def profiled(namespace, statement):
    namespace["capture"] = nbprof.profile()
    exec(f"with capture as result:\n    {statement}", namespace)
    del namespace["capture"]
    return namespace.pop("result")


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_each_snippet_in_a_fresh_namespace(name, monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_SAVING_BYTES", 2**18)
    make, statement = NOTEBOOKS[name]
    p = profiled(notebook(make), statement)
    before = p.summary.memory["cpu"].peak_bytes
    offers = {f.code: f.peak_bytes for f in (p.forecast("Residual"), p.fit(1).forecast)}
    offers |= {f.code: before - f.saving_bytes for f in p.findings if f.rule == "checkpoint"}
    assert {finding.code for finding in p.findings} <= {"", *offers}
    for code, peak in offers.items():
        fresh = notebook(make)
        held = dict(fresh)
        exec(code, fresh)
        assert fresh.pop("nbprof") is nbprof and fresh.keys() == held.keys()
        assert all(fresh[key] is value for key, value in held.items())
        assert profiled(fresh, statement).df.cpu_peak_bytes[0] == pytest.approx(peak, rel=0.05)


def test_a_list_stands_for_all_its_members_and_it_can_be_undone():
    namespace = notebook("net = stack()")
    code = profiled(namespace, "train(net)").forecast("Residual").code
    assert code == "import nbprof\nnbprof.checkpoint(net, 'layers')"
    exec(code, namespace)
    assert all(map(is_checkpointed, namespace["net"].layers))
    nbprof.undo_checkpoint(namespace["net"])
    assert not any(map(is_checkpointed, namespace["net"].modules()))


def test_a_model_that_no_variable_leads_to_gets_no_code():
    namespace = notebook("def run():\n    inner = stack()\n    train(inner)")
    forecast = profiled(namespace, "run()").forecast("Residual")
    assert forecast.code == ""
    assert "pass it to nbprof.checkpoint, followed by 'layers'" in forecast.notes[-1]


def test_code_for_a_function_says_so(stacked):
    assert "# Put this in the function that has model." in stacked.forecast("Residual").code


def test_a_stored_variable_cannot_become_other_code(stacked, tmp_path):
    stacked.save(tmp_path / "p.nbprof")
    p = nbprof.load(tmp_path / "p.nbprof")
    p._data().details["variable"] = "print('hello')"
    assert p.forecast("Residual").code == ""


def test_no_message_guesses_the_name_of_the_users_profile():
    guess = re.compile(r"""["`].*(?<![\w.{])p\.(select|fit|forecast|save|roofline)\(""")
    files = [f for f in Path(nbprof.__file__).parent.rglob("*") if f.suffix in (".py", ".js")]
    assert [f.name for f in files if guess.search(f.read_text(encoding="utf-8"))] == []
