"""`%%modprof --dry` and `nbprof --dry`."""

import subprocess
import sys

import pytest
import torch

import nbprof
from tests.capture.dry.support import mlp, total

InteractiveShell = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell

CODE = """
import torch
model = torch.nn.Linear(2**16, 2**16).cuda()
loss = model(torch.ones(1, 2**16).cuda()).sum()
loss.backward()
best, width = loss.item() / 2, 2**16
torch.save(model.state_dict(), "model.pt")
with open("other.pt", "wb") as file:
    torch.save(model.state_dict(), file)
"""


def test_a_cell_leaves_the_variables_as_they_were(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    model = mlp(8)
    shell = InteractiveShell.instance(user_ns={"model": model, "best": 3.0})
    try:
        shell.run_line_magic("load_ext", "nbprof")
        shell.run_cell(f'%%modprof --dry --device "24 GiB" --quiet\n{CODE}').raise_error()
    finally:
        InteractiveShell.clear_instance()
    variables = shell.user_ns
    assert (variables["model"], variables["best"], variables["torch"]) == (model, 3.0, torch)
    assert "loss" not in variables
    assert total(variables["_modprof"], "cuda") == pytest.approx(2**35, rel=1e-4)
    assert "model" in set(variables["_modprof"].df["path"])
    assert not list(tmp_path.iterdir())


def test_a_script_is_held_to_a_card(tmp_path):
    (tmp_path / "train.py").write_text(CODE)
    command = [sys.executable, "-m", "nbprof", "--dry", "--device", "T4", "-o", "p.nbprof"]
    done = subprocess.run([*command, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "does not fit T4" in done.stdout
    assert "Nothing was written at train.py:7" in done.stdout
    assert nbprof.load(tmp_path / "p.nbprof").summary.card == "T4"
    assert not (tmp_path / "model.pt").exists()
