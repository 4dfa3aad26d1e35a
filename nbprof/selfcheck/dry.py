"""Holds a dry run against a real one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from nbprof.capture.session import Capture
from nbprof.selfcheck.any_device import label
from nbprof.selfcheck.outcome import Outcome, judged
from nbprof.units import format_bytes

#: How far a dry run's peak may be from the real one. A GPU's allocator can hand out a block that
#: is up to a megabyte larger than was asked for.
TOLERANCE = {"cpu": 0.02, "cuda": 0.05}


def _layers(device: str) -> None:
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)
    x = torch.ones(2048, 256, device=device)
    for _ in range(2):
        model(x).square().mean().backward()
        optimizer.step()


def _transformer(device: str) -> None:
    """Attention with dropout, autocast and the default optimizer all differ from the host's."""
    model = nn.TransformerEncoderLayer(512, 8, batch_first=True).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    x = torch.ones(16, 1024, 512, device=device)
    for _ in range(2):
        with torch.autocast(device):
            loss = model(x).mean()
        loss.backward()
        optimizer.step()


#: The steps that are run on each kind of device, by their names in the report.
STEPS: dict[str, dict[str, Callable[[str], None]]] = {
    "cpu": {"linear layers": _layers},
    "cuda": {"linear layers": _layers, "transformer": _transformer},
}


def peaks(device: str) -> Iterator[Outcome]:
    is_old = device == "cuda" and torch.cuda.get_device_properties(0).major < 8
    for name, step in STEPS[device].items():
        run = partial(step, device)
        run()  # Libraries take their workspaces at the first call.
        with Capture() as real:
            run()
        # The card only chooses the kernels for attention.
        with Capture(dry=True, device="T4" if is_old else None) as dry:
            run()
        want, got = (p.df[f"{device}_peak_bytes"].iloc[0] for p in (real, dry))
        expected = f"{format_bytes(want)} within {TOLERANCE[device]:.0%}"
        passed = abs(got - want) <= TOLERANCE[device] * want
        yield judged(f"{label(device)} dry run, {name}", expected, format_bytes(got), passed, dry)
