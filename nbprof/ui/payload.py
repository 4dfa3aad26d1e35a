"""What the browser is sent, as gzipped JSON.

The tree needs only `main`. The other resources are large and seldom used, so the widget asks the
kernel for each when it is first needed, which also keeps them out of the saved notebook.
"""

from __future__ import annotations

import gzip
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from nbprof.analysis.op_changes import op_changes
from nbprof.formats.to_json import to_json
from nbprof.model import schema
from nbprof.model.data import ComparisonData
from nbprof.ui import assets, colours, features, header, packing
from nbprof.ui.charts import base, of_rows, over_time
from nbprof.ui.features import lines
from nbprof.ui.view_model import ViewModel

#: Beyond this, the least costly entries of `Profile.ops` stay in Python.
MAX_OPS = 100_000


def main(model: ViewModel, depth: int | None) -> bytes:
    """The table and all that is shown around it."""
    profile = model.profile
    return _pack(
        {
            "isComparison": model.is_comparison,
            "depth": None if depth is None else int(depth),
            "facts": features.facts(model),
            "marks": list(features.marks(model).items()),
            "features": {feature.name: feature.data(model) for feature in features.FEATURES},
            "banner": header.banner(model),
            "findings": _findings(model),
            "budgets": {device: header.budget(model, device) for device in schema.DEVICES},
            "ranks": model.ranks,
            "rankSpread": _rank_spread(model),
            "table": packing.table(model),
            "details": packing.frame(profile.details),
            "ops": _ops(model),
            "whyNoClasses": model.why_no_classes(),
            "moduleKinds": schema.MODULE_KINDS,
            "namesKernels": "kernels" not in profile.summary.missing,
            "whyNoOps": profile.summary.missing.get("flops"),
            "chartStyle": {
                "layout": base.figure("", [])["layout"],
                "named": colours.NAMED,
                "otherClasses": colours.OTHER_CLASSES,
                "ink": colours.INK,
                "changeScale": colours.CHANGE_SCALE,
                "changeRange": colours.CHANGE_RANGE,
                "icicleRows": of_rows.ICICLE_ROWS,
                "icicleLevels": of_rows.ICICLE_LEVELS,
                "topRows": of_rows.TOP_ROWS,
                "labelLength": of_rows.LABEL_LENGTH,
                "amountRoom": of_rows.AMOUNT_ROOM,
            },
        }
    )


def verbatim(model: ViewModel) -> bytes:
    """The parts of `main` that redaction changes, for the live explorer to show in their place."""
    parts: dict[str, Any] = {
        "banner": header.banner(model),
        "marks": list(features.marks(model).items()),
        "details": packing.frame(model.profile.details),
        "features": {lines.FEATURE.name: lines.FEATURE.data(model)},
    }
    # Only the findings on compiled code and on leaks quote any. Others can be slow to find again.
    causes = model.profile.summary.memory_causes
    quotes = len(model.profile.compiles) or causes.holders or causes.untracked
    return _pack(parts | {"findings": _findings(model)} if quotes else parts)


def _findings(model: ViewModel) -> list[dict[str, Any]]:
    return [{**vars(finding), "saving": finding.stake} for finding in model.findings]


def resources(model: ViewModel) -> dict[str, Callable[[], bytes]]:
    """How to make each of the other resources, by the name that the browser asks for."""
    makers: dict[str, Callable[[], Any]] = {}
    for device in schema.DEVICES:
        makers[f"timeline:{device}"] = partial(over_time.timeline, model, device)
        makers[f"memory:{device}"] = partial(over_time.memory, model, device)
    for rank in model.ranks:
        makers[f"rank:{rank}"] = partial(_rank_table, model, rank)
    for feature in features.FEATURES:
        makers |= feature.resources(model)
    packed = {name: partial(_pack_result_of, make) for name, make in makers.items()}
    return {"plotly": assets.plotly_gzipped, **packed}


def _pack_result_of(make: Callable[[], Any]) -> bytes:
    return _pack(make())


def _pack(value: Any) -> bytes:
    return gzip.compress(to_json(value), compresslevel=1, mtime=0)


def _rank_table(model: ViewModel, rank: int) -> dict[str, Any]:
    return packing.table(ViewModel(model.result, rank))


def _ops(model: ViewModel) -> dict[str, Any]:
    """`Profile.ops`, with each name sent once: a kernel's can run to thousands of characters.

    A comparison sends the change in each figure.
    """
    ops = model.profile.ops
    if isinstance(model.result, ComparisonData):
        ops = op_changes(model.result).rename(columns=lambda name: name.removesuffix("_delta"))
    ops = ops.filter(["path", "op", "phase", "calls", "cpu_self_ms", "cuda_ms", "fuses"])
    if len(ops) > MAX_OPS:
        cost = ops[["cpu_self_ms", "cuda_ms"]].abs().sum(axis=1)
        ops = ops.iloc[np.argsort(-cost.to_numpy())[:MAX_OPS]]
    codes, names = pd.factorize(ops["op"])
    return {**packing.frame(ops.assign(op=codes)), "names": names.tolist()}


def _rank_spread(model: ViewModel) -> dict[str, Any]:
    """For each device, every row's fastest and slowest rank."""
    spread = {}
    for device in schema.DEVICES if model.ranks else ():
        key = f"{device}_ms"
        measured = model.profile.ranks[["path", "rank", key]].dropna().sort_values(key)
        ends = measured.groupby("path", as_index=False).agg(
            fastest=("rank", "first"),
            least=(key, "first"),
            slowest=("rank", "last"),
            most=(key, "last"),
        )
        spread[device] = packing.frame(ends)
    return spread
