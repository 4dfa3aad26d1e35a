"""Which kind of device a trace is from, and how much of its work nbprof cannot read."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from nbprof.formats.trace.document import Event
from nbprof.units import format_ms

#: Kineto's categories for the work of devices that nbprof does not read, and for their runtimes.
_WORK = {"mtia_ccp_events": "mtia", "hpu_op": "hpu"}
_RUNTIMES = {"mtia_runtime": "mtia", "glow_runtime": "glow"}
#: Its categories that are no device's work, or that repeat what kernels tell.
_NO_WORK = re.compile(
    r".*(annotation|_sync|_event|_range|_counters|_insight|_runtime|_driver|_profiler|correlation)"
    r"|overhead|collective_comm|"
)
#: By torch's number for it, each kind of device that a memory event can name.
_TYPES = {8: "maia", 9: "xla", 12: "xpu", 13: "mps", 15: "hpu", 18: "ipu", 19: "mtia"}
_TYPES[20] = "privateuse1"


class TraceDevice(NamedTuple):
    #: As in `torch.device.type`.
    device_type: str
    #: A sentence on the work that was left out, if any was.
    left_out: str | None


def find(groups: Mapping[str, list[Event]]) -> TraceDevice:
    """`groups` has the events that were read by kind, and the other spans as "unread"."""
    hosts = {e.pid for name in ("ops", "ranges", "python") for e in groups[name]}
    # Any other plug-in shows by spans of its own category, in a process that is not the host's.
    work = [
        e
        for e in groups["unread"]
        if e.cat in _WORK or not (e.pid in hosts or _NO_WORK.fullmatch(e.cat))
    ]
    calls = [e for e in groups["unread"] if e.cat in _RUNTIMES]
    if not (work or calls):
        signs = {e.cat.partition("_")[0] for e in groups["runtime"]}
        signs |= {_TYPES.get(e.args.device_type or 0, "") for e in groups["memory"]}
        return TraceDevice(next((kind for kind in _TYPES.values() if kind in signs), "cuda"), None)
    category = (work or calls)[0].cat
    device_type = (_WORK | _RUNTIMES).get(category) or re.split(r"[^A-Za-z0-9]", category)[0][:20]
    device_type = device_type.lower() or "device"
    events, what = (work, "device event") if work else (calls, "runtime call")
    took = format_ms(sum(max(e.dur, 0) for e in events) / 1e3)
    return TraceDevice(
        device_type,
        f"The work of {device_type.upper()} is left out: {len(events):,} {what}"
        f"{'s' * (len(events) > 1)}, {took} in all. nbprof does not read that device's events.",
    )
