"""The call of `nbprof.checkpoint` that a forecast offers, for the user to paste."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from nbprof.model import schema
from nbprof.model.data import ProfileData

_WIDTH = 88
_TEXT = r"'[^'\\\n]*'"
# How nbprof writes a variable, or a member of one. No other text of a profile may become code.
_EXPRESSION = re.compile(
    rf"[^\W\d]\w*(\.get_submodule\({_TEXT}\)|\.[^\W\d]\w*|\[(-?\d+|{_TEXT})\])*"
)


class Model(NamedTuple):
    """What `nbprof.checkpoint` is given first."""

    #: Python for it, or nothing if no variable leads to it.
    variable: str
    is_local: bool
    type: str


class Address(NamedTuple):
    """How the user's code reaches a module."""

    model: Model
    #: As `get_submodule` takes it.
    name: str
    #: The name of the `ModuleList` that has it as a member, and how many members that has.
    list_name: str | None = None
    list_size: int = 0


def addresses(profile: ProfileData) -> dict[str, Address]:
    """By path, for every module. A trace has none, since it does not tell the modules' names."""
    if profile.summary.source != "live":
        return {}
    rows = profile.df[["path", "parent", "name", "type", "kind"]].merge(
        profile.details[["path", "variable", "variable_scope", "submodule"]].fillna("")
    )
    members, found, lists = Counter(rows["parent"]), {}, set()
    for row in rows[rows["kind"].isin((*schema.MODULE_KINDS, "container"))].to_dict("records"):
        path, parent, name = row["path"], row["parent"], row["name"]
        if row["variable_scope"] or parent not in found:
            # A file from before these columns has only the row's name to go by.
            variable = row["variable"] if row["variable_scope"] or name == row["type"] else name
            variable = variable if _EXPRESSION.fullmatch(variable) else ""
            model = Model(variable, row["variable_scope"] == "local", row["type"])
            found[path] = Address(model, row["submodule"])
        else:
            model, outer = found[parent][:2]
            siblings = (outer, members[parent]) if parent in lists else ()
            found[path] = Address(model, f"{outer}.{name}" if outer else name, *siblings)
        if row["type"] == "ModuleList":
            lists.add(path)
    return found


def checkpoint_code(chosen: Sequence[Address]) -> str:
    """Python that checkpoints these modules, or nothing unless a variable leads to each."""
    if not chosen or not all(address.model.variable for address in chosen):
        return ""
    lines = ["import nbprof"]
    for variable, names in _names(chosen).items():
        if remark := remark_on(next(a.model for a in chosen if a.model.variable == variable)):
            lines.append(remark)
        arguments = [variable, *map(repr, names)]
        if len(call := f"nbprof.checkpoint({', '.join(arguments)})") > _WIDTH:
            call = "\n".join(["nbprof.checkpoint(", *(f"    {text}," for text in arguments), ")"])
        lines.append(call)
    return "\n".join(lines)


def remark_on(model: Model) -> str:
    """A comment for a call that cannot be pasted just anywhere."""
    return f"# Put this in the function that has {model.variable}." if model.is_local else ""


def by_hand(chosen: Sequence[Address]) -> str:
    """What to do where there is no code to paste."""
    unnamed = [address for address in chosen if not address.model.variable]
    if not unnamed:
        return "Pass the model, and the names or class of these modules, to nbprof.checkpoint."
    model = unnamed[0].model
    names = _names([address for address in unnamed if address.model == model])[""]
    rest = f", followed by {', '.join(map(repr, names))}" if names else ""
    return (
        f"No variable leads to your {model.type}, so there is no code to paste. Where it is made, "
        f"pass it to nbprof.checkpoint{rest}."
    )


def _names(chosen: Sequence[Address]) -> dict[str, list[str]]:
    """By variable. A list stands for its members if all are chosen, and no name for the model."""
    counts = Counter((address.model.variable, address.list_name) for address in chosen)
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for model, name, list_name, list_size in chosen:
        has_all = counts[model.variable, list_name] == list_size
        found[model.variable][list_name or "" if has_all else name] = None
    return {
        variable: [] if list(names) == [""] else list(names) for variable, names in found.items()
    }
