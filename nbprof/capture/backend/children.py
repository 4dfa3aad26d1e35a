"""The processes that `multiprocessing` has started, such as a loader's workers."""

from __future__ import annotations

import multiprocessing.process


def children() -> list[multiprocessing.process.BaseProcess]:
    """The public `active_children` would reap them, under a loader that is waiting for one."""
    return list(getattr(multiprocessing.process, "_children", ()))
