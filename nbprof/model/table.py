"""Builds a table's figures from each row's own. A capture, a trace and a selection all use it."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbprof.model import schema
from nbprof.model.tree import Tree

#: A frame's columns by name.
Columns = dict[str, Any]


def rolled_up(own: Mapping[str, Any], tree: Tree) -> Columns:
    """Each column with the rows' children counted in, as its `schema.Rollup` says.

    `own` has `calls`, in which the root has one, and each device's forward and backward times.
    """
    own = dict(own)
    for device in schema.DEVICES:
        both = own[f"{device}_fwd_ms"] + own[f"{device}_bwd_ms"]
        own[f"{device}_ms"] = own[f"{device}_self_ms"] = both
    columns = {}
    for name, values in own.items():
        rollup = schema.COLUMNS[name].rollup
        if rollup is schema.Rollup.SUM:
            values = tree.total(values)
        elif rollup is schema.Rollup.PEAK:
            values = np.where(own["calls"] > 0, values, tree.highest(values))
        elif rollup is schema.Rollup.WHOLE:
            values = tree.highest(values)
        columns[name] = values
    return columns


def final_kinds(kinds: Any, calls: Any, ran: Any) -> NDArray[np.object_]:
    """A module with no call of its own is a container if anything `ran` in it, or else uncalled."""
    found = np.array(kinds, dtype=object)
    idle = np.isin(found, ["module", "container", "uncalled"]) & (calls == 0)
    found[idle] = np.where(ran[idle], "container", "uncalled")
    return found


def is_measured(column: str, missing: Container[str]) -> bool:
    """Whether a column has figures, given the keys of `Summary.missing`."""
    return not any(group in missing for group in schema.COLUMNS[column].needs)
