"""Adding a mode that the code's own, in whatever order they end, do not disturb."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch.utils import _python_dispatch

_native: Any = torch._C


def add_dispatch_mode(undo: ExitStack, mode: Any) -> None:
    """Put it below all others, so that they see each operator first, until `undo` closes."""

    def restack(first: list[Any]) -> None:
        count = _native._len_torch_dispatch_stack()
        others = [_python_dispatch._pop_mode() for _ in range(count)]
        for each in (*first, *(other for other in reversed(others) if other is not mode)):
            _python_dispatch._push_mode(each)

    restack([mode])
    undo.callback(restack, [])


def add_function_mode(undo: ExitStack, mode: Any) -> None:
    """Put it above all others until `undo` closes."""

    def remove() -> None:
        count = _native._len_torch_function_stack()
        for other in reversed([_native._pop_torch_function_stack() for _ in range(count)]):
            if other is not mode:
                _native._push_on_torch_function_stack(other)

    _native._push_on_torch_function_stack(mode)
    undo.callback(remove)
