"""Puts every hook in place, until an `ExitStack` closes."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from nbprof.capture.backend.hooks import ranges, wrapper
from nbprof.capture.backend.hooks.replace import replace
from nbprof.capture.backend.torch_state import hidden_from_dynamo, skipped_by_dynamo

if TYPE_CHECKING:
    from nbprof.capture.call_log import CallLog, Token

_SLOT = "_compiled_call_impl"


def install(undo: ExitStack, log: CallLog) -> Callable[[int], None]:
    """Report module calls, named ranges, backward passes and collectives to `log`.

    Returns `_Slot.vacate`, with which compiled code keeps the wrapper out of dynamo's way.
    """
    ranges.watch_ranges(undo, log)
    ranges.watch_backward(undo, log)
    ranges.watch_collectives(undo, log)
    if wrapper.has_call_slot():
        return _Slot(undo, wrapper.wrap(log)).vacate
    _install_global_hooks(undo, log)
    return lambda change: None


class _Slot:
    """Keeps the wrapper in `Module`'s call slot, except while compiled code runs.

    Dynamo guards on the slot for modules that override `__call__`, as transformers' layers do. It
    must find what it finds in an unprofiled run, or it compiles again.
    """

    def __init__(self, undo: ExitStack, module_call: wrapper.Wrapper) -> None:
        self._empty, self._wrapper = vars(nn.Module).get(_SLOT), module_call
        self._lock = threading.RLock()
        self._away = 0
        replace(undo, nn.Module, _SLOT, module_call)
        undo.callback(self.vacate, 1)

    def vacate(self, change: int) -> None:
        """Count one more (1) or one fewer (-1) reason to stay out."""
        with self._lock:
            self._away += change
            wanted = self._empty if self._away else self._wrapper
            if vars(nn.Module)[_SLOT] is not wanted:
                setattr(nn.Module, _SLOT, wanted)


def _install_global_hooks(undo: ExitStack, log: CallLog) -> None:
    tokens: dict[int, list[Token | None]] = {}

    @hidden_from_dynamo
    def enter(module: nn.Module, args: Any) -> None:
        tokens.setdefault(threading.get_ident(), []).append(log.open_module(module, args))

    @hidden_from_dynamo
    def leave(output: Any) -> None:
        if (opened := tokens.get(threading.get_ident())) and (token := opened.pop()):
            log.close(token)
            log.after_call(token.row, output)

    @skipped_by_dynamo
    def before(module: nn.Module, args: Any) -> None:
        if not is_dynamo_compiling():
            enter(module, args)

    @skipped_by_dynamo
    def after(_module: nn.Module, _args: Any, output: Any) -> None:
        if not is_dynamo_compiling():
            leave(output)

    registry = nn.modules.module
    undo.callback(registry.register_module_forward_pre_hook(before).remove)
    undo.callback(registry.register_module_forward_hook(after, always_call=True).remove)
