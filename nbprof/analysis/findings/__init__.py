"""Turns a profile's figures into a short list of things worth fixing."""

from __future__ import annotations

from nbprof.analysis.findings import (
    checkpoint,
    compiles,
    leaks,
    lines,
    loader,
    roofline,
    rules,
    steps,
)
from nbprof.analysis.findings.figures import Figures
from nbprof.analysis.ranks import stragglers
from nbprof.model.data import ProfileData
from nbprof.model.schema import ROOT
from nbprof.model.summary import Finding

MAX_FINDINGS = 5
_FAMILIES = (
    loader.find,
    rules.find,
    steps.find,
    leaks.find,
    checkpoint.find,
    compiles.find,
    roofline.find,
    stragglers,
    lines.find,
)


def find(profile: ProfileData) -> list[Finding]:
    """The findings, ranked by the share of the cell's time or peak memory that each is about."""
    found = [finding for family in _FAMILIES for finding in family(profile)]
    if any(finding.rule == "between_steps" for finding in found):  # It points to --lines too.
        found = [f for f in found if (f.rule, f.path) != ("self_time", ROOT)]
    return sorted(found, key=Figures(profile).share, reverse=True)[:MAX_FINDINGS]
