"""Rules that turn a profile's figures into a short list of things worth fixing."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from nbprof import schema
from nbprof.analysis.ranks import stragglers
from nbprof.data import ProfileData
from nbprof.summary import Finding
from nbprof.tree import parent_positions, without_children
from nbprof.units import format_bytes, format_ms

MAX_FINDINGS = 5
#: A saving of less time than this is never worth a finding.
MIN_SAVING_MS = 5.0
# Shares of the cell's wall time from which each rule speaks.
DATA_SHARE = 0.20
COLD_SHARE = 0.30
IDLE_SHARE = 0.25
SYNC_SHARE = 0.05
OPTIMIZER_SHARE = 0.50
#: A first call is cold if it takes this many times a later one.
COLD_FACTOR = 3.0
#: Kernels this short on average, and this many, point to launch overhead.
SHORT_KERNEL_MS, MANY_LAUNCHES = 0.05, 50
#: Checkpointing is suggested once activations pass this size and this multiple of the parameters.
MIN_ACTIVATION_BYTES, ACTIVATION_FACTOR = 32 * 2**20, 4.0
#: Unless memory is short, a block has to hold this share of the peak. An even spread is healthy.
BLOCK_SHARE = 0.20


def find(profile: ProfileData) -> list[Finding]:
    """The findings, ranked by the share of the cell's time or peak memory that each could save."""
    rules = _Rules(profile)
    found = [
        *rules.data_wait(),
        *rules.cold_start(),
        *rules.unused_gradients(),
        *rules.launch_overhead(),
        *rules.synchronisation(),
        *rules.optimizer(),
        *rules.checkpoint(),
        *stragglers(profile),
    ]
    return sorted(found, key=rules.share, reverse=True)[:MAX_FINDINGS]


def _largest(rows: pd.DataFrame, values: pd.Series[Any]) -> Any:
    """The row with the largest value, or `None` if there is none."""
    values = values.reindex(rows.index).astype(float)
    return rows.iloc[int(values.argmax())] if values.notna().any() else None


def _known(value: float) -> float:
    return 0.0 if math.isnan(value) else float(value)


