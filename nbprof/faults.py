"""Faults of nbprof's own, which cost a part of the profile and never the user's work."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_logger = logging.getLogger("nbprof")


def swallow(error: Exception) -> str:
    """Log the fault's traceback at the level DEBUG, and return its text."""
    _logger.debug("nbprof hit a fault of its own.", exc_info=error)
    return repr(error)


class Faults(dict[str, str]):
    """The first fault in each part, as text: the exception itself would keep models alive."""

    def record(self, part: str, error: Exception) -> None:
        self.setdefault(part, swallow(error))

    @contextmanager
    def contain(self, part: str | None) -> Iterator[None]:
        """Record a fault in the block, and go on after it. With no `part`, it is raised."""
        try:
            yield
        except Exception as error:
            if part is None:
                raise
            self.record(part, error)
