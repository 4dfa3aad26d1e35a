"""Tables and frames in the form that web/nodes.js reads."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from nbprof.formats.csv.caveats import with_caveats
from nbprof.formats.csv.write import cell_kind
from nbprof.model import schema
from nbprof.ui import colours, header
from nbprof.ui.view_model import ViewModel


def table(model: ViewModel) -> dict[str, Any]:
    views = {}
    needed: dict[str, Any] = {}
    for view in schema.VIEWS:
        metrics = model.metrics(view)
        views[view] = {
            "metrics": [
                {
                    **vars(metric),
                    "colour": colours.of_bar(metric.measure),
                    "classColours": list(model.class_colours(metric).items()),
                }
                for metric in metrics
            ],
            "label": "Memory" if view == "memory" else model.device_name(view),
            "whyEmpty": None if metrics else model.why_empty(view),
            "notes": header.notes(model, view),
            "hotPath": np.flatnonzero(model.opened(view, None)).tolist(),
        }
        needed |= {key: model.values(key) for metric in metrics for key in model.keys(metric.own)}

    derived = {key: values for key, values in needed.items() if key not in model.df}
    classes = model.classes(derived)
    return {
        "views": views,
        "parents": model.outline.parents,
        "rows": frame(with_caveats(model.df, model.result), derived),
        "classes": frame(
            classes.drop(columns=list(derived)), {key: classes[key] for key in derived}
        ),
    }


def frame(df: pd.DataFrame, derived: dict[str, Any] | None = None) -> dict[str, Any]:
    """`exported` lists the frame's own columns for CSV. `columns` leaves out empty ones."""
    columns = {key: values.tolist() for key, values in (derived or {}).items()}
    exported = []
    for key, series in df.items():
        kind, known = cell_kind(str(key), series), series.notna()
        exported.append({"key": str(key), "kind": kind})
        if known.any():
            values = series.astype(object)
            values = values.map(str) if kind == "text" else values
            columns[str(key)] = values.astype(object).where(known, None).tolist()
    return {"size": len(df), "columns": columns, "exported": exported}
