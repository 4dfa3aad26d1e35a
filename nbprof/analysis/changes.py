"""Telling real changes from noise and from the machine's drift."""

from __future__ import annotations

import pandas as pd

from nbprof.analysis.align import Side


def judge(rows: pd.DataFrame, old: Side, new: Side) -> tuple[list[str], list[str]]:
    """Each row's status, and notes on how far it can be trusted."""
    status = [
        "added" if not was else "removed" if not now else "unknown"
        for was, now in zip(old.present, new.present, strict=True)
    ]
    return status, []
