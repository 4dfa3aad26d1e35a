"""Speaks when the loop waits for its DataLoader, with the advice that suits that loader."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbprof.analysis.findings.figures import Figures, counted, known, largest
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding

#: The share of the cell from which the wait counts.
SHARE = 0.20
#: About what it costs to fetch a batch from a worker. A cheaper batch gains nothing from one.
HANDOVER_MS = 1.0
_SLICE = "Keep them in one tensor, and slice each batch out of it."
_SPLIT = (
    "Each worker would repeat this IterableDataset's samples, so first make sure that it splits "
    "them by get_worker_info(). "
)
_CHEAPER = "Make a sample cheaper, as by decoding or tokenizing it once, before the loop."


class _Advice(NamedTuple):
    text: str
    #: Whether it is known to shorten the wait.
    saves: bool = True


def find(profile: ProfileData) -> Iterator[Finding]:
    figures = Figures(profile)
    loader = largest(figures.rows[figures.rows["kind"] == "data"], figures.rows["cpu_ms"])
    if loader is None:
        return
    # However many workers there are, the loop waits for its first batch.
    waits = profile.steps.set_index("step")["data_ms"]
    first_batch = (
        max(known(waits.get(0, 0.0) - waits.median()), 0.0) if num_workers(loader) else 0.0
    )
    wait = float(min(loader["cpu_ms"] - first_batch, figures.gpu_idle))
    if figures.matters(wait, SHARE, in_operators=False):
        advice = _advice(profile, figures, loader)
        batches = counted(loader["calls"], "batch", "batches")
        yield Finding(
            "data_wait",
            loader["path"],
            "Waiting on the DataLoader",
            f"Fetching {batches} took {figures.of_cell(loader['cpu_ms'])}.",
            advice.text,
            saving_ms=wait if advice.saves else None,
            cost_ms=None if advice.saves else wait,
        )


def num_workers(loader: Any) -> int | None:
    """The loader's `num_workers`. A trace does not tell it."""
    found = re.search(r", num_workers=(\d+)", str(loader["extra_repr"]))
    return int(found[1]) if found else None


def _advice(profile: ProfileData, figures: Figures, loader: Any) -> _Advice:
    settings, workers, cores = (
        str(loader["extra_repr"]),
        num_workers(loader),
        profile.env.get("cores"),
    )
    if re.match(r"Pipeline\w+\((list|tuple)\)", settings):
        return _Advice(
            "This is the pipeline's own loader, which preprocesses one input at a time. Tokenize "
            "the whole list in one call, and give the model batches."
        )
    in_memory = r"(Subset\()*(list|tuple|Tensor|TensorDataset)\)*, num_workers="
    if re.match(in_memory, settings) and "collate_fn=" not in settings:
        return _Advice(
            "The samples are in memory already, and the time goes on fetching them one by one. "
            + _SLICE
        )
    if loader["cpu_ms"] < HANDOVER_MS * loader["calls"]:
        return _Advice(
            "A batch is too cheap to gain from workers. If the samples fit in memory, "
            + _SLICE.lower(),
            saves=False,
        )
    if workers and "persistent_workers=True" not in settings and _waits_rarely(profile, workers):
        return _Advice(
            "Few steps wait. If they begin an epoch, set persistent_workers=True, so that the "
            "workers are not started again."
        )
    caution = _SPLIT if "iterable=True" in settings else ""
    if figures.is_busy or (cores and workers is not None and max(workers, 1) >= cores):
        return _Advice(
            "Every core is in use, so more workers help only if they wait for a disk or a "
            f"network. {caution}{_CHEAPER}",
            saves=False,
        )
    limit = f" from {workers} to at most {cores}" if cores and workers is not None else ""
    return _Advice(
        f"{caution}Raise num_workers{limit}, so that batches are ready before they are needed."
    )


def _waits_rarely(profile: ProfileData, workers: int) -> bool:
    """Whether fewer steps wait than would if the workers could not keep up.

    Slow workers finish their batches together, so that one step in `workers` waits.
    """
    waits = profile.steps["data_ms"].dropna()
    return bool(waits.nlargest(len(waits) // (2 * workers)).sum() > 0.8 * waits.sum())
