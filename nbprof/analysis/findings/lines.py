"""Points to `--lines` when the tree ends at a row whose own code is the cost."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from nbprof.analysis.findings.figures import Figures, largest
from nbprof.analysis.findings.step_figures import MIN_STEPS, StepFigures
from nbprof.model.data import ProfileData
from nbprof.model.source_files import is_library
from nbprof.model.summary import Finding
from nbprof.units import format_bytes

#: The share of the wall time, or of the peak, from which a row's own code dominates.
OWN_SHARE = 0.5
MIN_OWN_BYTES = 8 * 2**20
_ACTION = "Profile again with --lines, or lines=True, to see which lines it is."


def find(profile: ProfileData) -> Iterator[Finding]:
    summary = profile.summary
    if summary.source != "live" or len(profile.lines) or "lines" in summary.missing:
        return
    figures = StepFigures(profile)
    candidates = figures.rows[_has_code_of_its_own(figures.rows)]
    # They give the same advice, so one is enough.
    if found := [*_time(figures, candidates), *_memory(figures, candidates)]:
        yield max(found, key=figures.share)


def _time(figures: StepFigures, candidates: pd.DataFrame) -> Iterator[Finding]:
    # Waits and a slow first call have findings of their own.
    host = figures.own("cpu_ms") - figures.own("sync_ms") - figures.own("cpu_comm_ms")
    if figures.is_busy:
        # The waits for a core in backward passes may all have been in one row.
        host -= figures.own("cpu_bwd_ms")
    host = (host - figures.cold_ms()) * (1 - (figures.summary.overhead_ms or 0) / figures.wall)
    for values, most in ((host, figures.gpu_idle), (figures.own("cuda_ms"), figures.wall)):
        time, path, whose = _largest_class(candidates, values)
        time = min(time, most)
        evidence = f"Outside child modules, {whose} took {figures.of_cell(time)}"
        if not figures.matters(time, OWN_SHARE):
            # One stall elsewhere, such as a garbage collection, must not hide what steps spend.
            if values is not host or figures.worker_wait_ms or not figures.matters(time, 0):
                continue
            share = _share_of_a_step(figures, candidates, path)
            if share < OWN_SHARE:
                continue
            evidence += f", and {share:.0%} of a typical step"
        yield Finding(
            "self_time", path, "Self time dominates", f"{evidence}.", _ACTION, cost_ms=time
        )


def _share_of_a_step(figures: StepFigures, candidates: pd.DataFrame, path: str) -> float:
    """The median share of a step that the host spends in the own code of this row's class."""
    if len(figures.detailed_steps) < MIN_STEPS - 1 or figures.gpu_idle < OWN_SHARE * figures.wall:
        return 0.0
    classes = _classes(candidates)
    members = figures.rows.index.isin(classes.index[classes == classes[path]])
    own = figures.by_step("cpu_fwd_ms", "cpu_bwd_ms")
    own -= figures.by_step("sync_ms", "cpu_comm_ms")
    steps = figures.steps.loc[own.index]
    # Waits for a core in backward have no row, so all of a step's count against these rows.
    shares = (own.loc[:, members].sum(axis=1) - steps["preempted_ms"]) / steps["running_ms"]
    return float(shares.median() * (1 - (figures.summary.overhead_ms or 0) / figures.wall))


def _memory(figures: Figures, candidates: pd.DataFrame) -> Iterator[Finding]:
    size, path, whose = _largest_class(candidates, figures.own(f"{figures.device}_at_peak_bytes"))
    if size >= max(MIN_OWN_BYTES, OWN_SHARE * figures.peak):
        yield Finding(
            "self_memory",
            path,
            "Self memory dominates",
            f"Outside child modules, {whose} allocated {format_bytes(size)} of the "
            f"{format_bytes(figures.peak)} at the peak.",
            _ACTION,
            cost_bytes=size,
        )


def _has_code_of_its_own(rows: pd.DataFrame) -> pd.Series[bool]:
    """A library's leaf, such as `Linear`, is one call, and its line would say nothing new."""
    files = rows["source_file"].tolist()
    is_users = np.array([isinstance(file, str) and not is_library(file) for file in files])
    is_module = (rows["kind"] == "module") & (rows["path"].isin(rows["parent"]) | is_users)
    # Compiled code has no lines.
    compiled = set(rows["path"][rows["kind"] == "compiled"])
    for path, parent in zip(rows["path"], rows["parent"], strict=True):
        if parent in compiled:
            compiled.add(path)
    return (is_module | rows["kind"].isin(["root", "section", "method"])) & ~rows["path"].isin(
        compiled
    )


def _classes(rows: pd.DataFrame) -> pd.Series[str]:
    """Modules of one class share their code, and any other row has its own."""
    return rows["type"].where(rows["kind"] == "module", rows["path"]).fillna("")


def _largest_class(rows: pd.DataFrame, values: pd.Series[float]) -> tuple[float, Any, Any]:
    """The largest total of a class or another row, its largest row, and a name for its code."""
    values = values.reindex(rows.index).fillna(0)
    groups = _classes(rows)
    members = values[groups == values.groupby(groups).sum().idxmax()]
    row = largest(rows, members)
    owner = {"root": "cell", "section": "section", "method": "method"}.get(str(row["kind"]))
    whose = f"the {owner}'s own code" if owner else f"the code of {row['type']}"
    layers = f" in {len(members):,} rows" if len(members) > 1 else ""
    return float(members.sum()), row["path"], whose + layers
