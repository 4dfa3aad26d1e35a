"""Every column and frame of a profile, declared once.

The table, the means, the comparison, the files and the explorer's headings all read this.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from nbprof.model.frame_spec import FrameSpec, Merge, Select

ROOT = "(cell)"
UNATTRIBUTED = "(unattributed)"

VIEWS = ("cpu", "cuda", "memory")
#: The view of any accelerator is "cuda", and can also be asked for by the name on its button.
VIEW_ALIASES = {"mps": "cuda", "xpu": "cuda", "xla": "cuda"}
#: The host, and whichever accelerator was used.
DEVICES = ("cpu", "cuda")


def device_of(device_type: str) -> str:
    """The one of `DEVICES` that stands for a `torch.device.type`. "meta" stays as it is."""
    return device_type if device_type in ("cpu", "meta") else "cuda"


MODULE_KINDS = ("module", "container", "uncalled", "compiled", "scripted", "fused")
KINDS = ("root", *MODULE_KINDS, "optimizer", "data", "section", "method", "unattributed")

#: The kinds of a loader's stages, in the order of its work.
STAGE_KINDS = ("start", "dataset", "transform", "collate", "pin")

#: A comparison has each figure three times, with these endings.
SIDES = ("before", "after", "delta")


class Rollup(Enum):
    """How a row's figure relates to its children's."""

    #: A fact about the row, which no total is made of.
    NONE = auto()
    #: The row's own amount, without children.
    OWN = auto()
    #: The row's own amount plus its children's.
    SUM = auto()
    #: The highest in any one call. A row that was not called itself has its largest child's.
    PEAK = auto()
    #: Measured with children, because theirs do not simply add: a tied parameter counts once.
    WHOLE = auto()


class Mean(Enum):
    """How runs or ranks are averaged."""

    #: A run that lacks the row spent nothing there, which keeps the mean table adding up.
    AMOUNT = auto()
    #: It describes the row or one call of it, so a run that lacks the row has no say.
    WHERE_PRESENT = auto()
    #: The first value that any run has.
    FIRST = auto()


@dataclass(frozen=True)
class Column:
    name: str
    #: "text", "count", "calls", "ms" or "bytes".
    unit: str
    #: The heading in the explorer, and its explanation.
    label: str = ""
    help: str = ""
    rollup: Rollup = Rollup.NONE
    mean: Mean = Mean.AMOUNT
    #: The column is missing if `Summary.missing` has any of these keys.
    needs: tuple[str, ...] = ()
    #: Figures that can be missing are floats, so that a column has one dtype either way. An `int`
    #: becomes a float where a mean is not whole.
    type: type = float


def _text(name: str, label: str = "", help: str = "") -> Column:
    return Column(name, "text", label, help, mean=Mean.FIRST, type=str)


def _index(name: str) -> Column:
    return Column(name, "count", mean=Mean.FIRST, type=int)


def _times() -> Iterator[Column]:
    for device, what, needs in (
        ("cpu", "Wall time on the host", ("cpu",)),
        ("cuda", "GPU time of the kernels, copies and memsets that the row launched", ("cuda",)),
    ):
        for part, label, help, rollup in (
            ("", "Total", f"{what}, with children.", Rollup.SUM),
            ("_self", "Self", f"{what}, without children.", Rollup.OWN),
            ("_fwd", "Forward", "Time outside the backward pass.", Rollup.SUM),
            ("_bwd", "Backward", "Time in the backward pass, recomputation included.", Rollup.SUM),
        ):
            yield Column(f"{device}{part}_ms", "ms", label, help, rollup, needs=needs)


def _memory() -> Iterator[Column]:
    parts = {
        "alloc": ("Allocated", "Tensor memory taken over all calls, with children."),
        "freed": ("Freed", "Tensor memory given back over all calls, with children."),
        "peak": ("Peak", "The highest rise within one call, above that call's starting level."),
        "at_peak": ("At peak", "What the row allocated that was live at the cell's peak."),
        "held": ("Held", "What its forward allocated that was still live when backward began."),
    }
    for device in DEVICES:
        for part, (label, help) in parts.items():
            rollup = {"peak": Rollup.PEAK, "held": Rollup.WHOLE}.get(part, Rollup.SUM)
            needs = ("memory", f"{device}_memory")
            yield Column(f"{device}_{part}_bytes", "bytes", label, help, rollup, needs=needs)


def _size(name: str, unit: str, label: str, help: str) -> Column:
    return Column(name, unit, label, help, Rollup.WHOLE, Mean.WHERE_PRESENT)


def _on_gpu(name: str, unit: str, help: str, *needs: str) -> Column:
    return Column(name, unit, help=help, rollup=Rollup.SUM, needs=("cuda", *needs))


_TABLE = (
    _text("path"),
    _text("parent"),
    _text("name"),
    _index("depth"),
    _text("type", "Class", "The module's class, or the kind of row."),
    _text("kind"),
    Column(
        "calls", "calls", "Calls", "Forward calls. Recomputation is not one.", Rollup.OWN, type=int
    ),
    *_times(),
    *_memory(),
    _size("params", "count", "Parameters", "Elements of the parameters, with children."),
    _size("param_bytes", "bytes", "Params", "Size of the parameters, with children."),
    _text("input_shapes"),
    _text("output_shapes"),
    Column(
        "flops",
        "count",
        "FLOPs",
        "With children. A multiply-add is 2.",
        Rollup.SUM,
        needs=("flops",),
    ),
)

_DETAILS = (
    _text("extra_repr"),
    _text("source_file"),
    Column("source_line", "count", mean=Mean.FIRST),
    _text("input_dtypes"),
    _text("output_dtypes"),
    _text("variable", help="Python for the module or for what holds it, if its parent does not."),
    _text("variable_scope", help='"global", "local", or "none" if no variable leads to it.'),
    _text("submodule", help="The module's name within that variable."),
    _text("checkpoint_obstacle", help="What was seen that rules out checkpointing the module."),
    _text("fused_into", help="The row whose self time has compiled kernels with work of this one."),
    _text("graph_breaks", help="Each graph break in the row's own code, as file:line: reason."),
    Column("first_call_ms", "ms", help="Host time of the first call.", mean=Mean.WHERE_PRESENT),
    Column("later_call_ms", "ms", help="The mean of the calls after it.", mean=Mean.WHERE_PRESENT),
    Column(
        "span_ms",
        "ms",
        help="Host time from entry to exit over all calls. For a section this includes the modules "
        "that ran inside it, which the table charges to their own rows.",
    ),
    Column("graph_nodes", "count", help="Autograd nodes that forward made.", rollup=Rollup.WHOLE),
    *(
        Column(
            f"{device}_lasting_bytes",
            "bytes",
            help="What was held at the last backward pass and outlived it, such as a workspace.",
            rollup=Rollup.SUM,
            needs=("memory", f"{device}_memory"),
        )
        for device in DEVICES
    ),
    _on_gpu("launches", "count", "Kernels, copies and memsets.", "kernels"),
    _on_gpu("syncs", "count", "Calls that made the host wait for the GPU.", "kernels"),
    _on_gpu(
        "sync_ms", "ms", "The part of cpu_ms spent waiting for the GPU, or for room in its queue."
    ),
    Column(
        "cpu_comm_ms",
        "ms",
        help="The part of cpu_ms spent on collectives.",
        rollup=Rollup.SUM,
        needs=("cpu",),
    ),
    Column(
        "fetch_core_ms",
        "ms",
        help="The part of a loader's stages, in its workers too, that was spent on a core.",
        rollup=Rollup.SUM,
    ),
    _on_gpu("cuda_comm_ms", "ms", "The part of cuda_ms spent in communication kernels.", "kernels"),
    Column(
        "preempted_ms",
        "ms",
        help="The part of cpu_ms in which the cell's thread was ready to run but had no core. "
        "Such waits in a backward pass count for the cell alone.",
        rollup=Rollup.SUM,
        needs=("cpu", "preemption"),
    ),
)

#: Added after the other columns when the table is a mean of several runs.
SPREAD_COLUMNS = ("cpu_ms_std", "cuda_ms_std")

#: A comparison's interval for after / before: the one behind a row's status, then each device's.
RATIO_COLUMNS = tuple(
    f"{prefix}ratio_{end}" for prefix in ("", "cpu_", "cuda_") for end in ("low", "high")
)
#: A comparison's status by each device's time alone.
STATUS_COLUMNS = tuple(f"{device}_status" for device in DEVICES)

_CALL_TIMES = (
    *(f"{edge}_ms" for edge in ("start", "end", "backward_start", "backward_end")),
    *(f"cuda_{edge}_ms" for edge in ("start", "end", "backward_end")),
)

_OTHERS = (
    *(Column(name, "count") for name in RATIO_COLUMNS),
    *map(_text, STATUS_COLUMNS),
    *(Column(name, "ms") for name in (*SPREAD_COLUMNS, "start_ms", "duration_ms", "time_ms")),
    *map(_text, ("op", "phase", "device", "lane", "dtype")),
    *map(_index, ("run", "rank")),
    Column("bytes", "bytes"),
    Column("rss_bytes", "bytes"),
    Column("cuda_reserved_bytes", "bytes"),
    Column("kernel_ms", "ms"),
    Column("batch_bytes", "bytes"),
    Column("squared_bytes", "bytes"),
    *map(_text, ("role", "stage")),
    *map(_index, ("kept_step", "passes")),
    *(Column(name, "ms") for name in _CALL_TIMES[1:]),
    *map(_text, ("file", "function", "source", "fuses", "reason")),
    Column("ms", "ms"),
    Column("line", "count", mean=Mean.FIRST),
    _text("spent_in", help='"user" for work on other lines of your own code, or else "library".'),
    Column("hits", "calls", "Hits", "How often the line began, recomputation aside.", type=int),
)

#: The values of `loop_phase`.
TRAIN, EVAL = LOOP_PHASES = ("train", "eval")
LOOP_PHASE_NAMES = {TRAIN: "training", EVAL: "evaluation"}
#: What a step's time is split into.
TRAINING_PHASES = ("data", "forward", "backward", "optimizer", "other")
STEP_PHASES = (*TRAINING_PHASES, EVAL)


def step_phases(device: str) -> list[str]:
    """The columns of `Profile.steps` that split the host's time, or the GPU's."""
    return [f"{'cuda_' * (device == 'cuda')}{phase}_ms" for phase in STEP_PHASES]


def training_columns(device: str) -> list[str]:
    """Those of them that are not evaluation's."""
    return step_phases(device)[:-1]


