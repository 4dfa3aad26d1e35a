"""`nbprof check`: holds nbprof's figures against independent ones, on the machine at hand."""

from __future__ import annotations

import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch

from nbprof._version import __version__
from nbprof.capture import devices
from nbprof.capture.backend.accelerators import CUDA
from nbprof.selfcheck import any_device, compiled, gpu, host
from nbprof.selfcheck.outcome import Outcome

Check = Callable[[], Iterator[Outcome]]

#: Each check, by what it covers.
HOST_CHECKS: dict[str, Check] = {
    "Host times": host.times,
    "Host memory": host.memory,
    "Host results": partial(any_device.same_results, "cpu"),
    "Host overhead": partial(any_device.overhead, "cpu"),
}
GPU_CHECKS: dict[str, Check] = {
    "Kernel times": partial(gpu.kernel_times, CUDA),
    "GPU memory": partial(gpu.memory, CUDA),
    "Launch counts": partial(gpu.launch_counts, CUDA),
    "GPU results": partial(any_device.same_results, "cuda"),
    "GPU overhead": partial(any_device.overhead, "cuda"),
    "Compiled kernels": partial(compiled.kernels, "cuda"),
}


@dataclass(repr=False)
class Report:
    """What `check` found. It is true if no check failed, and `str` gives the printed text."""

    versions: dict[str, str]
    outcomes: list[Outcome]

    @property
    def passed(self) -> bool:
        return all(outcome.verdict != "FAIL" for outcome in self.outcomes)

    def __bool__(self) -> bool:
        return self.passed

    def _tally(self) -> str:
        verdicts: list[str] = [outcome.verdict for outcome in self.outcomes]
        words = {"pass": "passed", "FAIL": "failed", "skipped": "skipped"}
        return ", ".join(f"{verdicts.count(verdict)} {word}" for verdict, word in words.items())

    def __repr__(self) -> str:
        return f"<nbprof check: {self._tally()}>"

    def __str__(self) -> str:
        table = [("Check", "Expected", "Got", "Verdict")]
        table += [(o.name, o.expected, o.got, o.verdict) for o in self.outcomes]
        notes = dict.fromkeys(note for outcome in self.outcomes for note in outcome.notes)
        blocks = _aligned(list(self.versions.items())), _aligned(table), "\n".join(notes)
        return "\n\n".join(filter(None, (*blocks, f"{self._tally()}.")))


def check() -> Report:
    """Prove nbprof on this machine, and print a report that is fit for a bug report.

    It takes about a minute. On a GPU it uses the current device, and resets its peak statistics.
    """
    has_gpu = CUDA.is_available()
    outcomes = [outcome for named in HOST_CHECKS.items() for outcome in _run(*named)]
    for name, function in GPU_CHECKS.items():
        skipped = Outcome(name, "-", "-", "skipped", ("No CUDA or ROCm GPU is available.",))
        outcomes += _run(name, function) if has_gpu else [skipped]
    report = Report(_versions(), outcomes)
    # A terminal that is not UTF-8 has no sign for micro.
    print(str(report).replace("µ", "u"))
    return report


def _run(name: str, function: Check) -> Iterator[Outcome]:
    try:
        # Making a layer draws random numbers, and the user's stream of them must not move.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            yield from function()
    except Exception as error:
        cause = type(error).__name__
        yield Outcome(name, "no error", cause, "FAIL", (f"{name}: {cause}: {error}",))


def _versions() -> dict[str, str]:
    env = devices.environment()
    return {
        "nbprof": __version__,
        "Python": f"{env['python']} ({sys.implementation.name}) on {platform.platform()}",
        "torch": f"{env['torch']}, CUDA {env['cuda'] or 'none'}, {env['threads']} threads",
        "numpy": np.__version__,
        "pandas": pd.__version__,
        **{device["device"]: str(device["name"]) for device in env["devices"]},
    }


def _aligned(rows: Sequence[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
