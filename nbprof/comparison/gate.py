"""The pass or fail of a comparison, for tests and continuous integration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from numbers import Real

import numpy as np
import pandas as pd

from nbprof.comparison.exact import ROUNDING, from_to, own_deltas
from nbprof.comparison.intervals import WORTH_HAVING
from nbprof.errors import ProfileError
from nbprof.model import schema
from nbprof.model.data import ComparisonData
from nbprof.ui.outline import Outline
from nbprof.ui.view_model import format_value

#: A rise in time, or in a model's peak, that is a smaller share of the total cannot fail a run.
MIN_SHARE = 0.01
_ROWS_NAMED = 5
_DOUBT = " That may be noise or a rare stall: more repeats, in turn, would tell."

#: For each limit, its figures by what a message calls them.
LIMITS = {
    "time": {f"{device}_ms": f"{device.upper()} time" for device in schema.DEVICES},
    "peak": {f"{device}_peak_bytes": f"{device.upper()} peak memory" for device in schema.DEVICES},
    "flops": {"flops": "FLOPs"},
    "calls": {"calls": "calls"},
}
_TO_MEASURE = {
    "peak": " Measure both without --no-memory (memory=True).",
    "flops": " Measure both with --ops (ops=True).",
}


class CannotCheck(ProfileError, AssertionError):
    """A limit was neither kept nor broken, for want of figures. That is no pass."""


def regressions(change: ComparisonData, limits: Mapping[str, float | None]) -> list[str]:
    """A sentence for each rise over its limit, such as `{"time": 0.1}`.

    If there is none but a limit could not be checked, this raises `CannotCheck`.
    """
    given = {name: limit for name, limit in limits.items() if limit is not None}
    if not given:
        raise ProfileError("There is no limit to check. Give one, such as time=0.10 for 10%.")
    for name, limit in given.items():
        if isinstance(limit, bool) or not (isinstance(limit, Real) and limit >= 0):
            raise ProfileError(
                f"{name} must be a share of 0 or more, such as 0.10 for 10%, not {limit!r}."
            )
    for role, profile in (("before", change.before), ("after", change.after)):
        if failure := profile.summary.failure:
            raise CannotCheck(
                f"The profile from {role} ended in {failure.type}, so nothing can pass."
            )

    df, unmeasured = change.df, []
    found: list[str] = []
    for name, limit in given.items():
        figures = {
            figure: label
            for figure, label in LIMITS[name].items()
            if pd.notna(df[f"{figure}_delta"][0])
        }
        if not figures:
            hint = _TO_MEASURE.get(name, "")
            unmeasured.append(f"The two profiles have no {name} in common to compare.{hint}")
        for figure, label in figures.items():
            is_calls = name == "calls"
            found += _calls(df, limit) if is_calls else _totals(change, figure, label, limit)
    if unmeasured and not found:
        raise CannotCheck(" ".join(unmeasured))
    return found + unmeasured


def _totals(change: ComparisonData, figure: str, label: str, limit: float) -> Iterator[str]:
    """Models count beside the total, because a script's total is often mostly start-up."""
    df = change.df
    was, now = df[f"{figure}_before"], df[f"{figure}_after"]
    is_model = (df["depth"] == 1) & df["kind"].isin(schema.MODULE_KINDS)
    rose, large = _rose(was, now, limit), now - was >= MIN_SHARE * now[0]
    low = was * np.nan
    if figure.endswith("_ms"):
        # Comparisons that were stored before they had intervals lack the column.
        low = df.get(figure.replace("_ms", "_ratio_low"), low)
        # A rise that may be noise fails too, unless it is too small to be worth having.
        rose &= large & (was > 0) & (low.isna() | _rose(was, now, WORTH_HAVING))
        rose |= (low > 1 + limit) & (was * (low - 1) >= MIN_SHARE * now[0])
    elif figure.endswith("_bytes"):
        rose &= large | ~is_model

    for row in np.flatnonzero(rose & (is_model | (df["depth"] == 0))).tolist():
        if low[row] <= 1 and _is_noise(change, figure, row, limit):
            continue
        rise = np.fmax(now[row] / was[row], low[row]) - 1 if was[row] else None
        amount = f"{format_value(100 * rise, 'percent')} more" if rise else "more"
        yield (
            f"{df['path'][row]} takes {amount} {label}: {from_to(df, figure, row)}, and the limit "
            f"is {limit * 100:g}%.{_blame(df, figure, row)}{_DOUBT if low[row] <= 1 else ''}"
        )


def _is_noise(change: ComparisonData, figure: str, row: int, limit: float) -> bool:
    """Whether the machine is the likely cause of a rise in a row's mean time.

    The sides took turns, the quick runs kept to the limit, and the earlier side's own runs vary
    enough to account for the rise: it is under three of their standard errors.
    """
    if not change.before.summary.measured_with(change.after.summary):
        return False
    was, now = (
        profile.runs[figure][profile.runs["path"] == change.df[key][row]]
        for profile, key in ((change.before, "path_before"), (change.after, "path"))
    )
    is_quick = now.quantile(0.1) <= was.quantile(0.1) * (1 + limit)
    return bool(is_quick and now.mean() - was.mean() < 3 * np.sqrt(2) * was.sem())


def _blame(df: pd.DataFrame, figure: str, top: int) -> str:
    """The rows under `top` whose own figures rose most. Those with a verdict take priority."""
    unit = schema.COLUMNS[figure].unit
    own = own_deltas(df, figure.replace("_peak", "_at_peak"))
    within = list(Outline(df).subtree(top))
    plain = df["status"].isin(["slower", "added"]).to_numpy() & (unit == "ms")
    least = own[within].max() / 10
    rows = [row for row in within if own[row] > least > 0]
    rows = sorted(rows, key=lambda row: (not plain[row], -own[row]))[:_ROWS_NAMED]
    named = [
        f"{df['path'][row]} ({format_value(own[row], unit, signed=True)})"
        for row in sorted(rows, key=lambda row: -own[row])
    ]
    return f" To blame: {', '.join(named)}." if named else ""


def _calls(df: pd.DataFrame, limit: float) -> Iterator[str]:
    """Calls do not include children's, so every row is held to the limit, and so is their sum."""
    was, now = df["calls_before"], df["calls_after"]
    rose = _rose(was, now, limit)
    if now.sum() > was.sum() * (1 + limit + ROUNDING):
        rose |= df["calls_delta"] > 0
    rows = df["calls_delta"][rose].nlargest(_ROWS_NAMED).index
    if len(rows):
        named = ", ".join(f"{df['path'][row]} ({from_to(df, 'calls', row)})" for row in rows)
        more = f" and {rose.sum() - len(rows):,} more" if rose.sum() > len(rows) else ""
        yield f"There are more calls than the limit of {limit * 100:g}% allows: {named}{more}."


def _rose(was: pd.Series[float], now: pd.Series[float], limit: float) -> pd.Series[bool]:
    return now > was * (1 + limit + ROUNDING)
