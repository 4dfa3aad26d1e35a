"""Rules that need only the table and its details."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from nbprof.analysis.findings.figures import Figures, counted, known, largest
from nbprof.model.data import ProfileData
from nbprof.model.summary import Finding
from nbprof.units import format_bytes, format_ms

# Shares of the cell's wall time from which each rule speaks.
COLD_SHARE = 0.30
IDLE_SHARE = 0.25
SYNC_SHARE = 0.05
OPTIMIZER_SHARE = 0.50
#: A first call is cold if it takes this many times a later one.
COLD_FACTOR = 3.0
#: Kernels this short on average, and this many, point to launch overhead.
SHORT_KERNEL_MS, MANY_LAUNCHES = 0.05, 50
#: A trace tells only an optimizer's class, and not its options.
_FUSABLE = ("Adam", "AdamW", "SGD")


def find(profile: ProfileData) -> Iterator[Finding]:
    rules = _Rules(profile)
    yield from rules.cold_start()
    yield from rules.unused_gradients()
    yield from rules.launch_overhead()
    yield from rules.synchronisation()
    yield from rules.optimizer()


class _Rules(Figures):
    def cold_start(self) -> Iterator[Finding]:
        if self.matters(self.summary.compile_ms, COLD_SHARE):
            return  # findings/compiles.py tells whether a warm-up would help.
        cold = self.cold_ms()
        cold = cold.where(cold > (COLD_FACTOR - 1) * self.rows["later_call_ms"], 0.0)
        row = largest(self.models[~self.models.index.isin(self.summary.varying_inputs)], cold)
        if row is None or not self.matters(min(cold[row["path"]], self.gpu_idle), COLD_SHARE):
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
            cost_ms=float(cold[row["path"]]),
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
        size = max(peak, known(row[f"{self.device}_at_peak_bytes"]))
        held = f", and its memory rose by {format_bytes(peak)} in one call" if peak else ""
        yield Finding(
            "unused_gradients",
            row["path"],
            "Gradients are recorded but never used",
            f"It recorded {counted(row['graph_nodes'], 'autograd node')} that no backward pass "
            f"ran{held}.",
            # What inference_mode returns cannot be saved for another model's backward pass.
            "Run it under torch.no_grad()."
            if self.root["cpu_bwd_ms"] > 0
            else "Run it under torch.inference_mode() or torch.no_grad().",
            saving_bytes=size or None,
            cost_ms=None if size else float(row["cpu_ms"]),
        )

    def launch_overhead(self) -> Iterator[Finding]:
        row = largest(self.models, self.rows["launches"]) if len(self.models) else self.root
        if row is None or not row["launches"] >= MANY_LAUNCHES:
            return
        waiting = known(row["sync_ms"]) + self.cold_ms()[row["path"]]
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
        counts, waits = self.own("syncs"), self.own("sync_ms")
        # A row with no synchronisation of its own only waited for room in the launch queue.
        row = largest(self.called, waits.where(counts > 0))
        if row is None:
            return
        count, waited = counts[row["path"]], float(waits[row["path"]])
        if min(waited, self.gpu_idle) >= SYNC_SHARE * self.wall:
            yield Finding(
                "synchronisation",
                row["path"],
                "A module makes the host wait for the GPU",
                f"Its {counted(count, 'synchronisation')} took {self.of_cell(waited)}, in which "
                "the host could queue no work.",
                "Keep values on the GPU there: no .item(), .cpu(), .nonzero() or `if tensor`.",
                saving_ms=min(waited, self.gpu_idle),
            )

    def optimizer(self) -> Iterator[Finding]:
        rows = self.rows[(self.rows["kind"] == "optimizer") & (self.rows["calls"] > 0)]
        # L-BFGS's step is the whole search, and a fused step has nothing left to gain.
        rows = rows[(rows["type"] != "LBFGS") & (rows["extra_repr"] != "fused=True")]
        kernels = rows["cuda_ms"].fillna(0)
        # The host's time counts only as far as it can have kept the GPU waiting.
        host = np.minimum(rows["cpu_ms"] - rows["sync_ms"].fillna(0), kernels + self.gpu_idle)
        time = kernels.clip(lower=host)
        row = largest(rows, time)
        if row is None or not self.matters(spent := float(time[row["path"]]), OPTIMIZER_SHARE):
            return
        can_fuse = row["extra_repr"] == "fused=False" or row["type"] in _FUSABLE
        yield Finding(
            "optimizer",
            row["path"],
            "The optimizer step dominates",
            f"Its {counted(row['calls'], 'step')} took {self.of_cell(spent)}.",
            "Pass fused=True to the optimizer."
            if can_fuse
            else "If the training allows it, step less often, after larger or several batches.",
            saving_ms=spent if can_fuse else None,
            cost_ms=None if can_fuse else spent,
        )
