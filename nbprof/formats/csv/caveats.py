"""The columns by which a CSV says that its profile can pass no check. Other files lack them.

They have their text on the root's row: `ended_in` an exception's type, and `caveat` any other
reason.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from nbprof.model import schema
from nbprof.model.completeness import UNSOUND, why_no_pass
from nbprof.model.data import ComparisonData, ProfileData
from nbprof.model.notes import Note
from nbprof.model.summary import Failure, Summary

HEADINGS = ("ended_in", "caveat")


def with_caveats(df: pd.DataFrame, result: ProfileData | ComparisonData) -> pd.DataFrame:
    """A result's table, which the user may have sorted or filtered, with the column it needs."""
    if isinstance(result, ComparisonData):
        return df
    failure = result.summary.failure
    heading, text = ("ended_in", failure.type) if failure else ("caveat", why_no_pass(result))
    if not text or "path" not in (*df.columns, *df.index.names):
        return df
    paths = df["path"] if "path" in df else df.index.get_level_values("path")
    return df.assign(**{heading: np.where(paths == schema.ROOT, text, "")})


def read_caveats(df: pd.DataFrame, summary: Summary) -> list[str]:
    """The notes in those columns of a table in tree order. A failure goes into `summary`."""
    root = df.iloc[0].dropna()
    if "ended_in" in root:
        summary.failure = Failure(root["ended_in"], "")
    return [Note(root["caveat"], UNSOUND)] if "caveat" in root else []
