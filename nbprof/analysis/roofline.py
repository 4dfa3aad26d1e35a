"""What limits each row: arithmetic, memory, or the fixed cost of its calls."""

from __future__ import annotations

import math
import sys
from collections import Counter
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from nbprof.analysis import limits
from nbprof.analysis.limits import BANDWIDTH, Key
from nbprof.attribution.recording import Floats
from nbprof.errors import ProfileError
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.summary import BY_WAITS
from nbprof.model.tree import parent_positions

COLUMNS = ["path", "flops", "bytes", "intensity", "flops_per_s", "efficiency", "bound"]
#: What helps, by bound.
FIXES = {
    "compute": "Do less arithmetic, or cheaper: a smaller layer, or a narrower dtype that the "
    "device is built for, as under torch.autocast. Fusing operators will not help.",
    "memory": "Move fewer bytes: fuse operators with torch.compile, use a narrower dtype, or use "
    "each weight for a larger batch.",
    "overhead": "Make fewer, larger calls: batch the inputs, or leave Python out with "
    "torch.compile.",
}
#: Below this efficiency a row is far from the roof.
FAR_BELOW = 0.10
SLOW_KERNELS = (
    "The operators themselves are slow here. Try another dtype, contiguous or channels-last "
    "inputs, or torch.compile."
)
#: About the least that calling an operator takes, and that a kernel does.
CALL_MS, KERNEL_MS = 0.001, 0.002
#: Operators or kernels that take this long on average would gain little from being fewer.
LONG_MS = 0.1
#: A row has no figures if more than this share of its time went to work that was not counted.
UNCOUNTED_SHARE = 0.10

_OPERATOR = r"(?!torch::|autograd::)\w+::"
_UNCOUNTED = (
    "Too much of its time is in work that is not counted, such as compiled code, transfers or "
    "other threads."
)
_UNTIMED = "Its operators ran on a device whose time was not measured."


def why_none(profile: ProfileData) -> str | None:
    """Why the profile cannot have a roofline, whatever the limits."""
    if (profile.ops["bytes"] > 0).any():
        return None
    if reason := profile.summary.missing.get("flops"):
        return f"A roofline needs operators and their shapes. {reason}"
    if profile.ops["bytes"].notna().any() and len(uncounted := _uncounted(profile.ops)):
        name = uncounted.groupby("op")["cpu_self_ms"].sum().idxmax()
        return f"This profile has only operators whose work is not counted, such as {name}."
    return "This profile has no operators with known bytes. Record it with --ops or ops=True."


def _uncounted(ops: pd.DataFrame) -> pd.DataFrame:
    """The operators whose FLOPs or bytes are not known."""
    ops = ops[ops["cpu_self_ms"].notna() & (ops["bytes"].isna() | ops["flops"].isna())]
    return ops[ops["op"].astype(str).str.match(_OPERATOR)]


