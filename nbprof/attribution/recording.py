"""Event arrays: what live capture and trace import hand to the analysis.

Times are nanoseconds from the start of the cell. Threads are numbered from `MAIN_THREAD`. Names
are indexes into `Recording.names`, and rows are indexes into a `RowTree`.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Events = NDArray[np.void]

MAIN_THREAD = 0
#: A thread, sequence number or time that is not known.
UNKNOWN = -1
#: The end of a call that is still running.
OPEN = 2**62
#: `MEMORY.device` of host memory. GPUs have their own index.
HOST = -1
#: The name of each phase, by its number.
PHASES = np.array(["forward", "backward"], dtype=object)


def event_type(names: str) -> np.dtype[np.void]:
    """Events with these fields, which are all whole numbers."""
    return np.dtype([(name, np.int64) for name in names.split()])


#: A module call or a named range. The autograd nodes made in it have the sequence numbers from
#: `first_seq` up to `end_seq`. With `is_pass` it is a whole `backward()` made from that row.
CALL = event_type("thread row start end first_seq end_seq is_pass")
#: As `is_pass`, marks a stretch of compiled code that belongs to the row but is no further call.
UNCOUNTED = -1
#: A backward node, with the thread and sequence number of the forward that made it.
NODE = event_type("thread start end seq forward_thread")
#: `type` and `device` are names. Work that is not known is negative, as work/single.py says.
OP = event_type("thread start end name flops bytes type device")
#: A kernel, copy or memset. `thread` and `launch` tell where and when it was launched.
KERNEL = event_type("thread launch start end device stream name")
LAUNCH = event_type("thread launch")
#: A positive size is an allocation. `address` is 0 where it was not recorded.
MEMORY = event_type("thread time size address device")
#: A tensor that a model was given: the allocator's block, and the tensor's own bytes within it.
GIVEN = event_type("time block block_size address size device")
#: A stretch in which a thread waited.
WAIT = event_type("thread start end")
#: A span in which the thread was ready to run, but had no core, for `waited` nanoseconds.
PREEMPTION = event_type("thread start end waited")
#: The process's memory: resident, and the private part of that. `reserved` is the accelerators',
#: and `handed_out` malloc's, or `UNKNOWN`. `modules` is how many are imported, `took`
#: the nanoseconds until the cell went on, and process.py has the kinds.
READING = event_type("time took resident private reserved handed_out modules kind")
MOMENT = event_type("row time")
#: A batch that a model was given. Negative counts take an earlier one back.
SAMPLES = event_type("time samples tokens")
#: A thread comes to a line, which `mark` stands for, when its next autograd node would be numbered
#: `seq`. `hit` is 1 if the line begins there, and does not just go on. They are by thread and time.
LINE = event_type("thread time seq mark hit")


def events(dtype: np.dtype[np.void], values: Any = ()) -> Events:
    """Events from their fields' values, flat or nested, one event after another."""
    flat = np.ascontiguousarray(values, dtype=np.int64).reshape(-1)
    return flat.view(dtype)


def from_columns(dtype: np.dtype[np.void], **columns: Any) -> Events:
    """Events from one array or constant for each field."""
    made = np.empty(np.broadcast(*columns.values()).size, dtype)
    for name in dtype.names or ():
        made[name] = columns[name]
    return made


def join(*chunks: Events) -> Events:
    """Events of one type, end to end."""
    flat = np.concatenate([np.ascontiguousarray(chunk).view(np.int64) for chunk in chunks])
    return flat.view(chunks[0].dtype)


class Names(dict[Any, int]):
    """Numbers its keys in order of first use."""

    def __missing__(self, key: Any) -> int:
        self[key] = number = len(self)
        return number


#: As `Mark.step`, whichever step the next mark with a number is in.
NEXT_STEP = 2**62


