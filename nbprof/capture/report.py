"""Makes the `Profile` of a finished recorder, with notes on what it could not see."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from nbprof.attribution.table import Table
from nbprof.capture import devices, torch_state
from nbprof.capture.hooks import install, wrapper
from nbprof.capture.modules.structure import PASS, LiveRow, Structure
from nbprof.capture.recorder import Recorder
from nbprof.data import ProfileData
from nbprof.schema import MODULE_KINDS
from nbprof.summary import Failure, Summary
from nbprof.units import NS_PER_MS, format_bytes, format_ms

#: Above this share of the cell, the profiler's own cost gets a note.
OVERHEAD_LIMIT = 0.10
_NOT_BUILT = " On Linux it is lower if nbprof is installed with a C compiler at hand."
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory", re.I)


def report(recorder: Recorder, error: BaseException | None, compile_s: float) -> ProfileData:
    """Build the profile. `error` is the exception that ended the profiled code."""
    log, rows = recorder.log, recorder.totals.tree.rows
    log.models.finish()
    places = {param[3] for row in rows for param in row.params}
    overhead = recorder.overhead_ns()
    summary = Summary(
        missing=_missing(recorder, places),
        overhead_ms=None if overhead is None else overhead / NS_PER_MS,
        compile_ms=compile_s * 1e3,
        page_faults=() if recorder.page_faults is None else (recorder.page_faults,),
    )
    summary.rank, summary.world_size = recorder.place or (None, None)
    table = Table(recorder.totals, summary)
    summary.varying_inputs = [table.paths[row.index] for row in rows if row.varies]
    summary.backward_incomplete = bool(recorder.cut_short) or log.graphs_elsewhere
    elsewhere = table.total("calls_elsewhere")
    elsewhere[0] = 0
    table.unseen = (elsewhere > 0) & (elsewhere == table.total("calls"))
    frames = table.frames(has_params=True)
    log.optimizers.fill(summary.memory, rows, trained=recorder.counts["nodes"] > 0)
    notes = []
    if error is not None and not (isinstance(error, SystemExit) and not error.code):
        summary.failure = _failure(error, recorder, table)
        notes.append(_failure_note(summary.failure, summary, recorder, table))
    notes += _model_notes(recorder, table, summary)
    notes += _recording_notes(recorder, table, summary, places, threaded=bool(elsewhere.any()))
    return ProfileData(
        notes=notes + table.notes(), env=devices.environment(), summary=summary, **frames
    )


def _missing(recorder: Recorder, places: set[str]) -> dict[str, str]:
    missing = {}
    on_gpu = "cuda" in places or recorder.totals.memory["cuda"].events > 0
    kernels, lost = recorder.counts["kernels"], recorder.adapter.lost_kernels
    if not (on_gpu or kernels or lost):
        why = "Nothing ran on a GPU" if torch.cuda.is_available() else "No CUDA GPU is available"
        missing["cuda"] = missing["cuda_memory"] = f"{why}, so the CUDA columns are missing."
    elif not kernels:
        missing["cuda"] = (
            "The GPU was in use but no kernel was reported, so CUDA times are missing. Another "
            "profiler may be attached, or torch may be unable to load CUPTI."
        )
    elif lost or recorder.overflowed:
        how_many = f"{lost:,} launched kernels were" if lost else "Some kernels were"
        missing["cuda"] = (
            f"{how_many} never reported, so CUDA times are missing. Run it again, or profile a "
            "shorter stretch."
        )
    if not recorder.memory:
        missing["memory"] = "Memory was not recorded (--no-memory), so its columns are missing."
    if not recorder.ops:
        missing["flops"] = "Operators and FLOPs are recorded only with --ops or ops=True."
    if recorder.cut_short:
        reason = (
            f"{recorder.cut_short}. Memory, CUDA times and FLOPs are missing, and from then on "
            "backward time is charged to the caller of backward() instead of to modules."
        )
        missing = dict.fromkeys(("cuda", "memory", "flops"), reason) | missing
    return missing


def _innermost_row(error: BaseException, structure: Structure) -> LiveRow | None:
    """Follow the traceback's module calls and backward passes down the rows."""
    row = root = structure.tree.root
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if (module := torch_state.module_of_frame(frame)) is not None:
            called = [other for other in structure.rows_of(module) if other.given is not None]
            # A shared module has a row under each caller.
            expected = row.callees.get(id(module))
            row = expected if expected in called else next(iter(called), row)
        else:
            row = install.pass_of_frame(frame) or row
    return None if row is root else row


