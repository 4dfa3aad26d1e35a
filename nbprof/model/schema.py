"""Every column and frame of a profile, declared once.

The table, the means, the comparison, the files, the explorer's headings and the manual's table of
columns all read this.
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
    #: The heading in the explorer, and its explanation there and in the manual.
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


def _index(name: str, help: str) -> Column:
    return Column(name, "count", help=help, mean=Mean.FIRST, type=int)


def _figure(name: str, help: str, *needs: str) -> Column:
    """One whose name ends in its unit, unless it is a count."""
    unit = name.rpartition("_")[2]
    return Column(name, unit if unit in ("ms", "bytes") else "count", help=help, needs=needs)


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
    _text("path", help="The row's full name, such as `model.layer1.0.conv1`."),
    _text("parent", help="The path of the row above it in the tree."),
    _text("name", help="The row's name within its parent."),
    _index("depth", "How far down the tree the row is. The cell is at 0."),
    _text("type", "Class", "The module's class, or the kind of row."),
    _text("kind", help=f"What the row stands for: {', '.join(KINDS)}."),
    Column(
        "calls", "calls", "Calls", "Forward calls. Recomputation is not one.", Rollup.OWN, type=int
    ),
    *_times(),
    *_memory(),
    _size(
        "params",
        "count",
        "Parameters",
        "Elements of the parameters, with children. A tied parameter counts once.",
    ),
    _size("param_bytes", "bytes", "Params", "Size of the parameters, with children."),
    _text("input_shapes", help="The shapes of up to eight tensors that its first call was given."),
    _text("output_shapes", help="The shapes of up to eight tensors that its first call returned."),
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
    _text("extra_repr", help="The module's settings, as it prints them."),
    _text("source_file", help="The file that has the module's code."),
    Column("source_line", "count", help="The line at which that code begins.", mean=Mean.FIRST),
    _text("input_dtypes", help="The dtypes of the tensors in `input_shapes`."),
    _text("output_dtypes", help="The dtypes of the tensors in `output_shapes`."),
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
    *(_figure(name, "An end of the 95% interval for after / before.") for name in RATIO_COLUMNS),
    *(_text(name, help="The verdict on this device's time.") for name in STATUS_COLUMNS),
    *(Column(name, "ms", help="The standard deviation over the runs.") for name in SPREAD_COLUMNS),
    _figure("start_ms", "When it began, counted from the start of the cell."),
    _figure("end_ms", "When it ended."),
    _figure("duration_ms", "How long it lasted."),
    _figure("time_ms", "The moment, counted from the start of the cell."),
    _text("op", help="The name of the operator or kernel."),
    _text("phase", help='"forward" or "backward".'),
    _text("device", help='"cpu" for the host, or "cuda" for the accelerator.'),
    _text("lane", help='A thread, such as "main thread", or a stream, such as "GPU 0 stream 7".'),
    _text("dtype", help="The dtype of the operator's largest call."),
    _index("run", "The number of the repeat, from 0."),
    _index("rank", "The rank of the process in a distributed job."),
    _figure("bytes", "Its size."),
    _figure("rss_bytes", "The process's resident memory at the step's end."),
    _figure("cuda_reserved_bytes", "What the GPUs' allocators had reserved at the step's end."),
    _figure("kernel_ms", "GPU time of the kernels that did the operator's work."),
    _figure("batch_bytes", "How much of `bytes` would grow with the batch."),
    _figure("squared_bytes", "How much of that would grow with the batch's square, if known."),
    _text("role", help='"parameters", "gradients", "optimizer", "activations" or "other".'),
    _text("stage", help="The name of the stage, such as a transform's."),
    _text("spent_in", help='"user" for work on other lines of your own code, or else "library".'),
    _index("kept_step", "The step's number in `steps`."),
    _index("passes", "How many backward passes went through the call."),
    _figure("backward_start_ms", "When its backward pass began."),
    _figure("backward_end_ms", "When its backward pass ended."),
    *(
        _figure(name, "The GPU time that the step had launched by that moment.")
        for name in _CALL_TIMES
        if name.startswith("cuda")
    ),
    _text("file", help="The source file. A notebook's cell has a name like `Cell In[3]`."),
    _text("function", help="The function that the line is in."),
    _text("source", help="The text of the code."),
    _text("fuses", help="The paths of the modules that a compiled kernel works for, if several."),
    _text(
        "reason",
        help="The cause of the break, or the guard that failed. Of several cached graphs, that is "
        "the guard of the one whose guards differ least from the new graph's.",
    ),
    _figure("ms", "The time taken, with that of the backward graph. A graph break has none."),
    Column("line", "count", help="The number of the line in the file.", mean=Mean.FIRST),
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


_PHASE_HELP = {
    "data": "in fetching batches",
    "forward": "in the forward pass of modules and their methods",
    "backward": "in the backward pass",
    "optimizer": "in optimizers",
    "other": "in the cell's own code",
    EVAL: "in evaluation",
}

_LEVEL_HELP = {
    "live_bytes": "The memory level at its end, above the cell's starting level.",
    "net_bytes": "What the row allocated, less its blocks that were released.",
    "peak_at_ms": "When the part reached its peak, on the row that was running then.",
    "eval_peak_bytes": "The highest level in its evaluation, above the cell's starting level.",
}

_OF_PARTS = (
    _index("step", "The number of the step, from 0."),
    _index(
        "steps",
        "How many steps the row stands for. That is 1 for the first 100,000 steps. After those, "
        "one row stands for each run of steps that were not kept.",
    ),
    _index("part", "The number of the part in `parts`."),
    _text("sections", help="The paths of the sections that were open, as a JSON list."),
    _text("loop_phase", help='"train" or "eval".'),
    _figure("skipped_updates", "How many of its optimizers' updates `GradScaler` skipped."),
    _figure("samples", "How many samples it worked on."),
    _figure("tokens", "How many tokens it worked on, where the input is token ids."),
    *(_figure(f"{phase}_ms", f"Host time {where}.") for phase, where in _PHASE_HELP.items()),
    _figure("gc_ms", "The time that its training spent in Python's garbage collector."),
    *(
        _figure(f"cuda_{phase}_ms", f"GPU time launched {where}.", "cuda")
        for phase, where in _PHASE_HELP.items()
    ),
    _figure("busy_ms", "The time during which at least one kernel ran.", "cuda"),
    *(
        _figure(f"{device}_{name}", help, "memory", f"{device}_memory")
        for device in DEVICES
        for name, help in _LEVEL_HELP.items()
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

TABLE = _frame(*(column.name for column in _TABLE))

DETAILS = _frame("path", *(column.name for column in _DETAILS))

OPS = _frame(
    *("path", "op", "phase", "calls", "cpu_self_ms", "cuda_ms", "flops"),
    *("bytes", "kernel_ms", "dtype", "device", "fuses"),
)

COMPILES = _frame("kind", "path", "file", "line", "reason", "ms", "start_ms")

_LINE_HELP = {
    "fwd_ms": "The time in the line.",
    "bwd_ms": "The time in the backward nodes that the line made.",
    "alloc_bytes": "The tensor memory that the line and those nodes took.",
    "at_peak_bytes": "The part of that which was live at the cell's peak.",
    "held_bytes": "What the line allocated that was still live when backward began.",
}
#: The figures of `Profile.lines`, where they are without children.
LINE_FIGURES = tuple(f"{device}_{part}" for device in DEVICES for part in _LINE_HELP)

LINES = _frame("path", "file", "line", "function", "source", "hits", *LINE_FIGURES)

LINE_CALLS = _frame("path", "file", "line", "spent_in", *LINE_FIGURES)

SOURCES = _frame("path", "file", "line", "source")

TIMELINE = _frame("path", "phase", "device", "lane", "start_ms", "duration_ms")

MEMORY_TIMELINE = _frame("device", "time_ms", "bytes", "path")

BLOCKS = _frame("kept_step", "device", "path", "role", "bytes", "batch_bytes", "start_ms", "end_ms")
BLOCKS |= _frame("squared_bytes", "loop_phase")

STEP_CALLS = _frame("kept_step", "path", "passes", *_CALL_TIMES, "loop_phase")

RUNS = _frame("run", "path") | dict.fromkeys((*METRICS, "preempted_ms"), float)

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

STEPS = _frame("step", "start_ms", *STEP_FIGURES, "input_shapes", "steps")

#: The further columns of `Profile.steps` that parts lack: the process's resident memory, and what
#: the accelerators' allocators had reserved, both at the step's end and in full.
STEP_LEVELS = _frame("rss_bytes", "cuda_reserved_bytes")

PARTS = _frame("part", "rank", "run", "step", "sections", "start_ms", "duration_ms", "busy_ms")
PARTS |= _frame(*PART_FIGURES, "input_shapes", "loop_phase")

PART_ROWS = _frame(
    "part",
    "path",
    *(f"{device}_{phase}_ms" for device in DEVICES for phase in ("fwd", "bwd", "comm")),
    *MEMORY_COLUMNS,
    *(f"{device}_{name}" for device in DEVICES for name in ("net_bytes", "peak_at_ms")),
    "fetch_core_ms",
    *("flops", "span_ms", "graph_nodes", "launches", "syncs", "sync_ms", "preempted_ms"),
) | {"calls": float}

PART_OPS = _frame("part", "path", "op", "phase", *(n for n, kind in OPS.items() if kind is not str))

PIPELINE = _frame("path", "stage", "kind", "calls", "cpu_ms")

_STEP_MEANINGS = {
    "cpu_ms": "Wall time on the host.",
    "cuda_ms": "GPU time of the kernels that it launched.",
    **dict.fromkeys(
        ("cpu_peak_bytes", "cuda_peak_bytes"),
        "The highest memory level, above the cell's starting level. A step's is its training's.",
    ),
    "preempted_ms": "The time that it spent waiting for a core.",
    "sync_ms": "The time that it spent waiting for the GPU. A step's is its training's.",
    "flops": "The FLOPs of its operators.",
    "input_shapes": "Those of the first call of the largest model that it trains, or else of its "
    "largest model.",
}
_OP_MEANINGS = {
    "path": "The row whose self time it is part of.",
    "calls": "How often it ran.",
    "cpu_self_ms": "An operator's time on the host, without the operators inside it.",
    "cuda_ms": "A kernel's time on the GPU.",
    "flops": "An operator's FLOPs. A multiply-add is 2.",
    "bytes": "The size of an operator's inputs and outputs.",
}
_STAGE_MEANINGS = {
    "path": "The loader's row.",
    "kind": f"The sort of stage: {', '.join(STAGE_KINDS)}.",
    "calls": "How often the stage ran.",
    "cpu_ms": "Wall time without the stages that it called, summed over the workers.",
}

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
        meanings=_OP_MEANINGS,
    ),
    "pipeline": FrameSpec(
        PIPELINE,
        "The stages of each loader, such as its transforms, in its workers too.",
        Merge.MEAN,
        Select.REBUILT,
        keys=("path", "stage", "kind"),
        absent_is_zero=True,
        required=tuple(PIPELINE),
        meanings=_STAGE_MEANINGS,
    ),
    "compiles": FrameSpec(
        COMPILES,
        "Each compilation, recompilation, graph break and fallback of torch.compile's.",
        Merge.ALL,
        Select.BY_TIME,
        meanings={
            "kind": '"compile", "recompile", "graph_break" or "fallback".',
            "path": "The row that was running, whose self time has the `ms`.",
            "line": "The line of the break, or the one at which the function begins.",
        },
    ),
    "lines": FrameSpec(
        LINES,
        "With `lines=True`, each row's self figures by the line of code that caused them.",
        Merge.MEAN,
        Select.NOTHING,
        keys=("path", "file", "line"),
        meanings={
            f"{device}_{name}": meaning
            for device in DEVICES
            for name, meaning in _LINE_HELP.items()
        },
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
        meanings={"path": "The first row that ran it.", "line": "The passage's first line."},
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
        meanings={"bytes": "The rise.", "path": "The row that was running."},
    ),
    "process_timeline": FrameSpec(
        MEMORY_TIMELINE,
        'In full and over time: the resident memory ("cpu"), and the reserved memory ("cuda").',
        Merge.TYPICAL,
        Select.BY_TIME,
        time="time_ms",
        required=tuple(MEMORY_TIMELINE),
        meanings={"bytes": "The level.", "path": "The row that was running."},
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
        meanings=_STEP_MEANINGS,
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
        "The run cut into the parts that `select` puts together. A part is one step's training, "
        "or its evaluation, while one set of sections was open.",
        Merge.REBUILT,
        Select.BY_PART,
        meanings=_STEP_MEANINGS
        | {"step": "The step's number, or -1 for all steps that were not kept."},
    ),
    "part_rows": FrameSpec(
        PART_ROWS,
        "Each row's figures in each of `parts`. Here only held bytes and spans include children.",
        Merge.REBUILT,
        Select.BY_PART,
    ),
    "part_pipeline": FrameSpec(
        _frame("part", *PIPELINE),
        "The loaders' stages in each of `parts`.",
        Merge.REBUILT,
        Select.BY_PART,
        required=("part", *PIPELINE),
        meanings=_STAGE_MEANINGS,
    ),
    "part_ops": FrameSpec(
        PART_OPS,
        "The operators and kernels in each of `parts`.",
        Merge.REBUILT,
        Select.BY_PART,
        meanings=_OP_MEANINGS,
    ),
}