def eval_column(device: str) -> str:
    return step_phases(device)[-1]


_OF_PARTS = (
    *map(_index, ("step", "steps", "part")),
    *map(_text, ("sections", "loop_phase")),
    *(Column(name, "count") for name in ("skipped_updates", "samples", "tokens")),
    *(Column(name, "ms") for name in (*step_phases("cpu"), "gc_ms")),
    *(Column(name, "ms", needs=("cuda",)) for name in (*step_phases("cuda"), "busy_ms")),
    *(
        Column(f"{device}_{name}", name.rpartition("_")[2], needs=("memory", f"{device}_memory"))
        for device in DEVICES
        for name in ("live_bytes", "net_bytes", "peak_at_ms", "eval_peak_bytes")
    ),
)

#: By name. A name means the same in every frame.
COLUMNS = {column.name: column for column in (*_TABLE, *_DETAILS, *_OTHERS, *_OF_PARTS)}

#: Every number in the table that a run measures, and so can be averaged or compared.
METRICS = tuple(column.name for column in _TABLE if column.rollup is not Rollup.NONE)
#: The columns of `df` and `details` that start at 0, and are whatever was counted under their name.
SUMMED = tuple(
    column.name
    for column in (*_TABLE, *_DETAILS)
    if column.rollup is Rollup.SUM and "memory" not in column.needs
)
TIME_COLUMNS = tuple(column.name for column in _times())
MEMORY_COLUMNS = tuple(column.name for column in _memory())


