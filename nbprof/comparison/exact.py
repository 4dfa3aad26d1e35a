"""Changes in what has no noise: calls, FLOPs, bytes and layers' settings."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd

from nbprof.attribution.recording import Floats
from nbprof.model import schema
from nbprof.model.data import ComparisonData
from nbprof.model.tree import parent_positions, without_children
from nbprof.ui.layer_settings import changed_settings
from nbprof.ui.view_model import format_value
from nbprof.units import listed

#: The figures of each note, by what the note calls them. The braces take a device's name.
_NOTES = {
    "Calls": {"calls": ""},
    "FLOPs": {"flops": ""},
    "Memory": {
        f"{device}_{figure}_bytes": f"{{{device}}} {word} of "
        for device in schema.DEVICES
        for figure, word in (("peak", "peak"), ("held", "held bytes"), ("alloc", "allocations"))
    }
    | {"param_bytes": "parameters of "},
}
#: A mean of whole numbers can be off by rounding.
ROUNDING = 1e-12


def exact_changes(df: pd.DataFrame, devices: dict[str, str]) -> Iterator[str]:
    """A sentence for each kind of figure that differs anywhere, naming its largest change."""
    for subject, figures in _NOTES.items():
        clauses = [
            label.format_map(devices) + text
            for name, label in figures.items()
            if (text := _largest(df, name))
        ]
        if clauses:
            yield f"{subject} changed: {'; '.join(clauses)}."


def settings_changes(change: ComparisonData) -> Iterator[str]:
    """A sentence that names the layers whose settings changed, if any did."""
    if changed := changed_settings(change):
        named = (f"{path} ({settings.difference()})" for path, settings in changed.items())
        yield f"Settings changed: {listed(named)}."


def own_deltas(df: pd.DataFrame, figure: str) -> Floats:
    """Each row's change, less that of its children where the figure includes them."""
    deltas: Floats = np.nan_to_num(df[f"{figure}_delta"].to_numpy(float))
    if schema.COLUMNS[figure].rollup is schema.Rollup.OWN:
        return deltas
    return without_children(deltas, parent_positions(df))


def from_to(df: pd.DataFrame, figure: str, row: int) -> str:
    """Such as "5 → 8". A row that a side lacks has none of the figure there."""
    values = np.nan_to_num([df[f"{figure}_{side}"][row] for side in schema.SIDES])
    unit = schema.COLUMNS[figure].unit
    was, now = (format_value(value, unit) for value in values[:2])
    # Rounding can hide a small change.
    return f"{was} → {now}" + f" ({format_value(values[2], unit, signed=True)})" * (was == now)


def _largest(df: pd.DataFrame, figure: str) -> str | None:
    sizes = df[f"{figure}_delta"].abs()
    changed = sizes[sizes > ROUNDING * df[f"{figure}_before"].fillna(0)]
    if changed.empty:
        return None
    row = changed.index[int(changed.argmax())]
    others = len(changed) - 1
    more = f" (and {others:,} more row{'s' * (others > 1)})" if others else ""
    return f"{df['path'][row]}, {from_to(df, figure, row)}{more}"
