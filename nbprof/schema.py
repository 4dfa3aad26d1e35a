"""Names, order and types of the columns in a profile's frames."""

ROOT = "(cell)"
UNATTRIBUTED = "(unattributed)"

VIEWS = ("cpu", "cuda", "memory")
DEVICES = ("cpu", "cuda")

MODULE_KINDS = ("module", "container", "uncalled", "compiled", "scripted")
KINDS = ("root", *MODULE_KINDS, "optimizer", "data", "section", "unattributed")

TIME_COLUMNS = tuple(
    f"{device}{part}_ms" for device in DEVICES for part in ("", "_self", "_fwd", "_bwd")
)
MEMORY_COLUMNS = tuple(
    f"{device}_{part}_bytes"
    for device in DEVICES
    for part in ("alloc", "freed", "peak", "at_peak", "held")
)
#: Every number in the table that a run measures, and so can be averaged or compared.
METRICS = ("calls", *TIME_COLUMNS, *MEMORY_COLUMNS, "params", "param_bytes", "flops")
#: Added after the other columns when the table is a mean of several runs.
SPREAD_COLUMNS = ("cpu_ms_std", "cuda_ms_std")

# Each mapping gives a frame's columns in order, with the type of their values. Figures that can
# be missing are floats, so that a column has one dtype whether or not it was measured.

#: `Profile.df`. `calls` becomes a float where a mean over runs or ranks is not whole.
TABLE: dict[str, type] = {
    "path": str,
    "parent": str,
    "name": str,
    "depth": int,
    "type": str,
    "kind": str,
    "calls": int,
    **dict.fromkeys((*TIME_COLUMNS, *MEMORY_COLUMNS, "params", "param_bytes"), float),
    "input_shapes": str,
    "output_shapes": str,
    "flops": float,
}

#: `Profile.ops`. `phase` is "forward" or "backward". An operator has `cpu_self_ms` and `flops`; a
#: kernel has `cuda_ms`. Each is listed under the row whose self time it is part of.
OPS: dict[str, type] = {
    "path": str,
    "op": str,
    "phase": str,
    "calls": int,
    "cpu_self_ms": float,
    "cuda_ms": float,
    "flops": float,
}

#: `Profile.details`: one row for each row of the table, in the same order.
DETAILS: dict[str, type] = {
    "path": str,
    "extra_repr": str,
    "source_file": str,
    "source_line": float,
    "input_dtypes": str,
    "output_dtypes": str,
    # Host time of the first call, and the mean of the calls after it.
    "first_call_ms": float,
    "later_call_ms": float,
    # Host time from entry to exit over all calls. For a section this includes the modules that
    # ran inside it, which the table charges to their own rows.
    "span_ms": float,
    # The rest include children.
    "graph_nodes": float,  # autograd nodes that the row's forward recorded
    "launches": float,  # kernels, copies and memsets
    "syncs": float,  # calls that made the host wait for the GPU
    "sync_ms": float,
    "cpu_comm_ms": float,  # the part of cpu_ms spent in, or waiting for, collectives
    "cuda_comm_ms": float,  # the part of cuda_ms spent in communication kernels
}

#: `Profile.timeline`: a bounded sample of spans. `lane` names a thread ("main thread",
#: "thread 2") or a stream ("GPU 0 stream 7"); `device` is "cpu" or "cuda". Spans in a thread's
#: lane nest. Times count from the start of the cell.
TIMELINE: dict[str, type] = {
    "path": str,
    "phase": str,
    "device": str,
    "lane": str,
    "start_ms": float,
    "duration_ms": float,
}

#: `Profile.memory_timeline`: the rise above the cell's starting level, thinned so that the peak
#: is kept. `path` is the row that was running.
MEMORY_TIMELINE: dict[str, type] = {"device": str, "time_ms": float, "bytes": float, "path": str}

#: `Profile.runs`: every repeat's own figures, with `run` counting from 0.
RUNS: dict[str, type] = {"run": int, "path": str, **dict.fromkeys(METRICS, float)}

#: `Profile.ranks`: every rank's own table.
RANKS: dict[str, type] = {"rank": int, **TABLE, "cpu_comm_ms": float, "cuda_comm_ms": float}

#: Every frame of a profile, by its attribute name.
FRAMES: dict[str, dict[str, type]] = {
    "df": TABLE,
    "ops": OPS,
    "details": DETAILS,
    "timeline": TIMELINE,
    "memory_timeline": MEMORY_TIMELINE,
    "runs": RUNS,
    "ranks": RANKS,
}
