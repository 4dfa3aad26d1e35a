"""Speaks when the loop waits for its DataLoader, with the advice that suits that loader."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbprof.analysis.findings.figures import Figures, counted, known, largest
from nbprof.analysis.findings.workers import HANDOVER_MS, Pace, pace_of
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding
from nbprof.units import format_ms

#: The share of the cell from which the wait counts.
SHARE = 0.20
_SLICE = "Keep them in one tensor, and slice each batch out of it."
_SPLIT = (
    "Each worker would repeat this IterableDataset's samples, so first make sure that it splits "
    "them by get_worker_info(). "
)
_FEW_WAIT = "Few steps wait. If they begin an epoch,"
_CHEAPER = "Make a sample cheaper, as by decoding or tokenizing it once, before the loop."


class _Advice(NamedTuple):
    text: str
    #: Whether it is known to shorten the wait.
    saves: bool = True
    #: The part of the wait that it leaves.
    leaves_ms: float = 0.0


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
        pace = pace_of(profile, figures, loader, num_workers(loader))
        advice = _advice(profile, figures, loader, pace, wait)
        batches = counted(loader["calls"], "batch", "batches")
        evidence = f"Fetching {batches} took {figures.of_cell(loader['cpu_ms'])}."
        if pace:
            evidence += (
                f" Its slowest stage is {pace.slowest_stage}, with {pace.slowest_share:.0%} of the "
                f"{format_ms(pace.work)} that making a batch takes."
            )
        yield Finding(
            "data_wait",
            loader["path"],
            "Waiting on the DataLoader",
            evidence,
            advice.text,
            saving_ms=wait - advice.leaves_ms if advice.saves else None,
            cost_ms=None if advice.saves else wait,
        )


def num_workers(loader: Any) -> int | None:
    """The loader's `num_workers`. A trace does not tell it."""
    found = re.search(r", num_workers=(\d+)", str(loader["extra_repr"]))
    return int(found[1]) if found else None


def _advice(
    profile: ProfileData, figures: Figures, loader: Any, pace: Pace | None, wait: float
) -> _Advice:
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
    if (
        workers
        and "persistent_workers=True" not in settings
        and (_starts_take(profile, loader, wait) if pace else _waits_rarely(profile, workers))
    ):
        return _Advice(
            ("Most of the wait is for the workers to start:" if pace else _FEW_WAIT)
            + " set persistent_workers=True, so that the workers are not started again."
        )
    caution = _SPLIT if "iterable=True" in settings else ""
    if pace and cores and workers is not None:
        advice = _by_pace(pace, workers, cores, wait, loader["calls"], figures.is_busy)
        names_workers = "num_workers" in advice.text
        return advice._replace(text=caution * names_workers + advice.text)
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


def _by_pace(
    pace: Pace, workers: int, cores: int, wait: float, batches: float, is_busy: bool
) -> _Advice:
    """How many workers would hide the wait, or why none would."""
    stage = pace.slowest_stage
    stage = {"dataset": "the dataset's own code", "collate": "collating"}.get(stage, stage)
    cheaper = f"Make {stage} cheaper, as by doing its work once, before the loop."
    if is_busy and pace.on_core > SHARE * pace.work:
        return _Advice(
            f"Every core is in use, so there are too few cores for more workers. {cheaper}",
            saves=False,
        )
    leaves_ms = (pace.best(cores) - pace.rest) * batches
    # A wait that is left may be too short to speak of.
    if pace.rest >= (1 - SHARE) * pace.best(cores):
        if (needed := pace.workers_to_hide) > workers:
            return _Advice(
                f"{counted(needed, 'worker')} would hide it, so raise num_workers from {workers} "
                f"to {needed}."
            )
        return _Advice(
            "The workers keep up on average, so the loop waits for slow batches, or while large "
            f"ones are handed over. Raise prefetch_factor, or send smaller dtypes. {cheaper}",
            saves=False,
        )
    text = (
        f"There are too few cores for workers to hide it: that would take about "
        f"{math.ceil(pace.cores_to_hide)}, and there {'is' if cores == 1 else 'are'} {cores}. "
        + cheaper
    )
    useful = math.ceil(pace.work / pace.best(cores))
    if is_busy:
        useful = min(useful, cores)  # The workers' time then includes their waits for a core.
    if useful > workers and leaves_ms < (1 - SHARE) * wait:
        return _Advice(f"{text} Until then, num_workers={useful} shortens it.", leaves_ms=leaves_ms)
    return _Advice(text, saves=False)


def _starts_take(profile: ProfileData, loader: Any, wait: float) -> bool:
    """Whether most of the wait is for workers that were started again."""
    stages = profile.pipeline
    starts = stages[(stages["path"] == loader["path"]) & (stages["kind"] == "start")]
    times = starts["calls"].sum() / (num_workers(loader) or 1)
    return bool(times > 1 and starts["cpu_ms"].sum() * (1 - 1 / times) > wait / 2)


def _waits_rarely(profile: ProfileData, workers: int) -> bool:
    """Whether fewer steps wait than would if the workers could not keep up.

    Slow workers finish their batches together, so that one step in `workers` waits.
    """
    waits = profile.steps["data_ms"].dropna()
    return bool(waits.nlargest(len(waits) // (2 * workers)).sum() > 0.8 * waits.sum())