class _Rules:
    def __init__(self, profile: ProfileData) -> None:
        self.summary = summary = profile.summary
        self.env = profile.env
        extra = [name for name in schema.DETAILS if name != "path"]
        details = profile.details.reindex(profile.df.index, columns=extra)
        self.rows = rows = pd.concat([profile.df, details], axis=1).set_index("path", drop=False)
        self.root = rows.iloc[0]
        self.wall = summary.wall_ms or _known(self.root["cpu_ms"]) or math.inf
        busy = max(summary.gpu_busy_ms.values(), default=None)
        #: The most that removing a host-side delay can save.
        self.gpu_idle = max(self.wall - (busy or 0.0), 0.0)
        self.called = rows[rows["kind"].isin(schema.MODULE_KINDS) & (rows["calls"] > 0)]
        inside: set[str] = set()
        called = set(self.called.index)
        for path, parent in zip(rows["path"], rows["parent"], strict=True):
            if parent in called or parent in inside:
                inside.add(path)
        #: The called modules that no other called module holds.
        self.models = self.called[~self.called.index.isin(inside)]
        self.device = "cuda" if self.root["cuda_peak_bytes"] > 0 else "cpu"
        self.peak = _known(self.root[f"{self.device}_peak_bytes"])

    def share(self, finding: Finding) -> float:
        memory = (finding.saving_bytes or 0) / self.peak if self.peak else 0
        return max((finding.saving_ms or 0) / self.wall, memory)

    def _matters(self, ms: float, share: float) -> bool:
        return bool(ms >= MIN_SAVING_MS and ms >= share * self.wall)

    def _of_cell(self, ms: float) -> str:
        return f"{format_ms(ms)}, {ms / self.wall:.0%} of the run"

    def data_wait(self) -> Iterator[Finding]:
        loader = _largest(self.rows[self.rows["kind"] == "data"], self.rows["cpu_ms"])
        if loader is None:
            return
        saving = min(loader["cpu_ms"], self.gpu_idle)
        if self._matters(saving, DATA_SHARE):
            yield Finding(
                "data_wait",
                loader["path"],
                "Waiting on the DataLoader",
                f"Fetching {loader['calls']:,.0f} batches took {self._of_cell(loader['cpu_ms'])}.",
                "Raise num_workers, so that batches are ready before they are needed.",
                saving_ms=float(saving),
            )

    def _cold_ms(self) -> pd.Series[Any]:
        first, later = self.rows["first_call_ms"], self.rows["later_call_ms"]
        return (first - later).where(first > COLD_FACTOR * later, 0.0)

    def cold_start(self) -> Iterator[Finding]:
        compiling = min(self.summary.compile_ms, self.wall)
        if self._matters(compiling, COLD_SHARE):
            row = _largest(self.rows[self.rows["kind"] == "compiled"], self.rows["cpu_ms"])
            yield Finding(
                "compilation",
                schema.ROOT if row is None else row["path"],
                "Compilation dominates",
                f"torch.compile spent {self._of_cell(compiling)}.",
                "ProfileData again with --warmup 1 to see the compiled speed.",
                saving_ms=compiling,
            )
            return
        cold = self._cold_ms()
        row = _largest(self.models[~self.models.index.isin(self.summary.varying_inputs)], cold)
        if row is None or not self._matters(cold[row["path"]], COLD_SHARE):
            return
        below = self.called[self.called.index.str.startswith(row["path"] + ".")]
        culprits = below[cold[below.index] >= 0.7 * cold[row["path"]]]
        if len(culprits):
            row = _largest(culprits, culprits["depth"])
        yield Finding(
            "cold_start",
            row["path"],
            "A cold first call dominates",
            f"The first call took {format_ms(row['first_call_ms'])}, and later ones "
            f"{format_ms(row['later_call_ms'])} each.",
            "ProfileData again with --warmup 1 to see the steady state.",
            saving_ms=float(cold[row["path"]]),
        )

    def unused_gradients(self) -> Iterator[Finding]:
        # A trace shows the next sequence number even where no operator used it.
        least = 2 if self.summary.source == "trace" else 1
        unused = self.models[self.models["graph_nodes"] >= least]
        unused = unused[(unused["cpu_bwd_ms"] == 0) & (unused["params"] != 0)]
        if self.summary.failure or self.summary.backward_incomplete or not len(unused):
            return
        row = _largest(unused, unused["graph_nodes"])
        peak = _known(row[f"{self.device}_peak_bytes"])
        held = f", and its memory rose by {format_bytes(peak)} in one call" if peak else ""
        yield Finding(
            "unused_gradients",
            row["path"],
            "Gradients are recorded but never used",
            f"It recorded {row['graph_nodes']:,.0f} autograd nodes that were never run{held}.",
            "Run it under torch.inference_mode() or torch.no_grad().",
            saving_ms=None if peak else float(row["cpu_ms"]),
            saving_bytes=max(peak, _known(row[f"{self.device}_at_peak_bytes"])) or None,
        )

    def launch_overhead(self) -> Iterator[Finding]:
        row = _largest(self.models, self.rows["launches"]) if len(self.models) else self.root
        if row is None or not row["launches"] >= MANY_LAUNCHES:
            return
        waiting = _known(row["sync_ms"]) + _known(self._cold_ms()[row["path"]])
        if row["kind"] == "root":
            waiting += self.rows.loc[self.rows["kind"] == "data", "cpu_ms"].sum()
        host = row["cpu_ms"] - waiting
        saving = min(host - row["cuda_ms"], self.gpu_idle)
        kernel = row["cuda_ms"] / row["launches"]
        if (
            kernel < SHORT_KERNEL_MS
            and host > 2 * row["cuda_ms"]
            and saving >= IDLE_SHARE * self.wall
        ):
            yield Finding(
                "launch_overhead",
                row["path"],
                "The GPU is left idle by launch overhead",
                f"The host took {format_ms(host)} to launch {row['launches']:,.0f} kernels of "
                f"{format_ms(kernel)} each, and the GPU was idle for "
                f"{self.gpu_idle / self.wall:.0%} of the run.",
                'Launch fewer, larger kernels, as torch.compile(mode="reduce-overhead") does.',
                saving_ms=float(saving),
            )

    def synchronisation(self) -> Iterator[Finding]:
        own, parents = self.rows[["syncs", "sync_ms"]].astype(float), parent_positions(self.rows)
        own[:] = without_children(own.to_numpy().T, parents).T
        row = _largest(self.called, own["sync_ms"])
        if row is None:
            return
        count, waited = own.loc[row["path"]].tolist()
        if waited >= SYNC_SHARE * self.wall and self.gpu_idle > 0:
            yield Finding(
                "synchronisation",
                row["path"],
                "A module makes the host wait for the GPU",
                f"Its {count:,.0f} synchronisations took {self._of_cell(waited)}, in which the "
                "host could queue no work.",
                "Keep values on the GPU there: no .item(), .cpu(), .nonzero() or `if tensor`.",
                saving_ms=min(waited, self.gpu_idle),
            )

    def optimizer(self) -> Iterator[Finding]:
        time = self.rows[["cpu_ms", "cuda_ms"]].max(axis=1)
        row = _largest(self.rows[self.rows["kind"] == "optimizer"], time)
        if row is not None and self._matters(spent := time[row["path"]], OPTIMIZER_SHARE):
            yield Finding(
                "optimizer",
                row["path"],
                "The optimizer step dominates",
                f"Its {row['calls']:,.0f} steps took {self._of_cell(spent)}.",
                "Pass fused=True to the optimizer or, if it is fused, step after larger batches.",
                saving_ms=float(spent),
            )

    def _memory_is_tight(self) -> bool:
        if self.summary.failure and self.summary.failure.out_of_memory:
            return True
        devices = [d for d in self.env.get("devices") or () if d["device"].startswith(self.device)]
        return 0 < sum(d["memory_bytes"] or 0 for d in devices) < 2 * self.peak

    def checkpoint(self) -> Iterator[Finding]:
        held = self.rows[f"{self.device}_held_bytes"]
        if not self.summary.failure:
            # Checkpointing frees only what backward would have freed.
            held = (held - self.rows[f"{self.device}_lasting_bytes"].fillna(0)).clip(lower=0)
        activations = held[self.models.index].sum()
        enough = max(MIN_ACTIVATION_BYTES, ACTIVATION_FACTOR * _known(self.root["param_bytes"]))
        if activations < max(enough, self.peak / 2):
            return
        # Go down from the model for as long as one block holds most of what its parent does.
        blocks = self.rows[self.rows.index.isin(self.rows["parent"]) & (held > 0)]
        model = row = _largest(self.models, held)
        while (child := _largest(blocks[blocks["parent"] == row["path"]], held)) is not None:
            is_block = row is not model and row["calls"] > 0 and row["type"] != "Sequential"
            if is_block and held[child["path"]] < 0.6 * held[row["path"]]:
                break
            row = child
        size = held[row["path"]]
        per_step = max(row["calls"] / max(self.summary.steps, 1), 1)
        inner = size - per_step * _output_bytes(row)
        worthwhile = size >= BLOCK_SHARE * self.peak or self._memory_is_tight()
        if worthwhile and row["calls"] > 0 and inner >= size / 3:
            yield Finding(
                "checkpoint",
                row["path"],
                "The block most worth checkpointing",
                f"It keeps {format_bytes(size)} of the {format_bytes(activations)} of activations "
                f"for backward, and its forward takes {format_ms(row['cpu_fwd_ms'])} to repeat.",
                "Call it through torch.utils.checkpoint.checkpoint(..., use_reentrant=False).",
                saving_bytes=float(size),
            )


def _output_bytes(row: Any) -> float:
    """The size of a row's outputs, which checkpointing still keeps."""
    shapes = re.findall(r"\[([\d, ]+)\]", str(row["output_shapes"]))
    bits = re.search(r"\d+", str(row["output_dtypes"]))
    elements = sum(math.prod(map(int, shape.split(","))) for shape in shapes)
    return elements * (int(bits[0]) if bits else 32) / 8
