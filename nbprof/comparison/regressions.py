"""The pass or fail of a comparison, for continuous integration."""

from __future__ import annotations

import pandas as pd

from nbprof import schema
from nbprof.errors import ProfileError
from nbprof.units import format_ms

#: A model that takes less of the total than this cannot fail a run by itself.
MIN_SHARE = 0.01


def regressions(df: pd.DataFrame, limit: float) -> list[str]:
    """A sentence for the total, and each top-level model, whose time rose by over `limit` (0.1).

    Models count beside the total because a script's total is often mostly start-up. A rise that
    repeats show to be noise passes; one that cannot be judged does not.
    """
    judged = df[
        ((df["depth"] == 0) | ((df["depth"] == 1) & df["kind"].isin(schema.MODULE_KINDS)))
        & df["status"].isin(["slower", "unknown"])
    ]
    measured = [device for device in schema.DEVICES if pd.notna(df[f"{device}_ms_delta"][0])]
    if not measured:
        raise ProfileError("The two profiles have no time in common to compare.")
    found = []
    for device in measured:
        before, after = judged[f"{device}_ms_before"], judged[f"{device}_ms_after"]
        floor = MIN_SHARE * df[f"{device}_ms_after"][0]
        worse = (before > 0) & (after > before * (1 + limit)) & (after - before >= floor)
        found += [
            f"{path} takes {now / was - 1:.0%} more {device.upper()} time: "
            f"{format_ms(was)} before, {format_ms(now)} after."
            for path, was, now in zip(
                judged["path"][worse], before[worse], after[worse], strict=True
            )
        ]
    return found
