"""The planted faults and their healthy twins. The faults are model-labelled."""

import os
from dataclasses import replace
from typing import NamedTuple

from tests.benchmarks.advice.job import Job

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class Case(NamedTuple):
    job: Job
    #: The rule that should speak. A healthy job has none.
    rule: str | None = None
    #: Other rules whose findings are true of this job.
    also: tuple[str, ...] = ()


def pair(name, rule, healthy, also=(), **fault):
    """A fault, and the same job without it."""
    return {name: Case(replace(healthy, **fault), rule, also), f"{name}-twin": Case(healthy)}


PREDICT = {"optimizer": None}
SCRATCH = Job("gru", batch=64, steps=16, scratch=True, **PREDICT)
CHECKPOINTED = "import nbprof; nbprof.checkpoint(model, 'Gated')"
CASES = {
    **pair("files", "data_wait", Job("poolformer", steps=20), data="files"),
    "stream": Case(Job("unet", steps=20, data="stream"), "data_wait"),
    "decoding": Case(
        Job("gru", steps=8 * CORES, data="encoded", workers=CORES, **PREDICT), "data_wait"
    ),
    **pair("in-memory", "data_wait", Job("tiny", batch=1024, **PREDICT), data="memory"),
    "restarts": Case(
        Job("glu", steps=8, epochs=3, data="files", workers=1, start_s=0.15),
        "data_wait",
        ("slow_step",),
    ),
    **pair("generator", "between_steps", Job("distilbert"), data="generator"),
    **pair("adam", "optimizer", Job("recommender", optimizer="Adam", fused=True), fused=False),
    "adamw": Case(Job("recommender", optimizer="AdamW"), "optimizer"),
    "rmsprop": Case(Job("recommender", optimizer="RMSprop", steps=12), "optimizer"),
    "lbfgs": Case(Job("glu", optimizer="LBFGS")),
    **pair("cold", "cold_start", Job("unet", extra="wait"), warm=False),
    **pair("inference", "unused_gradients", Job("neox", **PREDICT), unused_graph=True),
    **pair("teacher", "unused_gradients", Job("glu", teacher=True), unused_graph=True),
    **pair("losses", "memory_growth", Job("distilbert", validate_every=1), keeps="losses"),
    "rare-losses": Case(Job("unet", steps=16, validate_every=3, keeps="losses"), "memory_growth"),
    **pair("outputs", "memory_growth", Job("gru", keeps="recent", **PREDICT), keeps="outputs"),
    "release": Case(replace(SCRATCH, keeps="outputs"), "memory_growth", ("self_memory",)),
    "release-alone": Case(SCRATCH, "self_memory"),
    **pair("history", "memory_growth", Job("gru", keeps="short history"), keeps="history"),
    "longer-batches": Case(Job("neox", batch=2, steps=8, sizes="longer")),
    **pair("last-step", "slow_step", Job("neox"), stall_at=9),
    **pair("timed-step", "slow_step", Job("glu", recorded=slice(1, 4)), stall_at=7),
    **pair("validation", "slow_step", Job("poolformer", validate_every=5), stall_at=7),
    **pair("garbage", "slow_step", Job("gru", collects=True, frozen=True), frozen=False),
    "outlier": Case(Job("unet", sizes="outlier"), "slow_step"),
    **pair("python", "self_time", Job("unet", batch=2), extra="loop"),
    "temporary": Case(Job("glu", steps=3, extra="pairs"), "self_memory", ("self_time",)),
    **pair("one-by-one", "roofline", Job("tiny", 48, 4, ops=True, **PREDICT), one_by_one=True),
    **pair("activations", "checkpoint", Job("glu", steps=2), batch=96),
    "activations-unet": Case(Job("unet", batch=64, steps=2), "checkpoint"),
    "activations-neox": Case(Job("neox", batch=64, steps=2), "checkpoint"),
    # Checkpointing the blocks of these would fail or gain nothing. Any that is advised is tried.
    "overwrites": Case(Job("overwrites", batch=96, steps=2), None, ("checkpoint",)),
    "remembers": Case(Job("remembers", batch=96, steps=2), None, ("checkpoint", "self_memory")),
    "checkpointed": Case(Job("glu", batch=256, steps=2, code=CHECKPOINTED), None, ("checkpoint",)),
    **pair("compiling", "compilation", Job("glu", compiled=True, **PREDICT), warm=False),
    **pair(
        "shapes",
        "recompilation",
        Job("glu", sizes="ragged", compiled=True, dynamic=True, **PREDICT),
        ("slow_step",),
        dynamic=False,
    ),
    "branch": Case(Job("tiny", steps=100, extra="branch", compiled=True, **PREDICT), "graph_break"),
}

#: The jobs for which each kind of forecast is made and then tried.
FORECASTS = {
    f"forecast-{model}": Job(model, batch=300 if model == "contrastive" else 8, steps=1)
    for model in (
        "unet",
        "glu",
        "poolformer",
        "distilbert",
        "neox",
        "overwrites",
        "remembers",
        "contrastive",
    )
}
