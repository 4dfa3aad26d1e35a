"""Replacing functions for the threads of a dry run, and for no others."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from nbprof.capture.backend.dry.machine import Machine
from nbprof.capture.backend.hooks.replace import replace


class Patches:
    """A replacement that outlives the run, as under an imported name, calls the original."""

    def __init__(self, undo: ExitStack, machine: Machine) -> None:
        self.undo, self.machine = undo, machine

    def wrap(self, owner: Any, name: str, dry: Callable[..., Any]) -> None:
        """In the run, call `dry` with the original and the arguments. A missing one is left out."""
        if (real := getattr(owner, name, None)) is not None:
            replace(self.undo, owner, name, self._switch(real, dry))

    def answer(self, owner: Any, name: str, value: Any) -> None:
        """In the run, have the function do nothing but return this value."""
        self.wrap(owner, name, lambda *args, **kwargs: value)

    def wrap_everywhere(self, owner: Any, name: str, dry: Callable[..., Any]) -> None:
        """As `wrap`, also in the modules that have imported the function by its name."""
        switch = self._switch(real := getattr(owner, name), dry)
        for module in list(sys.modules.values()):
            if type(module) is ModuleType and vars(module).get(name) is real:
                replace(self.undo, module, name, switch)
        self.undo.callback(_take_back, name, switch, real)

    def _switch(self, real: Any, dry: Callable[..., Any]) -> Callable[..., Any]:
        machine = self.machine

        @functools.wraps(real, updated=())
        def switch(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return dry(real, *args, **kwargs) if machine.is_dry else real(*args, **kwargs)

        return switch


def _take_back(name: str, switch: Any, real: Any) -> None:
    """Mend the modules that imported the function during the run."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get(name) is switch:
            setattr(module, name, real)
