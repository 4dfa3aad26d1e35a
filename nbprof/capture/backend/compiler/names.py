"""Finds what dynamo's name for a value, such as `L['self'].blocks.0`, means in a running frame."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

_STEP = re.compile(r"\.([^.\[]+)|\[(-?\d+|'[^']*')\]")
_GETATTR = re.compile(r"getattr\((.*), '([^']*)'\)")


def module_at(path: str, scopes: Mapping[str, Mapping[str, Any]]) -> nn.Module | None:
    """`scopes` has the frame's variables as "L", and its globals as "G"."""
    if (steps := _steps(path)) is None:
        return None
    value: Any = scopes
    try:
        for is_attribute, key in steps:
            value = getattr(value, key) if is_attribute else value[key]
    except (AttributeError, LookupError, TypeError):
        return None
    return value if isinstance(value, nn.Module) else None


@functools.lru_cache(maxsize=4096)
def _steps(path: str) -> list[tuple[bool, Any]] | None:
    while _GETATTR.match(path):
        path = _GETATTR.sub(r"\1.\2", path)
    if _STEP.sub("", path) not in ("L", "G"):
        return None
    found = _STEP.findall(path)
    return [(False, path[0])] + [(bool(name), name or ast.literal_eval(key)) for name, key in found]
