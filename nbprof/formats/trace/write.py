"""A profile's timeline in the Chrome trace format, which Perfetto opens."""

from __future__ import annotations

import gzip
from collections.abc import Iterator
from typing import Any

import pandas as pd

from nbprof.errors import ProfileError
from nbprof.formats.atomic import replacing
from nbprof.formats.to_json import to_json
from nbprof.formats.trace.document import Event
from nbprof.model.data import ProfileData, StrPath
from nbprof.units import NS_PER_MS

_PROCESSES = {"cpu": (1, "Host"), "cuda": (2, "GPU")}


def write_trace(profile: ProfileData, path: StrPath) -> None:
    """Write one span for each call, backward node and kernel, named by its row's path."""
    if profile.summary.source == "csv":
        raise ProfileError("A profile from a CSV file has no timeline to export.")
    events = list(_spans(profile))
    curve = profile.memory_timeline
    for device, time, size in zip(curve["device"], curve["time_ms"], curve["bytes"], strict=True):
        name = profile.summary.device_name(device).lower()
        counter = {"ph": "C", "name": f"{name} memory", "pid": _PROCESSES[device][0]}
        events.append(counter | {"ts": time * 1e3, "args": {"bytes": size}})
    trace = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"notes": profile.notes}}
    data = to_json(trace)
    if str(path).endswith(".gz"):
        data = gzip.compress(data)
    with replacing(path) as file:
        file.write(data)


def is_export(events: list[Event]) -> bool:
    """Whether `write_trace` wrote these events."""
    kinds = {("M", ""), ("C", ""), ("X", "forward"), ("X", "backward")}
    pids = [pid for pid, _ in _PROCESSES.values()]
    return bool(events) and all((e.ph, e.cat) in kinds and e.pid in pids for e in events)


def _spans(profile: ProfileData) -> Iterator[dict[str, Any]]:
    types = dict(zip(profile.df["path"], profile.df["type"], strict=True))
    timeline = profile.timeline.sort_values(["start_ms", "duration_ms"], ascending=[True, False])
    for device in {"cpu", *timeline["device"]}:
        pid, title = _PROCESSES[device]
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}
    tids: dict[tuple[str, int], int] = {}
    for (device, lane), spans in timeline.groupby(["device", "lane"], sort=False):
        pid = _PROCESSES[str(device)][0]
        placed = _placed(spans, nest=device == "cpu")
        for path, phase, (track, start, length) in zip(
            spans["path"], spans["phase"], placed, strict=True
        ):
            key = str(lane), track
            if key not in tids:
                tids[key] = len(tids) + 10
                title = f"{lane} (overlapping)" if track else str(lane)
                yield {
                    "ph": "M",
                    "name": "thread_name",
                    "pid": pid,
                    "tid": tids[key],
                    "args": {"name": title},
                }
            yield {
                "ph": "X",
                "name": path,
                "cat": phase,
                "pid": pid,
                "tid": tids[key],
                "ts": start / 1e3,
                "dur": length / 1e3,
                "args": {"type": types.get(path), "phase": phase},
            }


def _placed(spans: pd.DataFrame, nest: bool) -> Iterator[tuple[int, int, int]]:
    """Each span's track, start and length in nanoseconds.

    Perfetto drops a span that partly overlaps another on its track, as kernels can on one stream.
    """
    tracks: list[list[int]] = []
    for start_ms, length_ms in zip(spans["start_ms"], spans["duration_ms"], strict=True):
        start, length = round(start_ms * NS_PER_MS), round(length_ms * NS_PER_MS)
        for ends in tracks:
            while ends and ends[-1] <= start:
                ends.pop()
        fits = (
            i for i, ends in enumerate(tracks) if not ends or (nest and start + length <= ends[-1])
        )
        track = next(fits, len(tracks))
        if track == len(tracks):
            tracks.append([])
        tracks[track].append(start + length)
        yield track, start, length
