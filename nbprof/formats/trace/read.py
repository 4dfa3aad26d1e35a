"""A torch.profiler trace as a `Profile`, through the same attribution as a live capture."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from nbprof.attribution.intervals import IntervalSet
from nbprof.attribution.recording import CALL, HOST, Events, Recording, events
from nbprof.attribution.rows import Row, RowTree
from nbprof.attribution.table import Table
from nbprof.attribution.totals import Totals
from nbprof.errors import ProfileError
from nbprof.formats import limits
from nbprof.formats.trace import cost, document
from nbprof.formats.trace.events import MODULE_PREFIX, TraceEvents
from nbprof.formats.trace.steps import mark_steps
from nbprof.formats.trace.write import is_export
from nbprof.model.data import ProfileData
from nbprof.model.summary import UNTIMED, Summary


def read_trace(path: Path) -> ProfileData:
    """Load a Chrome trace that torch.profiler wrote, as .json or .json.gz."""
    trace = document.read(path)
    parts = _parts(trace.events, path)
    tree = RowTree()
    recording = parts.recording
    recording.calls = _calls(parts, tree, path)
    cost.check_passes(recording, len(tree.rows), path)
    source = mark_steps(recording, tree)
    totals = Totals(tree)
    totals.add(recording)

    summary = Summary(source="trace", missing=_missing(parts), step_source=source)
    if not (parts.device.left_out and len(recording.kernels)):
        summary.accelerator = parts.device.device_type
    if summary.accelerator != "cuda" and not len(recording.kernels):
        summary.device_timing = UNTIMED
    if trace.job:
        summary.rank, summary.world_size = trace.job.rank, trace.job.world_size
    table = Table(totals, summary)
    frames = table.frames()
    notes = ["A trace does not tell modules' parameters or shapes, so those columns are missing."]
    if not any(row.kind == "module" for row in tree.rows):
        notes.insert(
            0,
            "This trace has no nn.Module events, so it has no module rows. To get them, record "
            "with torch.profiler.profile(with_stack=True), or run the code under nbprof.",
        )
    if not totals.memory.has_owners:
        notes.append("This trace has no memory addresses, so at-peak and held bytes are missing.")
    if parts.device.left_out and len(recording.kernels):
        notes.insert(0, parts.device.left_out)
    env = _environment(trace, recording, summary.accelerator)
    return ProfileData(notes=notes + table.notes(), env=env, summary=summary, **frames)


def _parts(found: list[document.Event], path: Path) -> TraceEvents:
    try:
        with np.errstate(invalid="raise", over="raise"):
            parts = TraceEvents(found, lambda n: limits.TRACE_SPREAD.check(n * len(found), path))
        if not parts.is_empty:
            cost.check_nesting(parts.recording, parts.ranges, len(found), path)
            return parts
    except (OverflowError, FloatingPointError):
        raise ProfileError(f"{path} is damaged: it holds a number that is out of range.") from None
    if is_export(found):
        raise ProfileError(
            f"{path} is nbprof's own export for Perfetto, which holds spans but no table. "
            "To load a profile again, store it with its save method."
        )
    raise ProfileError(
        f"{path} is not a torch.profiler trace: it has no operator, kernel or module events."
    )


def _calls(parts: TraceEvents, tree: RowTree, path: Path) -> Events:
    """Give each range its row, and the sequence numbers that were used in it."""
    ranges, nodes = parts.ranges, parts.recording.nodes
    width = parts.recording.end + 1
    backward = IntervalSet(*(nodes["thread"] * width + nodes[edge] for edge in ("start", "end")))
    recomputed = backward.holds(ranges["thread"] * width + ranges["start"])
    limits.ROWS.check(len({x for x in parts.labels if x.startswith(MODULE_PREFIX)}), path)
    names = _module_names(parts.labels)
    first_rows: dict[str, Row] = {}
    values: list[int] = []
    # Forward first, so that recomputation finds the rows of the calls that it repeats.
    order = np.lexsort((-ranges["end"], ranges["start"], ranges["thread"], recomputed))
    stack: list[tuple[Any, int, Row]] = []
    nesting, most_nesting, most_rows = 0, limits.TRACE_NESTING.most, limits.ROWS.most
    for index, (thread, start, end) in zip(order.tolist(), ranges[order].tolist(), strict=True):
        label, again = parts.labels[index], bool(recomputed[index])
        # The ranges of asyncio tasks overlap, so any may have ended, and one is not inside
        # another of its name that it outlasts.
        stack = [entry for entry in stack if entry[0] == (thread, again) and entry[1] > start]
        nesting += len(stack)
        if nesting > most_nesting or len(tree.rows) > most_rows:
            break
        around = [row for _, until, row in reversed(stack) if until >= end or row.name != label]
        if label not in names:
            row = None if again else tree.range_row(label, around)
        elif again and not around and label in first_rows:
            row = first_rows[label]
        else:
            name, type_name = names[label]
            row = next((r for r in around if r.name == name and r.kind == "module"), None)
            row = row or tree.child(tree.caller(around), name, type_name, "module")
            first_rows.setdefault(label, row)
        if row is not None:
            stack.append(((thread, again), end, row))
            values += (thread, row.index, start, end, 0, 0, 0)
    limits.TRACE_NESTING.check(nesting, path)
    _check_tree(tree, path)
    for thread in parts.births:
        # A call of no length, which gives the root the nodes that were made outside any other.
        values += (thread, RowTree.ROOT_INDEX, -1, -1, 0, 0, 0)

    calls = events(CALL, values)
    for thread, (seqs, times) in parts.births.items():
        own = calls["thread"] == thread
        upcoming = np.append(seqs, seqs[-1] + 1)
        for edge, field in (("start", "first_seq"), ("end", "end_seq")):
            calls[field][own] = upcoming[np.searchsorted(times, calls[edge][own])]
        calls["end_seq"][own & (calls["start"] < 0)] = upcoming[-1]
    return calls


def _check_tree(tree: RowTree, path: Path) -> None:
    limits.ROWS.check(len(tree.rows), path)
    depths, lengths = [0], [0]
    for row in tree.rows[1:]:
        depths.append(depths[row.parent.index] + 1)
        lengths.append(lengths[row.parent.index] + 1 + len(row.name))
    limits.DEPTH.check(max(depths), path)
    limits.TRACE_TEXT.check(sum(lengths), path)


def _module_names(labels: list[str]) -> dict[str, tuple[str, str]]:
    """A name and a class for labels like "nn.Module: Linear_3". A lone instance needs no number."""
    modules = {x: x.removeprefix(MODULE_PREFIX) for x in labels if x.startswith(MODULE_PREFIX)}
    classes = {label: re.sub(r"_\d+$", "", name) for label, name in modules.items()}
    instances = Counter(classes.values())
    return {
        label: (modules[label] if instances[cls] > 1 else cls, cls)
        for label, cls in classes.items()
    }


def _missing(parts: TraceEvents) -> dict[str, str]:
    missing, recording = {}, parts.recording
    missing["preemption"] = "A trace does not tell how long a thread waited for a core."
    if not parts.has_shapes:
        missing["flops"] = (
            "This trace has no shapes, so FLOPs are missing. To get them, record with "
            "record_shapes=True."
        )
    if not len(recording.kernels):
        name = parts.device.device_type.upper()
        none = f"This trace has no GPU kernels, so {name} times are missing."
        missing["cuda"] = parts.device.left_out or none
    if not len(recording.memory):
        missing["memory"] = (
            "This trace has no memory events, so the memory columns are missing. To get them, "
            "record with profile_memory=True."
        )
    elif (recording.memory["device"] == HOST).all():
        missing["cuda_memory"] = (
            "This trace has no GPU memory events, so those columns are missing."
        )
    return missing


def _environment(trace: document.Trace, recording: Recording, kind: str) -> dict[str, Any]:
    used = {*recording.kernels["device"].tolist(), *recording.memory["device"].tolist()}
    version = trace.cuda_runtime_version
    number = int(version) if version and re.fullmatch(r"\d{1,9}", str(version)) else 0
    return {
        "python": None,
        "torch": None,
        "cuda": f"{number // 1000}.{number % 1000 // 10}" if number else None,
        "threads": None,
        "devices": [
            {"device": f"{kind}:{gpu.id}", "name": gpu.name or None, "memory_bytes": gpu.memory}
            for gpu in trace.devices or ()
            if gpu.id in used
        ],
    }
