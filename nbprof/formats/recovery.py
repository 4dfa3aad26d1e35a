"""The partial profile of a process that was killed, from the journal that it left."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from nbprof.formats.journal import Moment, Snapshot
from nbprof.formats.journal_folder import NEW, TOLD, left_by_the_dead
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.memory import ProcessMemory
from nbprof.model.notes import Note
from nbprof.model.summary import KILLED, Failure, MemoryBudget, Summary
from nbprof.model.table import Columns, final_kinds, rolled_up
from nbprof.model.tree import Tree
from nbprof.units import NS_PER_MS, format_bytes, format_ms


def latest() -> ProfileData | None:
    """The partial profile of the process that died last."""
    return next(filter(None, map(_read, left_by_the_dead())), None)


def news() -> str | None:
    """A sentence on a death that has not been announced yet. It is given once."""
    fresh = [path for path in left_by_the_dead() if path.suffix == NEW]
    profile = next(filter(None, map(_read, fresh)), None)
    for path in fresh:
        with suppress(OSError):
            path.rename(path.with_suffix(TOLD))
    if not (profile and (failure := profile.summary.failure) and profile.summary.process_memory):
        return None
    where = f" in {failure.path}" if failure.path and failure.path.isprintable() else ""
    size = format_bytes(profile.process_timeline["bytes"].iloc[-1])
    return (
        f"nbprof: a profiled run was killed{where}, with {size} in use. nbprof.recover() has its "
        "partial profile."
    )


def _read(path: Path) -> ProfileData | None:
    """`None` for a file that is damaged, as a crash of the machine can leave it."""
    with suppress(OSError, ValueError, LookupError, msgspec.MsgspecError):
        first, *rest = path.read_bytes().split(b"\n")
        # Unlike msgspec, json takes a name with a lone surrogate.
        snapshot, moments = msgspec.convert(json.loads(first), Snapshot), []
        for line in rest:
            with suppress(msgspec.MsgspecError):
                moments.append(msgspec.json.decode(line, type=Moment))
        return _profile(snapshot, moments)
    return None


def _table(snapshot: Snapshot) -> Columns:
    """By row index."""
    tree = Tree(np.array(snapshot.parents))
    own = {name: np.array(values) for name, values in snapshot.own.items()}
    unknown = np.full(tree.size, np.nan)
    table = rolled_up(own | {"cuda_fwd_ms": unknown, "cuda_bwd_ms": unknown}, tree)
    paths, names, types, kinds = np.array(snapshot.labels, dtype=object).T
    parents = paths[tree.parent]
    parents[0] = None
    table |= {"path": paths, "parent": parents, "name": names, "type": types, "depth": tree.depth}
    table["calls"] = own["calls"].astype(np.int64)
    return table | {"kind": final_kinds(kinds, own["calls"], tree.total(own["calls"]) > 0)}


def _profile(snapshot: Snapshot, moments: list[Moment]) -> ProfileData:
    table = _table(snapshot)
    paths, points = table["path"], zip(*snapshot.resident, strict=True)
    curve = [Moment(ns / NS_PER_MS, size, 0) for ns, size in points] + moments
    time_ms, resident, rows = map(np.array, zip(*curve, strict=True))
    last = curve[-1]
    summary = Summary(
        wall_ms=snapshot.wall_ms,
        steps=snapshot.steps,
        backward_incomplete=True,
        missing={"cuda": "A recovered profile has no GPU times."},
        failure=Failure(KILLED, "", paths[last.row] if last.row else None),
        process_memory=ProcessMemory(int(resident[0]), int(resident.max()), None, *snapshot.limit),
    )
    tensors: Columns = {name: [] for name in schema.MEMORY_TIMELINE}
    for device, (times, levels, owners) in snapshot.tensors.items():
        summary.memory[device] = MemoryBudget(float(table[f"{device}_peak_bytes"][0]))
        tensors["device"] += [device] * len(times)
        tensors["time_ms"] += [ns / NS_PER_MS for ns in times]
        tensors["bytes"] += list(map(float, levels))
        tensors["path"] += paths[owners].tolist()
    if not snapshot.tensors:
        summary.missing["memory"] = "No tensor memory had been summed when the process was killed."
    limit, whose = snapshot.limit
    note = (
        f"The process was last seen after {format_ms(last.time_ms)}, with "
        f"{format_bytes(last.resident_bytes)} of the {whose}'s {format_bytes(limit)}. The rows "
        f"cover the first {format_ms(snapshot.wall_ms)}. Tensor memory and the split of backward "
        f"time by module cover {format_ms(snapshot.summed_ms) if snapshot.summed_ms else 'none'} "
        "of that."
    )
    order = [row for row in snapshot.order if table["kind"][row] != "unattributed"]
    return ProfileData(
        notes=[Note(note, "failure"), *(Note(why, "missing") for why in summary.missing.values())],
        summary=summary,
        df={name: table[name][order] for name in schema.TABLE if name in table},
        memory_timeline=tensors if snapshot.tensors else {},
        process_timeline={
            "device": ["cpu"] * len(curve),
            "time_ms": time_ms,
            "bytes": resident.astype(np.float64),
            "path": paths[rows],
        },
    )