def _failure(error: BaseException, recorder: Recorder, table: Table) -> Failure:
    row, cause = None, error
    for _ in range(8):
        row = _innermost_row(cause, recorder.log.models.structure)
        if row is not None or cause.__cause__ is None:
            break
        cause = cause.__cause__
    index = row and row.index
    if row is not None and row.code // PASS == 1:
        index = recorder.totals.last_node_row or index
    try:
        message = str(error)
    except Exception:
        message = ""
    return Failure(
        type=type(error).__name__,
        message=message,
        path=table.paths[index] if index and index < len(table.paths) else None,
        out_of_memory=isinstance(error, MemoryError | torch.OutOfMemoryError)
        or (isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(message))),
    )


def _failure_note(failure: Failure, summary: Summary, recorder: Recorder, table: Table) -> str:
    where = f" in {failure.path}" if failure.path else ""
    if failure.type in ("KeyboardInterrupt", "CancelledError"):
        return f"The run was interrupted{where}. The figures cover what ran until then."
    if not failure.out_of_memory:
        return f"The run raised {failure.type}{where}. The figures cover what ran until then."
    note = f"The run ran out of memory{where}."
    device = "cuda" if "cuda" in summary.memory and "CPU" not in failure.message else "cpu"
    held = recorder.totals.memory[device].at_peak
    if device in summary.memory and held.any():
        top = [row for row in np.argsort(-held)[:3] if held[row]]
        owners = ", ".join(f"{table.paths[row]} ({format_bytes(held[row])})" for row in top)
        note += f" At the peak, the rows that held the most were {owners}."
    return note


def _listed(names: Iterable[str], most: int = 5) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def _model_notes(recorder: Recorder, table: Table, summary: Summary) -> Iterator[str]:
    tree = recorder.totals.tree
    models = [row for row in tree.root.children if row.kind in MODULE_KINDS]
    idle = [table.paths[row.index] for row in models if not table.ran[row.index]]
    if len(idle) == len(models):
        where = f" in {_listed(idle)}" if idle else ""
        yield f"No module ran{where}, so there are no module times."
    elif idle:
        yield f"No module ran in {_listed(idle)}."
    sealed = [row for row in tree.rows[: len(table.paths)] if row.sealed and table.ran[row.index]]
    if compiled := [table.paths[row.index] for row in sealed if row.kind == "compiled"]:
        yield (
            f"Compiled code is one row, with no breakdown: {_listed(compiled)}. For the eager "
            "breakdown, profile the uncompiled model, or run under "
            'torch.compiler.set_stance("force_eager").'
        )
        if recorder.ops:
            yield "FLOPs leave out the kernels that the compiler generated."
    if summary.compile_ms:
        yield (
            f"The figures include {format_ms(summary.compile_ms)} of compilation. Run it again, "
            "or use --warmup 1, to see the steady state."
        )
    if scripted := [table.paths[row.index] for row in sealed if row.kind == "scripted"]:
        yield f"TorchScript code is one row, with no breakdown: {_listed(scripted)}."


def _recording_notes(
    recorder: Recorder, table: Table, summary: Summary, places: set[str], threaded: bool
) -> Iterator[str]:
    if fault := recorder.log.fault:
        yield f"nbprof hit a fault of its own, so rows may be incomplete: {fault!r}."
    if recorder.cut_short and not any(recorder.cut_short in m for m in summary.missing.values()):
        yield f"{recorder.cut_short}, so later backward time is not charged to modules."
    if recorder.wrap is None:
        yield (
            "This torch has no call slot, so global hooks were used. They cost more, and can "
            "make compiled models recompile."
        )
    if threaded:
        yield (
            "Some work ran on other threads, where only forward times are recorded. Memory and "
            "operators there are missing, and a backward pass there is not split by module."
        )
    for device in sorted(places - {"cpu", "cuda", "meta"}):
        yield (
            f"Device time and memory are not measured on {device.upper()}. The CPU times show how "
            "long the host took to queue the work or wait for it."
        )
    if uncounted := sorted(recorder.adapter.uncounted):
        yield f"FLOPs leave out operators that have no formula here: {_listed(uncounted, 20)}."
    if summary.overhead_ms and summary.wall_ms:
        share = summary.overhead_ms / summary.wall_ms
        if share > OVERHEAD_LIMIT:
            yield (
                f"The profiler's own overhead is about {share:.0%} of the measured time, so small "
                "modules and their parents look slower than they are."
            ) + ("" if wrapper.native_class() else _NOT_BUILT)
