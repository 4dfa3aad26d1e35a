"""Sorts a trace's events into the arrays of a `Recording`."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbprof.attribution import launch_queue
from nbprof.attribution.intervals import IntervalSet
from nbprof.attribution.ops.work import nesting
from nbprof.attribution.recording import (
    BLOCKING_COPY,
    GPU_DEVICE_TYPES,
    GRAPH_LAUNCH,
    HOST,
    KERNEL,
    MEMORY,
    NODE,
    NODE_PREFIX,
    SYNC_CALL,
    UNKNOWN,
    WAIT,
    Events,
    Ints,
    Names,
    Recording,
    from_columns,
)
from nbprof.formats.trace import other_devices
from nbprof.formats.trace.document import Event
from nbprof.formats.trace.op_inputs import OpInputs

MODULE_PREFIX = "nn.Module: "
_GROUPS = {
    **dict.fromkeys(["cpu_op", "Operator"], "ops"),
    **dict.fromkeys(
        ["kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"], "kernels"
    ),
    **dict.fromkeys(["cuda_runtime", "cuda_driver", "Runtime"], "runtime"),
    **dict.fromkeys(["xpu_runtime", "xpu_driver"], "runtime"),
    **dict.fromkeys(["privateuse1_runtime", "privateuse1_driver"], "runtime"),
    "user_annotation": "ranges",
    "python_function": "python",
    "Trace": "whole",
}
_RANGE_PREFIXES = ("ProfilerStep#", "Optimizer.", "enumerate(DataLoader)#")
_BARE_OPERATORS = ("detach", "detach_", "record_param_comms")
_COLLECTIVE = re.compile(r"(gloo|nccl|rccl|xccl|mpi|ucc):\w+")
# torch's device type for the CPU.
_CPU = 0


class TraceEvents:
    """A recording that lacks only its calls, and the ranges that those are made from.

    `check_sweeps` is told how often the events are about to be gone over, and can refuse.
    """

    def __init__(self, events: list[Event], check_sweeps: Callable[[int], None]) -> None:
        groups = self._groups = _grouped(events)
        self.is_empty = not any(groups[g] for g in ("ops", "kernels", "ranges", "memory"))
        if self.is_empty:
            return
        self.device = other_devices.find(groups)
        timed = [e for name in groups.keys() - {"flows", "unread"} for e in groups[name]]
        self._origin = min(e.ts for e in timed)
        self._threads = Names()
        self._threads[self._main_thread()]
        recording = self.recording = Recording(0, int(self.extent(timed)[1].max()))

        names = Names()
        ops = groups["ops"]
        recording.ops = self._spans(nesting.SPAN, ops, name=[names[e.name] for e in ops])
        #: Whether it was recorded with `record_shapes=True`.
        self.has_shapes = any(e.args.shapes for e in ops)
        check_sweeps(len(self._threads) + len({e.args.forward_thread for e in groups["nodes"]}))
        #: For each thread, the sequence numbers of forward operators, and when each was used.
        self.births = self._births()
        recording.nodes = self._nodes()
        recording.kernels = self._kernels(names)
        recording.memory = self._memory()
        recording.graph_replays = sum(GRAPH_LAUNCH in e.name for e in groups["runtime"])
        recording.syncs, recording.queue_waits = self._waits()
        collectives = self._spans(WAIT, groups["collectives"])
        computing = np.append(recording.nodes["thread"], 0)
        recording.collectives = collectives[np.isin(collectives["thread"], computing)]
        inputs = OpInputs(ops) if self.has_shapes else None
        recording.ops = nesting.count(recording.ops, names, inputs)
        recording.names = list(names)
        #: Module calls and named ranges, with their labels.
        self.ranges = self._spans(WAIT, groups["ranges"])
        self.labels = [e.name for e in groups["ranges"]]

    def _main_thread(self) -> tuple[str, str]:
        groups = self._groups
        counts = Counter((e.pid, e.tid) for e in groups["ops"] + groups["ranges"])
        engine = {(e.pid, e.tid) for e in groups["nodes"]}
        stepping = {(e.pid, e.tid) for e in groups["ranges"] if e.name.startswith(_RANGE_PREFIXES)}
        pid, tid = max(
            counts,
            key=lambda key: (
                key in stepping,
                str(key[0]) == str(key[1]),
                key not in engine,
                counts[key],
            ),
            default=(None, None),
        )
        return str(pid), str(tid)

    def extent(self, events: Sequence[Event]) -> tuple[Ints, Ints]:
        """Starts and ends in nanoseconds."""
        start = np.rint((np.array([e.ts for e in events]) - self._origin) * 1e3).astype(np.int64)
        length = np.rint(np.array([e.dur for e in events]) * 1e3).astype(np.int64)
        return start, start + np.maximum(length, 0)

    def _threads_of(self, events: Sequence[Event]) -> list[int]:
        # Old traces give one thread as text in some events and as a number in others.
        keys = [(e.pid, e.tid) for e in events]
        numbers = {key: self._threads[str(key[0]), str(key[1])] for key in dict.fromkeys(keys)}
        return [numbers[key] for key in keys]

    def _spans(self, dtype: np.dtype[np.void], events: Sequence[Event], **columns: Any) -> Events:
        start, end = self.extent(events)
        return from_columns(dtype, thread=self._threads_of(events), start=start, end=end, **columns)

    def _births(self) -> dict[int, tuple[Ints, Ints]]:
        # Every operator records the next number, and the last one to do so is the one that used it.
        forward = [e for e in self._groups["ops"] if _seq(e) >= 0 and not e.args.forward_thread]
        ops = self._spans(NODE, forward, seq=[_seq(e) for e in forward], forward_thread=0)
        births = {}
        for thread in np.unique(ops["thread"]).tolist():
            own = ops[ops["thread"] == thread]
            own = own[np.lexsort((own["start"], own["seq"]))]
            own = own[np.append(np.diff(own["seq"]) > 0, True)]
            births[thread] = own["seq"], np.maximum.accumulate(own["start"])
        return births

    def _nodes(self) -> Events:
        events = self._groups["nodes"]
        ids = np.array([e.args.forward_thread or 0 for e in events], dtype=np.int64)
        nodes = self._spans(NODE, events, seq=[_seq(e) for e in events], forward_thread=UNKNOWN)
        flowed = self._flow_threads()
        threads = np.array([*self.births, UNKNOWN])
        seqs = [seqs for seqs, _ in self.births.values()]
        places = np.repeat(np.arange(len(seqs)), list(map(len, seqs)))
        used = np.concatenate([*seqs, ids[:0]])
        for forward_id in np.unique(ids).tolist():
            own = ids == forward_id
            if (thread := flowed.get(forward_id)) is None:
                # The id is not a tid. Take the thread that used most of these numbers.
                counts = np.bincount(places[np.isin(used, nodes["seq"][own])], minlength=1)
                thread = threads[counts.argmax()]
            nodes["forward_thread"][own] = thread
        return nodes

    def _flow_threads(self) -> dict[int, int]:
        """The thread behind each forward thread id, as far as `fwdbwd` flows tell."""
        flows = self._groups["flows"]
        if not flows:
            return {}
        ids = {
            (e.tid, e.ts): e.args.forward_thread
            for e in self._groups["ops"]
            if e.args.forward_thread
        }
        sources = [e for e in flows if e.ph == "s"]
        threads = dict(zip((e.id for e in sources), self._threads_of(sources), strict=True))
        ends = [e for e in flows if e.ph == "f" and e.id in threads and (e.tid, e.ts) in ids]
        return {ids[e.tid, e.ts]: threads[e.id] for e in ends}

    def _kernels(self, names: Names) -> Events:
        kernels = self._groups["kernels"]
        wanted = {e.args.correlation for e in kernels} - {None}
        calls = [e for e in self._groups["runtime"] if e.args.correlation in wanted]
        launches = self._spans(WAIT, calls)
        place = {e.args.correlation: index for index, e in enumerate(calls)}
        index = np.array([place.get(e.args.correlation, -1) for e in kernels], dtype=np.int64)
        start, end = self.extent(kernels)
        return from_columns(
            KERNEL,
            thread=np.append(launches["thread"], UNKNOWN)[index],
            # The middle of the call, since its ends can tie with a range's in whole microseconds.
            launch=np.append((launches["start"] + launches["end"]) // 2, 0)[index],
            start=start,
            end=end,
            device=[_number(e.args.device, e.pid) for e in kernels],
            stream=[_number(e.args.stream, e.tid) for e in kernels],
            name=[names[e.name] for e in kernels],
        )

    def _waits(self) -> tuple[Events, Events]:
        """The calls that waited for the GPU's work, and those that waited for room in its queue."""
        calls, work = self._groups["runtime"], self._groups["kernels"]
        waits = {name for name in {e.name for e in calls} if SYNC_CALL.match(name)}
        copies = {e.args.correlation for e in work if BLOCKING_COPY in e.name} - {None}
        syncs = [e for e in calls if e.name in waits or e.args.correlation in copies]
        full = self._groups["queue_full"]
        others = [e for e in calls if full and e.name not in waits]
        launches = self._spans(WAIT, [e for e in others if e.args.correlation not in copies])
        queue_waits = launch_queue.waits(launches, IntervalSet(*self.extent(full)))
        return self._spans(WAIT, syncs), queue_waits

    def _memory(self) -> Events:
        events = [
            e for e in self._groups["memory"] if e.args.device_type in (_CPU, *GPU_DEVICE_TYPES)
        ]
        return from_columns(
            MEMORY,
            thread=self._threads_of(events),
            time=self.extent(events)[0],
            size=[e.args.size or 0 for e in events],
            address=[(e.args.address or 0) % 2**63 for e in events],
            device=[
                HOST if e.args.device_type == _CPU else max(e.args.device_id or 0, 0)
                for e in events
            ],
        )


