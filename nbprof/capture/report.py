"""Makes the profile of a finished recorder, from what its sources and accumulators have."""

from __future__ import annotations

from nbprof.attribution.table import Table
from nbprof.capture import devices, failure, limits
from nbprof.capture.process.causes import Inquiry
from nbprof.capture.process.post_mortem import post_mortem
from nbprof.capture.recorder import Recorder
from nbprof.model.data import ProfileData
from nbprof.model.notes import Note
from nbprof.model.summary import Summary
from nbprof.model.table import Columns
from nbprof.units import NS_PER_MS

#: Above this share of the cell, the profiler's own cost gets a note.
OVERHEAD_LIMIT = 0.10


def report(
    recorder: Recorder, error: BaseException | None, *, may_collect: bool = False
) -> ProfileData:
    """Build the profile. `error` is the exception that ended the profiled code.

    With `may_collect`, the user has the garbage collector on, so that a leak can be tried on it.
    """
    channels, totals, faults = recorder.channels, recorder.totals, recorder.totals.faults
    channels.each(lambda source: source.settle())
    table = Table(totals, _summary(recorder), channels.events.unseen_on_workers)
    summary = table.summary
    channels.each(lambda source: source.summarise(table))
    if error is not None and not (isinstance(error, SystemExit) and not error.code):
        with faults.contain("notes"):
            summary.failure = failure.locate(error, recorder, table)

    facts: Columns = {}
    for columns in channels.each(lambda source: source.columns(table)):
        facts |= columns
    frames = table.frames(facts)
    channels.each(lambda source: frames.update(source.frames(table, frames)))
    with faults.contain("causes of memory"):
        inquiry = Inquiry(
            channels.process,
            table,
            frames.get("steps", {}),
            recorder.log.models.variables,
            recorder.options,
            channels.code,
            channels.lines.sites.by_number if channels.lines else {},
        )
        summary.memory_causes = inquiry.causes(may_collect)
        if error and summary.failure and summary.failure.out_of_memory:
            summary.failure.post_mortem = post_mortem(inquiry, summary.memory_causes, error)
    frames["sources"] = channels.code.columns()

    notes: list[str] = []
    with faults.contain("notes"):
        if summary.failure:
            notes.append(failure.note(summary.failure))
    channels.each(lambda source: notes.extend(source.notes(table)), "notes")
    if summary.wall_ms and (summary.overhead_ms or 0) > OVERHEAD_LIMIT * summary.wall_ms:
        text = (
            "The profiler's own overhead is a large part of the measured time, so small modules "
            "and their parents look slower than they are."
        )
        notes.append(Note(text, "overhead"))
    env = {"recorder": channels.events.recorder}
    with faults.contain("environment"):
        env = devices.environment(recorder.log.devices.met()) | env
    return ProfileData(notes=notes + table.notes(), env=env, summary=summary, **frames)


def _summary(recorder: Recorder) -> Summary:
    """What must be known before the table is made."""
    missing: dict[str, str] = {}
    for reasons in recorder.channels.each(lambda source: source.missing()):
        missing |= {group: why for group, why in reasons.items() if group not in missing}
    overhead_ns = sum(recorder.channels.each(lambda source: source.overhead_ns()))
    summary = Summary(
        missing=missing,
        overhead_ms=min(overhead_ns, recorder.totals.wall_ns) / NS_PER_MS,
        pause_ms=recorder.paused_s * 1e3,
        step_source=recorder.log.steps.counter.source,
        process=limits.THIS_PROCESS if recorder.options.ops else None,
    )
    recorder.channels.each(lambda source: source.describe(summary))
    return summary
