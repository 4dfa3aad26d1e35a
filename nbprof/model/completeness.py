"""Whether a profile measured enough to be held to a limit."""

from __future__ import annotations

import pandas as pd

from nbprof.errors import ProfileError
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.notes import kind_of

#: The kinds of a note on runs that did different work. An unsound profile passes no check.
UNSOUND, UNEVEN = "unsound", "uneven"
#: The kind of the note on how many runs finished before an error or an interrupt.
ROUNDS = "rounds"
#: What to do about a limit's figure that is missing.
_TO_MEASURE = {
    "peak": " Measure without --no-memory (memory=True).",
    "total": " It needs a model and memory=True, and is in a .nbprof file but no CSV or trace.",
    "flops": " Measure with --ops (ops=True).",
}


class CannotCheck(ProfileError, AssertionError):
    """A limit was neither kept nor broken, for want of figures. That is no pass."""


def why_no_pass(profile: ProfileData) -> str | None:
    """Sentences on why the profile cannot pass a limit of any kind, or `None` if it can."""
    summary = profile.summary
    if summary.failure:
        return f"It ended in {summary.failure.type}."
    if caveats := [note for note in profile.notes if kind_of(note) == UNSOUND]:
        return " ".join(caveats)
    if not ran_modules(profile.df).any() and not _has_other_work(profile):
        if summary.covers:
            return f"No module ran in what it covers: {summary.covers}. Choose steps that run."
        return (
            "No module ran in it. An iterator may have been used up, as by a warm-up. To check "
            "code that has no modules, put it in torch.profiler.record_function()."
        )
    if 0 < (ranks := profile.ranks["rank"].nunique()) < (summary.world_size or 0):
        return f"It has only {ranks:,} of the job's {summary.world_size:,} ranks."
    return uneven_batches(profile)


def not_measured(limit: str, label: str, where: str) -> str:
    """Why the limit named `limit` could not be checked, and what would let it be."""
    hint = _TO_MEASURE.get(limit, "")
    return f"The limit on {limit} cannot be checked: nbprof has no {label} for {where}.{hint}"


def ran_modules(df: pd.DataFrame) -> pd.Series[bool]:
    """Which rows are modules that ran. A CSV may lack any of the columns that tell."""
    is_module = df["kind"].isin(("module", "compiled", "scripted", "fused"))
    signs = df[["calls", "cpu_ms", "cuda_ms", "cpu_alloc_bytes", "cuda_alloc_bytes"]]
    return is_module & ((signs > 0).any(axis=1) | signs.isna().all(axis=1))


def _outermost_modules(df: pd.DataFrame) -> list[str]:
    """The paths of the modules that the code called itself. Their calls count its batches."""
    outermost: list[str] = []
    inside: set[str] = set()
    for path, parent, ran in zip(df["path"], df["parent"], ran_modules(df), strict=True):
        if ran and parent not in inside:
            outermost.append(path)
        if ran or parent in inside:
            inside.add(path)
    return outermost


def uneven_batches(profile: ProfileData) -> str | None:
    """Sentences on it, if the code did not call its models as often in one run as in another."""
    if profile.summary.runs < 2:
        return None
    uneven = uneven_calls(profile, _outermost_modules(profile.df))
    return uneven and f"{uneven} If an iterator ran out, make it anew in each run."


def uneven_calls(profile: ProfileData, paths: list[str]) -> str | None:
    """A sentence on the first of these rows whose calls differ between the runs, if any do."""
    runs = profile.runs[profile.runs["path"].isin(paths)]
    calls = runs.pivot(index="run", columns="path", values="calls").fillna(0)
    uneven = set(calls.columns[calls.max() > calls.min()])
    if (path := next((path for path in paths if path in uneven), None)) is None:
        return None
    counts = calls[path].to_numpy()
    most, least = counts.argmax(), counts.argmin()
    return (
        f"The runs did different work: the calls of {path} were {counts[most]:,.10g} in run "
        f"{most + 1} and {counts[least]:,.10g} in run {least + 1}, and the table is the mean."
    )


def used_gpu(profile: ProfileData) -> bool:
    """Whether the code used an accelerator, even if its kernels or its memory were not reported."""
    if profile.summary.accelerator != "cuda":
        return True
    figures = profile.df[[name for name in schema.METRICS if name.startswith("cuda_")]]
    missing = profile.summary.missing
    # Without a GPU, a live profile gives a reason for both groups of columns.
    unreported = profile.summary.source == "live" and "cuda" in missing
    return bool((figures > 0).any().any()) or (unreported and "cuda_memory" not in missing)


def _has_other_work(profile: ProfileData) -> bool:
    """Whether a profile in which no module ran is that of real work, such as plain operators."""
    df = profile.df
    if df["kind"].isin(schema.MODULE_KINDS).any():
        return False
    signs = df[["cuda_ms", "cpu_alloc_bytes", "cuda_alloc_bytes", "flops"]]
    has_rows = df["kind"].isin(("section", "optimizer")) | (df["kind"] == "data") & (df.calls > 1)
    return bool((signs > 0).any().any() or has_rows.any() or len(profile.ops))