def _grouped(events: list[Event]) -> dict[str, list[Event]]:
    groups: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        if event.ph == "X":
            if group := _GROUPS.get(event.cat):
                groups[group].append(event)
            elif event.name == launch_queue.QUEUE_FULL:
                groups["queue_full"].append(event)
            else:
                groups["unread"].append(event)
        elif event.name == "[memory]":
            groups["memory"].append(event)
        elif event.cat in ("fwdbwd", "forward_backward"):
            groups["flows"].append(event)

    ops = groups["ops"]
    wrapped = [e for e in ops if e.name.startswith(NODE_PREFIX)]
    ops = [e for e in ops if not e.name.startswith(NODE_PREFIX)]
    groups["nodes"] = wrapped or [
        e for e in ops if e.args.forward_thread or e.name == "torch::autograd::AccumulateGrad"
    ]
    ranges = groups["ranges"]
    if not ranges:  # Older traces list them among the operators.
        ranges = [e for e in ops if _is_old_range(e)]
        ops = [e for e in ops if not _is_old_range(e)] if ranges else ops
    groups["ops"] = ops
    groups["collectives"] = [e for e in ranges if _COLLECTIVE.fullmatch(e.name)]
    groups["ranges"] = [e for e in ranges if not _COLLECTIVE.fullmatch(e.name)]
    groups["ranges"] += [e for e in groups["python"] if e.name.startswith(MODULE_PREFIX)]
    return groups


def _is_old_range(event: Event) -> bool:
    name = event.name
    if name.startswith(_RANGE_PREFIXES):
        return True
    plain = "::" not in name and name not in _BARE_OPERATORS and event.args.seq is None
    return plain and event.cat == "Operator"


def _seq(event: Event) -> int:
    seq = event.args.seq
    return seq if seq is not None and 0 <= seq < 2**40 else UNKNOWN


def _number(value: int | str | None, otherwise: int | str | None) -> int:
    """A device or stream id, which old traces write as in "stream 7"."""
    value = otherwise if value is None else value
    if isinstance(value, str):
        return int("".join(re.findall(r"\d", value)[:9]) or 0)
    return (value or 0) % 2**32
