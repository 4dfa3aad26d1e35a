"""Where the exception that ended the profiled code was raised, and what to say of it."""

from __future__ import annotations

import re
import traceback

import torch

from nbprof.attribution.table import Table
from nbprof.capture.backend import torch_state
from nbprof.capture.backend.hooks import ranges
from nbprof.capture.modules.structure import PASS, LiveRow, Structure
from nbprof.capture.recorder import Recorder
from nbprof.model.memory import POST_MORTEM
from nbprof.model.notes import Note
from nbprof.model.summary import Failure

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|bad_alloc|RESOURCE_EXHAUSTED", re.I
)


def _innermost_row(error: BaseException, structure: Structure) -> LiveRow | None:
    """Follow the traceback's module calls and backward passes down the rows."""
    row = root = structure.tree.root
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if (module := torch_state.module_of_frame(frame)) is not None:
            called = [other for other in structure.rows_of(module) if other.inputs is not None]
            # A shared module has a row under each caller.
            expected = row.callees.get(id(module))
            row = expected if expected in called else next(iter(called), row)
        else:
            row = ranges.pass_of_frame(frame) or row
    return None if row is root else row


def locate(error: BaseException, recorder: Recorder, table: Table) -> Failure:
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
        path=table.paths[index] if index else None,
        out_of_memory=isinstance(error, MemoryError | torch.OutOfMemoryError)
        or (isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(message))),
    )


def note(failure: Failure) -> str:
    where = f" in {failure.path}" if failure.path else ""
    if failure.type in ("KeyboardInterrupt", "CancelledError"):
        return f"The run was interrupted{where}. The figures cover what ran until then."
    if not failure.out_of_memory:
        return f"The run raised {failure.type}{where}. The figures cover what ran until then."
    text = f"The run ran out of memory{where}. {failure.post_mortem or ''}"
    return Note(text.rstrip(), POST_MORTEM)
