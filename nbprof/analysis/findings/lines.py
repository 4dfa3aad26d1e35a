"""Points to `--lines` when the tree ends at a row whose own code is the cost."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from nbprof.analysis.findings.figures import Figures, largest
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding
from nbprof.model.tree import parent_positions, without_children
from nbprof.units import format_bytes

#: The share of the wall time, or of the peak, from which a row's own code dominates.
OWN_SHARE = 0.5
MIN_OWN_BYTES = 8 * 2**20
_INSTALLED = re.compile(r"(site|dist)-packages")
_ACTION = "Profile again with --lines, or lines=True, to see which lines it is."


def find(profile: ProfileData) -> Iterator[Finding]:
    summary = profile.summary
    if summary.source != "live" or len(profile.lines) or "lines" in summary.missing:
        return
    figures = Figures(profile)
    candidates = figures.rows[_has_code_of_its_own(figures.rows)]
    # They give the same advice, so one is enough.
    if found := [*_time(figures, candidates), *_memory(figures, candidates)]:
        yield max(found, key=figures.share)


def _own(figures: Figures, column: str) -> pd.Series[float]:
    rows = figures.rows
    values = without_children(rows[column].to_numpy(float), parent_positions(rows))
    return pd.Series(values, rows.index).fillna(0)


def _time(figures: Figures, candidates: pd.DataFrame) -> Iterator[Finding]:
    # Waits and a slow first call have findings of their own.
    cold = (figures.rows["first_call_ms"] - figures.rows["later_call_ms"]).fillna(0).clip(lower=0)
    host = _own(figures, "cpu_ms") - _own(figures, "sync_ms") - _own(figures, "cpu_comm_ms") - cold
    host *= 1 - (figures.summary.overhead_ms or 0) / figures.wall
    for values, most in ((host, figures.gpu_idle), (_own(figures, "cuda_ms"), figures.wall)):
        time, path, whose = _largest_class(candidates, values)
        if figures.matters(time := min(time, most), OWN_SHARE):
            evidence = f"Outside child modules, {whose} took {figures.of_cell(time)}."
            yield Finding("self_time", path, "Self time dominates", evidence, _ACTION, time)


def _memory(figures: Figures, candidates: pd.DataFrame) -> Iterator[Finding]:
    size, path, whose = _largest_class(candidates, _own(figures, f"{figures.device}_at_peak_bytes"))
    if size >= max(MIN_OWN_BYTES, OWN_SHARE * figures.peak):
        yield Finding(
            "self_memory",
            path,
            "Self memory dominates",
            f"Outside child modules, {whose} allocated {format_bytes(size)} of the "
            f"{format_bytes(figures.peak)} at the peak.",
            _ACTION,
            saving_bytes=size,
        )


def _has_code_of_its_own(rows: pd.DataFrame) -> pd.Series[bool]:
    """A library's leaf, such as `Linear`, is one call, and its line would say nothing new."""
    files = rows["source_file"].tolist()
    is_users = np.array([isinstance(file, str) and not _INSTALLED.search(file) for file in files])
    is_module = (rows["kind"] == "module") & (rows["path"].isin(rows["parent"]) | is_users)
    # Compiled code has no lines.
    compiled = set(rows["path"][rows["kind"] == "compiled"])
    for path, parent in zip(rows["path"], rows["parent"], strict=True):
        if parent in compiled:
            compiled.add(path)
    return (is_module | rows["kind"].isin(["root", "section"])) & ~rows["path"].isin(compiled)


def _largest_class(rows: pd.DataFrame, values: pd.Series[float]) -> tuple[float, Any, Any]:
    """The largest total of a class or another row, its largest row, and a name for its code."""
    values = values.reindex(rows.index).fillna(0)
    groups = rows["type"].where(rows["kind"] == "module", rows["path"]).fillna("")
    members = values[groups == values.groupby(groups).sum().idxmax()]
    row = largest(rows, members)
    whose = {"root": "the cell's own code", "section": "the section's own code"}.get(
        str(row["kind"]), f"the code of {row['type']}"
    )
    layers = f" in {len(members):,} rows" if len(members) > 1 else ""
    return float(members.sum()), row["path"], whose + layers
