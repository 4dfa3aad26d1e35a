"""Turns a profile's figures into a short list of things worth fixing."""

from __future__ import annotations

from dataclasses import replace

from nbprof.analysis.findings import (
    checkpoint,
    compiles,
    leaks,
    lines,
    loader,
    process,
    roofline,
    rules,
    steps,
    xla,
)
from nbprof.analysis.findings.figures import Figures
from nbprof.analysis.findings.step_figures import CAUSE_SHARE
from nbprof.analysis.ranks import stragglers
from nbprof.model.data import ProfileData
from nbprof.model.schema import ROOT
from nbprof.model.summary import BY_GRAPHS, UNTIMED, Finding

MAX_FINDINGS = 5
#: The rules whose action a trial would settle, with its goal.
_TRIED = {
    "unused_gradients": "",
    "launch_overhead": "",
    "optimizer": "",
    "roofline": "",
    "checkpoint": " --goal memory",
}
_FAMILIES = (
    loader.find,
    rules.find,
    steps.find,
    leaks.find,
    process.find,
    checkpoint.find,
    compiles.find,
    roofline.find,
    stragglers,
    lines.find,
)
#: While the memory goes elsewhere, these would mislead.
_BLAMING_ACTIVATIONS = ("checkpoint", "self_memory")
#: Where rows' device times are not known, their host times and the host's memory would mislead.
_WITHOUT_ROW_TIMES = {BY_GRAPHS: (loader.find, xla.find), UNTIMED: (compiles.find,)}


def find(profile: ProfileData) -> list[Finding]:
    """The findings, ranked by the share of the cell's time or peak memory that each is about."""
    families = _WITHOUT_ROW_TIMES.get(profile.summary.device_timing, _FAMILIES)
    found = [finding for family in families for finding in family(profile)]
    found = [_with_trial(finding) for finding in found if not _is_explained(finding, found)]
    causes = profile.summary.memory_causes
    is_held = causes.holders and any(finding.rule == "memory_growth" for finding in found)
    if causes.untracked or causes.garbage or is_held:
        found = [finding for finding in found if finding.rule not in _BLAMING_ACTIVATIONS]
    return sorted(found, key=Figures(profile).share, reverse=True)[:MAX_FINDINGS]


def _with_trial(finding: Finding) -> Finding:
    # An optimizer that has no saving cannot be fused, and no trial changes how often it steps.
    if finding.rule not in _TRIED or (finding.rule == "optimizer" and not finding.saving_ms):
        return finding
    pointer = f"%%modprof --tune{_TRIED[finding.rule]} measures what such changes gain."
    return replace(finding, action=f"{finding.action} {pointer}")


def _is_explained(finding: Finding, found: list[Finding]) -> bool:
    """Whether it is about the cell's own time, of which a finding on the steps says more."""
    return (finding.rule, finding.path) == ("self_time", ROOT) and any(
        other.rule == "between_steps"
        or (
            (other.rule, other.path) == ("slow_step", ROOT)
            and (other.saving_ms or other.cost_ms or 0) >= CAUSE_SHARE * (finding.cost_ms or 0)
        )
        for other in found
    )