def describe(name: str) -> Column:
    """The declaration behind any column's name.

    That includes a comparison's `cpu_ms_delta`, a derived `cpu_self_alloc_bytes`, and a column of
    the user's own, which is taken for an amount.
    """
    if name in COLUMNS:
        return COLUMNS[name]
    figure, _, side = name.rpartition("_")
    if side in SIDES:
        return replace(describe(figure), name=name)
    if whole := COLUMNS.get(name.replace("_self_", "_")):
        return replace(whole, name=name, rollup=Rollup.OWN)
    return Column(name, "count", rollup=Rollup.SUM)


def _frame(*names: str) -> dict[str, type]:
    return {name: COLUMNS[name].type for name in names}


# Each frame's columns in order, with the type of their values.

#: `Profile.df`.
TABLE = _frame(*(column.name for column in _TABLE))

#: `Profile.details`: one row for each row of the table, in the same order.
DETAILS = _frame("path", *(column.name for column in _DETAILS))

#: `Profile.ops`. `phase` is "forward" or "backward". An operator has `cpu_self_ms` and `flops`; a
#: kernel has `cuda_ms`. Each is listed under the row whose self time it is part of. `bytes`
#: are an operator's inputs and outputs, and `kernel_ms` is the GPU time of the kernels that did its
#: work. `dtype` and `device` are those of its largest call. `fuses` has the paths of the modules
#: that a compiled kernel does the work of, if they are several.
OPS = _frame(
    *("path", "op", "phase", "calls", "cpu_self_ms", "cuda_ms", "flops"),
    *("bytes", "kernel_ms", "dtype", "device", "fuses"),
)

