"""The pass or fail of a comparison, for tests and continuous integration."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import cast

import numpy as np
import pandas as pd

from nbprof.analysis.total_changes import total_changes
from nbprof.comparison.exact import ROUNDING, from_to, own_deltas
from nbprof.comparison.intervals import WORTH_HAVING
from nbprof.comparison.waits import sides_to_compare
from nbprof.errors import ProfileError
from nbprof.model import schema
from nbprof.model.completeness import (
    CannotCheck,
    not_measured,
    ran_modules,
    used_gpu,
    why_no_pass,
)
from nbprof.model.data import ComparisonData
from nbprof.model.summary import BY_GRAPHS, device_names
from nbprof.ui.outline import Outline
from nbprof.ui.view_model import format_value
from nbprof.units import format_bytes, format_error, format_ms, listed

#: A rise in time, or in a model's peak, that is a smaller share of the total cannot fail a run.
MIN_SHARE = 0.01
_ROWS_NAMED = 5
_BOTH = "either profile"
_DOUBT = " That may be noise or a rare stall: more repeats, in turn, would tell."

#: For each limit, its figures by what a message calls them. The braces take a device's name.
LIMITS = {
    "time": {f"{device}_ms": f"{{{device}}} time" for device in schema.DEVICES},
    "peak": {f"{device}_peak_bytes": f"{{{device}}} peak memory" for device in schema.DEVICES},
    "total": {f"{device}_total_bytes": f"{{{device}}} total memory" for device in schema.DEVICES},
    "flops": {"flops": "FLOPs"},
    "calls": {"calls": "calls"},
    "error": {},
}
_UNPAIRED = (
    "The limit on error cannot be checked: the outputs were not compared. The sides must run in "
    "turn, with a warm-up, give tensors of the same shapes, and not train a model that they share."
)


def regressions(change: ComparisonData, limits: Mapping[str, float | None]) -> list[str]:
    """A sentence for each rise over its limit, such as `{"time": 0.1}`.

    If there is none but a limit could not be checked, this raises `CannotCheck`.
    """
    given = {name: _share(name, limit) for name, limit in limits.items() if limit is not None}
    if not given:
        raise ProfileError("There is no limit to check. Give one, such as time=0.10 for 10%.")
    _require_like_work(change)
    before, after, _ = sides_to_compare(change.before, change.after)
    change = replace(change, before=before, after=after)
    on_gpu = used_gpu(change.before) or used_gpu(change.after)
    timings = {before.summary.device_timing, after.summary.device_timing}
    found: list[str] = []
    unmeasured = []
    for name, limit in given.items():
        for figure, template in LIMITS[name].items():
            label = template.format_map(device_names(before.summary, after.summary))
            device, gaps = figure.partition("_")[0], _gaps(change, figure)
            if device == "cuda" and not on_gpu:
                continue
            # XLA's time is in the host's, which waits for it at the end.
            if figure == "cuda_ms" and timings == {BY_GRAPHS}:
                continue
            # Beside a GPU's, a trace may lack the host's memory, and a host may have no total.
            if device == "cpu" and on_gpu and gaps and (gaps == _BOTH or name == "total"):
                continue
            if gaps:
                unmeasured.append(not_measured(name, label, gaps))
            if name == "total":
                found += _total_memory(change, figure, label, limit)
            elif name == "calls":
                found += _calls(change.df, limit)
            else:
                found += _totals(change, figure, label, limit)
    if "error" in given:
        if (error := after.summary.output_error_to(before.summary)) is None:
            unmeasured.append(_UNPAIRED)
        elif error > given["error"]:
            found.append(
                f"The outputs differ by {format_error(error)}, and the limit is {given['error']:g}."
            )
    if unmeasured and not found:
        raise CannotCheck(" ".join(unmeasured))
    return found + unmeasured


def _share(name: str, limit: object) -> float:
    is_number = isinstance(limit, Real) and not isinstance(limit, bool)
    if is_number and 0 <= cast(float, limit) <= sys.float_info.max:
        return float(cast(float, limit))
    is_budget = isinstance(limit, str) and limit[-1:].isalpha()
    hint = f" To hold one profile to a budget, use .after.check({name}={limit!r})." * is_budget
    raise ProfileError(
        f"{name} must be a share of 0 or more, such as 0.10 for 10%, not {limit!r}.{hint}"
    )


def _require_like_work(change: ComparisonData) -> None:
    """Raise `CannotCheck` unless both sides finished, and did work that can be compared."""
    before, after, df = change.before, change.after, change.df
    for role, profile in (("before", before), ("after", after)):
        if reason := why_no_pass(profile):
            raise CannotCheck(f"The profile from {role} cannot pass. {reason}")
    was, now = before.summary, after.summary
    knows_steps = "csv" not in (was.source, now.source)
    if knows_steps and (was.covers or now.covers) and was.steps != now.steps:
        raise CannotCheck(
            f"The sides cover different numbers of steps: {was.steps:,} before and {now.steps:,} "
            "after. Choose steps that both reach."
        )
    ran_before, ran_after = (set(p.df["path"][ran_modules(p.df)]) for p in (before, after))
    paired = df.get("path_before", df["path"]).isin(ran_before) & df["path"].isin(ran_after)
    if (ran_before or ran_after) and not paired.any():
        raise CannotCheck(
            "No module ran on both sides, so they may not be profiles of the same work. To hold "
            "one of them to a budget, use .after.check()."
        )


def _gaps(change: ComparisonData, figure: str) -> str | None:
    """Where the figure is missing among the rows that its limit applies to, if anywhere."""
    if figure.endswith("_total_bytes"):
        return _gaps_in_total(change, figure.partition("_")[0])
    df = change.df
    was, now = df[f"{figure}_before"], df[f"{figure}_after"]
    # Earlier versions stored a time of 0 when they had recorded no step.
    lacking = [not (x[0] > 0 if figure == "cpu_ms" else x[0] >= 0) for x in (was, now)]
    if any(lacking):
        return _BOTH if all(lacking) else f"the profile from {'before' if lacking[0] else 'after'}"
    is_judged = df["kind"].isin(schema.MODULE_KINDS) & ((df["depth"] == 1) | (figure == "calls"))
    is_judged &= ~df["status"].isin(["added", "removed", "fused"])
    is_judged &= df["path"].isin(change.after.df["path"]) & df.get("path_before", was).notna()
    return listed(df["path"][is_judged & (was.isna() | now.isna())]) or None


def _gaps_in_total(change: ComparisonData, device: str) -> str | None:
    before, after = change.before.summary, change.after.summary
    if not total_changes(before, after, device):
        known = [bool(total_changes(side, side, device)) for side in (before, after)]
        if any(known) and not all(known):
            return f"the profile from {'after' if known[0] else 'before'}"
        return _BOTH
    params = change.df["param_bytes_before"][0], change.df["param_bytes_after"][0]
    sizes = change.before.df["param_bytes"][0], change.after.df["param_bytes"][0]
    if any(compared < size for compared, size in zip(params, sizes, strict=True)):
        return "the models that only one side was limited to"
    return None


def _total_memory(change: ComparisonData, figure: str, label: str, limit: float) -> Iterator[str]:
    device = figure.partition("_")[0]
    for was, now, _ in total_changes(change.before.summary, change.after.summary, device):
        if now > was * (1 + limit + ROUNDING):
            amount = f"{format_value(100 * (now / was - 1), 'percent')} more" if was else "more"
            rises = own_deltas(change.df, "param_bytes")
            rises = rises + own_deltas(change.df, f"{device}_at_peak_bytes")
            rows = [
                row for row in np.argsort(-rises)[:_ROWS_NAMED] if rises[row] > (now - was) / 20
            ]
            named = ", ".join(
                f"{change.df['path'][row]} (+{format_bytes(rises[row])})" for row in rows
            )
            yield (
                f"{schema.ROOT} takes {amount} {label}: {format_bytes(was)} → {format_bytes(now)}, "
                f"and the limit is {limit * 100:g}%." + f" To blame: {named}." * bool(named)
            )
            return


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

    is_judged = is_model | (df["depth"] == 0)
    for row in np.flatnonzero(is_judged & ~rose & (low <= 1 + limit)).tolist():
        yield from _hidden_rise(change, figure, label, row, limit)
    for row in np.flatnonzero(is_judged & rose).tolist():
        if low[row] <= 1 and _is_noise(change, figure, row, limit):
            continue
        rise = now[row] / was[row] - 1 if was[row] else None
        amount = f"{format_value(100 * rise, 'percent')} more" if rise else "more"
        yield (
            f"{df['path'][row]} takes {amount} {label}: {from_to(df, figure, row)}, and the limit "
            f"is {limit * 100:g}%.{_blame(df, figure, row)}{_DOUBT if low[row] <= 1 else ''}"
        )


def _runs(change: ComparisonData, figure: str, row: int) -> list[pd.Series[float]]:
    """A row's figure in each run, before and after."""
    return [
        profile.runs[figure][profile.runs["path"] == change.df[key][row]]
        for profile, key in ((change.before, "path_before"), (change.after, "path"))
    ]


def _hidden_rise(
    change: ComparisonData, figure: str, label: str, row: int, limit: float
) -> Iterator[str]:
    """A rare stall in the earlier side raises its mean, which must not let a slower model pass."""
    was, now = _runs(change, figure, row)
    slow, quick = was.quantile(0.9), now.quantile(0.1)
    least = max(max(limit, WORTH_HAVING) * slow, MIN_SHARE * change.df[f"{figure}_after"][0])
    if slow > 0 and quick - slow > least:
        yield (
            f"{change.df['path'][row]} takes more {label} in nine runs of ten, typically "
            f"{format_ms(was.median())} → {format_ms(now.median())}, and the limit is "
            f"{limit * 100:g}%. A stall in the earlier side hides that from the means."
        )


def _is_noise(change: ComparisonData, figure: str, row: int, limit: float) -> bool:
    """Whether the machine is the likely cause of a rise in a row's mean time.

    The sides took turns, the quick runs kept to the limit, and the earlier side's own runs vary
    enough to account for the rise: it is under three of their standard errors.
    """
    if not change.before.summary.measured_with(change.after.summary):
        return False
    was, now = _runs(change, figure, row)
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
