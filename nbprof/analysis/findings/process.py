"""Memory that no row's tensors account for: the process's, garbage, and the allocator's cache."""

from __future__ import annotations

from collections.abc import Iterator

from nbprof.analysis.findings.figures import counted
from nbprof.analysis.findings.remedies import for_garbage, for_untracked
from nbprof.model.data import ProfileData
from nbprof.model.memory import Untracked
from nbprof.model.schema import ROOT
from nbprof.model.summary import Finding
from nbprof.units import format_bytes


def find(profile: ProfileData) -> Iterator[Finding]:
    summary = profile.summary
    causes, allocator = summary.memory_causes, summary.allocator
    if causes.untracked:
        yield _untracked(profile, causes.untracked)
    if garbage := causes.garbage:
        yield Finding(
            "garbage",
            garbage.path,
            "Tensors wait for the garbage collector",
            f"Up to {format_bytes(garbage.bytes)} of tensors was in reference cycles, which only "
            f"Python's collector frees. {garbage.path} allocated the most of it.",
            for_garbage(),
            saving_bytes=garbage.bytes,
        )
    if allocator and allocator.retries:
        setting = "Start Python with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or lower"
        yield Finding(
            "allocator_retries",
            ROOT,
            "The allocator had to empty its cache",
            f"It found no room {counted(allocator.retries, 'time')} with up to "
            f"{format_bytes(allocator.reserved_bytes)} reserved. Each time it waited for the "
            "device, gave its cache back and tried again.",
            f"{setting if summary.accelerator == 'cuda' else 'Lower'} the peak. Tensors whose "
            "sizes change from step to step make it worse.",
            cost_bytes=allocator.reserved_bytes,
        )


def _untracked(profile: ProfileData, found: Untracked) -> Finding:
    tensors = profile.summary.memory.get("cpu")
    evidence = (
        f"The process {'kept' if found.is_kept else 'briefly took'} {format_bytes(found.bytes)} "
        f"that torch did not allocate, where its tensors rose by "
        f"{format_bytes(tensors.peak_bytes if tensors else None)}."
    )
    whose = "The cell's own code" if found.path == ROOT else found.path
    action = for_untracked(found)
    if found.line:
        lines = profile.lines
        code = lines["source"][(lines["file"] == found.file) & (lines["line"] == found.line)]
        text = "".join(f": {line}" for line in code.dropna()[:1])
        evidence += f" {whose} took the most, at {found.file}:{found.line}{text or '.'}"
    elif found.path:
        evidence += f" {whose} took the most."
        action += "" if len(profile.lines) or found.holder else " --lines names the line."
    return Finding(
        "untracked_memory",
        found.path or ROOT,
        "Memory grows outside torch",
        evidence,
        action,
        cost_bytes=found.bytes,
    )
