"""Keeps the blocks and calls of the steps in which memory was highest, for forecasts.

Here a step runs from one outermost module call to the next that no autograd graph reaches across.
So it holds a forward pass with its loss, its backward pass and any optimizer step after it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nbprof.attribution.hierarchy import Hierarchy
from nbprof.attribution.intervals import NEVER, IntervalSet, appended, next_at_or_after
from nbprof.attribution.memory.blocks import Blocks
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import (
    MAIN_THREAD,
    OPEN,
    UNKNOWN,
    Bools,
    Events,
    Ints,
    Recording,
    from_columns,
    join,
)
from nbprof.model.schema import MODULE_KINDS

#: The most allocations, releases, calls and backward nodes that a kept step can have.
MAX_EVENTS = 200_000
#: `BLOCK.phase`.
FORWARD, BACKWARD, RECOMPUTED = range(3)


def _fields(names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names.split()])


#: A negative size is the release of a block that is older than the cell.
BLOCK = _fields("start end size row phase freed_in_backward")
#: `passes` counts the backward passes through the call. Without one, their times are `UNKNOWN`.
_CALL = _fields("start end row first_seq end_seq backward_start backward_end passes")
_LEVEL = _fields("start level")
_MOMENT = _fields("start")
_NODE = _fields("start end seq")
_KERNEL = _fields("start duration")


@dataclass
class Step:
    #: How many unrecorded stretches came before it. Levels start again from 0 after each.
    gaps: int
    #: Whether an exception ended the cell in it.
    failed: bool
    start: int
    end: int
    peak: int
    peak_time: int
    #: The level as it began.
    level: int
    #: Every block that was live in it, in order of allocation.
    blocks: Events
    calls: Events
    #: When optimizers' steps ended. With a closure, they began before the forward pass.
    optimizers: Events
    nodes: Events
    kernels: Events


class PeakSteps:
    """Follows one kind of device, and keeps the highest step of each sort.

    Steps differ by whether they ran a module, a backward pass and an optimizer. A change can leave
    the peak to another sort, as checkpointing does to validation.
    """

    def __init__(self) -> None:
        #: When the first module was called. All before it is set-up.
        self.first_call = NEVER
        self._kept: dict[tuple[bool, ...], Step] = {}
        # The latest events wait here, since a backward pass may yet join their steps.
        self._waiting = {
            name: [np.zeros(0, kind)]
            for name, kind in (
                ("blocks", BLOCK),
                ("levels", _LEVEL),
                ("calls", _CALL),
                ("optimizers", _MOMENT),
                ("nodes", _NODE),
                ("kernels", _KERNEL),
            )
        }
        self._count, self._most = 0, MAX_EVENTS // 5
        # Where the waiting events begin, the level there, and whether that is within a step.
        self._start, self._level, self._is_torn = 0, 0, False
        self._end = self._gaps = 0
        self._live = np.zeros(0, BLOCK)
        self._open = np.zeros(0, _CALL)

    def add(self, blocks: Blocks, recording: Recording, owners: Ownership, tree: Hierarchy) -> None:
        """Take in the next recording."""
        self._end = recording.end + 1
        self._add_blocks(blocks, owners)
        spans = owners.spans.compress(owners.is_call & (owners.spans["thread"] == MAIN_THREAD))
        self._add_calls(spans.compress(tree.is_kind(*MODULE_KINDS)[spans["row"]]))
        ends = spans["end"][tree.is_kind("optimizer")[spans["row"]] & (spans["end"] != OPEN)]
        self._wait("optimizers", from_columns(_MOMENT, start=ends))
        self._add_nodes(recording)
        if len(kernels := recording.kernels):
            duration = kernels["end"] - kernels["start"]
            self._wait("kernels", from_columns(_KERNEL, start=kernels["launch"], duration=duration))
        if self._count > self._most:
            self._settle(final=False)

    def skip(self, end: int) -> None:
        """Pass over a stretch that was not recorded."""
        if self._end > self._start:
            self._settle(final=True)
        self._start = self._end = end
        self._level, self._live, self._gaps = 0, self._live[:0], self._gaps + 1
        self._waiting = {name: [parts[0][:0]] for name, parts in self._waiting.items()}

    def finish(self, failed: bool) -> list[Step]:
        """The kept steps in order. If the cell `failed`, the one that it was in is among them."""
        if self._end > self._start:
            self._settle(final=True, failed=failed)
        return sorted(self._kept.values(), key=lambda step: step.start)

    def _wait(self, name: str, events: Events) -> None:
        self._waiting[name].append(events)
        self._count += len(events) * (name in ("levels", "calls", "nodes"))

    def _add_blocks(self, blocks: Blocks, owners: Ownership) -> None:
        time, phase = blocks.time, blocks.phase
        freed = blocks.release != NEVER
        release = np.where(freed, blocks.release, 0)
        spans = owners.spans
        again = spans.compress(owners.is_backward & (spans["is_pass"] == 0))
        recomputed = IntervalSet(again["start"], again["end"]).holds(time)
        found = from_columns(
            BLOCK,
            start=time,
            end=np.where(freed, np.maximum(time[release], time + 1), NEVER),
            size=blocks.size,
            row=blocks.row,
            phase=np.where(recomputed & (phase == BACKWARD), RECOMPUTED, phase),
            freed_in_backward=freed & (phase[release] == BACKWARD),
        )
        older = blocks.size < 0
        older[release[freed]] = False
        self._wait("blocks", found.compress(freed | older))
        self._live = found.compress(blocks.survives)
        new = time[blocks.older :]
        self._wait("levels", from_columns(_LEVEL, start=new, level=blocks.level[1:]))

    def _add_calls(self, spans: Events) -> None:
        unknown = {"backward_start": UNKNOWN, "backward_end": UNKNOWN, "passes": 0}
        known = {key: spans[key] for key in _CALL.names or () if key not in unknown}
        calls = from_columns(_CALL, **known, **unknown)
        # A call that was running comes again, without the sequence numbers that it had used.
        for call in self._open:
            same = (calls["start"] == call["start"]) & (calls["row"] == call["row"])
            calls["first_seq"][same] = call["first_seq"]
        self._open = calls.compress(calls["end"] == OPEN)
        self._wait("calls", calls.compress(calls["end"] != OPEN))
        self.first_call = int(calls["start"].min(initial=self.first_call))

    def _add_nodes(self, recording: Recording) -> None:
        nodes = recording.nodes
        if not len(nodes):
            return
        # The engine frees what a node had saved after the node's range has closed.
        passes = recording.calls["end"][recording.calls["is_pass"] == 1]
        stops = np.sort(np.concatenate([nodes["start"], passes]))
        end = next_at_or_after(stops, nodes["end"], OPEN) if len(passes) else nodes["end"]
        ours = np.isin(nodes["forward_thread"], (MAIN_THREAD, UNKNOWN)) & (nodes["seq"] >= 0)
        found = from_columns(
            _NODE, start=nodes["start"], end=np.minimum(end, recording.end), seq=nodes["seq"]
        )
        self._wait("nodes", found.compress(ours))

    def _settle(self, final: bool, failed: bool = False) -> None:
        """Cut the waiting events into steps, keep the highest, and let only the latest wait."""
        found = {name: _by_start(join(*parts)) for name, parts in self._waiting.items()}
        calls = _with_backward(_by_start(join(found["calls"], self._open)), found["nodes"])
        if failed:
            _await_backward(calls, found["nodes"])
        cuts = _cuts(calls)
        edges = np.append(
            self._start, cuts[np.diff(cuts.clip(self._start), prepend=self._start) > 0]
        )
        marks = np.sort(
            np.concatenate([found[n]["start"] for n in ("levels", "calls", "nodes")]), kind="stable"
        )
        is_torn = False
        if final:
            edges = appended(edges, max(self._end, int(edges[-1]) + 1))
        else:
            # A graph that has not been run waits as long as it can. Any other may be run again.
            horizon = marks[-min(MAX_EVENTS, len(marks))]
            unrun = calls["start"][is_unrun(calls) & (calls["start"] >= horizon)]
            edges = edges[edges <= unrun.min(initial=marks[-MAX_EVENTS // 10])]
            if is_torn := len(marks) - marks.searchsorted(edges[-1]) > 1.5 * MAX_EVENTS:
                edges = appended(edges, horizon)
        whole = np.diff(marks.searchsorted(edges)) <= MAX_EVENTS
        whole[:1] &= not self._is_torn
        whole[-1:] &= not is_torn
        self._keep_highest(edges, whole, {**found, "calls": calls}, failed)

        levels, self._start, self._is_torn = found["levels"], int(edges[-1]), is_torn
        self._level = int(
            appended(levels["level"], self._level)[_before(levels, edges[-1:]) - 1][0]
        )
        for name, events in found.items():
            kept = events["start"] >= self._start
            if name == "blocks":
                kept |= (events["end"] > self._start) & (events["size"] > 0)
            self._waiting[name] = [events.compress(kept)]
        self._count = len(marks) - int(marks.searchsorted(self._start))
        self._most = self._count + max(self._count // 2, MAX_EVENTS // 5)

    def _keep_highest(
        self, edges: Ints, whole: Bools, found: dict[str, Events], failed: bool
    ) -> None:
        levels = found["levels"]
        first = _before(levels, edges)
        level = np.concatenate([[self._level], levels["level"]])
        time = np.concatenate([[self._start], levels["start"]])
        peaks = np.maximum(np.maximum.reduceat(level, first)[:-1], level[first[1:]])
        ran = [np.diff(_before(found[n], edges)) > 0 for n in ("calls", "nodes", "optimizers")]
        ran.append(failed & (edges[1:] == edges[-1]))
        sorts = np.array(ran).T @ 2 ** np.arange(len(ran))
        blocks = join(found["blocks"], self._live)
        for sort in np.flatnonzero(np.bincount(sorts[whole])):
            # Of equals, the latest is the warmest.
            at = np.flatnonzero(whole & (sorts == sort))[::-1]
            at = at[peaks[at].argmax()]
            key = (self._gaps > 0, *(bool(flags[at]) for flags in ran))
            if key in self._kept and peaks[at] < self._kept[key].peak:
                continue
            start, end = int(edges[at]), int(edges[at + 1])
            top = first[at] + level[first[at] : first[at + 1] + 1].argmax()
            alive = np.where(blocks["size"] > 0, blocks["end"], blocks["start"]) >= start
            self._kept[key] = Step(
                self._gaps,
                key[-1],
                start,
                end,
                int(peaks[at]),
                max(int(time[top]), start),
                int(level[first[at]]),
                _by_start(blocks.compress(alive & (blocks["start"] < end))),
                *(
                    found[name][slice(*_before(found[name], edges[at : at + 2]))].copy()
                    for name in ("calls", "optimizers", "nodes", "kernels")
                ),
            )


def is_unrun(calls: Events) -> Bools:
    """Whether each call made a graph that no backward pass has reached."""
    unrun: Bools = (calls["end_seq"] > calls["first_seq"]) & (calls["passes"] == 0)
    return unrun


def _by_start(events: Events) -> Events:
    start = events["start"]
    return events if (start[:-1] <= start[1:]).all() else events.take(start.argsort(kind="stable"))


def _before(events: Events, times: Ints) -> Ints:
    """How many of the events begin before each time."""
    return events["start"].searchsorted(times)


def _with_backward(calls: Events, nodes: Events) -> Events:
    """The calls, with when and how often the nodes that they made were run."""
    if not len(calls) or not len(nodes):
        return calls
    nodes = nodes.take(nodes["seq"].argsort(kind="stable"))
    first, last = (nodes["seq"].searchsorted(calls[name]) for name in ("first_seq", "end_seq"))
    bounds = np.array([first, last]).T.ravel()
    runs = nodes["seq"].searchsorted(nodes["seq"], "right") - nodes["seq"].searchsorted(
        nodes["seq"]
    )
    for name, extreme, values in (
        ("backward_start", np.minimum, nodes["start"]),
        ("backward_end", np.maximum, nodes["end"]),
        ("passes", np.maximum, runs),
    ):
        reached = extreme.reduceat(appended(values, 0), bounds)[::2]
        calls[name] = np.where(first < last, reached, calls[name])
    return calls


def _await_backward(calls: Events, nodes: Events) -> None:
    """Mark the calls whose graphs a failure kept from being run."""
    if not len(calls):
        return
    is_run = calls["passes"] > 0
    # In a backward pass that failed, they are those before a call that it had reached.
    since = nodes["start"].max(initial=UNKNOWN)
    if is_run.any() and since > calls["start"][-1]:
        since = nodes["start"][nodes["start"] < calls["start"][is_run][-1]].max(initial=UNKNOWN)
    waits = is_unrun(calls) & (calls["start"] > since)
    calls["backward_start"][waits] = calls["backward_end"][waits] = OPEN


def _cuts(calls: Events) -> Ints:
    """The starts of the calls by which every earlier call, and its backward pass, has ended."""
    reach = np.maximum.accumulate(np.maximum(calls["end"], calls["backward_end"]))
    cuts: Ints = calls["start"][calls["start"] >= np.concatenate([[UNKNOWN], reach[:-1]])]
    return cuts
