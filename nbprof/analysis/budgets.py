"""One profile against budgets, such as a total of 8 GiB."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from numbers import Real

from nbprof.analysis.forecast.sizes import parse_bytes
from nbprof.errors import ProfileError
from nbprof.model import schema
from nbprof.model.completeness import CannotCheck, not_measured, used_gpu, why_no_pass
from nbprof.model.data import ProfileData
from nbprof.model.tree import parent_positions, without_children
from nbprof.units import format_bytes, format_ms

#: The budgets, each with the form that it takes.
BUDGETS = {
    "time": 'a time above 0, such as "200 ms", "1.5 s" or a number of milliseconds',
    "peak": 'a size, such as "2 GiB", "500 MB" or a number of bytes',
    "total": 'a size, such as "8 GiB", "500 MB" or a number of bytes',
    "flops": "a number of 1 or more, such as 4e9",
}
_TIME = re.compile(r"(.*?) *(us|µs|ms|s|min)?")
_MS = {"us": 1e-3, "µs": 1e-3, "ms": 1.0, None: 1.0, "s": 1e3, "min": 6e4}
_FORMATS: dict[str, Callable[[float], str]] = {
    "time": format_ms,
    "peak": format_bytes,
    "total": format_bytes,
    "flops": "{:,.0f}".format,
}
_ROWS_NAMED = 3


def parse_budgets(budgets: Mapping[str, object]) -> dict[str, float]:
    """Those that are not `None`, as milliseconds, bytes and FLOPs."""
    return {name: _amount(name, given) for name, given in budgets.items() if given is not None}


def over_budget(profile: ProfileData, budgets: Mapping[str, object]) -> list[str]:
    """A sentence for each budget that the profile exceeds.

    If there is none but a budget could not be checked, this raises `CannotCheck`.
    """
    if not (amounts := parse_budgets(budgets)):
        raise ProfileError('There is no budget to check. Give one, such as total="8 GiB".')
    if reason := why_no_pass(profile):
        raise CannotCheck(f"The profile cannot pass. {reason}")
    device = "cuda" if used_gpu(profile) else "cpu"
    found, unmeasured = [], []
    for name, budget in amounts.items():
        label, value = _figure(profile, name, device)
        if math.isnan(value):
            unmeasured.append(not_measured(name, label, "this profile"))
        elif value > budget:
            show = _FORMATS[name]
            found.append(
                f"The {label} is {show(value)}, which is {show(value - budget)} over the budget "
                f"of {show(budget)}.{_largest(profile, name, device)}"
            )
    if unmeasured and not found:
        raise CannotCheck(" ".join(unmeasured))
    return found + unmeasured


def _amount(name: str, given: object) -> float:
    amount = math.nan
    try:
        if isinstance(given, Real) and not isinstance(given, bool):
            amount = float(given)
        elif isinstance(given, str) and name == "time" and (time := _TIME.fullmatch(given.strip())):
            amount = float(time[1]) * _MS[time[2]]
        elif isinstance(given, str):
            amount = float(given) if name == "flops" else parse_bytes(given)
    except (ValueError, OverflowError, ProfileError):
        pass
    if not 0 < amount < math.inf or (amount < 1 and name != "time"):
        raise ProfileError(
            f"For one profile, {name} must be {BUDGETS[name]}, not {given!r}. "
            "A share, such as 10%, is a limit for a comparison."
        )
    return amount


def _figure(profile: ProfileData, name: str, device: str) -> tuple[str, float]:
    """What a message calls the figure, and its value, which is NaN if it was not measured.

    Memory must fit in every run and on every rank, so their mean will not do.
    """
    root = profile.df.iloc[0]
    if name == "flops":
        return "count of FLOPs", float(root["flops"])
    if name == "time":
        # The host does not wait for kernels that are still queued when the code ends.
        kernels = max(profile.summary.gpu_busy_ms.values(), default=root["cuda_ms"])
        if device == "cuda" and not kernels <= root["cpu_ms"]:
            return f"{profile.summary.device_name()} time", float(kernels)
        return "time", float(root["cpu_ms"])

    label, peak = f"{profile.summary.device_name(device)} {name} memory", f"{device}_peak_bytes"
    memory = profile.summary.memory.get(device)
    mean = root[peak] if name == "peak" else memory.total_bytes if memory else None
    if mean is None:
        return label, math.nan
    excess = {"": 0.0}
    for frame, words in ((profile.runs, " in the fullest run"), (profile.ranks, " on one rank")):
        roots = frame[frame["path"] == schema.ROOT]
        sizes = roots[peak] + (roots["param_bytes"].fillna(0) if name == "total" else 0)
        if sizes.max() - sizes.mean() >= 1:
            excess[words] = float(sizes.max() - sizes.mean())
    fullest = max(excess, key=excess.__getitem__)
    return label + fullest, float(mean) + excess[fullest]


def _largest(profile: ProfileData, name: str, device: str) -> str:
    """The rows that have the most of the figure themselves."""
    df, parents = profile.df, parent_positions(profile.df)
    at_peak = f"{device}_at_peak_bytes"
    columns = {
        "time": [f"{device}_ms"],
        "peak": [at_peak],
        "total": [at_peak, "param_bytes"],
        "flops": ["flops"],
    }
    own = without_children(df[columns[name]].sum(axis=1).to_numpy(float), parents)
    show = _FORMATS[name]
    rows = [row for row in (-own).argsort(kind="stable")[:_ROWS_NAMED] if own[row] > own.max() / 10]
    named = ", ".join(f"{df['path'][row]} ({show(own[row])})" for row in rows)
    return f" The largest rows: {named}." if named else ""
