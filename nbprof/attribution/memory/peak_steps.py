"""Keeps the blocks and calls of the steps in which memory was highest, for forecasts.

The steps are the step counter's. Two that an autograd graph reaches across are kept together, and
one that is too large to keep is cut between its backward passes. An evaluation is kept by itself.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from nbprof.attribution.hierarchy import Hierarchy
from nbprof.attribution.intervals import (
    NEVER,
    IntervalSet,
    appended,
    highest_between,
    next_at_or_after,
)
from nbprof.attribution.memory.blocks import Blocks
from nbprof.attribution.ownership import Ownership
from nbprof.attribution.recording import (
    HOST,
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

if TYPE_CHECKING:
    from nbprof.attribution.steps.segments import EvaluationSpans, Numbering, Segments

T = TypeVar("T", np.int64, np.float64)
#: The most allocations, releases, calls and backward nodes that a kept step can have.
MAX_EVENTS = 200_000
#: `BLOCK.phase`.
FORWARD, BACKWARD, RECOMPUTED = range(3)
_LARGE_PRIME = 1_000_000_007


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
_MARK = _fields("time step")
_INPUT = _fields("start block block_size address size")


class _Sort(NamedTuple):
    """What tells steps apart whose memory a change may affect differently."""

    after_gap: bool
    has_calls: bool
    has_backward: bool
    has_optimizer: bool
    has_forward_alone: bool
    is_evaluation: bool
    failed: bool


@dataclass
class KeptStep:
    #: As in `Profile.steps`.
    number: int
    #: How many runs of unrecorded steps came before it. Levels start again from 0 after each.
    gaps: int
    #: Whether an exception ended the cell in it.
    failed: bool
    start: int
    end: int
    peak: int
    peak_time: int
    #: The level as it began.
    level: int
    #: The most that one forward pass was given of tensors whose allocation was not seen.
    older_input_bytes: int
    #: Every block that was live in it, in order of allocation.
    blocks: Events
    calls: Events
    #: When optimizers' steps ended. With a closure, they began before the forward pass.
    optimizers: Events
    nodes: Events
    kernels: Events
    is_evaluation: bool = False


class PeakSteps:
    """Follows one kind of device, and keeps the highest step of each sort.

    A change can leave the peak to another sort, as checkpointing does to validation.
    """

    def __init__(self, device: str) -> None:
        #: When the first module was called. All before it is set-up.
        self.first_call = NEVER
        self._on_host = device == "cpu"
        self._kept: dict[_Sort, KeptStep] = {}
        self._marks = np.zeros(0, _MARK)
        # It comes with the first recording, before which nothing is kept.
        self._evaluations: EvaluationSpans
        self._live_keys = np.zeros(0, np.int64)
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
                ("inputs", _INPUT),
            )
        }
        self._count, self._most = 0, MAX_EVENTS // 5
        # Where the waiting events begin, the level there, and whether that is within a step.
        self._start, self._level, self._is_torn = 0, 0, False
        self._end = self._gaps = 0
        self._live = np.zeros(0, BLOCK)
        self._open = np.zeros(0, _CALL)

    def add(
        self,
        blocks: Blocks,
        recording: Recording,
        owners: Ownership,
        tree: Hierarchy,
        segments: Segments,
    ) -> None:
        """Take in the next recording."""
        self._end = recording.end + 1
        self._add_blocks(blocks, owners)
        self._add_inputs(recording.given, blocks)
        self._evaluations = segments.evaluations
        self._add_marks(segments.numbering)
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
        """Pass over steps that were not recorded."""
        if self._end > self._start:
            self._settle(final=True)
        self._start = self._end = end
        self._level, self._live, self._gaps = 0, self._live[:0], self._gaps + 1
        self._marks, self._live_keys = self._marks[:0], self._live_keys[:0]
        self._waiting = {name: [chunks[0][:0]] for name, chunks in self._waiting.items()}

    def finish(self, failed: bool) -> list[KeptStep]:
        """The kept steps in order. If the cell `failed`, the one that it was in is among them."""
        if self._end > self._start:
            self._settle(final=True, failed=failed)
        for step in self._kept.values():
            step.is_evaluation = bool(self._evaluations.holds(step.start))
        return sorted(self._kept.values(), key=lambda step: step.start)

    def of_other_phase(self, step: KeptStep) -> Bools:
        """Which of its blocks evaluation left to training, or training to evaluation."""
        start = step.blocks["start"]
        found: Bools = self._evaluations.holds(start) != step.is_evaluation
        return found & (start >= self.first_call) & (start < step.start)

    def older_bytes(self, tensors: Events) -> int:
        """The size of those `GIVEN` tensors, all alive now, whose allocation was not seen."""
        return _covered(self._unseen(tensors, self._live_keys))

    def _unseen(self, tensors: Events, keys: Ints) -> Events:
        tensors = tensors.compress((tensors["device"] == HOST) == self._on_host)
        own = self._keys(tensors["block"] ^ (tensors["device"] << 56), tensors["block_size"])
        return tensors.compress(~np.isin(own, keys)) if len(own) else tensors

    def _keys(self, address: Ints, size: Ints) -> Ints:
        """A number for each block. A GPU's allocator rounds sizes up, so there they are no help."""
        return address * _LARGE_PRIME + size if self._on_host else address

    def _add_inputs(self, given: Events, blocks: Blocks) -> None:
        keys = self._keys(blocks.address, blocks.size)
        self._live_keys = keys[blocks.survives]
        given = self._unseen(given, keys[blocks.size > 0])
        fields = {name: given[name] for name in ("block", "block_size", "address", "size")}
        self._wait("inputs", from_columns(_INPUT, start=given["time"], **fields))

    def _add_marks(self, numbering: Numbering) -> None:
        marks = from_columns(_MARK, time=numbering.end, step=numbering.step)
        if len(self._marks):
            self._marks["step"] = numbering.of_earlier(self._marks["step"])
        self._marks = join(self._marks, marks[: len(marks) - numbering.has_tail])
        for step in self._kept.values():
            step.number = int(numbering.of_earlier(step.number))

    def _edges(self, calls: Events, moments: Ints) -> Ints:
        """Where the waiting steps begin. `moments` are the times of the events that count."""
        starts, ends = graph_spans(calls["start"], np.maximum(calls["end"], calls["backward_end"]))
        edges = self._marks["time"][:-1][np.diff(self._marks["step"]) > 0]
        # An evaluation that ends with the latest recording may yet go on.
        phases = self._evaluations.edges
        edges = np.append(edges, phases[(phases > self._start) & (phases < self._end - 1)])
        edges = np.maximum(edges, appended(ends, UNKNOWN)[starts.searchsorted(edges) - 1])
        edges = np.union1d([self._start], edges[(edges > self._start) & (edges < self._end)])
        is_large = np.diff(moments.searchsorted(edges), append=len(moments)) > MAX_EVENTS
        starts = starts[starts > self._start]
        return np.union1d(edges, starts[is_large[edges.searchsorted(starts, side="right") - 1]])

    def _wait(self, name: str, found: Events) -> None:
        self._waiting[name].append(found)
        self._count += len(found) * (name in ("levels", "calls", "nodes"))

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
        found = {name: _by_start(join(*chunks)) for name, chunks in self._waiting.items()}
        calls = _with_backward(_by_start(join(found["calls"], self._open)), found["nodes"])
        moments = np.sort(
            np.concatenate([found[n]["start"] for n in ("levels", "calls", "nodes")]), kind="stable"
        )
        edges, is_torn = self._edges(calls, moments), False
        if final:
            edges = appended(edges, max(self._end, int(edges[-1]) + 1))
        else:
            # A graph that has not been run waits as long as it can. Any other may be run again.
            horizon = moments[-min(MAX_EVENTS, len(moments))]
            unrun = calls["start"][is_unrun(calls) & (calls["start"] >= horizon)]
            edges = edges[edges <= unrun.min(initial=moments[-MAX_EVENTS // 10])]
            if is_torn := len(moments) - moments.searchsorted(edges[-1]) > 1.5 * MAX_EVENTS:
                edges = appended(edges, horizon)
        complete = np.diff(moments.searchsorted(edges)) <= MAX_EVENTS
        complete[:1] &= not self._is_torn
        complete[-1:] &= not is_torn
        self._keep_highest(edges, complete, {**found, "calls": calls}, failed)

        levels, self._start, self._is_torn = found["levels"], int(edges[-1]), is_torn
        self._level = int(
            appended(levels["level"], self._level)[_before(levels, edges[-1:]) - 1][0]
        )
        for name, own in found.items():
            kept = own["start"] >= self._start
            if name == "blocks":
                kept |= (own["end"] > self._start) & (own["size"] > 0)
            self._waiting[name] = [own.compress(kept)]
        self._marks = self._marks[max(self._marks["time"].searchsorted(self._start) - 1, 0) :]
        self._count = len(moments) - int(moments.searchsorted(self._start))
        self._most = self._count + max(self._count // 2, MAX_EVENTS // 5)

    def _keep_highest(
        self, edges: Ints, complete: Bools, found: dict[str, Events], failed: bool
    ) -> None:
        levels, calls = found["levels"], found["calls"]
        first = _before(levels, edges)
        level = np.concatenate([[self._level], levels["level"]])
        time = np.concatenate([[self._start], levels["start"]])
        peaks = highest_between(level, first[:-1], first[1:])
        starts, _ = graph_spans(calls["start"], np.maximum(calls["end"], calls["backward_end"]))
        unreached = calls.compress(np.isin(calls["start"], starts) & (calls["passes"] == 0))
        signs = (calls, found["nodes"], found["optimizers"], unreached)
        ran = [np.diff(_before(sign, edges)) > 0 for sign in signs]
        ran.append(self._evaluations.holds(edges[:-1]))
        ran.append(failed & (edges[1:] == edges[-1]))
        sorts = np.array(ran).T @ 2 ** np.arange(len(ran))
        blocks = join(found["blocks"], self._live)
        for code in np.flatnonzero(np.bincount(sorts[complete])):
            # Of equals, the latest is the warmest.
            at = np.flatnonzero(complete & (sorts == code))[::-1]
            at = at[peaks[at].argmax()]
            sort = _Sort(self._gaps > 0, *(bool(flags[at]) for flags in ran))
            if sort in self._kept and peaks[at] < self._kept[sort].peak:
                continue
            start, end = int(edges[at]), int(edges[at + 1])
            top = first[at] + level[first[at] : first[at + 1] + 1].argmax()
            peak_time = max(int(time[top]), start)
            alive = np.where(blocks["size"] > 0, blocks["end"], blocks["start"]) >= start
            own: dict[str, Any] = {
                name: found[name][slice(*_before(found[name], edges[at : at + 2]))].copy()
                for name in ("calls", "optimizers", "nodes", "kernels", "inputs")
            }
            self._kept[sort] = KeptStep(
                number=self._number_at(peak_time),
                gaps=self._gaps,
                failed=sort.failed,
                start=start,
                end=end,
                peak=int(peaks[at]),
                peak_time=peak_time,
                level=int(level[first[at]]),
                older_input_bytes=_largest_input(own.pop("inputs"), calls, starts),
                blocks=_by_start(blocks.compress(alive & (blocks["start"] < end))),
                **own,
            )

    def _number_at(self, time: int) -> int:
        steps = self._marks["step"]
        following = int(steps.max(initial=-1)) + 1
        at = self._marks["time"].searchsorted(min(time, self._end - 2), side="right")
        return int(appended(steps, following)[at])


def graph_spans(start: NDArray[T], reach: NDArray[T]) -> tuple[NDArray[T], NDArray[T]]:
    """The starts and ends of the spans of time that calls and their backward passes cover.

    The calls are in order, and `reach` is when each one, with its backward pass, has ended.
    """
    reach = np.maximum.accumulate(reach)
    begins = np.ones(len(start), dtype=bool)
    begins[1:] = start[1:] >= reach[:-1]
    return start[begins], reach[np.roll(begins, -1)]


def _covered(tensors: Events) -> int:
    """The bytes of these tensors. Views of one block count for no more than the block."""
    sizes: Counter[tuple[int, int]] = Counter()
    for block, most, _, size in set(tensors[["block", "block_size", "address", "size"]].tolist()):
        sizes[block, most] += size
    return sum(min(size, most) for (_, most), size in sizes.items())


def _largest_input(inputs: Events, calls: Events, span_starts: Ints) -> int:
    """The most bytes that were given to the calls of one of the `graph_spans`."""
    call = next_at_or_after(calls["start"], inputs["start"], NEVER)
    span = span_starts.searchsorted(call, side="right")
    return max(map(_covered, np.split(inputs, np.flatnonzero(np.diff(span)) + 1)))


def is_unrun(calls: Events) -> Bools:
    """Whether each call made a graph that no backward pass has reached."""
    unrun: Bools = (calls["end_seq"] > calls["first_seq"]) & (calls["passes"] == 0)
    return unrun


def _by_start(found: Events) -> Events:
    start = found["start"]
    return found if (start[:-1] <= start[1:]).all() else found.take(start.argsort(kind="stable"))


def _before(found: Events, times: Ints) -> Ints:
    """How many of the events begin before each time."""
    return found["start"].searchsorted(times)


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
