"""A profile's table and tree from its CSV, also after a spreadsheet has rearranged it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbprof.attribution.recording import Floats
from nbprof.errors import ProfileError
from nbprof.formats import limits
from nbprof.formats.csv import caveats
from nbprof.formats.csv.cells import Grid, quoted, read_grid
from nbprof.formats.csv.write import unguard
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.summary import MemoryBudget, Summary
from nbprof.model.tree import parent_positions, tree_order, with_children, without_children

_TABLE = (*schema.TABLE, *schema.SPREAD_COLUMNS)
HEADINGS = (*_TABLE, *caveats.HEADINGS)

#: The keys of `Summary.missing`, with what a note calls their columns.
_GROUPS = {
    "cuda": "CUDA times",
    "memory": "memory figures",
    "cuda_memory": "GPU memory figures",
    "flops": "FLOP counts",
}
#: What a spreadsheet or pandas leaves of a name that it took for a number, date or missing value.
_RETYPED = re.compile(r"|[\d.,/:%eE+ -]+|true|false|nan|inf|\d+-[a-z]{3}|[a-z]{3}-\d+", re.I)
_INDEX = re.compile(r"0|[1-9][0-9]{0,17}")


def read_csv(path: Path) -> ProfileData | None:
    """Read what `Profile.to_csv` wrote. Columns that are gone are worked out or left missing.

    Returns `None` for a file with no header row of nbprof's.
    """
    grid = read_grid(path, HEADINGS, partial(_check_headings, path))
    if grid is None:
        return None
    if not grid.lines:
        raise ProfileError(f"{path} has a header and no rows.")
    _drop_remarks(grid)
    texts = {
        key: [unguard(cell) for cell in cells]
        for key, cells in grid.columns.items()
        if schema.TABLE.get(key) is str or key in caveats.HEADINGS
    }
    if schema.ROOT not in texts["path"]:
        for key in texts.keys() & {"path", "parent"}:
            texts[key] = [_as_root(cell) for cell in texts[key]]
    paths = texts["path"]
    if schema.ROOT not in paths:
        raise ProfileError(f"{path} has no {schema.ROOT} row, the root of the tree.")
    if "kind" in texts:
        texts["kind"] = _kinds(grid, texts["kind"])
    numbers = grid.numbers([key for key in HEADINGS if key in grid.columns and key not in texts])
    parents = _parents(grid, texts, numbers.get("depth"))
    order, depths = _tree_order(grid, paths, parents)
    limits.DEPTH.check(max(depths), path)

    data: dict[str, Any] = dict(numbers)
    data |= {key: [cell or None for cell in cells] for key, cells in texts.items()}
    data |= {"parent": parents, "depth": depths}
    data["name"] = list(map(_name, paths, parents, texts.get("name", [""] * len(paths))))
    df = ProfileData(df=data).df[list(data)].iloc[order].reset_index(drop=True)
    notes = grid.notes + _complete(df)
    if extra := [key for key in dict.fromkeys(grid.headings) if key and key not in HEADINGS]:
        notes.append(f"These columns are not nbprof's and were left out: {_listed(extra)}.")
    summary = _summary(df)
    notes = caveats.read_caveats(df, summary) + notes + list(summary.missing.values())
    return ProfileData(df=df[[key for key in _TABLE if key in df]], notes=notes, summary=summary)


def _check_headings(path: Path, headings: list[str]) -> None:
    if any(key.endswith("_delta") for key in headings) and "status" in headings:
        raise ProfileError(f"{path} is a comparison. Load the two profiles instead.")
    if "path" not in headings:
        raise ProfileError(f"{path} has no path column, which identifies the rows.")
    if set(headings).isdisjoint(schema.METRICS):
        raise ProfileError(f"{path} has no column of figures, such as cpu_ms.")


def _listed(items: list[str], most: int = 20) -> str:
    return ", ".join(items[:most]) + (" and more" if len(items) > most else "")


def _drop_remarks(grid: Grid) -> None:
    """Leave out lines that hold one cell of text, such as a footer."""
    rows = zip(*grid.columns.values(), strict=True)
    filled = [sum(1 for cell in row if cell.strip()) for row in rows]
    # In a narrow file, a path with no figures beside it is an ordinary row.
    always_filled = not grid.columns.keys().isdisjoint(("parent", "name", "depth", "kind"))
    if not always_filled or min(filled) > 1:
        return
    keep = [at for at, cells in enumerate(filled) if cells > 1]
    skipped = [str(line) for line, cells in zip(grid.lines, filled, strict=True) if cells < 2]
    grid.notes.append(f"Lines that are not rows of the table were left out: {_listed(skipped)}.")
    grid.lines = [grid.lines[at] for at in keep]
    grid.columns = {key: [cells[at] for at in keep] for key, cells in grid.columns.items()}


def _as_root(path: str) -> str:
    return schema.ROOT if path.strip().lower() == schema.ROOT else path


def _kinds(grid: Grid, cells: list[str]) -> list[str]:
    kinds = [cell.strip().lower() for cell in cells]
    for at, kind in enumerate(kinds):
        if kind not in schema.KINDS:
            raise grid.error(
                at, f"kind is {quoted(cells[at])}, not one of {', '.join(schema.KINDS)}."
            )
    return kinds


def _parents(grid: Grid, texts: dict[str, list[str]], depths: Floats | None) -> list[str | None]:
    paths = texts["path"]
    rows: dict[str, int] = {}
    for at, path in enumerate(paths):
        if not path:
            raise grid.error(at, "the path is empty.")
        if rows.setdefault(path, at) != at:
            raise grid.error(at, f"{quoted(path)} is also on line {grid.lines[rows[path]]}.")

    parents: list[str | None] = [None] * len(paths)
    if "parent" in texts:
        for at, (path, parent) in enumerate(zip(paths, texts["parent"], strict=True)):
            if path == schema.ROOT:
                continue
            if not parent:
                raise grid.error(
                    at, f"{quoted(path)} has no parent. Delete the row if it was added."
                )
            if parent not in rows:
                raise grid.error(at, f"the parent of {quoted(path)}, {quoted(parent)}, has no row.")
            parents[at] = parent
        return parents

    for path, prefixes in _with_prefixes(rows.keys() - {schema.ROOT}):
        at, candidates = rows[path], [schema.ROOT, *prefixes]
        if depths is not None:
            candidates = [c for c in candidates if depths[rows[c]] == depths[at] - 1]
        elif "name" in texts and texts["name"][at] == path:
            candidates = [schema.ROOT]
        if not candidates:
            raise grid.error(
                at, f"without a parent column, {quoted(path)} has no place in the tree."
            )
        parents[at] = candidates[-1]
    return parents


def _with_prefixes(paths: set[str]) -> Iterator[tuple[str, list[str]]]:
    """Each path, and the others that it continues after a dot or a slash, shortest first."""
    stack: list[str] = []
    for path in sorted(paths):
        while stack and not path.startswith(stack[-1]):
            stack.pop()
        yield path, [prefix for prefix in stack if path[len(prefix)] in "./"]
        stack.append(path)


def _tree_order(
    grid: Grid, paths: list[str], parents: list[str | None]
) -> tuple[list[int], list[int]]:
    """The rows' positions in tree order, and each row's depth."""
    depths = tree_order(paths, parents)
    order = list(depths)
    if lost := set(range(len(paths))) - depths.keys():
        raise grid.error(min(lost), f"the parents of {quoted(paths[min(lost)])} form a loop.")
    if order != sorted(order):
        grid.notes.append("The rows were re-sorted, so siblings may not be in the model's order.")
    if order != sorted(order) or (len(paths) > 3 and paths == sorted(paths, key=str.casefold)):
        rows = _by_number(paths, parents)
        places = tree_order([paths[at] for at in rows], [parents[at] for at in rows])
        order = [rows[place] for place in places]
    return order, [depths[at] for at in range(len(paths))]


def _by_number(paths: list[str], parents: list[str | None]) -> list[int]:
    """The rows' positions, with numbered siblings in order: all that sorting has not lost."""
    steps = [path.removeprefix(f"{parent}.") for path, parent in zip(paths, parents, strict=True)]
    named = {parents[at] for at, step in enumerate(steps) if not _INDEX.fullmatch(step)}
    return sorted(range(len(paths)), key=lambda at: 0 if parents[at] in named else int(steps[at]))


