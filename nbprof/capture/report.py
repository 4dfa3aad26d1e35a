"""Makes the profile of a finished recorder, with notes on what it could not see."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from nbprof.analysis.forecast import what_would_have_fitted
from nbprof.attribution.memory import whole_peak
from nbprof.attribution.steps.table import MAX_LISTED, Columns
from nbprof.attribution.table import Table
from nbprof.capture import devices, failure, limits
from nbprof.capture.backend.hooks import wrapper
from nbprof.capture.backend.hooks.compiled import is_recognised
from nbprof.capture.compiled.results import Results
from nbprof.capture.recorder import Recorder
from nbprof.capture.sources import Sources
from nbprof.model.data import ProfileData
from nbprof.model.schema import MODULE_KINDS
from nbprof.model.summary import Summary
from nbprof.units import NS_PER_MS, format_ms, format_steps, listed

#: Above this share of the cell, the profiler's own cost gets a note.
OVERHEAD_LIMIT = 0.10
#: `--steps` is suggested from this many steps, when recording them cost this much and this share.
MANY_STEPS, COST_MS, COST_LIMIT = 10, 500.0, 0.20


def report(recorder: Recorder, error: BaseException | None) -> ProfileData:
    """Build the profile. `error` is the exception that ended the profiled code."""
    log, rows, faults = recorder.log, recorder.totals.tree.rows, recorder.faults
    with faults.contain("names"):
        log.models.finish()
    places = {param[3] for row in rows for param in row.params}
    summary = Summary(
        missing=_missing(recorder, places),
        overhead_ms=recorder.overhead_ns() / NS_PER_MS,
        pause_ms=recorder.paused_s * 1e3,
        step_source=log.steps.counter.source,
        process=limits.THIS_PROCESS if recorder.ops else None,
        page_faults=() if recorder.page_faults is None else (recorder.page_faults,),
        backward_incomplete=bool(recorder.cut_short) or log.graphs_elsewhere,
    )
    summary.rank, summary.world_size = recorder.place or (None, None)
    compiled = Results(log, summary, is_recognised=is_recognised())
    table = Table(recorder.totals, summary)
    summary.varying_inputs = [table.paths[row.index] for row in rows if row.varies]
    elsewhere = table.total("calls_elsewhere")
    elsewhere[0] = 0
    table.unseen = (elsewhere > 0) & (elsewhere == table.total("calls"))
    frames = table.frames(has_params=True)
    sources = Sources()
    with faults.contain("sources"):
        sources.name_cells(frames["details"])
    with faults.contain("compiles"):
        compiled.complete(frames, sources)
    if recorder.lines:
        with faults.contain("lines"):
            frames["lines"] = recorder.lines.columns(table.paths, frames["df"], sources)
    frames["sources"] = sources.columns()
    with faults.contain("sizes"):
        log.optimizers.fill(summary.memory, rows, trained=recorder.counts["nodes"] > 0)
    notes, env = [], {}
    with faults.contain("notes"):
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            summary.failure = failure.locate(error, recorder, table)
            notes.append(failure.note(summary.failure, summary, recorder, table))
        notes += _step_notes(recorder, summary, frames.get("steps"))
        notes += _model_notes(recorder, table) if summary.wall_ms or not summary.covers else ()
        notes += compiled.notes(table, has_flops=recorder.ops)
        notes += [text.format(listed(paths)) for text, paths in log.models.structure.remarks()]
        notes += _recording_notes(recorder, summary, places, threaded=bool(elsewhere.any()))
        notes += recorder.lines.notes() if recorder.lines else ()
        notes += [] if recorder.options.steps else recorder.audit.notes(recorder.totals, summary)
    with faults.contain("environment"):
        env = devices.environment()
    with faults.contain("forecasts"):
        refusal = failure.refusal(summary, table)
        frames |= whole_peak.finish(recorder.totals, table, recorder.audit.start_bytes(), refusal)
        if refusal:
            so_far = ProfileData(notes=notes, env=env, summary=summary, **frames)
            notes[0] += what_would_have_fitted(so_far)
    return ProfileData(notes=notes + table.notes(), env=env, summary=summary, **frames)


def _missing(recorder: Recorder, places: set[str]) -> dict[str, str]:
    missing = {}
    totals, kernels = recorder.totals, recorder.counts["kernels"]
    blocks, lost = totals.memory["cuda"].events, recorder.counts["lost"]
    if not ("cuda" in places or blocks or kernels or lost):
        missing["cuda"] = missing["cuda_memory"] = (
            "No CUDA GPU was used, so the CUDA columns are missing."
        )
    elif not kernels:
        missing["cuda"] = (
            "The GPU was in use but no kernel was reported, so CUDA times are missing. Another "
            "profiler may be attached, or torch may be unable to load CUPTI."
        )
    elif recorder.overflowed:
        missing["cuda"] = (
            "The GPU tracer's buffers filled up and it stopped early, so CUDA times are missing. "
            "Profile a shorter stretch."
        )
    if recorder.options.steps and not totals.wall_ns:
        return dict.fromkeys(("cuda", "memory", "flops"), "No step was recorded in full.")
    if not recorder.memory:
        missing["memory"] = "Memory was not recorded (--no-memory), so its columns are missing."
    elif not (blocks or recorder.cut_short or recorder.audit.nothing_allocated):
        missing.setdefault(
            "cuda_memory",
            "The GPU's allocator reported no blocks, so CUDA memory is missing. Only torch's "
            "native allocator reports them: not cudaMallocAsync, nor one that was plugged in.",
        )
    if not recorder.ops:
        missing["flops"] = "Operators and FLOPs are recorded only with --ops or ops=True."
    if recorder.lines and recorder.lines.missing:
        missing["lines"] = recorder.lines.missing
    if recorder.cut_short:
        reason = (
            f"{recorder.cut_short}. Memory, CUDA times and FLOPs are missing, and from then on "
            "backward time is charged to the caller of backward() instead of to modules."
        )
        missing = dict.fromkeys(("cuda", "memory", "flops"), reason) | missing
    return missing


def _step_notes(recorder: Recorder, summary: Summary, steps: Columns | None) -> Iterator[str]:
    """Also sets `summary.covers`."""
    if steps is None:
        return
    wanted, count = recorder.options.steps, int(steps["steps"].sum())
    if count > len(steps["step"]):
        yield (
            f"Past the first {MAX_LISTED:,} steps, one row of `steps` may stand for several. Its "
            "column `steps` says how many."
        )
    if wanted is None:
        cost = (summary.pause_ms or 0) + (summary.overhead_ms or 0)
        if count >= MANY_STEPS and cost > max(COST_MS, COST_LIMIT * (summary.wall_ms or 0)):
            yield (
                f"Recording all {count:,} steps kept the code waiting for {format_ms(cost)}. "
                f"--steps ::{MANY_STEPS}, or steps=slice(None, None, {MANY_STEPS}), records every "
                "tenth and only times the others."
            )
        return
    recorded = steps["step"][~np.isnan(steps["other_ms"])].tolist()
    if len(recorded) < len(steps["step"]):
        summary.covers = f"{format_steps(recorded)} of {count:,}"
        yield (
            f"The table covers {summary.covers}. The others have only their wall time, in `steps`."
            if recorded
            else f"No wanted step was recorded: the code ran {format_steps(range(count))}."
        )
    if recorder.totals.parts.steps.partly_recorded:
        partly = format_steps(recorder.totals.parts.steps.partly_recorded)
        yield f"The table also has a part of {partly}, whose end showed only later."
    elif 0 in wanted and 0 not in recorded:
        yield "Step 0 was not recorded: only at its end did it show that it held several calls."


def _model_notes(recorder: Recorder, table: Table) -> Iterator[str]:
    tree = recorder.totals.tree
    models = [row for row in tree.root.children if row.kind in MODULE_KINDS]
    idle = [table.paths[row.index] for row in models if not table.ran[row.index]]
    if len(idle) == len(models):
        where = f" in {listed(idle)}" if idle else ""
        yield f"No module ran{where}, so there are no module times."
    elif idle:
        yield f"No module ran in {listed(idle)}."
    sealed = [row for row in tree.rows if row.sealed and table.ran[row.index]]
    if scripted := [table.paths[row.index] for row in sealed if row.kind == "scripted"]:
        yield f"TorchScript code is one row, with no breakdown: {listed(scripted)}."


def _recording_notes(
    recorder: Recorder, summary: Summary, places: set[str], threaded: bool
) -> Iterator[str]:
    if recorder.cut_short and not any(recorder.cut_short in m for m in summary.missing.values()):
        yield f"{recorder.cut_short}, so later backward time is not charged to modules."
    if not wrapper.has_call_slot():
        yield (
            "This torch has no call slot, so global hooks were used. They cost more, and can "
            "make compiled models recompile."
        )
    if threaded:
        yield (
            "Some work ran on other threads, where only forward times are recorded. Memory and "
            "operators there are missing, and a backward pass there is not split by module."
        )
    if recorder.log.tasks_overlapped:
        yield (
            "The sections of concurrent tasks overlapped. Time outside modules counts once, for "
            "the open section that began last; details.span_ms has their whole spans."
        )
    for device in sorted(places - {"cpu", "cuda", "meta"}):
        yield (
            f"Device time and memory are not measured on {device.upper()}. The CPU times show how "
            "long the host took to queue the work or wait for it."
        )
    if summary.overhead_ms and summary.wall_ms:
        share = summary.overhead_ms / summary.wall_ms
        if share > OVERHEAD_LIMIT:
            yield (
                "The profiler's own overhead is a large part of the measured time, so small "
                "modules and their parents look slower than they are."
            )
