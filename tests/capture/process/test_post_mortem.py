"""Each cause of running out of memory is named, and the cell runs once the remedy is followed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import nbprof
from tests.capture.process import staged
from tests.capture.process.staged import MIB, ROOM, Notebook, step
from tests.support.models import Does

#: For each stage: the cause, what held the most, and words of the account.
EXPECTED = {
    "too_large": ("too large", "activations", "model.0.0 (32.0 MiB)"),
    "leak": ("leak", "kept from earlier steps", "`kept` keeps"),
    "leak_outside_torch": ("leak", "taken outside torch", "`kept` holds"),
    "leftovers": ("leftovers", "from earlier cells", "`old['features']` (140 MiB)"),
    "last_traceback": ("leftovers", "the last error's traceback", "traceback 140 MiB"),
}


def check(name, outcome):
    cause, label, words = EXPECTED[name]
    held = {key: size for key, size in outcome["held"].items() if not key.startswith("Python")}
    assert (outcome["cause"], max(held, key=held.get)) == (cause, label), outcome["text"]
    assert ROOM / 2 < held[label] <= ROOM and outcome["runs again"]
    if name != "leak" or hasattr(torch._C._autograd.SavedTensor, "data"):
        assert words in outcome["text"]
    assert outcome["text"].count("of memory") == outcome["text"].count("asked for") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_under_a_real_cap_on_the_host():
    done = subprocess.run(
        [sys.executable, "-m", staged.__name__],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    for name in EXPECTED:
        check(name, outcomes[name])


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("name", ["too_large", "leak", "leftovers", "last_traceback"])
def test_on_a_gpu(gpu, name):
    notebook = Notebook("cuda")
    gpu.shrink(ROOM, outside=300 * MIB)
    outcome = staged.outcome(*getattr(staged, name)(notebook))
    assert outcome["held"].pop("context and other processes") == 300 * MIB
    check(name, outcome)


@pytest.mark.simulated_gpu
def test_fragmentation(gpu):
    cell = (
        "wide = torch.empty(150 * 2**18, device=device); del wide\n"
        "pin = torch.empty(2 * 2**18, device=device)\n"
        "torch.empty(160 * 2**18, device=device)"
    )
    notebook = Notebook("cuda")
    gpu.shrink(ROOM)
    account = notebook.profile(cell).summary.failure.post_mortem
    assert (account.cause, account.requested_bytes) == ("fragmentation", 160 * MIB)
    assert (account.held[0].label, account.held[0].bytes) == ("reserved but unusable", 148 * MIB)
    assert "expandable_segments:True" in account.remedy
    notebook.run("del pin")
    gpu.shrink(ROOM)
    gpu.reserve.expandable = True
    assert notebook.profile(cell).summary.failure is None


@pytest.mark.simulated_gpu
def test_other_processes(gpu):
    notebook = Notebook("cuda")
    gpu.shrink(50 * MIB, outside=8 * 2**30)
    assert notebook.profile(step(3072)).summary.failure.post_mortem.cause == "other processes"
    gpu.reserve.outside = 300 * MIB
    assert notebook.profile(step(3072)).summary.failure is None


@pytest.mark.simulated_gpu
def test_reserved_memory_and_retries(gpu):
    def run(sizes):
        gpu.shrink(100 * MIB)
        with nbprof.profile() as p:
            for size in sizes:
                model(size)
        return p, [found.rule for found in p.findings]

    model = Does(lambda _, mib: torch.empty(mib * 2**18, device="cuda"))
    older = gpu.allocated
    p, rules = run([30, 40, 50])
    reserved = p.process_timeline.query("device == 'cuda'").bytes - older
    assert p.steps.cuda_reserved_bytes.iloc[-1] - older == reserved.iloc[-1] == 50 * MIB
    assert p.summary.allocator.reserved_bytes - older == 70 * MIB
    assert p.summary.allocator.retries == 1 and "allocator_retries" in rules
    assert "reserved" in [trace.name for trace in p.plot("memory").data]
    assert "allocator_retries" not in run([50, 50, 50])[1]


@pytest.mark.simulated_gpu
def test_fit_allows_for_the_context_and_the_gaps(gpu):
    notebook = Notebook("cuda")
    gpu.shrink(ROOM, outside=300 * MIB)
    p = notebook.profile(step(1024))
    fit = p.fit()
    assert p.summary.allocator.outside_bytes == 300 * MIB and p.summary.allocator.gap_bytes > 0
    torch.cuda.empty_cache()
    assert fit.batch > 3 and notebook.profile(step(int(1024 * fit.batch))).summary.failure is None


def test_the_models_state_and_the_line(tmp_path):
    model = Does(lambda self, x: self.greedy(self.net(x)), net=nn.Linear(2048, 2048))
    model.greedy = Does(lambda _, x: torch.empty(2**58 if optimizer.state else 1) + x)
    line = sys._getframe().f_lineno - 1
    optimizer, private = torch.optim.Adam(model.parameters()), {"secret": torch.ones(4 * MIB)}
    model(torch.ones(2048)).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError), nbprof.profile() as p:
        model(torch.ones(2048))
    account = p.summary.failure.post_mortem
    assert (account.requested_bytes, account.place) == (2**60, f"{__file__}:{line}")
    held = {held.label: round(held.bytes / MIB) for held in account.held}
    wanted = {"parameters and buffers": 16, "gradients": 16, "optimizer state": 32}
    assert wanted.items() <= held.items() and account.cause == "too large", account
    assert "secret" in str(p) and private
    p.save(tmp_path / "full.nbprof")
    stored = nbprof.load(tmp_path / "full.nbprof")
    texts = f"{stored} {stored.notes}"
    assert "`private[" in texts and "secret" not in texts and __file__ not in texts