def _name(path: str, parent: str | None, name: str) -> str:
    """The row's name, taken from its path if the cell no longer holds it."""
    step = (
        path[len(parent) + 1 :]
        if parent and path.startswith((f"{parent}.", f"{parent}/"))
        else path
    )
    # A path that was taken already has a number after the name.
    intact = name in (step, re.sub(r"#\d+$", "", step)) or path.endswith(f".{name}")
    return step if parent is None or (_RETYPED.fullmatch(name) and not intact) else name


def _complete(df: pd.DataFrame) -> list[str]:
    """Add the columns that the file lacks, worked out where the others allow. Returns notes."""
    notes, parents = [], parent_positions(df)
    for device in schema.DEVICES:
        total, own, forward, backward = (
            f"{device}{part}_ms" for part in ("", "_self", "_fwd", "_bwd")
        )
        if total not in df and forward in df and backward in df:
            df[total] = df[forward] + df[backward]
        elif total not in df and own in df:
            df[total] = with_children(df[own].to_numpy(float), parents)
        if total not in df:
            continue
        if (empty := df[total].isna()).any() and not empty.all():
            notes.append(f"The file has no {total} for {df['path'][empty].iloc[0]}.")
        for lacking, other in ((forward, backward), (backward, forward)):
            if lacking not in df and other in df:
                df[lacking] = (df[total] - df[other]).clip(lower=0)
        rest = pd.Series(without_children(df[total].to_numpy(float), parents))
        if own not in df:
            df[own] = rest.clip(lower=0)
        # The margin is for a spreadsheet's rounding.
        elif (off := (rest - df[own]).abs() > 0.01 * df[total] + 0.05).any():
            notes.append(
                f"{total} of {df['path'][off].iloc[0]} is not its self time plus its children's: "
                "rows were removed, or figures rounded or changed."
            )

    if lacking_columns := [key for key in schema.TABLE if key not in df]:
        notes.append(f"The file lacks these columns: {', '.join(lacking_columns)}.")
    if "kind" not in df:
        idle = df["calls"] == 0 if "calls" in df else np.zeros(len(df), bool)
        ran = df["cpu_ms"] > 0 if "cpu_ms" in df else df["path"].isin(df["parent"])
        df["kind"] = np.select(
            [df["depth"] == 0, df["path"] == schema.UNATTRIBUTED, idle & ran, idle],
            ["root", "unattributed", "container", "uncalled"],
            "module",
        ).tolist()
        notes.append("Without a kind column, optimizer, data and section rows show as modules.")
    for key in lacking_columns:
        if key not in df:
            df[key] = None if schema.TABLE[key] is str else np.nan
    if (df["calls"] % 1 == 0).all() and df["calls"].max() < 2**53:
        df["calls"] = df["calls"].astype(np.int64)
    return notes


def _summary(df: pd.DataFrame) -> Summary:
    root = df.iloc[0]
    summary = Summary(source="csv", wall_ms=None if pd.isna(root.cpu_ms) else float(root.cpu_ms))
    for group, what in _GROUPS.items():
        columns = [name for name in schema.METRICS if group in schema.COLUMNS[name].needs]
        if df[columns].isna().all().all():
            summary.missing[group] = f"The CSV holds no {what}."
    for device in schema.DEVICES:
        if pd.notna(peak := root[f"{device}_peak_bytes"]):
            summary.memory[device] = MemoryBudget(peak_bytes=float(peak))
    return summary