class Roofline:
    """A profile against its devices' limits. Those that are given are for `device`.

    Raises `ProfileError` if there are no operators' bytes, or no limits for `device`.
    """

    def __init__(
        self, profile: ProfileData, peak_flops: float | None = None, bandwidth: float | None = None
    ) -> None:
        for name, value in (("peak_flops", peak_flops), ("bandwidth", bandwidth)):
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if value is not None and not (is_number and 0 < value <= sys.float_info.max):
                raise ProfileError(f"{name} must be a number above 0, per second, not {value!r}.")
        if reason := why_none(profile):
            raise ProfileError(reason)
        self._profile, df = profile, profile.df
        self._parents = parent_positions(df)
        ops = profile.ops.reset_index(drop=True).astype({"op": str})
        self._places = pd.Index(df["path"]).get_indexer(pd.Index(ops["path"]))
        listed, is_kernel = self._places >= 0, ops["cuda_ms"].notna()
        is_operator = ops["cpu_self_ms"].notna() | profile.summary.dry
        self._ops, self._kernels = ops[listed & is_operator], ops[listed & is_kernel]
        #: Where the model ran: "cuda" or "cpu".
        self.device = "cuda" if df["cuda_ms"].iloc[0] > 0 else "cpu"
        #: The dtypes of that device's FLOPs, the most used first.
        self.dtypes = self._dtypes(self.device)
        given = {BANDWIDTH: bandwidth} | dict.fromkeys(self.dtypes, peak_flops)
        self.given = {(self.device, kind): float(x) for kind, x in given.items() if x is not None}
        found, self._why_unknown = limits.look_up(
            profile, [key for key in self._needed() if key not in self.given]
        )
        self.limits = found | self.given
        for kind in (*self.dtypes[:1], BANDWIDTH):
            if reason := self._why_unknown.get((self.device, kind)):
                raise ProfileError(
                    f"The roofline needs the limits of this profile's device, but {reason}. Give "
                    "them as in roofline(peak_flops=3e14, bandwidth=2e12, keep=True), or with "
                    "--peak-flops and --bandwidth."
                )

    def _dtypes(self, device: str) -> list[str]:
        ops = self._ops[(self._ops["device"] == device) & (self._ops["flops"] > 0)]
        return list(ops.groupby("dtype")["flops"].sum().sort_values(ascending=False).index)

    def _needed(self) -> list[Key]:
        """Beside a GPU, the host's limits are needed only if some row works on the host alone."""
        ops = self._ops[self._ops["bytes"] > 0]
        alone = ~(self._profile.df["cuda_self_ms"].to_numpy(float)[self._places[ops.index]] > 0)
        devices = {self.device, *ops["device"][alone]}.intersection({self.device, "cpu"})
        return [(d, kind) for d in sorted(devices) for kind in (*self._dtypes(d), BANDWIDTH)]

    @cached_property
    def rows(self) -> pd.DataFrame:
        """`COLUMNS`, `device`, `time_ms`, `fix` and `why_missing` for each row, with children."""
        sums, depths = self._own_sums.to_numpy(copy=True), self._profile.df["depth"].to_numpy()
        for depth in range(depths.max(), 0, -1):
            np.add.at(sums, self._parents[depths == depth], sums[depths == depth])
        rows = self._judged(pd.DataFrame(sums, columns=self._own_sums.columns))
        self._name_uncounted(rows)
        return rows

    def _name_uncounted(self, rows: pd.DataFrame) -> None:
        """Where an operator that is not counted is reason enough, give it as the reason."""
        ops = _uncounted(self._ops)
        times = ops["kernel_ms"].fillna(ops["cpu_self_ms"])
        spent: Counter[tuple[int, str]] = Counter()
        for row, name, time in zip(self._places[ops.index], ops["op"], times, strict=True):
            spent[0, name] += time
            while row:
                spent[row, name] += time
                row = self._parents[row]
        reasons, whole = rows["why_missing"].tolist(), rows["time_ms"].tolist()
        for (row, name), time in spent.most_common():
            if reasons[row] == _UNCOUNTED and time > UNCOUNTED_SHARE * whole[row]:
                reasons[row] = f"Too much of its time is in {name}, whose work is not counted."
        rows["why_missing"] = pd.Series(reasons, dtype=object)

    @cached_property
    def own_rows(self) -> pd.DataFrame:
        """The same for each row's self time, so that no time counts twice."""
        return self._judged(self._own_sums)

    def _by_row(self, amounts: pd.Series[Any], wanted: Any = True) -> Floats:
        """The sums of the wanted amounts, which are indexed as `Profile.ops` is."""
        rows, weights = self._places[amounts.index], np.where(wanted, amounts, 0.0)
        return np.bincount(rows, weights, len(self._parents)).astype(float)

    @cached_property
    def _own_sums(self) -> pd.DataFrame:
        """Amounts that add up the tree, by device and name. Times are milliseconds."""
        ops = self._ops
        sums: dict[tuple[str, str], Floats] = {}
        counted = ops["bytes"].notna() & ops["flops"].notna()
        for device, costs in (("cpu", self._on_host(counted)), ("cuda", self._on_gpu(counted))):
            # Work on any other device is listed with the host's, but not timed.
            here = counted & ((ops["device"] == "cuda") == (device == "cuda"))
            peaks = {kind: x for (place, kind), x in self.limits.items() if place == device}
            peak = ops["dtype"].map(peaks).astype(float)
            costs["flops"] = self._by_row(ops["flops"], here)
            costs["bytes"] = self._by_row(ops["bytes"], here)
            costs["compute"] = self._by_row(1e3 * ops["flops"] / peak, here & (ops["flops"] > 0))
            memory = 1e3 * costs["bytes"] / peaks.get(BANDWIDTH, math.nan)
            costs["memory"] = np.where(costs["bytes"] > 0, memory, 0.0)
            costs["untimed"] = self._by_row(ops["bytes"], here & (ops["device"] != device))
            sums |= {(device, name): values for name, values in costs.items()}
        return pd.DataFrame(sums)

    def _on_host(self, counted: Any) -> dict[str, Floats]:
        ops, df = self._ops, self._profile.df
        time = df["cpu_self_ms"].to_numpy(float)
        # Other ranges, such as autograd's nodes, spend their self time between operators.
        is_operator = ops["op"].str.match(_OPERATOR)
        inside, calls = (self._by_row(ops[name], is_operator) for name in ("cpu_self_ms", "calls"))
        between = (time - inside).clip(min=0)
        # Generated kernels are no operators, and other threads' operators are not recorded.
        unseen = ((df["kind"] == "compiled") | df["flops"].isna()).to_numpy()
        compiled = ops["op"].str.contains("Compiled")
        uncounted = self._by_row(ops["cpu_self_ms"], ~counted | compiled) + between * unseen
        return {
            "time": time,
            "inside": inside,
            "calls": calls,
            "uncounted": uncounted,
            "overhead": between + CALL_MS * calls,
        }

    def _on_gpu(self, counted: Any) -> dict[str, Floats]:
        profile, ops = self._profile, self._ops
        time = np.nan_to_num(profile.df["cuda_self_ms"].to_numpy(float))
        kernels = self._kernels
        launches = self._by_row(kernels["calls"])
        of_counted = self._by_row(ops["kernel_ms"].fillna(0), counted)
        if profile.summary.device_timing == BY_WAITS:
            # Only a row's whole time is known, so it counts if all of its operators do.
            on_device = ops["device"] == "cuda"
            launches = self._by_row(ops["calls"], on_device & (ops["bytes"] > 0))
            of_counted = time * (self._by_row(ops["calls"], ~counted) == 0)
        # A copy to or from the host is bound by the bus.
        on_bus = self._by_row(
            kernels["cuda_ms"], kernels["op"].str.contains("HtoD|DtoH|[MH]2D|D2[MH]")
        )
        # The host's time holds a row back only as far as the GPU was left idle.
        busy, wall = max(profile.summary.gpu_busy_ms.values(), default=0), profile.summary.wall_ms
        idle = max(1 - busy / wall, 0) if wall else 0
        idle *= profile.summary.device_timing != BY_WAITS  # There, nbprof left it idle.
        waiting = idle * (profile.df["cpu_self_ms"].to_numpy(float) - time).clip(min=0)
        return {
            "time": time,
            "inside": time,
            "calls": launches,
            "uncounted": time + on_bus - of_counted,
            "overhead": np.maximum(KERNEL_MS * launches, waiting),
        }

    def _judged(self, sums: pd.DataFrame) -> pd.DataFrame:
        df, gpu = self._profile.df, sums["cuda"]
        on_gpu = (gpu["time"] > 0) | (gpu["bytes"] > 0)
        row = gpu.where(on_gpu, sums["cpu"], axis=0)
        flops = row["flops"].where(df["flops"].notna().to_numpy())
        counted = flops.notna() & ~(row["uncounted"] > UNCOUNTED_SHARE * row["time"])
        counted &= (df["kind"] != "fused").to_numpy()  # Its work is in another row's kernel.
        size = row["bytes"].where(counted)
        timed = (row["time"] > 0) & (row["untimed"] == 0)
        time = row["time"].where(timed & counted)
        in_long_operators = row["inside"] > np.maximum(row["overhead"], LONG_MS * row["calls"])
        row["overhead"] = row["overhead"].mask(in_long_operators & (size > 0), 0)
        costs = row[list(FIXES)].to_numpy()
        efficiency = costs[:, :2].max(axis=1) / time
        judged = efficiency.notna().to_numpy()
        bound = np.array(list(FIXES), dtype=object)[costs.argmax(axis=1)]
        # A row with enough work to do can still spend far too long inside its operators.
        slow = (efficiency < FAR_BELOW) & (bound != "overhead")
        reasons = [_UNCOUNTED, _UNTIMED, "Its device's limit for this work is not known.", None]
        cases = [~counted, ~timed & (size > 0), timed & ~judged]
        return pd.DataFrame(
            {
                "path": df["path"].to_numpy(),
                "flops": flops,
                "bytes": size,
                "intensity": flops / size,
                "flops_per_s": 1e3 * flops / time,
                "efficiency": efficiency,
                "bound": np.where(judged, bound, None),
                "device": np.where(on_gpu, *schema.DEVICES[::-1]),
                "time_ms": row["time"],
                "fix": pd.Series(bound).map(FIXES).mask(slow, SLOW_KERNELS).where(judged),
                "why_missing": np.array(reasons, dtype=object)[np.select(cases, [0, 1, 2], 3)],
            }
        )


def roofline(
    profile: ProfileData, peak_flops: float | None, bandwidth: float | None, keep: bool
) -> pd.DataFrame:
    """`Profile.roofline`."""
    found = Roofline(profile, peak_flops, bandwidth)
    if keep:
        limits.store(profile, found.given)
    frame, reasons = found.rows[COLUMNS], found.rows[["path", "why_missing"]].dropna()
    frame.attrs = {
        "limits": {" ".join(key): value for key, value in found.limits.items()},
        "missing": {str(why): list(paths) for why, paths in reasons.groupby("why_missing")["path"]},
    }
    return frame


def attempt(profile: ProfileData) -> Roofline | str:
    """The roofline with the profile's own limits, which are then stored, or why there is none."""
    try:
        return Roofline(profile)
    except ProfileError as error:
        return str(error)
