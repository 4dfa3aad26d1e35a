"""What the system did to a run: page faults."""

from __future__ import annotations

import sys

if sys.platform != "win32":
    import resource


def page_faults() -> int | None:
    """How many pages of fresh memory the process has touched, where the system tells."""
    if sys.platform == "win32":
        return None
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
