"""Rules that need only the table and its details."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from nbprof.analysis.findings.figures import Figures, known, largest
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding
from nbprof.model.tree import parent_positions, without_children
from nbprof.units import format_bytes, format_ms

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


def find(profile: ProfileData) -> Iterator[Finding]:
    rules = _Rules(profile)
    yield from rules.data_wait()
    yield from rules.cold_start()
    yield from rules.unused_gradients()
    yield from rules.launch_overhead()
    yield from rules.synchronisation()
    yield from rules.optimizer()


def _for_loader(loader: str) -> str:
    """The advice for a slow loader, given what its row says of it."""
    if re.match(r"Pipeline\w+\((list|tuple)\)", loader):
        return (
            "This is the pipeline's own loader, which preprocesses one input at a time. Tokenize "
            "the whole list in one call, and give the model batches."
        )
    if re.fullmatch(r"(Subset\()*(list|tuple|Tensor|TensorDataset)\)*, num_workers=\d+", loader):
        return (
            "The samples are in memory already, and the time goes on fetching them one by one. "
            "Keep them in one tensor, and slice each batch out of it."
        )
    return "Raise num_workers, so that batches are ready before they are needed."


class _Rules(Figures):
    def data_wait(self) -> Iterator[Finding]:
        loader = largest(self.rows[self.rows["kind"] == "data"], self.rows["cpu_ms"])
        if loader is None:
            return
        saving = min(loader["cpu_ms"], self.gpu_idle)
        if self.matters(saving, DATA_SHARE):
            yield Finding(
                "data_wait",
                loader["path"],
                "Waiting on the DataLoader",
                f"Fetching {loader['calls']:,.0f} batches took {self.of_cell(loader['cpu_ms'])}.",
                _for_loader(str(loader["extra_repr"])),
                saving_ms=float(saving),
            )

    def _cold_ms(self) -> pd.Series[Any]:
        first, later = self.rows["first_call_ms"], self.rows["later_call_ms"]
        return (first - later).where(first > COLD_FACTOR * later, 0.0)

    def cold_start(self) -> Iterator[Finding]:
        if self.matters(self.summary.compile_ms, COLD_SHARE):
            return  # findings/compiles.py tells whether a warm-up would help.
        cold = self._cold_ms()
        row = largest(self.models[~self.models.index.isin(self.summary.varying_inputs)], cold)
        if row is None or not self.matters(cold[row["path"]], COLD_SHARE):
            return
        below = self.called[self.called.index.str.startswith(row["path"] + ".")]
        culprits = below[cold[below.index] >= 0.7 * cold[row["path"]]]
        if len(culprits):
            row = largest(culprits, culprits["depth"])
        yield Finding(
            "cold_start",
            row["path"],
            "A cold first call dominates",
            f"The first call took {format_ms(row['first_call_ms'])}, and later ones "
            f"{format_ms(row['later_call_ms'])} each.",
            "Profile again with --warmup 1 to see the steady state.",
            saving_ms=float(cold[row["path"]]),
        )

    def unused_gradients(self) -> Iterator[Finding]:
        # A trace shows the next sequence number even where no operator used it.
        least = 2 if self.summary.source == "trace" else 1
        unused = self.models[self.models["graph_nodes"] >= least]
        unused = unused[(unused["cpu_bwd_ms"] == 0) & (unused["params"] != 0)]
        if self.summary.failure or self.summary.backward_incomplete or not len(unused):
            return
        row = largest(unused, unused["graph_nodes"])
        peak = known(row[f"{self.device}_peak_bytes"])
        held = f", and its memory rose by {format_bytes(peak)} in one call" if peak else ""
        yield Finding(
            "unused_gradients",
            row["path"],
            "Gradients are recorded but never used",
            f"It recorded {row['graph_nodes']:,.0f} autograd nodes that were never run{held}.",
            "Run it under torch.inference_mode() or torch.no_grad().",
            saving_ms=None if peak else float(row["cpu_ms"]),
            saving_bytes=max(peak, known(row[f"{self.device}_at_peak_bytes"])) or None,
        )

    def launch_overhead(self) -> Iterator[Finding]:
        row = largest(self.models, self.rows["launches"]) if len(self.models) else self.root
        if row is None or not row["launches"] >= MANY_LAUNCHES:
            return
        waiting = known(row["sync_ms"]) + known(self._cold_ms()[row["path"]])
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
        row = largest(self.called, own["sync_ms"])
        if row is None:
            return
        count, waited = own.loc[row["path"]].tolist()
        if waited >= SYNC_SHARE * self.wall and self.gpu_idle > 0:
            yield Finding(
                "synchronisation",
                row["path"],
                "A module makes the host wait for the GPU",
                f"Its {count:,.0f} synchronisations took {self.of_cell(waited)}, in which the "
                "host could queue no work.",
                "Keep values on the GPU there: no .item(), .cpu(), .nonzero() or `if tensor`.",
                saving_ms=min(waited, self.gpu_idle),
            )

    def optimizer(self) -> Iterator[Finding]:
        time = self.rows[["cpu_ms", "cuda_ms"]].max(axis=1)
        row = largest(self.rows[self.rows["kind"] == "optimizer"], time)
        if row is not None and self.matters(spent := time[row["path"]], OPTIMIZER_SHARE):
            yield Finding(
                "optimizer",
                row["path"],
                "The optimizer step dominates",
                f"Its {row['calls']:,.0f} steps took {self.of_cell(spent)}.",
                "Pass fused=True to the optimizer or, if it is fused, step after larger batches.",
                saving_ms=float(spent),
            )