#: `Profile.compiles`. `kind` is "compile", "recompile", "graph_break" or "fallback". A graph break
#: has no `ms` of its own. A mean of runs has the events of them all.
COMPILES = _frame("kind", "path", "file", "line", "reason", "ms", "start_ms")

#: The figures of `Profile.lines`, where they are without children.
LINE_FIGURES = tuple(
    f"{device}_{part}"
    for device in DEVICES
    for part in ("fwd_ms", "bwd_ms", "alloc_bytes", "at_peak_bytes", "held_bytes")
)

#: `Profile.lines`: each row's self figures by line. One entry with no `line` has the rest.
LINES = _frame("path", "file", "line", "function", "source", "hits", *LINE_FIGURES)

#: `Profile.line_calls`: the figures of each row's children, by the row's line that called them.
LINE_CALLS = _frame("path", "file", "line", "spent_in", *LINE_FIGURES)

#: `Profile.sources`: passages of code, most of them whole functions, each with its first line
#: and the first row that ran it.
SOURCES = _frame("path", "file", "line", "source")

#: `Profile.timeline`: a bounded sample of spans. `lane` names a thread ("main thread",
#: "thread 2") or a stream ("GPU 0 stream 7"); `device` is "cpu" or "cuda". Spans in a thread's
#: lane nest. Times count from the start of the cell.
TIMELINE = _frame("path", "phase", "device", "lane", "start_ms", "duration_ms")

#: `Profile.memory_timeline`: the rise above the cell's starting level, thinned so that the peak
#: is kept. `path` is the row that was running.
MEMORY_TIMELINE = _frame("device", "time_ms", "bytes", "path")

#: `Profile.blocks`: the allocations of the few steps that forecasts replay. `kept_step` is the
#: step's number. `batch_bytes` is how much of `bytes` would grow with the batch, and
#: `squared_bytes` how much of that with its square, where that can be told.
BLOCKS = _frame("kept_step", "device", "path", "role", "bytes", "batch_bytes", "start_ms", "end_ms")
BLOCKS |= _frame("squared_bytes", "loop_phase")

