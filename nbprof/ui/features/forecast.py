"""The total in the header, and what the browser needs to forecast the rows that are ticked."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nbprof.analysis.forecast.choice import Chooser
from nbprof.analysis.forecast.code import Address, addresses, by_hand, remark_on
from nbprof.analysis.forecast.replay import Replay, can_forecast
from nbprof.ui import header, total_memory
from nbprof.ui.charts.base import axis
from nbprof.ui.feature import Feature
from nbprof.ui.view_model import ViewModel
from nbprof.units import format_bytes

#: The curve has this many spans of time, and one more wherever checkpointing a row changes it.
_SPANS = 1000


def _facts(model: ViewModel) -> list[header.Fact]:
    device = total_memory.main_device(model)
    name = f"{model.device_name()} " * (device == "cuda")
    if not (shares := total_memory.shares(model, device)):
        return []
    text = f"{name}total {format_bytes(shares[0].bytes)}"
    if (older := (shares[0].bytes or 0) - model.profile.summary.memory[device].peak_bytes) > 0:
        text += f" (peak + {format_bytes(older)} already in use)"
    return [header.Fact(text, f"{shares[0].help} {total_memory.line(model, ', ')}.", lead=True)]


def _has_graph(model: ViewModel) -> bool:
    if model.is_comparison or not can_forecast(model.profile):
        return False
    return model.profile.step_calls["backward_start_ms"].count() > 0


def _data(model: ViewModel) -> dict[str, Any] | None:
    """The rows that can be ticked."""
    if not _has_graph(model):
        return None
    replay = Replay(model.profile)
    paths = model.profile.df["path"].iloc[Chooser(replay).candidates()].tolist()
    return {"device": replay.device, "paths": paths} if paths else None


def _arguments(address: Address | None) -> dict[str, Any]:
    """What the browser needs to write a row into a call of `nbprof.checkpoint`."""
    if address is None or not address.model.variable:
        return {"byHand": by_hand([])}
    return {
        "variable": address.model.variable,
        "remark": remark_on(address.model),
        "name": repr(address.name),
        "list": repr(address.list_name),
        "listSize": address.list_size,
    }


def _curve(model: ViewModel) -> dict[str, Any]:
    """The highest level in each span of time, and what each row adds to which spans."""
    replay = Replay(model.profile)
    candidates = np.sort(Chooser(replay).candidates())
    edges = np.flatnonzero(np.diff(replay.is_kept, prepend=False))
    even = np.linspace(0, len(replay.times), _SPANS, dtype=np.int64)
    changes, starts, levels = replay.condensed(candidates, [*even, *edges])
    spans = np.split(np.array(changes[1:]).T, changes.row.searchsorted(range(1, len(candidates))))
    paths, times = model.profile.df["path"].iloc[candidates], replay.effects.extra_ms[candidates]
    known, dry = addresses(model.profile), model.profile.summary.dry
    rows = {
        path: {"changes": own.tolist(), "ms": None if dry else ms, **_arguments(known.get(path))}
        for path, own, ms in zip(paths, spans, times.tolist(), strict=False)
    }

    # In the units of the memory chart, which the forecast is drawn over.
    points = model.profile.memory_timeline
    points = points[points["device"] == replay.device]
    return {
        "x": (replay.times[starts] / axis("ms", float(points["time_ms"].max()))[0]).tolist(),
        "unit": axis("bytes", float(points["bytes"].max()))[0],
        "levels": np.where(replay.is_kept[starts], levels, None).tolist(),  # type: ignore[call-overload]
        "older": replay.budget.older_bytes,
        "rows": rows,
    }


def _resources(model: ViewModel) -> dict[str, Callable[[], Any]]:
    return {"forecast": partial(_curve, model)} if _has_graph(model) else {}


FEATURE = Feature("forecast", facts=_facts, data=_data, resources=_resources)
