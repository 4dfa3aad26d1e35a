"""Which blocks are worth checkpointing."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

from nbprof.analysis.findings.figures import Figures, known, largest
from nbprof.data import ProfileData
from nbprof.summary import Finding
from nbprof.units import format_bytes, format_ms

#: Checkpointing is suggested once activations pass this size and this multiple of the parameters.
MIN_ACTIVATION_BYTES, ACTIVATION_FACTOR = 32 * 2**20, 4.0
#: Unless memory is short, a block has to hold this share of the peak. An even spread is healthy.
BLOCK_SHARE = 0.20


def find(profile: ProfileData) -> Iterator[Finding]:
    return _Rules(profile).checkpoint()


class _Rules(Figures):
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
        enough = max(MIN_ACTIVATION_BYTES, ACTIVATION_FACTOR * known(self.root["param_bytes"]))
        if activations < max(enough, self.peak / 2):
            return
        # Go down from the model for as long as one block holds most of what its parent does.
        blocks = self.rows[self.rows.index.isin(self.rows["parent"]) & (held > 0)]
        model = row = largest(self.models, held)
        while (child := largest(blocks[blocks["parent"] == row["path"]], held)) is not None:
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
