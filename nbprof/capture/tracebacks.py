"""Tracebacks that read as they would without the profiler."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType, TracebackType

from nbprof.capture.python_stack import is_ours, is_users


class PlainTracebacks:
    """Applies `drop_own_frames` to whatever its block raises.

    An interrupt between two runs passes through none of the user's code. `place` then gives a
    frame of theirs to end in.
    """

    def __init__(self, place: Callable[[], FrameType] | None = None) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        drop_own_frames(error)
        if self._place and isinstance(error, KeyboardInterrupt) and not error.__traceback__:
            frame = self._place()
            error.__traceback__ = TracebackType(None, frame, frame.f_lasti, frame.f_lineno)
        if error and traceback and traceback is not error.__traceback__:
            traceback.tb_next = error.__traceback__  # Python 3.10 goes on with this one.


def drop_own_frames(error: BaseException | None) -> None:
    """Take nbprof's wrappers out of the traceback, and those of the errors that led to it.

    An interrupt also loses whatever nbprof was busy with when it came. Any other error keeps that,
    since the fault may be there.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        entries = []
        entry = error.__traceback__
        while entry is not None:
            entries.append(entry)
            entry = entry.tb_next
        if isinstance(error, KeyboardInterrupt):
            kept = [entry for entry in _until_our_work(entries) if not is_ours(entry.tb_frame)]
        else:
            kept = [entry for entry in entries if not _is_wrapper(entry.tb_frame)]
        rest = None
        for entry in reversed(kept):
            entry.tb_next, rest = rest, entry
        error.__traceback__ = rest
        error = error.__cause__ or error.__context__


def _until_our_work(entries: list[TracebackType]) -> list[TracebackType]:
    """The entries before nbprof last took over from the user's code, with all that it called."""
    end = len(entries)
    for index in reversed(range(end)):
        frame = entries[index].tb_frame
        if _is_users_source(frame):
            break
        if is_ours(frame) and not _is_wrapper(frame):
            end = index
    return entries[:end]


def _is_users_source(frame: FrameType) -> bool:
    """Unlike `is_users`, false for a library's Cython and generated code, which have no file."""
    in_main = frame.f_globals.get("__name__") == "__main__"
    return in_main or (is_users(frame) and frame.f_code.co_filename.endswith(".py"))


def _is_wrapper(frame: FrameType) -> bool:
    return is_ours(frame) and "__tracebackhide__" in frame.f_code.co_varnames