#: `Profile.step_calls`: those steps' module calls, and the backward `passes` through each. A
#: `cuda_` time is the GPU time that the step had launched by then.
STEP_CALLS = _frame("kept_step", "path", "passes", *_CALL_TIMES, "loop_phase")

#: `Profile.runs`: every repeat's own figures, with `run` counting from 0.
RUNS = _frame("run", "path") | dict.fromkeys((*METRICS, "preempted_ms"), float)

#: `Profile.ranks`: every rank's own table.
RANKS = _frame("rank", *TABLE, "cpu_comm_ms", "cuda_comm_ms")

#: How much work a step did. `Profile.steps` also has the rate of each.
WORK_COUNTS = ("samples", "tokens", "flops")
#: What is measured for each part. Peak and live bytes are above the cell's starting level.
PART_FIGURES = (
    "cpu_ms",
    "cuda_ms",
    *training_columns("cpu"),
    *(f"{device}_{level}_bytes" for device in DEVICES for level in ("peak", "live")),
    *training_columns("cuda"),
    "sync_ms",
    "gc_ms",
    "preempted_ms",
    "skipped_updates",
    *WORK_COUNTS,
)
#: A step has its evaluation in `cpu_ms` and `cuda_ms`, and otherwise only in these further columns.
STEP_FIGURES = (
    *PART_FIGURES,
    *map(eval_column, DEVICES),
    *(f"{device}_eval_peak_bytes" for device in DEVICES),
)

#: `Profile.steps`. `steps` is how many a row stands for, which is 1 unless there are very many.
STEPS = _frame("step", "start_ms", *STEP_FIGURES, "input_shapes", "steps")

#: The further columns of `Profile.steps` that parts lack: the process's resident memory, and what
#: the accelerators' allocators had reserved, both at the step's end and in full.
STEP_LEVELS = _frame("rss_bytes", "cuda_reserved_bytes")

#: `Profile.parts`: one step's training, or its evaluation, while one set of sections was open.
#: `sections` has their paths as a JSON list. Step -1 is all those whose parts were not kept.
PARTS = _frame("part", "rank", "run", "step", "sections", "start_ms", "duration_ms", "busy_ms")
PARTS |= _frame(*PART_FIGURES, "input_shapes", "loop_phase")

#: `Profile.part_rows`: the rows' figures in each part, without children except for held bytes and
#: spans. `net_bytes` is what the row allocated, less its blocks that were released. `peak_at_ms` is
#: when the part reached its peak, on the row that was running.
PART_ROWS = _frame(
    "part",
    "path",
    *(f"{device}_{phase}_ms" for device in DEVICES for phase in ("fwd", "bwd", "comm")),
    *MEMORY_COLUMNS,
    *(f"{device}_{name}" for device in DEVICES for name in ("net_bytes", "peak_at_ms")),
    "fetch_core_ms",
    *("flops", "span_ms", "graph_nodes", "launches", "syncs", "sync_ms", "preempted_ms"),
) | {"calls": float}

#: `Profile.part_ops`: the operators and kernels in each part.
PART_OPS = _frame("part", "path", "op", "phase", *(n for n, kind in OPS.items() if kind is not str))

#: `Profile.pipeline`. `path` is the loader's, and `kind` one of `STAGE_KINDS`. `cpu_ms` is wall
#: time without the stages that the stage called, summed over the workers.
PIPELINE = _frame("path", "stage", "kind", "calls", "cpu_ms")

