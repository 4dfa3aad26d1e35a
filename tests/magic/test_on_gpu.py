"""`%%modprof` on a training step on a GPU, real or simulated."""

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch import nn

import nbprof
from nbprof.units import format_bytes, format_ms
from tests.support.checks import assert_adds_up

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("view", ["", "--view memory"])
def test_a_training_step_shows_its_kernels_and_its_peak(view, capsys, tmp_path):
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)).cuda()
    shell = InteractiveShell.instance(ipython_dir=str(tmp_path))
    shell.user_ns.update(model=model, x=torch.ones(64, 256, device="cuda"))
    shell.user_ns["optimizer"] = torch.optim.AdamW(model.parameters())
    shell.run_line_magic("reload_ext", "nbprof")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    shell.run_cell(
        f"%%modprof -o p {view}\nmodel(x).sum().backward()\noptimizer.step()"
    ).raise_error()

    p, text = shell.user_ns["p"], capsys.readouterr().out
    assert_adds_up(p)
    assert f"CUDA peak {format_bytes(torch.cuda.max_memory_allocated() - before)}" in text
    assert (p.df.cuda_bwd_ms[p.df.kind == "module"] > 0).all()
    line = next(line for line in text.splitlines() if "Sequential" in line)
    assert (
        format_bytes(p.df.cuda_held_bytes[1]) if view else format_ms(p.df.cuda_bwd_ms[1])
    ) in line
    p.save(tmp_path / "step.nbprof")
    assert nbprof.load(tmp_path / "step.nbprof").df.equals(p.df)