class Mark(NamedTuple):
    """Closes the stretch of time since the mark before it, and gives that to a step."""

    time: float
    step: int
    #: Of the first call of the step's largest model, as text.
    inputs: str | None = None
    is_evaluation: bool = False
    #: How many updates a gradient scaler left out in it. NaN if that cannot be told.
    skipped_updates: float = 0
    #: So many steps at the start are joined to the one after them, which becomes step 0.
    merged: int = 0
    #: Whether all that was taken for evaluation until here was none.
    retracts: bool = False


class StageTime(NamedTuple):
    """One stage's part in making a batch, which a loader's row gave out at `time`."""

    time: int
    row: int
    name: str
    kind: str
    calls: int
    length: int
    #: The time on a core of all the batch's stages, which is given with one of them.
    on_core: int


@dataclass
class Recording:
    """Everything that happened from `start` up to `end`: a whole trace, or some of a cell.

    A call that is running at `end` ends at `OPEN`, and comes again in the next recording.
    """

    start: int
    end: int
    calls: Events = field(default_factory=lambda: events(CALL))
    nodes: Events = field(default_factory=lambda: events(NODE))
    ops: Events = field(default_factory=lambda: events(OP))
    kernels: Events = field(default_factory=lambda: events(KERNEL))
    #: Launches whose kernels were never reported.
    lost: Events = field(default_factory=lambda: events(LAUNCH))
    #: How many CUDA graphs were replayed.
    graph_replays: int = 0
    memory: Events = field(default_factory=lambda: events(MEMORY))
    given: Events = field(default_factory=lambda: events(GIVEN))
    #: Waits for the GPU, and for other ranks.
    syncs: Events = field(default_factory=lambda: events(WAIT))
    collectives: Events = field(default_factory=lambda: events(WAIT))
    #: Launch calls, as far as they waited for room in the GPU's queue.
    queue_waits: Events = field(default_factory=lambda: events(WAIT))
    #: nbprof's own waits for the GPU, and Python's garbage collections.
    own_syncs: Events = field(default_factory=lambda: events(WAIT))
    collections: Events = field(default_factory=lambda: events(WAIT))
    preemptions: Events = field(default_factory=lambda: events(PREEMPTION))
    readings: Events = field(default_factory=lambda: events(READING))
    #: Spans among `calls` that were no call after all, such as the end of a DataLoader.
    not_calls: Events = field(default_factory=lambda: events(MOMENT))
    marks: list[Mark] = field(default_factory=list)
    samples: Events = field(default_factory=lambda: events(SAMPLES))
    stages: list[StageTime] = field(default_factory=list)
    lines: Events = field(default_factory=lambda: events(LINE))
    names: list[str] = field(default_factory=list)
    #: The row of the DistributedDataParallel wrapper, which waits for gradients to be reduced
    #: between the last node of a pass and the pass's end.
    reducer: int | None = None

    def counts(self) -> dict[str, int]:
        """How many events it has of each of the numerous kinds."""
        kinds = ("calls", "nodes", "ops", "memory", "kernels", "lost", "marks")
        return {kind: len(getattr(self, kind)) for kind in kinds}


#: Marks the range around a backward node and its hooks. Recorded only along with operators.
NODE_PREFIX = "autograd::engine::evaluate_function: "
#: Runtime calls in which the host waits for the GPU.
SYNC_CALL = re.compile(
    r"(cuda|cu|hip)((Device|Stream|Event|Ctx)Synchronize|Memcpy(WithStream)?$)"
    r"|ur(QueueFinish|EventWait)$|ze(CommandQueue|(CommandList|Event|Fence)Host)Synchronize"
)
#: In the name of a runtime call that replays a CUDA graph.
GRAPH_LAUNCH = "GraphLaunch"
#: In the name of a copy whose call waits for the GPU, even if that call is `cudaMemcpyAsync`.
BLOCKING_COPY = "Device -> Pageable"
#: torch's numbers for CUDA, HIP and XPU, in a trace's memory events.
GPU_DEVICE_TYPES = (1, 6, 12)
COMMUNICATION_KERNEL = re.compile(
    r"nccl|rccl|xccl|msccl|all_?reduce|all_?gather|reduce_?scatter", re.I
)
