"""Finds kernels, their launches and the host's waits among Kineto's events of a GPU."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from nbprof.attribution import launch_queue
from nbprof.attribution.intervals import IntervalSet, appended
from nbprof.attribution.recording import (
    BLOCKING_COPY,
    GRAPH_LAUNCH,
    KERNEL,
    LAUNCH,
    SYNC_CALL,
    UNKNOWN,
    WAIT,
    Bools,
    Events,
    Names,
    Recording,
    event_type,
    from_columns,
)
from nbprof.capture import unix_time
from nbprof.capture.backend.kineto.control import Throwaways
from nbprof.capture.clock import CellClock
from nbprof.capture.threads import Threads

#: A call of a GPU's runtime or, if `on_device`, work that it caused. The two share `correlation`.
#: `resource` is a call's thread, as the tracer names it, or the work's stream. Times are Unix's.
KINETO_EVENT = event_type("name on_device start end correlation device resource")

#: Kernels to launch on each GPU after a start, beyond twice the most that a session has lost.
SPARE_THROWAWAYS, MAX_THROWAWAYS = 32, 1024
#: Kineto's clock and Python's agree to within this many nanoseconds.
_CLOCK_NS = 1_000_000
# On an XPU, the driver's call (ze) lies inside the runtime's (ur), and is not a second launch.
_KERNEL_LAUNCH = re.compile(r"^(?!ze).*Launch(Cooperative)?Kernel|^ur.*KernelLaunch")
#: Kineto lists these beside the calls and the work, but they are neither.
NOT_WORK = (
    *("Context Sync", "Stream Sync", "Event Sync", "Stream Wait Event"),
    *("Activity Buffer Request", "Buffer Flush", launch_queue.QUEUE_FULL),
)


class DeviceWork:
    # The loss grows over the life of the process, so this outlives a capture.
    _most_lost = 0

    def __init__(self, threads: Threads) -> None:
        self._threads = threads

    @property
    def throwaways_needed(self) -> int:
        return min(SPARE_THROWAWAYS + 2 * DeviceWork._most_lost, MAX_THROWAWAYS)

    def fill(
        self, recording: Recording, found: Events, names: Names, own: Throwaways, cell: CellClock
    ) -> None:
        """Add what these `KINETO_EVENT`s show, without nbprof's `own` kernels."""
        if not len(found):
            return

        def named(part: Events, test: Callable[[str], object]) -> Bools:
            passes: Bools = np.array([bool(test(name)) for name in names])[part["name"]]
            return passes

        full = found[named(found, launch_queue.QUEUE_FULL.__eq__)]
        found = found[~named(found, NOT_WORK.__contains__)]
        work, calls = found[found["on_device"] != 0], found[found["on_device"] == 0]
        calls = calls[np.argsort(calls["start"], kind="stable")]
        recording.graph_replays = int(named(calls, lambda name: GRAPH_LAUNCH in name).sum())

        # A launch must put a kernel on a GPU, unless a graph is capturing it.
        depth = np.cumsum(
            named(calls, lambda name: "BeginCapture" in name).astype(np.int64)
            - named(calls, lambda name: "EndCapture" in name)
        )
        capturing = depth > np.minimum.accumulate(depth.clip(max=0))
        is_launch = named(calls, _KERNEL_LAUNCH.search) & ~capturing
        is_own = is_launch & (is_launch.cumsum() <= own.number)
        is_own &= calls["start"] < own.ready_ns + unix_time.lead_ns() + _CLOCK_NS
        is_lost = is_launch & ~np.isin(calls["correlation"], work["correlation"])
        DeviceWork._most_lost = max(DeviceWork._most_lost, int((is_own & is_lost).sum()))

        # The call behind each piece of work, or -1.
        order = np.argsort(calls["correlation"], kind="stable")
        at = calls["correlation"][order].searchsorted(work["correlation"], "right") - 1
        call = appended(order, -1)[at]
        call[appended(calls["correlation"], -1)[call] != work["correlation"]] = -1
        kept = ~appended(is_own, False)[call].astype(bool)
        work, call = work[kept], call[kept]
        waits = named(calls, SYNC_CALL.match)
        waits[call[named(work, lambda name: BLOCKING_COPY in name) & (call >= 0)]] = True

        spans = from_columns(WAIT, thread=calls["resource"], start=calls["start"], end=calls["end"])
        queues = np.isin(np.arange(len(calls)), call) & ~waits
        queued = launch_queue.waits(spans[queues], IntervalSet(full["start"], full["end"]))
        recording.queue_waits = self.placed(queued, "start", cell)
        spans = self.placed(spans, "start", cell)
        recording.syncs = spans[waits]
        middle = (spans["start"] + spans["end"]) // 2
        recording.lost = from_columns(LAUNCH, thread=spans["thread"], launch=middle)[
            is_lost & ~is_own
        ]
        start = cell.without_pauses(work["start"] - cell.unix_zero())
        recording.kernels = from_columns(
            KERNEL,
            thread=appended(spans["thread"], UNKNOWN)[call],
            launch=appended(middle, 0)[call],
            start=start,
            end=start + work["end"] - work["start"],
            device=work["device"],
            stream=work["resource"],
            name=work["name"],
        )

    def placed(self, part: Events, when: str, cell: CellClock) -> Events:
        """The events with the recording's threads and times. `when` tells who held a handle."""
        reported, lead, zero = part["thread"].copy(), unix_time.lead_ns(), cell.unix_zero()
        for name in np.unique(reported).tolist():
            own = reported == name
            part["thread"][own] = self._threads.at(name, part[when][own] - lead)
        for field in {"start", "end", "time"}.intersection(part.dtype.names or ()):
            part[field] = cell.without_pauses(part[field] - zero)
        return part
