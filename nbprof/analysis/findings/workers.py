"""What workers could do for a loader, going by its stages."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from nbprof.analysis.findings.figures import Figures
from nbprof.model.data import ProfileData

#: About what it costs to fetch a batch from a worker. A cheaper batch gains nothing from one.
HANDOVER_MS = 1.0


class Pace(NamedTuple):
    """A loop and its loader. Times are milliseconds for each batch."""

    slowest_stage: str
    #: That stage's share of `work`.
    slowest_share: float
    #: What making a batch takes, and how much of that is on a core.
    work: float
    on_core: float
    #: What the loop does with a batch, and on how many cores.
    rest: float
    threads: int

    @property
    def workers_to_hide(self) -> int:
        """How many workers would keep up with the loop, given cores enough."""
        return math.ceil(self.work / self.rest)

    @property
    def cores_to_hide(self) -> float:
        return self.on_core / self.rest + self.threads

    def best(self, cores: int) -> float:
        """The least that a batch can take on this many cores, which the loop and workers share."""
        return self.rest * max(self.cores_to_hide / cores, 1)


def pace_of(
    profile: ProfileData, figures: Figures, loader: Any, workers: int | None
) -> Pace | None:
    """`None` if the loader's stages were not seen."""
    stages = profile.pipeline
    stages = stages[(stages["path"] == loader["path"]) & (stages["kind"] != "start")]
    if not (work := float(stages["cpu_ms"].sum())) > 0 or not loader["calls"] > 0:
        return None
    slowest, batches = stages.iloc[int(stages["cpu_ms"].argmax())], loader["calls"]
    share = slowest["cpu_ms"] / work
    if not workers:  # The row's time is without the waits for a core, unlike the stages'.
        work = min(work, loader["cpu_ms"])
    return Pace(
        slowest["stage"],
        share,
        work / batches,
        min(work, loader["fetch_core_ms"]) / batches,
        _rest_ms(profile, figures, loader) + HANDOVER_MS,
        1 if figures.root["cuda_ms"] > 0 else profile.env.get("threads") or 1,
    )


def _rest_ms(profile: ProfileData, figures: Figures, loader: Any) -> float:
    """The median over the steps that used the loader, so that set-up has no part in it."""
    rows = profile.part_rows[profile.part_rows["path"] == loader["path"]].set_index("part")
    parts = profile.parts.assign(batches=profile.parts["part"].map(rows["calls"]))
    steps = parts.groupby(["rank", "run", "step", "loop_phase"])[
        ["cpu_ms", "data_ms", "cuda_ms", "batches"]
    ].sum()
    if (steps := steps[steps["batches"] > 0]).empty:
        return float(max(figures.wall - loader["cpu_ms"], 0.0) / loader["calls"])
    rest = (steps["cpu_ms"] - steps["data_ms"]).clip(lower=steps["cuda_ms"])
    return float((rest / steps["batches"]).median())
