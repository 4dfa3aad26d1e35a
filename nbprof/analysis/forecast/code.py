"""Code that checkpoints modules, for the user to paste before their training step."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from nbprof.model import schema
from nbprof.model.data import ProfileData

_IMPORTS = "from functools import partial\nfrom torch.utils.checkpoint import checkpoint\n"
_WRAP = "    block.forward = partial(checkpoint, block.forward, use_reentrant=False)"
_WRAP_COPYING = "    block.forward = partial(with_own_lists, block.forward)"
_COPYING = """\
def with_own_lists(forward, *args, **kwargs):  # The caller may append to them later.
    args = [arg.copy() if isinstance(arg, list) else arg for arg in args]
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)
"""
_NO_CACHE = """\
for module in {}.modules():  # A second run would add to the KV cache again.
    if hasattr(module, "config"):
        module.config.use_cache = False"""
_WIDTH = 88
_TRANSFORMERS = r"[\\/]transformers[\\/]models[\\/]"
# How nbprof names a variable, or a member of one. No other text of a profile may become code.
_EXPRESSION = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*|\[(\d+|'[^'\\\n]*')\])*")
_NUMBERED = re.compile(r"((?:[\w.]*?\.)??)(0|[1-9][0-9]*)((?:\.[\w.]*)?)")


def checkpoint_code(profile: ProfileData, paths: Sequence[str]) -> str:
    """Empty where the paths are not the modules' real names, as in a trace."""
    if not paths or profile.summary.source != "live":
        return ""
    df, with_cache = profile.df, from_transformers(profile)
    rows = dict(zip(df["path"], zip(df["parent"], df["name"], strict=True), strict=True))
    types = dict(zip(df["path"], df["type"], strict=True))
    blocks, remarks, cached = [], {}, {}
    for path in paths:
        line = [path]
        while (parent := rows[line[0]][0]) != schema.ROOT:
            line.insert(0, parent)
        model, *inner = (rows[row][1] for row in line)
        if model == types[line[0]] or not _EXPRESSION.fullmatch(model):
            model, remarks["model"] = "model", f"# `model` is your {types[line[0]]!r}."
        blocks.append(_reached(model, inner))
        if with_cache.intersection(line):
            cached[model] = _NO_CACHE.format(model)

    items = _items(blocks)
    if len(items) == 1:
        loop = f"for block in [{items[0][2:-1] if items[0].startswith('*') else items[0]}]:"
    elif len(loop := f"for block in [{', '.join(items)}]:") > _WIDTH:
        loop = "\n".join(["for block in [", *(f"    {item}," for item in items), "]:"])
    lines = [*remarks.values(), *cached.values(), loop]
    if _takes_growing_list(df, paths):
        return "\n".join([_IMPORTS, _COPYING, *lines, _WRAP_COPYING])
    return "\n".join([_IMPORTS, *lines, _WRAP])


def from_transformers(profile: ProfileData) -> set[str]:
    """The paths of the modules that are part of a model of Hugging Face's transformers."""
    files = profile.details["source_file"].astype(str)
    return set(profile.details["path"][files.str.contains(_TRANSFORMERS, na=False)])


def _reached(holder: str, names: list[str]) -> tuple[str, str]:
    """Python for the last module on the way that a plain list or dict holds, and the rest."""
    for at, name in enumerate(names):
        if "[" in name and _EXPRESSION.fullmatch(name):
            return _reached(f"{_submodule(holder, '.'.join(names[:at]))}.{name}", names[at + 1 :])
    return holder, ".".join(names)


def _submodule(holder: str, name: str) -> str:
    return f"{holder}.get_submodule({name!r})" if name else holder


def _takes_growing_list(df: pd.DataFrame, paths: Sequence[str]) -> bool:
    """Whether like modules are given ever more tensors, as the layers of a DenseNet are."""
    chosen = df[df["path"].isin(paths)]
    peers = df.merge(chosen[["parent", "type"]].drop_duplicates())
    counts = peers["input_shapes"].astype(str).str.count(r"\[")
    return bool((counts.groupby([peers["parent"], peers["type"]]).nunique() > 1).any())


def _items(blocks: list[tuple[str, str]]) -> list[str]:
    """The items of a list of these models' submodules. Those that differ in a number share one."""
    groups: dict[tuple[str, str], list[tuple[str, int]]] = defaultdict(list)
    for model, name in blocks:
        match = _NUMBERED.fullmatch(name)
        pattern = f"{match[1]}{{i}}{match[3]}" if match else repr(name)
        groups[model, pattern].append((name, int(match[2]) if match else 0))
    items = []
    for (model, pattern), members in groups.items():
        names, numbers = zip(*members, strict=True)
        if len(members) == 1 or pattern == repr(names[0]):
            items.append(_submodule(model, names[0]))
        else:
            indexes = f"range({len(numbers)})" if numbers == tuple(range(len(numbers))) else numbers
            items.append(f"*({model}.get_submodule(f'{pattern}') for i in {indexes})")
    return items
