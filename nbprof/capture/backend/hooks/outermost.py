"""Sees the module calls that are made outside any module, and is absent during all others."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from nbprof.capture.backend.hooks.replace import replace
from nbprof.capture.backend.torch_state import in_backward, skipped_by_dynamo


def watch_outermost_calls(
    undo: ExitStack,
    before: Callable[[nn.Module, Any, Any], None],
    after: Callable[[nn.Module, Any], None],
) -> None:
    """Report this thread's outermost calls, with their arguments and outputs, until `undo` closes.

    The hook steps aside for each call and for compiled functions. Dynamo thus never meets it, and
    compiles nothing again on its account. Calls inside a compiled function go unreported.
    """
    plain, thread = nn.Module.__call__, threading.get_ident()
    base: Any = nn.Module
    is_away = False

    @skipped_by_dynamo
    def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        nonlocal is_away
        if is_dynamo_compiling() or is_away or threading.get_ident() != thread or in_backward():
            return plain(module, *args, **kwargs)
        before(module, args, kwargs)
        try:
            is_away, base.__call__ = True, plain
            output = plain(module, *args, **kwargs)
        finally:
            is_away, base.__call__ = False, watched
        after(module, output)
        return output

    replace(undo, nn.Module, "__call__", watched)
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    if switch := getattr(eval_frame, "_maybe_set_eval_frame", None):

        @skipped_by_dynamo
        def switching(callback: Any) -> Any:
            if not is_away and threading.get_ident() == thread:
                base.__call__ = watched if callback is None else plain
            return switch(callback)

        replace(undo, eval_frame, "_maybe_set_eval_frame", switching)