#: Every frame of a profile, by its attribute name.
FRAMES = {
    "df": FrameSpec(
        TABLE,
        "One row for each module, optimizer, loader and section, in tree order.",
        Merge.REBUILT,
        Select.REBUILT,
    ),
    "ops": FrameSpec(
        OPS,
        "Operators (with `ops=True`) and GPU kernels, by the row that ran them.",
        Merge.MEAN,
        Select.REBUILT,
        keys=("path", "op", "phase"),
        absent_is_zero=True,
    ),
    "pipeline": FrameSpec(
        PIPELINE,
        "The stages of each loader, such as its transforms, in its workers too.",
        Merge.MEAN,
        Select.REBUILT,
        keys=("path", "stage", "kind"),
        absent_is_zero=True,
        required=tuple(PIPELINE),
    ),
    "compiles": FrameSpec(
        COMPILES,
        "Each compilation, recompilation, graph break and fallback of torch.compile's.",
        Merge.ALL,
        Select.BY_TIME,
    ),
    "lines": FrameSpec(
        LINES,
        "With `lines=True`, each row's self figures by the line of code that caused them.",
        Merge.MEAN,
        Select.NOTHING,
        keys=("path", "file", "line"),
    ),
    "line_calls": FrameSpec(
        LINE_CALLS,
        "With `lines=True`, what each row's children cost, by the line that called them.",
        Merge.MEAN,
        Select.NOTHING,
        keys=("path", "file", "line", "spent_in"),
        required=("path", "file", "line"),
    ),
    "sources": FrameSpec(
        SOURCES,
        "The code around `lines`, and that of the classes that are from a notebook.",
        Merge.DISTINCT,
        Select.ALL,
        keys=("file", "line"),
    ),
    "details": FrameSpec(
        DETAILS,
        "Further facts about each row of `df`, in the same order.",
        Merge.REBUILT,
        Select.REBUILT,
    ),
    "timeline": FrameSpec(
        TIMELINE,
        "A bounded sample of the spans that ran, by thread and stream.",
        Merge.TYPICAL,
        Select.BY_TIME,
        required=tuple(TIMELINE),
    ),
    "memory_timeline": FrameSpec(
        MEMORY_TIMELINE,
        "Tensor memory over time, as a rise above the starting level.",
        Merge.TYPICAL,
        Select.BY_TIME,
        time="time_ms",
        required=("device", "time_ms", "bytes", "path"),
    ),
    "process_timeline": FrameSpec(
        MEMORY_TIMELINE,
        'In full and over time: the resident memory ("cpu"), and the reserved memory ("cuda").',
        Merge.TYPICAL,
        Select.BY_TIME,
        time="time_ms",
        required=tuple(MEMORY_TIMELINE),
    ),
    "blocks": FrameSpec(
        BLOCKS,
        "The allocations of the steps with the highest memory, which forecasts replay.",
        Merge.TYPICAL,
        Select.REBUILT,
    ),
    "step_calls": FrameSpec(
        STEP_CALLS, "The module calls of the steps in `blocks`.", Merge.TYPICAL, Select.REBUILT
    ),
    "runs": FrameSpec(
        RUNS,
        "Each repeat's own figures, when `df` is a mean of runs.",
        Merge.REBUILT,
        Select.REBUILT,
    ),
    "ranks": FrameSpec(
        RANKS, "Each rank's own table, when `df` is a mean of ranks.", Merge.REBUILT, Select.REBUILT
    ),
    "steps": FrameSpec(
        STEPS | STEP_LEVELS,
        "One row for each step of the loop. They add up to the cell.",
        Merge.REBUILT,
        Select.REBUILT,
    ),
    "evaluations": FrameSpec(
        _frame("start_ms", "duration_ms"),
        "When each evaluation ran, on the cell's clock.",
        Merge.TYPICAL,
        Select.BY_TIME,
        required=("start_ms", "duration_ms"),
    ),
    "parts": FrameSpec(
        PARTS,
        "The run cut up by step, section and phase, which is what `select` puts together.",
        Merge.REBUILT,
        Select.BY_PART,
    ),
    "part_rows": FrameSpec(
        PART_ROWS, "Each row's own figures in each of `parts`.", Merge.REBUILT, Select.BY_PART
    ),
    "part_pipeline": FrameSpec(
        _frame("part", *PIPELINE),
        "The loaders' stages in each of `parts`.",
        Merge.REBUILT,
        Select.BY_PART,
        required=("part", *PIPELINE),
    ),
    "part_ops": FrameSpec(
        PART_OPS, "The operators and kernels in each of `parts`.", Merge.REBUILT, Select.BY_PART
    ),
}
