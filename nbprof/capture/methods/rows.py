"""Gives a method's call its row. Like a section, it passes the modules that it calls on."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from torch import nn

from nbprof.capture.backend import torch_state
from nbprof.capture.call_log import CallLog, Token, guarded
from nbprof.capture.modules import shapes
from nbprof.capture.modules.structure import LiveRow, source_of
from nbprof.capture.modules.variables import contains, is_module
from nbprof.capture.python_stack import local_variables, outward

_OUTSIDE = ("root", "optimizer")


class MethodRows:
    def __init__(self, log: CallLog) -> None:
        self._log = log
        # By `id`, each module that has been asked about, and its row if it may have one.
        self._hosts: dict[int, tuple[weakref.ref[nn.Module], LiveRow | None]] = {}

    def depth(self) -> int:
        """0 outside any module or loader, 1 in the outermost, and 2 further in."""
        thread = getattr(self._log.local, "log", None)
        if thread is None or thread.top[0].kind in _OUTSIDE:
            return 0
        return 1 if thread.top[3][0].kind in _OUTSIDE else 2

    def open(
        self, module: nn.Module, name: str, function: Any, args: Any, kwargs: Any
    ) -> Token | None:
        return _open(self._log, self, module, name, function, args, kwargs)

    def close(self, token: Token, output: Any) -> None:
        self._log.close(token)
        if token.row.outputs is None:
            token.row.outputs = shapes.of(output)

    def host(self, module: nn.Module) -> LiveRow | None:
        """The row that the module's own calls have, or would have."""
        known = self._hosts.get(id(module))
        if known and known[0]() is module and (known[1] is None or known[1].ref() is module):
            return known[1]
        models, root = self._log.models, self._log.tree.root
        is_new = not models.structure.rows_of(module)
        if is_new and _is_in_constructor():
            return None
        # Given a row, a module that holds a known model would change that model's path.
        held = (model for row in root.children if (model := row.ref()) is not None)
        if is_new and any(contains(module, model) for model in held):
            return None
        row = models.row_for(module, root)
        self._hosts[id(module)] = weakref.ref(module), row
        return row


@guarded
def _open(
    log: CallLog,
    rows: MethodRows,
    module: nn.Module,
    name: str,
    function: Any,
    args: Any,
    kwargs: Any,
) -> Token | None:
    thread = log._thread()
    if rows.depth() or thread.top[0].opaque or torch_state.in_backward():
        return None
    if (host := rows.host(module)) is None:
        return None
    # The methods that a model calls of itself are its own code.
    if any(thread.sections[key][0].parent is host for key in thread.sections_around()):
        return None
    row: LiveRow = log.tree.child(host, name, "method", "method")
    if row.inputs is None:
        row.inputs, row.source = shapes.of(args, kwargs), source_of(function)
        log.on_call()
    return log.open_section(thread, row)


def _is_in_constructor() -> bool:
    """A module that is being built does not yet know its model."""
    frames = (frame for frame in outward(sys._getframe(1)) if frame.f_code.co_name == "__init__")
    return any(is_module(local_variables(frame).get("self")) for frame in frames)
