"""Replacing an attribute until an `ExitStack` closes."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

_ABSENT = object()


def replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute of a class or module until `undo` closes."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    if before is _ABSENT:
        undo.callback(delattr, owner, name)
    else:
        undo.callback(setattr, owner, name, before)
