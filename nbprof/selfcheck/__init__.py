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
from nbprof.capture.backend import accelerators
from nbprof.capture.backend.accelerators.base import Accelerator, Device
from nbprof.capture.backend.accelerators.untraced import Untraced
from nbprof.capture.backend.accelerators.xla import Xla
from nbprof.selfcheck import any_device, compiled, dry, gpu, host, untraced
from nbprof.selfcheck.outcome import Outcome

Check = Callable[[], Iterator[Outcome]]
_NO_OTHER = "Nor is MPS, XPU, XLA or another accelerator."

#: Each check, by what it covers.
HOST_CHECKS: dict[str, Check] = {
    "Host times": host.times,
    "Host memory": host.memory,
    "Host dry run": partial(dry.peaks, "cpu"),
    "Host results": partial(any_device.same_results, "cpu"),
    "Host overhead": partial(any_device.overhead, "cpu"),
}


def device_checks(kind: Accelerator) -> dict[str, Check]:
    """The checks that suit this kind of device."""
    label = any_device.label(kind.type)
    results = {f"{label} results": partial(any_device.same_results, kind.type)}
    if isinstance(kind, Xla):
        return {"XLA steps": partial(untraced.xla_steps, kind), **results}
    results[f"{label} overhead"] = partial(any_device.overhead, kind.type)
    if isinstance(kind, Untraced):
        return {
            f"{label} times": partial(untraced.row_times, kind),
            f"{label} memory": partial(untraced.memory, kind),
            **results,
        }
    return {
        "Kernel times": partial(gpu.kernel_times, kind),
        f"{label} memory": partial(gpu.memory, kind),
        "Launch counts": partial(gpu.launch_counts, kind),
        **results,
        "Compiled kernels": partial(compiled.kernels, kind.type),
        **({"GPU dry run": partial(dry.peaks, "cuda")} if kind is accelerators.CUDA else {}),
    }


#: CUDA's, which are also those that are listed as skipped where there is no device.
GPU_CHECKS = device_checks(accelerators.CUDA)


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

    It takes about a minute. It uses the current device of whichever accelerator is present, and
    on CUDA and XPU resets its peak statistics.
    """
    kind = accelerators.present()
    checks = device_checks(kind) if kind and kind is not accelerators.CUDA else GPU_CHECKS
    outcomes = [outcome for named in HOST_CHECKS.items() for outcome in _run(*named)]
    for name, function in checks.items():
        skipped = Outcome(
            name,
            "-",
            "-",
            "skipped",
            (
                "No CUDA or ROCm GPU is available.",
                _NO_OTHER,
            ),
        )
        outcomes += _run(name, function) if kind else [skipped]
    report = Report(_versions(kind), outcomes)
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


def _versions(kind: Accelerator | None) -> dict[str, str]:
    env = devices.environment([Device(kind, 0)] if isinstance(kind, Untraced) else ())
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
